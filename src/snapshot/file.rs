//! Loading and saving snapshot files.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::definition::Snapshot;
use super::error::SnapshotError;
use super::format::{MAX_LENGTH, check_length};
use super::reader::{HEADER_PROBE_LENGTH, check_header, corrupt_error};
use crate::atomic_file::write_atomically;
use crate::sys::Clock;

/// The number of locks over which the paths are distributed, so that saves to different files rarely wait.
const PATH_LOCK_COUNT: usize = 64;

/// The maximum length of a chain of symbolic links, as on Linux.
const MAX_SYMLINK_COUNT: usize = 40;

impl Snapshot {
    /// Loads the snapshot at `path`, or returns `None` if the file does not exist. This function blocks.
    ///
    /// # Errors
    ///
    /// Returns an error if the file cannot be read, is truncated or corrupt, is not a snapshot, has a newer
    /// format version, or exceeds the [size limit](Snapshot).
    pub fn load(path: impl AsRef<Path>) -> Result<Option<Self>, SnapshotError> {
        let path = path.as_ref();
        read_snapshot(path)
            .map_err(|error| error.with_context(format_args!("cannot load {}", path.display())))
    }

    /// Saves the snapshot to `path` atomically. This function blocks.
    ///
    /// It writes a temporary file in the same directory, syncs it, and renames it to `path`, so a crash leaves
    /// either the old or the new snapshot. On Unix, a newly created file is readable only by its owner.
    ///
    /// If the file already holds a newer snapshot, the call succeeds and leaves it unchanged. Any number of threads
    /// can therefore take and save snapshots concurrently, even while the wall clock is set back. To return to an
    /// older snapshot, remove the file first.
    ///
    /// Give each process its own file. A snapshot from another process is newer only if its wall-clock time is later
    /// and is not in the future, and saves are not locked across processes.
    ///
    /// # Errors
    ///
    /// Returns an error if the snapshot is too large, if the file cannot be written, or if it is neither empty nor a
    /// valid snapshot of the same kind. The existing file is then unchanged.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), SnapshotError> {
        let path = path.as_ref();
        self.replace_file(path)
            .map_err(|error| error.with_context(format_args!("cannot save to {}", path.display())))
    }

    fn replace_file(&self, path: &Path) -> Result<(), SnapshotError> {
        check_length(self.text.len() as u64)?;
        let path = resolve_path(path).map_err(SnapshotError::from_io)?;
        let _path_guard = lock_path(&path);
        let metadata = fs::metadata(&path).ok();
        let has_contents =
            metadata.as_ref().is_some_and(|metadata| metadata.len() > 0 || !metadata.is_file());
        if has_contents {
            if let Some(existing_snapshot) = read_snapshot(&path)? {
                existing_snapshot.check_kind(self.kind)?;
                if existing_snapshot.stamp.is_later_than(self.stamp, read_unix_time()) {
                    return Ok(());
                }
            }
        }
        let permissions = metadata.map(|metadata| metadata.permissions());
        write_atomically(&path, self.text.as_bytes(), permissions).map_err(SnapshotError::from_io)
    }
}

fn read_unix_time() -> i128 {
    let clock = Clock::new();
    let now = clock.now();
    clock.wall_clock_offset(now).to_unix_time(now)
}

/// Excludes this process's other saves to `resolved_path`, from the comparison with the file until its replacement.
fn lock_path(resolved_path: &Path) -> MutexGuard<'static, ()> {
    static PATH_LOCKS: [Mutex<()>; PATH_LOCK_COUNT] = [const { Mutex::new(()) }; PATH_LOCK_COUNT];
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(resolved_path);
    PATH_LOCKS[hash as usize % PATH_LOCK_COUNT].lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the canonical path of the file that `path` refers to, which need not exist. Saving therefore replaces the
/// target of a symbolic link and not the link, and all paths of one file have the same lock.
fn resolve_path(path: &Path) -> io::Result<PathBuf> {
    let mut target = std::path::absolute(path)?;
    for _ in 0..MAX_SYMLINK_COUNT {
        let (Some(directory), Some(file_name)) = (target.parent(), target.file_name()) else { break };
        match fs::read_link(&target) {
            Ok(link_target) => target = directory.join(link_target),
            Err(_) => return Ok(fs::canonicalize(directory)?.join(file_name)),
        }
    }
    fs::canonicalize(target)
}

fn read_snapshot(path: &Path) -> Result<Option<Snapshot>, SnapshotError> {
    match File::open(path) {
        Ok(file) => Snapshot::from_text(read_text(&file)?).map(Some),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(SnapshotError::from_io(error)),
    }
}

/// Reads `file` into one allocation of its length. It checks the header and the length first, since an unrelated
/// file may be arbitrarily large.
fn read_text(file: &File) -> Result<String, SnapshotError> {
    let mut bytes = Vec::new();
    file.take(HEADER_PROBE_LENGTH as u64).read_to_end(&mut bytes).map_err(SnapshotError::from_io)?;
    check_header(&String::from_utf8_lossy(&bytes))?;

    let length = file.metadata().map_err(SnapshotError::from_io)?.len();
    check_length(length)?;
    bytes
        .try_reserve_exact((length as usize).saturating_sub(bytes.len()))
        .map_err(|_| SnapshotError::from_io(ErrorKind::OutOfMemory.into()))?;
    // A pipe has no length, and a file may grow.
    file.take(MAX_LENGTH).read_to_end(&mut bytes).map_err(SnapshotError::from_io)?;
    check_length(bytes.len() as u64)?;
    String::from_utf8(bytes).map_err(|error| corrupt_error(error.utf8_error()))
}
