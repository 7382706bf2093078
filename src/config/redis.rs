//! A document source that polls a Redis key.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::task::spawn_blocking;

use super::changes::{ChangeSender, Changes};
use super::document::Document;
use super::error::ConfigError;
use super::size_limits::MAX_DOCUMENT_LENGTH;
use crate::atomic_file::write_atomically;
use crate::redis::{Fingerprint, Store};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Watches the TOML in the Redis string `key`, by polling it four times per second.
///
/// Set the key with `redis-cli -x SET KEY < limits.toml`.
///
/// A poll compares the length of the string and 128 KiB of its content. In a longer document, an edit that keeps the
/// length therefore takes up to 2 s per MiB to be detected.
///
/// Each valid document is saved to `local_copy`. If the first poll fails, because Redis is unavailable or `key`
/// does not exist, the stream yields the document in `local_copy` and then the error.
///
/// # Panics
///
/// Panics if called outside a Tokio runtime.
pub fn watch_redis(store: &Store, key: &str, local_copy: impl Into<PathBuf>) -> Changes {
    Changes::spawn(|sender| run_watch_loop(store.clone(), key.to_owned(), local_copy.into(), sender))
}

async fn run_watch_loop(store: Store, key: String, local_copy: PathBuf, sender: ChangeSender) {
    let mut fingerprint = Fingerprint::default();
    let mut is_first_poll = true;
    let mut is_failing = false;
    loop {
        let fetch_result = store.read_if_changed(&key, &mut fingerprint, MAX_DOCUMENT_LENGTH + 1).await;
        let was_failing = is_failing;
        is_failing = fetch_result.is_err();

        let location = format!("the Redis key {key:?}");
        let local_copy = local_copy.clone();
        let load_task = spawn_blocking(move || {
            let mut changes = Vec::new();
            match fetch_result {
                Ok(Some(bytes)) => {
                    let result = Document::from_bytes(&bytes, location);
                    if result.is_ok() {
                        save_local_copy(&local_copy, &bytes);
                    }
                    changes.push(result);
                }
                // Only the first of consecutive failures is reported.
                Err(error) if !was_failing => {
                    if is_first_poll {
                        if let Ok(document) = Document::read(local_copy) {
                            changes.push(Ok(document));
                        }
                    }
                    changes.push(Err(ConfigError::from_io(location, error)));
                }
                Ok(None) | Err(_) => {}
            }
            changes
        });
        for change in load_task.await.unwrap_or_default() {
            _ = sender.send(change).await;
        }
        if is_failing {
            // Fetch the document again once Redis recovers, even if it is unchanged, to clear the reported error.
            fingerprint = Fingerprint::default();
        }
        is_first_poll = false;
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Replaces the file at `path` atomically, and logs a failure.
fn save_local_copy(path: &Path, bytes: &[u8]) {
    if let Err(error) = write_atomically(path, bytes, None) {
        tracing::error!(%error, path = %path.display(), "cannot save the local copy of the limits");
    }
}
