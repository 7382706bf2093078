//! A scheduler together with simulated callers.

use crate::scheduler::{
    CallerPoll, Debit, Node, NodeId, Scheduler, SteadyPoll, TokenRequest, WaiterHandle, WaiterKind,
};
use crate::time::Nanos;
use crate::{Policy, Share};

pub(super) const MS: Nanos = 1_000_000;
pub(super) const ROOT: NodeId = NodeId::ROOT;

pub(super) fn parse_policy(text: &str) -> Policy {
    text.parse().unwrap()
}

/// A caller's waker is its index in `callers`.
pub(super) struct Harness {
    pub(super) scheduler: Scheduler<usize>,
    pub(super) callers: Vec<TestCaller>,
}

pub(super) struct TestCaller {
    node: NodeId,
    kind: WaiterKind,
    handle: WaiterHandle,
    pub(super) request: TokenRequest,
    /// The maximum that it uses of each debit in [`Harness::run_for`]. It refunds the rest.
    pub(super) max_used_tokens: u64,
}

impl Harness {
    pub(super) fn new(root_policy: &str) -> Self {
        Self { scheduler: Scheduler::new(Node::new(parse_policy(root_policy), 0), 0), callers: Vec::new() }
    }

    pub(super) fn add_child(&mut self, policy: &str, share: Share) -> NodeId {
        let node = Node::new(parse_policy(policy), self.scheduler.now());
        self.scheduler.add_child(ROOT, node, share)
    }

    /// Adds a caller, asserts that its first poll is pending, and returns its index.
    #[track_caller]
    pub(super) fn add_waiter(&mut self, node: NodeId, kind: WaiterKind, request: TokenRequest) -> usize {
        let caller = self.callers.len();
        self.callers.push(TestCaller {
            node,
            kind,
            handle: WaiterHandle::NONE,
            request,
            max_used_tokens: u64::MAX,
        });
        assert!(self.poll(caller).is_none());
        caller
    }

    #[track_caller]
    pub(super) fn add_direct_acquire(&mut self, tokens: u64) -> usize {
        self.add_waiter(ROOT, WaiterKind::DirectAcquire, TokenRequest::exactly(tokens))
    }

    #[track_caller]
    pub(super) fn add_adapter(&mut self, node: NodeId, tokens: u64) -> usize {
        self.add_waiter(node, WaiterKind::Adapter, TokenRequest::exactly(tokens))
    }

    pub(super) fn poll(&mut self, caller: usize) -> Option<Debit> {
        let TestCaller { node, kind, handle, request, .. } = &mut self.callers[caller];
        let debit = self.scheduler.acquire_or_enqueue(*node, *kind, handle, *request);
        if let Some(slot) = self.scheduler.waker_slot(*node, handle) {
            *slot = Some(caller);
        }
        // These tests cover the dispatcher, so no waiter stays inline.
        self.scheduler.promote_inline_waiter(*node);
        debit
    }

    /// Polls `caller` at the current time. Returns `None` unless it is in a steady state.
    pub(super) fn poll_steady_state(&mut self, caller: usize) -> Option<SteadyPoll<usize>> {
        let TestCaller { node, kind, ref mut handle, request, .. } = self.callers[caller];
        let now = self.scheduler.now();
        self.scheduler.poll_steady_state(
            &mut CallerPoll { node, kind, handle, request },
            || caller,
            || false,
            now,
        )
    }

    /// Polls `caller`, asserts that it is ready, and returns the debited tokens.
    #[track_caller]
    pub(super) fn claim_tokens(&mut self, caller: usize) -> u64 {
        self.poll(caller).expect("the caller should have tokens to claim").tokens
    }

    pub(super) fn settle_debit(&mut self, caller: usize, debit: Debit, used_tokens: u64) {
        let TestCaller { node, kind, handle, .. } = self.callers[caller];
        self.scheduler.settle(node, kind, &handle, debit, used_tokens);
    }

    pub(super) fn cancel_caller(&mut self, caller: usize) {
        self.scheduler.cancel_waiter(self.callers[caller].node, &mut self.callers[caller].handle);
    }

    /// Fires the timer at `now`, and returns the callers that were woken since the previous call.
    pub(super) fn fire_timer(&mut self, now: Nanos) -> Vec<usize> {
        self.scheduler.set_time(now);
        self.scheduler.handle_timer();
        let mut woken_callers = Vec::new();
        self.scheduler.flush_wakers(|wakers| woken_callers.append(wakers));
        woken_callers
    }

    pub(super) fn next_deadline(&mut self) -> Nanos {
        self.scheduler.flush_wakers(|_| {})
    }

    /// Fires the timer every 5 ms for `duration_ms`, and polls each woken caller until it is pending. Returns
    /// the tokens that each caller used.
    pub(super) fn run_for(&mut self, duration_ms: u64) -> Vec<u64> {
        let mut used_totals = vec![0; self.callers.len()];
        let started_at = self.scheduler.now();
        for now in (5..=duration_ms).step_by(5).map(|elapsed_ms| started_at + elapsed_ms * MS) {
            while let woken_callers @ [_, ..] = &self.fire_timer(now)[..] {
                for &caller in woken_callers {
                    while let Some(debit) = self.poll(caller) {
                        let used_tokens = debit.tokens.min(self.callers[caller].max_used_tokens);
                        used_totals[caller] += used_tokens;
                        if used_tokens < debit.tokens {
                            self.settle_debit(caller, debit, used_tokens);
                        }
                    }
                }
            }
        }
        used_totals
    }

    /// Runs for `duration_ms`, and asserts that the first callers used `expected` tokens each, within 30.
    #[track_caller]
    pub(super) fn assert_shares(&mut self, duration_ms: u64, expected: &[u64]) {
        let actual = self.run_for(duration_ms);
        let is_within_tolerance =
            actual.iter().zip(expected).all(|(actual, expected)| actual.abs_diff(*expected) <= 30);
        assert!(is_within_tolerance, "expected about {expected:?} tokens, got {actual:?}");
    }
}
