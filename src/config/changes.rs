//! `Changes`: the stream of documents from a built-in source.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_core::Stream;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use super::document::Document;
use super::error::{ConfigError, ConfigErrorKind};

pub(super) type ChangeSender = mpsc::Sender<Result<Document, ConfigError>>;

/// A stream that yields a source's current document, and then the document after each change.
///
/// Dropping it stops the task that watches the source.
#[derive(Debug)]
pub struct Changes {
    receiver: mpsc::Receiver<Result<Document, ConfigError>>,
    task: AbortHandle,
}

impl Changes {
    /// Spawns the future that `create_watcher` returns, and yields what it sends.
    pub(super) fn spawn<F: Future<Output = ()> + Send + 'static>(
        create_watcher: impl FnOnce(ChangeSender) -> F,
    ) -> Self {
        let (sender, receiver) = mpsc::channel(1);
        Self { receiver, task: tokio::spawn(create_watcher(sender)).abort_handle() }
    }

    /// Waits for the next document. The first call returns the initial document.
    ///
    /// # Errors
    ///
    /// Returns an error if the document cannot be read or is invalid. The stream continues after an error.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe: no document is lost if the future is dropped.
    pub async fn recv(&mut self) -> Result<Document, ConfigError> {
        self.receiver.recv().await.unwrap_or_else(|| {
            Err(ConfigError::from_kind(ConfigErrorKind::Io, "the source", "its runtime has shut down"))
        })
    }
}

impl Stream for Changes {
    type Item = Result<Document, ConfigError>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.receiver.poll_recv(cx)
    }
}

impl Drop for Changes {
    fn drop(&mut self) {
        self.task.abort();
    }
}
