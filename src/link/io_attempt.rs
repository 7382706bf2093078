//! The result of trying an operation on a link.

use std::io::ErrorKind;

use crate::time::Nanos;

#[derive(Clone, Copy)]
pub(super) enum IoAttempt<T> {
    Ready(Result<T, ErrorKind>),
    /// Retry at this time on the link's clock, which may be `NEVER`, or earlier if the task is woken.
    RetryAt(Nanos),
}

impl<T> IoAttempt<T> {
    pub(super) fn is_ready(&self) -> bool {
        matches!(self, Self::Ready(_))
    }
}
