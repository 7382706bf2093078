//! The three representations of a tree's waiters, and the creation and release of its dispatcher.
//!
//! ```text
//!          a request waits            any other use of the tree
//!  Empty ◀─────────────────▶ Inline ───────────────────────────▶ Dispatching
//!   ▲ │    the request ends                                        ▲ │
//!   │ └──────────── a request that cannot wait inline ─────────────┘ │
//!   └──────── no request is pending, after the idle timeout ─────────┘
//! ```

use super::dispatcher::Dispatcher;
use super::inline_waiter::InlineWaiter;
use crate::scheduler::ids::WaiterId;
use crate::scheduler::tree::Tree;
use crate::time::{NEVER, Nanos, TICK};

/// How long a contended dispatcher is retained after its last request, so that callers that alternate keep
/// their virtual times.
const DISPATCHER_IDLE_TIMEOUT: Nanos = 10 * TICK;

/// `W` is the waker type.
#[derive(Debug)]
pub(crate) enum WaitState<W> {
    Empty,
    Inline(InlineWaiter<W>),
    Dispatching(Box<Dispatcher<W>>),
}

impl<W> WaitState<W> {
    #[inline]
    pub(crate) fn dispatcher(&self) -> Option<&Dispatcher<W>> {
        if let Self::Dispatching(dispatcher) = self { Some(dispatcher) } else { None }
    }

    /// The dispatcher, if there is one. There must be no inline waiter.
    #[inline]
    pub(crate) fn dispatcher_mut(&mut self) -> Option<&mut Dispatcher<W>> {
        debug_assert!(!matches!(self, Self::Inline(_)), "the inline waiter must be promoted first");
        if let Self::Dispatching(dispatcher) = self { Some(dispatcher) } else { None }
    }

    /// The dispatcher, unless it has no contention. Detached waiters therefore add no cost to other callers.
    ///
    /// An anticipated flow is contention. Its task may only have yielded, and a new request could take the rest of a window.
    #[inline]
    pub(crate) fn active_dispatcher(&mut self, now: Nanos) -> Option<&mut Dispatcher<W>> {
        self.dispatcher_mut().filter(|dispatcher| !dispatcher.has_no_contention(now))
    }

    /// The dispatcher, which is created if the state is `Empty`. There must be no inline waiter.
    #[inline]
    pub(crate) fn get_or_create_dispatcher(&mut self) -> &mut Dispatcher<W> {
        if matches!(self, Self::Empty) {
            *self = Self::Dispatching(Box::new(Dispatcher::new()));
        }
        self.dispatcher_mut().expect("the inline waiter must be promoted first")
    }

    /// Moves the inline waiter into a new dispatcher. The state must be `Inline`.
    #[cold]
    pub(crate) fn create_dispatcher(&mut self, tree: &mut Tree, now: Nanos) {
        let Self::Inline(mut inline) = std::mem::replace(self, Self::Empty) else { return };
        let mut dispatcher = Box::new(Dispatcher::new());
        let id = dispatcher.add_waiter(tree, inline.node_id(), inline.kind, now);
        debug_assert_eq!(id, WaiterId::FIRST, "the inline waiter's handle contains `WaiterId::FIRST`");
        let accumulated_tokens = inline.accumulated_tokens(tree, now);
        let missed_wake_at = inline.find_missed_wake(tree, now);
        if missed_wake_at.is_some() {
            inline.end_wait(tree, missed_wake_at, now);
        }
        dispatcher.adopt_request(
            id,
            inline.request,
            inline.waker.take(),
            missed_wake_at.unwrap_or(inline.started_at),
        );
        if missed_wake_at.is_some() && accumulated_tokens.is_none() {
            // It stays `Detached`, as after an expired offer.
            dispatcher.waiters[id].record_missed_offer();
        } else {
            match accumulated_tokens {
                Some(tokens) => dispatcher.adopt_accumulation(tree, id, tokens, inline.started_at, now),
                None => dispatcher.enqueue_adopted_request(tree, id, now),
            }
            // The wait of an unresponsive waiter has already been recorded in the statistics.
            dispatcher.waiters[id].state_entered_at =
                if missed_wake_at.is_some() { now } else { inline.started_at };
            dispatcher.dispatch_due(tree, now);
        }
        *self = Self::Dispatching(dispatcher);
    }

    /// Releases a dispatcher that has no pending request, and returns `NEVER`. If its idle timeout has not
    /// elapsed, returns the end of that timeout instead.
    pub(crate) fn release_idle_dispatcher(&mut self, tree: &mut Tree, now: Nanos) -> Nanos {
        let Self::Dispatching(dispatcher) = self else { return NEVER };
        let idle_timeout = if dispatcher.was_contended { DISPATCHER_IDLE_TIMEOUT } else { 0 };
        let release_at = dispatcher.last_request_ended_at.saturating_add(idle_timeout);
        if now < release_at {
            return release_at;
        }
        for class in dispatcher.hierarchy.classes_mut() {
            debug_assert_eq!(class.state.active_waiter_count, 0);
            debug_assert_eq!(class.contender_count, 0);
            tree[class.node].class = None;
        }
        *self = Self::Empty;
        NEVER
    }
}
