//! The public functions that acquire from several limiters, all or nothing.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use smallvec::SmallVec;

use super::acquire_future::yield_if_denied;
use super::acquire_step::{AcquireStep, poll_acquire_all};
use super::grant::Grant;
use super::grant_slot::{GrantSlot, SettleMode};
use super::handle::Limiter;
use super::requester::{LimiterRef, Requester};
use super::rollback::debit_all_or_none;
use crate::denied::{Denied, DeniedKind};
use crate::scheduler::{AcquireMode, Debit, PathSegment, TokenRequest, WaiterHandle, WaiterKind};
use crate::time::Nanos;

/// Acquires each cost from its limiter without waiting, or acquires none of them.
///
/// # Errors
///
/// As for [`Limiter::try_acquire`]. The retry time covers all the limiters.
///
/// ```
/// use tokio_shaper::{Limiter, try_acquire_all};
///
/// let requests = Limiter::new("60/min".parse().unwrap());
/// let words = Limiter::new("1000/min".parse().unwrap());
/// assert!(try_acquire_all(&[(&requests, 1), (&words, 900)]).is_ok());
/// assert!(try_acquire_all(&[(&requests, 1), (&words, 900)]).is_err());
/// assert_eq!(requests.available(), 59);
/// ```
pub fn try_acquire_all(costs: &[(&Limiter, u64)]) -> Result<(), Denied> {
    if try_acquire_all_uncontended(costs) {
        return Ok(());
    }
    check_costs(costs, AcquireMode::Try, |_| true)?;
    // This can still fail, if another thread has acquired the tokens since the check.
    debit_costs(costs, |limiter, tokens| limiter.lock().debit_or_deny(tokens))
}

/// Waits until every limiter has the tokens for its cost, and then acquires them all.
///
/// The limiters may share ancestors, or be the same limiter. While the call waits for one limiter, it debits nothing
/// from the others, and it retains its position in every queue in which it has waited. If busy limiters never have
/// their tokens at the same time, some tokens are held for the call, which costs up to 3% of those limiters' rates.
///
/// # Errors
///
/// If a cost exceeds its limiter's burst, or the sum of the costs under a shared ancestor exceeds that ancestor's. A
/// burst that only a controller or a lease has lowered is no error, and the call waits for its tokens to accrue.
///
/// # Cancel safety
///
/// A dropped call acquires nothing, and loses its queue positions.
///
/// # Panics
///
/// If it has to wait outside a Tokio runtime, or in one with no time driver.
pub async fn acquire_all(costs: &[(&Limiter, u64)]) -> Result<(), Denied> {
    let mut steps = None;
    tokio::task::coop::cooperative(poll_fn(|cx| {
        if steps.is_none() && try_acquire_all_uncontended(costs) {
            return Poll::Ready(Ok(()));
        }
        poll_steps(costs, &mut steps, cx)
    }))
    .await
}

/// Waits up to `max_wait` until every limiter has the tokens for its cost, and then acquires them all.
///
/// # Errors
///
/// As for [`acquire_all`] and [`Limiter::acquire_within`].
///
/// # Cancel safety
///
/// As for [`acquire_all`].
///
/// # Panics
///
/// Outside a Tokio runtime, or in one with no time driver.
pub async fn acquire_all_within(costs: &[(&Limiter, u64)], max_wait: Duration) -> Result<(), Denied> {
    let exceeds_max_wait = |denied: Denied| denied.retry_after().is_none_or(|wait| wait > max_wait);
    yield_if_denied(check_costs(costs, AcquireMode::Wait, exceeds_max_wait)).await?;
    match tokio::time::timeout(max_wait, acquire_all(costs)).await {
        Ok(result) => result,
        Err(_) => check_costs(costs, AcquireMode::Wait, |_| true),
    }
}

/// Like [`acquire_all`], but returns a [`Grant`] for each cost, in the same order, to settle with the actual cost.
///
/// # Errors
///
/// As for [`acquire_all`].
///
/// # Cancel safety
///
/// As for [`acquire_all`].
///
/// # Panics
///
/// As for [`acquire_all`].
///
/// ```
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use tokio_shaper::{Limiter, reserve_all};
///
/// let requests = Limiter::new("60/min".parse()?);
/// let words = Limiter::new("6000/min".parse()?);
/// let mut grants = reserve_all(&[(&requests, 1), (&words, 1_000)]).await?;
/// grants.remove(1).settle(250);
/// assert_eq!((requests.available(), words.available()), (59, 5_750));
/// # Ok(()) }
/// ```
pub async fn reserve_all(costs: &[(&Limiter, u64)]) -> Result<Vec<Grant>, Denied> {
    let mut steps = None;
    tokio::task::coop::cooperative(poll_fn(|cx| {
        if steps.is_none() {
            if let Some(grants) = try_reserve_all_uncontended(costs) {
                return Poll::Ready(Ok(grants));
            }
        }
        ready!(poll_steps(costs, &mut steps, cx))?;
        let completed_steps = steps.take().unwrap_or_default();
        Poll::Ready(Ok(open_grants(costs, &completed_steps)))
    }))
    .await
}

