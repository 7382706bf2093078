//! The size of a quantum: the tokens that one flow receives per dispatch while it shares a limiter.

/// With writes of fewer bytes than this, packet headers use a large part of a link.
const MIN_WRITE_TOKENS: u64 = 512;

/// Returns the quantum of each of `flow_count` backlogged flows, on a meter that stores up to `capacity`
/// tokens.
///
/// One round of all the flows uses a quarter of `capacity`, which leaves the rest to absorb a stall. The
/// quantum stops shrinking at 256 flows, where it is about 100 µs of a `bandwidth` policy. That bounds the
/// wake rate.
#[inline]
pub(super) fn compute_quantum(capacity: u64, flow_count: usize) -> u64 {
    compute_round_share(capacity, flow_count).max(MIN_WRITE_TOKENS).min(capacity.div_ceil(4))
}

/// Returns the [quantum](compute_quantum) without its lower bound for writes.
#[inline]
pub(super) fn compute_round_share(capacity: u64, flow_count: usize) -> u64 {
    capacity.div_ceil(4) / flow_count.clamp(1, 256) as u64
}

/// Returns the *minimum quantum*: the quantum for an unbounded number of flows.
#[inline]
pub(super) fn compute_min_quantum(capacity: u64) -> u64 {
    compute_quantum(capacity, usize::MAX)
}
