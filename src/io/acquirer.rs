//! The poll-based handle for traffic that no adapter can wrap.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use crate::limiter::{Batching, Limiter, Requester, TokenRequest};

/// A flow with its own share of a limiter, for traffic that [`Throttled`](crate::Throttled) cannot wrap.
///
/// Use it for `sendfile`, `try_write`, a UDP socket, or a hand-written `Sink` or `Service`. It receives the same share as a
/// throttled writer, whereas all direct calls such as [`Limiter::acquire`] together receive one share. Create one with
/// [`Limiter::acquirer`].
///
/// It has at most one pending request, which keeps its queue position between polls. A poll for a different amount
/// replaces the request. A request that is no longer polled delays no other caller.
///
/// # Panics
///
/// Every method panics if it has to wait outside a Tokio runtime, or in one with no time driver.
///
/// ```
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use std::io::Write;
/// use tokio_shaper::Limiter;
///
/// let mut acquirer = Limiter::new("1MB/s".parse()?).acquirer();
/// let mut remaining = &vec![0; 1_100_000][..];
///
/// let start = tokio::time::Instant::now();
/// while !remaining.is_empty() {
///     let written = acquirer.transfer(remaining.len(), |len| std::io::sink().write(&remaining[..len])).await?;
///     remaining = &remaining[written..];
/// }
/// assert_eq!(start.elapsed().as_millis(), 1_000); // The first 100 kB are the burst.
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Acquirer(Requester);

impl Limiter {
    /// Creates an [`Acquirer`]: a poll-based handle that has its own share of this limiter.
    pub fn acquirer(&self) -> Acquirer {
        Acquirer(Requester::new(self.clone()))
    }
}

impl Acquirer {
    /// Polls for exactly `tokens`, which may exceed the burst. A request for zero tokens is ready immediately.
    ///
    /// The tokens count against the limit from the poll that returns `Ready`, so use them at once.
    #[inline]
    pub fn poll_acquire(&mut self, cx: &mut Context<'_>, tokens: u64) -> Poll<()> {
        if tokens == 0 {
            return Poll::Ready(());
        }
        self.0.poll_acquire(cx, TokenRequest::exactly(tokens)).map(drop)
    }

    /// Polls for up to `max_tokens`, calls `transfer` with the number acquired, and settles for the number that it returns.
    ///
    /// That number is large enough to be worth a system call, and is zero only if `max_tokens` is. Unused tokens are refunded,
    /// and so are all of them if `transfer` fails, for example with `WouldBlock`. `transfer` is called only in the poll that
    /// returns `Ready`, and must not block.
    ///
    /// # Errors
    ///
    /// The error of `transfer`.
    #[inline]
    pub fn poll_transfer<E>(
        &mut self,
        cx: &mut Context<'_>,
        max_tokens: usize,
        transfer: impl FnOnce(usize) -> Result<usize, E>,
    ) -> Poll<Result<usize, E>> {
        if max_tokens == 0 {
            return Poll::Ready(transfer(0));
        }
        let debit = ready!(self.0.poll_acquire(cx, TokenRequest::up_to(max_tokens, Batching::Burst)));
        let result = transfer(debit.tokens as usize);
        self.0.settle(debit, *result.as_ref().unwrap_or(&0) as u64);
        Poll::Ready(result)
    }

    /// The async form of [`poll_acquire`](Self::poll_acquire).
    ///
    /// # Cancel safety
    ///
    /// A dropped call acquires nothing. The next call for the same amount resumes its request.
    pub async fn acquire(&mut self, tokens: u64) {
        tokio::task::coop::consume_budget().await;
        poll_fn(|cx| self.poll_acquire(cx, tokens)).await
    }

    /// The async form of [`poll_transfer`](Self::poll_transfer). It calls `transfer` once.
    ///
    /// # Errors
    ///
    /// The error of `transfer`.
    ///
    /// # Cancel safety
    ///
    /// A dropped call acquires nothing, and has not called `transfer`.
    pub async fn transfer<E>(
        &mut self,
        max_tokens: usize,
        mut transfer: impl FnMut(usize) -> Result<usize, E>,
    ) -> Result<usize, E> {
        tokio::task::coop::consume_budget().await;
        poll_fn(|cx| self.poll_transfer(cx, max_tokens, &mut transfer)).await
    }

    /// Returns the limiter that this acquires from.
    pub fn limiter(&self) -> &Limiter {
        self.0.limiter()
    }
}