/// A limiter and the tokens to acquire from it.
type Cost<'a> = (&'a Limiter, u64);

/// Debits each nonzero cost with `try_debit`. At the first error, refunds the earlier debits.
#[inline(always)]
fn debit_costs<E>(
    costs: &[Cost<'_>],
    try_debit: impl Fn(&Limiter, u64) -> Result<Debit, E>,
) -> Result<(), E> {
    debit_all_or_none(
        costs.iter().filter(|&&(_, tokens)| tokens > 0),
        |&(limiter, tokens)| try_debit(limiter, tokens).map(|debit| Some((limiter, debit))),
        |(limiter, debit)| Requester::new(limiter).settle(debit, 0),
    )
}

#[inline(always)]
fn try_debit_lock_free(limiter: &Limiter, tokens: u64) -> Option<Debit> {
    Requester::new(limiter).try_acquire_lock_free(TokenRequest::exactly(tokens))
}

/// Debits `tokens` if they are within the burst, are available, and no waiter is ahead.
fn try_debit_locked(limiter: &Limiter, tokens: u64, settle_mode: SettleMode<'_>) -> Option<Debit> {
    let mut guard = limiter.lock();
    if tokens > guard.scheduler_for_query().max_immediate_tokens(limiter.node()) {
        return None;
    }
    let debit = guard.try_debit(TokenRequest::exactly(tokens))?;
    settle_mode.open_grant_if_delayed(&mut guard, debit);
    Some(debit)
}

/// The fast path of [`try_acquire_all`] and [`acquire_all`]: acquires `costs` if none has to wait. A failure is not counted as a denial.
fn try_acquire_all_uncontended(costs: &[Cost<'_>]) -> bool {
    let try_debit = |limiter: &Limiter, tokens| match try_debit_lock_free(limiter, tokens) {
        Some(debit) => Ok(debit),
        None => try_debit_locked(limiter, tokens, SettleMode::SamePoll).ok_or(()),
    };
    debit_costs(costs, try_debit).is_ok()
}

/// The fast path of [`reserve_all`]: reserves `costs` if none has to wait. A failure is not counted as a denial.
fn try_reserve_all_uncontended(costs: &[Cost<'_>]) -> Option<Vec<Grant>> {
    let mut grants = create_empty_grants(costs);
    let result = debit_all_or_none(
        grants.iter_mut().zip(costs).filter(|&(_, &(_, tokens))| tokens > 0),
        |(grant, &(limiter, tokens))| match try_debit_locked(
            limiter,
            tokens,
            SettleMode::Delayed(&mut grant.slot),
        ) {
            Some(_) => Ok(Some(&mut grant.slot)),
            None => Err(()),
        },
        |slot| slot.settle(0),
    );
    result.is_ok().then_some(grants)
}

fn create_empty_grants(costs: &[Cost<'_>]) -> Vec<Grant> {
    Vec::from_iter(costs.iter().map(|&(limiter, _)| Grant { slot: GrantSlot::new(limiter.clone()) }))
}

/// A handle on one [`PathSegment`] of a multi-acquire.
struct SegmentRef(Limiter);

impl Borrow<Limiter> for SegmentRef {
    fn borrow(&self) -> &Limiter {
        &self.0
    }
}

impl LimiterRef for SegmentRef {
    const WAITER_KIND: WaiterKind = WaiterKind::MultiAcquire;
}

type SegmentStep = AcquireStep<Requester<SegmentRef>>;

/// Polls the steps for `costs`, which the first call stores in `steps`.
fn poll_steps(
    costs: &[Cost<'_>],
    steps: &mut Option<Vec<SegmentStep>>,
    cx: &mut Context<'_>,
) -> Poll<Result<(), Denied>> {
    // Checked on every poll, because a burst may have shrunk since the previous one.
    check_costs(costs, AcquireMode::Wait, |denied| denied.kind() == DeniedKind::TooLarge)?;
    let steps = steps.get_or_insert_with(|| plan_steps(costs));
    poll_acquire_all::<SegmentRef>(steps, cx).map(Ok)
}

/// Returns one step for each path segment of `costs`, with the steps of each tree adjacent.
///
/// The tree with the longest wait is first, so that tokens are held only during the shorter waits.
fn plan_steps(costs: &[Cost<'_>]) -> Vec<SegmentStep> {
    let mut trees =
        Vec::from_iter(group_by_tree(costs).chunk_by(are_costs_in_same_tree).map(split_tree_costs));
    trees
        .sort_by_key(|segments| Reverse(segments.iter().map(|(_, segment)| segment.max_wait_duration).max()));
    // Built from last to first, because each step needs the total wait of those after it.
    let mut steps = Vec::new();
    let mut later_steps_delay: Nanos = 0;
    for (limiter, segment) in trees.into_iter().flatten().rev() {
        let mut step =
            AcquireStep::new(Requester::new(SegmentRef(limiter)), TokenRequest::exactly(segment.cost));
        step.later_steps_delay = later_steps_delay;
        steps.push(step);
        later_steps_delay = later_steps_delay.saturating_add(segment.max_wait_duration);
    }
    steps.reverse();
    steps
}

/// Splits `tree_costs`, which are nonzero and in one tree, into disjoint path segments, each with a handle.
fn split_tree_costs(tree_costs: &[Cost<'_>]) -> Vec<(Limiter, PathSegment)> {
    let (tree, _) = tree_costs[0];
    let node_costs = Vec::from_iter(tree_costs.iter().map(|&(limiter, tokens)| (limiter.node(), tokens)));
    let segments = tree.lock().split_into_segments(&node_costs);
    Vec::from_iter(segments.into_iter().map(|segment| (tree.create_handle(segment.node), segment)))
}

/// Converts the debits that `steps` made in the current poll into one grant for each of `costs`.
fn open_grants(costs: &[Cost<'_>], steps: &[SegmentStep]) -> Vec<Grant> {
    let mut grants = create_empty_grants(costs);
    for tree_steps in
        steps.chunk_by(|left, right| is_same_tree(left.requester.limiter(), right.requester.limiter()))
    {
        let tree = tree_steps[0].requester.limiter();
        let mut guard = tree.lock();
        // A grant has one timestamp for its whole path, so all the tree's segments are debited again at one time.
        let mut scheduler = guard.scheduler_mut();
        for AcquireStep { requester, debit, .. } in tree_steps {
            scheduler.settle_at_current_time(
                requester.limiter().node(),
                &WaiterHandle::NONE,
                *debit,
                debit.tokens,
            );
        }
        let now = scheduler.now();
        for (grant, &(limiter, tokens)) in grants.iter_mut().zip(costs) {
            if tokens > 0 && is_same_tree(limiter, tree) {
                grant.slot.open(&mut guard, Debit::immediate(tokens, now));
            }
        }
    }
    grants
}

fn is_same_tree(left: &Limiter, right: &Limiter) -> bool {
    Arc::ptr_eq(&left.shared, &right.shared)
}

fn are_costs_in_same_tree(&(left, _): &Cost<'_>, &(right, _): &Cost<'_>) -> bool {
    is_same_tree(left, right)
}

/// The sort key of a cost in [`group_by_tree`]. Both fields are indices into the caller's costs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct CostOrder {
    first_index_in_tree: usize,
    index: usize,
}

/// Returns the nonzero costs, with those of each tree adjacent.
///
/// The trees are in order of first occurrence. An order by address would differ between runs.
fn group_by_tree<'a>(costs: &[Cost<'a>]) -> SmallVec<[Cost<'a>; 4]> {
    if costs.len() <= 2 && costs.iter().all(|&(_, tokens)| tokens > 0) {
        return SmallVec::from_slice(costs);
    }
    let mut order = SmallVec::<[CostOrder; 4]>::new();
    for (index, &(_, tokens)) in costs.iter().enumerate() {
        if tokens > 0 {
            order.push(CostOrder { first_index_in_tree: 0, index });
        }
    }
    let tree_address = |entry: &CostOrder| Arc::as_ptr(&costs[entry.index].0.shared);
    order.sort_unstable_by_key(|entry| (tree_address(entry), entry.index));
    for tree_entries in order.chunk_by_mut(|left, right| tree_address(left) == tree_address(right)) {
        let first_index = tree_entries[0].index;
        for entry in tree_entries {
            entry.first_index_in_tree = first_index;
        }
    }
    order.sort_unstable();
    order.into_iter().map(|entry| costs[entry.index]).collect()
}

struct DeniedCost<'a> {
    limiter: &'a Limiter,
    tokens: u64,
    denied: Denied,
}

/// Finds the denial with the longest retry time among `costs`. If `should_deny` accepts it, counts it on its limiter
/// and returns it.
fn check_costs(
    costs: &[Cost<'_>],
    mode: AcquireMode,
    should_deny: impl Fn(Denied) -> bool,
) -> Result<(), Denied> {
    let mut longest: Option<DeniedCost<'_>> = None;
    for tree_costs in group_by_tree(costs).chunk_by(are_costs_in_same_tree) {
        let (tree, _) = tree_costs[0];
        let mut guard = tree.lock();
        let node_costs = tree_costs.iter().map(|&(limiter, tokens)| (limiter.node(), tokens));
        let total_costs =
            (tree_costs.len() > 1).then(|| guard.scheduler_for_query().sum_node_costs(node_costs));
        for &(limiter, tokens) in tree_costs {
            let cost_at = |node| total_costs.as_ref().map_or(tokens, |total_costs| total_costs.cost(node));
            let Some(denied) = guard.find_denial(limiter.node(), cost_at, mode) else {
                continue;
            };
            if longest.as_ref().is_none_or(|previous| denied.is_more_restrictive_than(previous.denied)) {
                longest = Some(DeniedCost { limiter, tokens, denied });
            }
        }
    }
    match longest {
        Some(DeniedCost { limiter, tokens, denied }) if should_deny(denied) => {
            Err(limiter.lock().record_denial(tokens, denied))
        }
        _ => Ok(()),
    }
}
