//! One call of the inner reader or writer, and its cost.

use std::io;
use std::task::{Context, Poll};

/// Calls the inner reader or writer with a buffer of at most the given length, and returns the bytes transferred.
pub(super) trait Transfer: FnOnce(&mut Context<'_>, usize) -> Poll<io::Result<usize>> {}

impl<F: FnOnce(&mut Context<'_>, usize) -> Poll<io::Result<usize>>> Transfer for F {}

/// One call of a [`Transfer`].
pub(super) struct TransferAttempt {
    pub(super) allowed_len: usize,
    pub(super) result: Poll<io::Result<usize>>,
}

impl TransferAttempt {
    #[inline(always)]
    pub(super) fn run(cx: &mut Context<'_>, allowed_len: usize, transfer: impl Transfer) -> Self {
        Self { allowed_len, result: transfer(cx, allowed_len) }
    }

    /// The number of bytes transferred.
    #[inline(always)]
    pub(super) fn byte_cost(&self) -> u64 {
        match self.result {
            Poll::Ready(Ok(transferred_len)) => transferred_len as u64,
            Poll::Ready(Err(_)) | Poll::Pending => 0,
        }
    }
}
