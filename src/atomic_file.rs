//! Atomic replacement of a file's contents.

use std::fs::{self, File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::Duration;

/// The age beyond which a temporary file is assumed to belong to a process that was killed.
const MAX_TEMP_FILE_AGE: Duration = Duration::from_secs(600);

/// Replaces the file at `path` with `contents`, so that a crash leaves either the old or the new contents.
///
/// Writes a temporary file in the same directory, syncs it, and renames it to `path`. A symbolic link at
/// `path` is replaced, not followed. The new file has `permissions`; for `None`, its mode on Unix is `0o600`.
/// This function blocks.
pub(crate) fn write_atomically(
    path: &Path,
    contents: &[u8],
    permissions: Option<Permissions>,
) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let (Some(directory), Some(file_name)) = (path.parent(), path.file_name()) else {
        return Err(ErrorKind::InvalidInput.into());
    };
    // The prefix must not change between releases, or their stale files would never be removed.
    let prefix = format!(".{}.draft-", file_name.to_string_lossy());
    remove_stale_temp_files(directory, &prefix);

    let random_suffix = RandomState::new().hash_one(0);
    let temp_path = directory.join(format!("{prefix}{random_suffix:016x}"));
    let mut temp_file = create_private_file(&temp_path)?;
    let result =
        write_and_sync(&mut temp_file, contents, permissions).and_then(|()| fs::rename(&temp_path, &path));
    if let Err(error) = result {
        _ = fs::remove_file(&temp_path);
        return Err(error);
    }
    // The error is ignored because some platforms cannot sync a directory.
    _ = File::open(directory).and_then(|directory| directory.sync_all());
    Ok(())
}

/// Creates a new file that, on Unix, only its owner can access.
fn create_private_file(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create_new(true).open(path)
}

fn write_and_sync(file: &mut File, contents: &[u8], permissions: Option<Permissions>) -> io::Result<()> {
    if let Some(permissions) = permissions {
        file.set_permissions(permissions)?;
    }
    file.write_all(contents)?;
    file.sync_all()
}

/// Removes the files in `directory` that start with `prefix` and exceed [`MAX_TEMP_FILE_AGE`]. Ignores errors.
fn remove_stale_temp_files(directory: &Path, prefix: &str) {
    let Ok(entries) = fs::read_dir(directory) else { return };
    for entry in entries.flatten() {
        let is_temp_file = entry.file_name().to_string_lossy().starts_with(prefix);
        if is_temp_file && read_file_age(&entry).is_some_and(|age| age > MAX_TEMP_FILE_AGE) {
            _ = fs::remove_file(entry.path());
        }
    }
}

fn read_file_age(entry: &fs::DirEntry) -> Option<Duration> {
    entry.metadata().ok()?.modified().ok()?.elapsed().ok()
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn write_replaces_contents_and_removes_only_stale_temp_files() {
        let directory = tempfile::tempdir().unwrap();
        let [path, stale_path, recent_path, unrelated_path] =
            ["data", ".data.draft-0", ".data.draft-1", "other"].map(|name| directory.path().join(name));
        for old_path in [&path, &stale_path, &unrelated_path] {
            File::create(old_path).unwrap().set_modified(SystemTime::now() - 2 * MAX_TEMP_FILE_AGE).unwrap();
        }
        File::create(&recent_path).unwrap();

        write_atomically(&path, b"new", None).unwrap();

        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert!(!stale_path.exists() && recent_path.exists() && unrelated_path.exists());
        assert_eq!(directory.path().read_dir().unwrap().count(), 3);
    }

    #[test]
    fn failed_rename_leaves_no_temp_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("subdirectory");
        fs::create_dir(&path).unwrap();
        assert!(write_atomically(&path, b"new", None).is_err());
        assert_eq!(directory.path().read_dir().unwrap().count(), 1);
    }

    #[cfg(unix)]
    #[test]
    fn file_is_private_unless_permissions_are_given() {
        use std::os::unix::fs::PermissionsExt;

        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("data");
        for (permissions, expected_mode) in [(Some(Permissions::from_mode(0o640)), 0o640), (None, 0o600)] {
            write_atomically(&path, b"new", permissions).unwrap();
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, expected_mode);
        }
    }
}
