//! Splitting a chunk of bytes into paced parts.

use std::task::{Context, Poll, ready};

use bytes::Bytes;

use crate::limiter::{Batching, Requester, TokenRequest};

/// Acquires one token per byte for a prefix of `chunk`, and removes and returns that prefix without copying it.
///
/// `chunk` must not be empty. It is unchanged while the result is `Pending`.
#[inline(always)]
pub(crate) fn poll_split_chunk(
    requester: &mut Requester,
    cx: &mut Context<'_>,
    chunk: &mut Bytes,
) -> Poll<Bytes> {
    let debit = ready!(requester.poll_acquire(cx, TokenRequest::up_to(chunk.len(), Batching::Quantum)));
    Poll::Ready(chunk.split_to(debit.tokens as usize))
}
