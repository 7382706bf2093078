//! When to wake the only waiter of a node.

use crate::meter::Accrual;
use crate::scheduler::request::{Batching, TokenRequest};
use crate::time::{Nanos, TICK};

/// Batched wake times are rounded to a multiple of this, so that one thread wake serves many writers.
const WAKE_ALIGNMENT_INTERVAL: Nanos = 4 * TICK;

/// How long a streaming writer may sleep after its `max_tokens` are available. With a timer that fires 2 ms
/// late, the total is 50 ms.
const MAX_STREAMING_DELAY: Nanos = 48 * TICK;

/// Returns when `required_tokens` are available for `request`, or a later time if its [`Batching`] allows it.
#[inline(always)]
pub(super) fn compute_wake_time(
    accrual: &impl Accrual,
    request: TokenRequest,
    required_tokens: u64,
    now: Nanos,
) -> Nanos {
    let available_at = accrual.available_at(required_tokens, now);
    let max_delay = match request.batching() {
        Batching::Burst if available_at > now => 0,
        Batching::Streaming | Batching::StreamingQuantum if available_at > now => MAX_STREAMING_DELAY,
        _ => return available_at,
    };
    let Some(wake_balance) = accrual.compute_wake_balance() else { return available_at };
    let mut wake_balance_at = accrual.available_at(wake_balance, now);
    if !accrual.accrues_within(wake_balance, 4 * WAKE_ALIGNMENT_INTERVAL - 1) {
        let aligned_at = wake_balance_at - wake_balance_at % WAKE_ALIGNMENT_INTERVAL;
        // A wake just before a whole buffer is available would split it into two writes.
        let splits_buffer = request.max_tokens <= wake_balance
            && accrual.accrues_within(wake_balance - request.max_tokens, wake_balance_at - aligned_at)
            && accrual.available_at(request.max_tokens, now) > aligned_at;
        wake_balance_at =
            if splits_buffer { aligned_at.saturating_add(WAKE_ALIGNMENT_INTERVAL) } else { aligned_at };
    }
    // `max_tokens` are available no earlier than `required_tokens`.
    if wake_balance_at <= available_at.saturating_add(max_delay) {
        return wake_balance_at.max(available_at);
    }
    let delay_starts_at = match request.batching() {
        Batching::StreamingQuantum => available_at,
        _ => accrual.available_at(request.max_tokens, now),
    };
    wake_balance_at.min(delay_starts_at.saturating_add(max_delay)).max(available_at)
}
