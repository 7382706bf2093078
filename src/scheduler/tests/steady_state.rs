//! Which polls are in a steady state, and what they retain.

use super::harness::{Harness, MS, ROOT};
use crate::Share;
use crate::scheduler::{CallerPoll, SteadyPoll, TokenRequest, WaiterHandle, WaiterKind};

#[test]
fn sole_waiter_claims_in_steady_state_if_slack_is_less_than_one_token() {
    for policy in ["25/s,burst=1", "1/s,burst=1", "25/s,burst=10", "1000/s,burst=1"] {
        let mut scheduler = Harness::new(policy).scheduler;
        let mut handle = WaiterHandle::NONE;
        let mut poll = CallerPoll {
            node: ROOT,
            kind: WaiterKind::DirectAcquire,
            handle: &mut handle,
            request: TokenRequest::exactly(1),
        };
        let mut now = 0;
        let mut claim_count = 0;
        while claim_count < 20 {
            match scheduler.poll_steady_state(&mut poll, || 0, || false, now) {
                Some(SteadyPoll::WakeAt(wake_at)) => now = wake_at + 2 * MS,
                Some(SteadyPoll::Claimed(..)) => claim_count += 1,
                Some(SteadyPoll::Decided { .. }) => {}
                None => panic!("{policy}: the poll at {now} ns is not in the steady state"),
            }
        }
    }
}

#[test]
fn leaf_leaves_steady_state_when_parent_has_waiter() {
    let mut harness = Harness::new("1000/s,burst=100");
    let request = TokenRequest::exactly(1);
    let kind = WaiterKind::Adapter;
    // A sleeper needs a dispatcher, which this waiter creates.
    let temporary_waiter = harness.add_direct_acquire(200);
    harness.cancel_caller(temporary_waiter);
    let mut sleepers = [(); 2].map(|()| {
        let node = harness.add_child("100/s,burst=1,initial=0", Share::default());
        let mut handle = WaiterHandle::NONE;
        assert!(harness.scheduler.acquire_or_enqueue(node, kind, &mut handle, request).is_none());
        assert!(handle.is_sleeping());
        (node, handle)
    });
    let mut poll_sleeper = |harness: &mut Harness, index: usize| {
        let (node, ref mut handle) = sleepers[index];
        let poll = &mut CallerPoll { node, kind, handle, request };
        harness.scheduler.poll_steady_state(poll, || index, || false, 10 * MS)
    };
    harness.fire_timer(10 * MS);
    assert!(matches!(poll_sleeper(&mut harness, 0), Some(SteadyPoll::Decided { debit: Some(_), .. })));

    harness.scheduler.set_time(10 * MS);
    harness.add_direct_acquire(100);
    assert!(poll_sleeper(&mut harness, 1).is_none());
}

#[test]
fn backlog_reuses_one_spare_waiter_and_releases_it() {
    let count_waiters = |harness: &mut Harness| {
        harness.scheduler.wait_state.dispatcher_mut().unwrap().waiters.iter_mut().count()
    };
    let mut harness = Harness::new("1000/s,burst=100,initial=0");
    for _ in 0..5 {
        harness.add_direct_acquire(1);
    }
    assert_eq!(harness.fire_timer(3 * MS), [0, 1, 2]);
    for caller in 0..3 {
        let result = harness.poll_steady_state(caller);
        assert!(matches!(result, Some(SteadyPoll::Decided { debit: Some(_), .. })));
    }
    assert_eq!(count_waiters(&mut harness), 3, "two queued waiters and the spare");
    assert!(matches!(harness.poll_steady_state(0), Some(SteadyPoll::Decided { debit: None, .. })));
    assert_eq!(count_waiters(&mut harness), 3);

    assert_eq!(harness.fire_timer(4 * MS), [3]);
    assert!(harness.poll_steady_state(3).is_some());
    assert_eq!(harness.fire_timer(6 * MS), [4, 0]);
    assert_eq!([4, 0].map(|caller| harness.claim_tokens(caller)), [1, 1]);
    assert_eq!(count_waiters(&mut harness), 0);
}
