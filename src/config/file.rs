//! A document source that polls a file.
//!
//! It compares the file's contents, because timestamps, length and file system events each miss some changes.

use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::changes::{ChangeSender, Changes};
use super::document::Document;
use super::error::{ConfigError, ConfigErrorKind};
use super::parse::read_bounded;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Changed contents are accepted only if they are the same after this delay, since a write may be in progress.
const DEBOUNCE_DELAY: Duration = Duration::from_millis(200);

/// Replaces [`DEBOUNCE_DELAY`] after [`MAX_REWRITE_COUNT`] rewrites, so that a file that changes frequently is
/// still loaded.
const SHORT_DEBOUNCE_DELAY: Duration = Duration::from_millis(20);

/// The number of times that the file may be rewritten during consecutive debounce delays before the delay is
/// shortened. Appending does not count as a rewrite.
const MAX_REWRITE_COUNT: u32 = 3;

/// The time for which a write in place must have removed an entry before it is accepted. The start of a document is
/// often valid too, so a writer that stalls appears to remove the rest.
const REMOVAL_DELAY: Duration = Duration::from_secs(2);

/// Watches the TOML file at `path`, by reading it four times per second.
///
/// It detects replacement by a rename, as editors do, and by a swap of symbolic links, as a Kubernetes ConfigMap
/// does. It accepts new contents only after 200 ms without a change, or after 20 ms if the file is rewritten more
/// often than that. It rejects an empty file. If a write in place removes an entry, an override or a timetable, it
/// waits for 2 s, since the writer may have stalled. Renaming a new file to `path` avoids that delay.
///
/// # Errors
///
/// Returns an error if the parent directory of `path` does not exist.
///
/// # Panics
///
/// Panics if called outside a Tokio runtime.
pub fn watch(path: impl AsRef<Path>) -> Result<Changes, ConfigError> {
    let path = path.as_ref();
    let absolute_path = resolve_watched_path(path).map_err(|error| {
        ConfigError::from_kind(ConfigErrorKind::Io, path.display(), format!("cannot watch the file: {error}"))
            .with_source(error)
    })?;
    Ok(Changes::spawn(|sender| run_watch_loop(absolute_path, sender)))
}

/// Makes `path` absolute, and checks that its parent directory exists.
fn resolve_watched_path(path: &Path) -> io::Result<Arc<Path>> {
    let path = std::path::absolute(path)?;
    path.parent().unwrap_or(&path).metadata()?;
    Ok(path.into())
}

async fn run_watch_loop(path: Arc<Path>, sender: ChangeSender) {
    let mut reported_contents = None;
    let mut rewrite_count = 0;
    let mut removal_filter = RemovalFilter::default();
    loop {
        let FileRead { file, contents: first_contents } = read_file(&path, None).await;
        if reported_contents.as_ref() == Some(&first_contents) {
            removal_filter.removal_deadline = None;
            rewrite_count = 0;
            sleep(POLL_INTERVAL).await;
            continue;
        }
        sleep(if rewrite_count < MAX_REWRITE_COUNT { DEBOUNCE_DELAY } else { SHORT_DEBOUNCE_DELAY }).await;
        // Reuse the handle, so that only an in-place write changes the contents, and a rename does not.
        let FileRead { file, contents: second_contents } = read_file(&path, file).await;
        if second_contents != first_contents {
            let is_append = match (&first_contents, &second_contents) {
                (Ok(first_bytes), Ok(second_bytes)) => second_bytes.starts_with(first_bytes),
                _ => false,
            };
            if !is_append {
                rewrite_count += 1;
            }
            continue;
        }
        rewrite_count = 0;
        let path = Arc::clone(&path);
        let parse_task = spawn_blocking(move || {
            let created_at = file.and_then(|file| file.metadata().ok()?.created().ok());
            (second_contents.and_then(|bytes| Document::from_bytes(&bytes, path.display())), created_at)
        });
        let Ok((result, created_at)) = parse_task.await else { return };
        if result.as_ref().is_ok_and(|document| !removal_filter.try_accept(document, created_at)) {
            continue;
        }
        removal_filter.removal_deadline = None;
        reported_contents = Some(first_contents);
        _ = sender.send(result).await;
    }
}

/// Applies [`REMOVAL_DELAY`].
#[derive(Default)]
struct RemovalFilter {
    accepted_document: Option<Document>,
    /// The creation time of the accepted document's file. A write in place does not change it. Where the file system
    /// has none, every write counts as one in place.
    file_created_at: Option<SystemTime>,
    removal_deadline: Option<Instant>,
}

impl RemovalFilter {
    /// Returns `false` if `document` may be incomplete, in which case the caller must read the file again.
    fn try_accept(&mut self, document: &Document, file_created_at: Option<SystemTime>) -> bool {
        let is_removal_in_place = file_created_at == self.file_created_at
            && self
                .accepted_document
                .as_ref()
                .is_some_and(|accepted| accepted.has_entry_missing_from(document));
        let now = Instant::now();
        if is_removal_in_place && now < *self.removal_deadline.get_or_insert(now + REMOVAL_DELAY) {
            return false;
        }
        self.accepted_document = Some(document.clone());
        self.file_created_at = file_created_at;
        true
    }
}

struct FileRead {
    /// The open handle, if the read succeeded.
    file: Option<File>,
    contents: Result<Vec<u8>, ConfigError>,
}

/// Reads `open_file` from its start, or opens and reads `path` if it is `None`.
async fn read_file(path: &Arc<Path>, open_file: Option<File>) -> FileRead {
    let task_path = Arc::clone(path);
    let read_task = spawn_blocking(move || {
        let mut file = match open_file {
            Some(mut file) => {
                file.rewind()?;
                file
            }
            None => File::open(task_path)?,
        };
        let bytes = read_bounded(&mut file)?;
        io::Result::Ok(FileRead { file: Some(file), contents: Ok(bytes) })
    });
    let result = read_task.await.unwrap_or_else(|join_error| Err(join_error.into()));
    result.unwrap_or_else(|error| FileRead {
        file: None,
        contents: Err(ConfigError::from_io(path.display(), error)),
    })
}
