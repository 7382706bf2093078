//! The interface that every rate-limiting algorithm implements.

use crate::time::Nanos;

/// The mutable state of one algorithm. The parameters are passed to each method, so that many keys can share them.
pub(crate) trait Algorithm: Sized {
    type Params;

    /// Creates the state in which no tokens are used.
    fn full(params: &Self::Params, now: Nanos) -> Self;

    /// Returns the balance in whole tokens. It is negative in debt.
    fn balance(&self, params: &Self::Params, now: Nanos) -> i128;

    /// Returns `true` if the state is equivalent to [`full`](Self::full), and so does not need to be stored.
    fn is_full(&self, params: &Self::Params, now: Nanos) -> bool {
        self.balance(params, now) >= Self::full(params, now).balance(params, now)
    }

    /// Returns a value that increases with the tokens used. It is comparable only between states with equal `params`.
    fn usage_rank(&self, params: &Self::Params, now: Nanos) -> u64 {
        u64::MAX - self.balance(params, now).clamp(0, u64::MAX.into()) as u64
    }

    /// Debits `tokens` if the balance is at least `min_balance`, and returns whether it did.
    fn try_debit(&mut self, params: &Self::Params, tokens: u64, min_balance: u64, now: Nanos) -> bool;

    /// Refunds the part of `tokens`, debited at `debited_at`, that still counts against the limit.
    fn refund(&mut self, params: &Self::Params, tokens: u64, debited_at: Nanos, now: Nanos);

    /// Returns the earliest time, no earlier than `now`, at which the balance is at least `tokens`.
    /// `tokens` must not exceed the burst.
    fn available_at(&self, params: &Self::Params, tokens: u64, now: Nanos) -> Nanos;
}
