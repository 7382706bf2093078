//! A link's clock and lock, and waiting on that clock.

use std::io;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Sleep;

use super::direction::Direction;
use super::io_attempt::IoAttempt;
use super::state::LinkState;
use super::transmitter::Transmitter;
use crate::sys::{Clock, lock};
use crate::time::{NEVER, Nanos};

#[derive(Debug)]
pub(super) struct LinkShared {
    clock: Clock,
    state: Mutex<LinkState>,
    /// Wakes the tasks in [`wait_until`](Self::wait_until).
    reconfigured: Notify,
}

/// The timer of one pending operation. It holds no memory while no operation is pending.
#[derive(Debug, Default)]
pub(super) struct RetryTimer {
    /// The time on the link's clock at which `sleep` completes.
    deadline: Nanos,
    sleep: Option<Pin<Box<Sleep>>>,
}

impl LinkShared {
    pub(super) fn new() -> Self {
        Self { clock: Clock::new(), state: Mutex::new(LinkState::new()), reconfigured: Notify::new() }
    }

    /// Runs `operation` under the lock, at the current time. Tasks are woken after the unlock.
    pub(super) fn with_state<R>(&self, operation: impl FnOnce(&mut LinkState) -> R) -> R {
        self.with_state_lazily(|_| true, operation)
    }

    /// As [`with_state`](Self::with_state), but reads the clock only if `needs_time` returns `true`. A pausable clock
    /// costs as much as the rest of a read.
    fn with_state_lazily<R>(
        &self,
        needs_time: impl FnOnce(&LinkState) -> bool,
        operation: impl FnOnce(&mut LinkState) -> R,
    ) -> R {
        let mut state = lock(&self.state);
        if needs_time(&state) {
            state.advance_to(self.clock.now());
        }
        let result = operation(&mut state);
        let wakers = state.take_wakers();
        drop(state);
        drop(wakers);
        result
    }

    /// Runs `update` under the lock, and then wakes every waiting task, so that it recomputes its retry time.
    pub(super) fn reconfigure(&self, update: impl FnOnce(&mut LinkState)) {
        self.with_state(|state| {
            update(state);
            state.wake_tasks(|_, _| true);
        });
        self.reconfigured.notify_waiters();
    }

    /// Calls `try_io` until it is ready, and sleeps on `timer` until each retry time that it returns.
    ///
    /// `needs_time` may return `false` if `try_io` is ready, with the same result, whatever the time is.
    pub(super) fn poll_io<T>(
        &self,
        cx: &mut Context<'_>,
        timer: &mut RetryTimer,
        needs_time: impl Fn(&LinkState) -> bool,
        mut try_io: impl FnMut(&mut LinkState, &Waker) -> IoAttempt<T>,
    ) -> Poll<io::Result<T>> {
        let coop_budget = ready!(tokio::task::coop::poll_proceed(cx));
        loop {
            let (attempt, now) =
                self.with_state_lazily(&needs_time, |state| (try_io(state, cx.waker()), state.now()));
            let deadline = match attempt {
                IoAttempt::Ready(result) => {
                    timer.sleep = None;
                    coop_budget.made_progress();
                    return Poll::Ready(result.map_err(io::Error::from));
                }
                IoAttempt::RetryAt(deadline) => deadline,
            };
            if timer.deadline != deadline {
                *timer = RetryTimer { deadline, sleep: None };
            }
            if deadline == NEVER {
                return Poll::Pending;
            }
            let sleep = timer.sleep.get_or_insert_with(|| {
                Box::pin(tokio::time::sleep(Duration::from_nanos(deadline.saturating_sub(now))))
            });
            ready!(sleep.as_mut().poll(cx));
            timer.sleep = None;
        }
    }

    /// Waits until the local time of `direction` reaches the result of `compute_deadline`, which is called once.
    pub(super) async fn wait_until(
        &self,
        direction: Direction,
        compute_deadline: impl Fn(&Transmitter) -> Nanos,
    ) {
        let mut local_deadline = None;
        loop {
            let reconfigured = self.reconfigured.notified();
            let (deadline, now) = self.with_state(|state| {
                let transmitter = &state.transmitters[direction];
                let local_deadline = *local_deadline.get_or_insert_with(|| compute_deadline(transmitter));
                (transmitter.clock.check_deadline(local_deadline), state.now())
            });
            match deadline {
                None => return,
                Some(NEVER) => reconfigured.await,
                Some(deadline) => {
                    if tokio::time::timeout(Duration::from_nanos(deadline.saturating_sub(now)), reconfigured)
                        .await
                        .is_err()
                    {
                        return;
                    }
                }
            }
        }
    }
}
