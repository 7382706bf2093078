//! Waiting for tokens on a parked thread, with no runtime.

use std::borrow::Borrow;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use super::grant_slot::SettleMode;
use super::handle::Limiter;
use super::requester::{LimiterRef, Requester};
use super::sys::thread::{self, Thread};
use super::sys::{Fired, Timer};
use crate::denied::Denied;
use crate::scheduler::{TokenRequest, WaiterKind};
use crate::time::{NEVER, Nanos, to_nanos};

/// Marks a caller that waits in [`Limiter::park_until`], and so does not register a runtime's timer.
#[derive(Debug)]
pub(crate) struct BlockingRef<L>(L);

impl<L: LimiterRef> Borrow<Limiter> for BlockingRef<L> {
    #[inline(always)]
    fn borrow(&self) -> &Limiter {
        self.0.borrow()
    }
}

impl<L: LimiterRef> LimiterRef for BlockingRef<L> {
    const WAITER_KIND: WaiterKind = L::WAITER_KIND;
    const HAS_RUNTIME: bool = false;
}

impl From<Limiter> for BlockingRef<Limiter> {
    fn from(limiter: Limiter) -> Self {
        Self(limiter)
    }
}

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Limiter {
    /// Blocks the thread until `tokens` are available, and acquires them.
    ///
    /// It shares the balance and the wait queue with [`acquire`](Self::acquire), and needs no runtime. Do not call it
    /// from async code, where it would stall the thread's other tasks. For blocking files and sockets, use
    /// [`blocking::Throttled`](crate::blocking::Throttled).
    ///
    /// # Panics
    ///
    /// If it has to wait under a paused clock, because the thread parks in real time.
    ///
    /// ```
    /// use tokio_shaper::{Limiter, Policy, Rate};
    ///
    /// let start = std::time::Instant::now();
    /// let limiter = Limiter::new(Policy::leaky_bucket(Rate::per_second(100)));
    /// for _ in 0..3 {
    ///     limiter.blocking_acquire(1);
    /// }
    /// assert!(start.elapsed().as_millis() >= 19);
    /// ```
    pub fn blocking_acquire(&self, tokens: u64) {
        let mut requester = Requester::new(BlockingRef(self));
        let request = TokenRequest::exactly(tokens);
        if tokens > 0 && requester.try_acquire(request, SettleMode::SamePoll).is_none() {
            self.park_until(&[], NEVER, |cx| requester.poll_acquire(cx, request));
        }
    }

    /// Like [`blocking_acquire`](Self::blocking_acquire), but blocks the thread for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// As for [`acquire_within`](Self::acquire_within).
    ///
    /// # Panics
    ///
    /// As for [`blocking_acquire`](Self::blocking_acquire).
    pub fn blocking_acquire_within(&self, tokens: u64, max_wait: Duration) -> Result<(), Denied> {
        let mut requester = Requester::new(BlockingRef(self));
        let request = TokenRequest::exactly(tokens);
        if tokens == 0 || requester.try_acquire(request, SettleMode::SamePoll).is_some() {
            return Ok(());
        }
        self.check_max_wait(tokens, max_wait)?;
        let deadline = self.shared.clock.now().saturating_add(to_nanos(max_wait));
        let debit = self.park_until(&[], deadline, |cx| requester.poll_acquire(cx, request));
        // Leave the queue first, so that the retry time does not include this request.
        drop(requester);
        match debit {
            Some(_) => Ok(()),
            None => Err(self.record_timeout(tokens)),
        }
    }

    /// Calls `poll` until it is ready, parking the thread between calls. Returns `None` once `deadline` has passed.
    ///
    /// `poll` may wait only for this limiter and `other_limiters`, through a [`BlockingRef`]. The thread's timer is registered
    /// only while the thread is parked, so `poll` may block without delaying other waiters.
    #[inline(never)]
    pub(crate) fn park_until<T>(
        &self,
        other_limiters: &[Self],
        deadline: Nanos,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Option<T> {
        let clock = &self.shared.clock;
        let mut expired_entries = Vec::new();
        let waker = Waker::from(Arc::new(Unparker(thread::current())));
        let timer = Arc::new(Timer::new(None, clock.clone()));
        loop {
            match poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(output) => return Some(output),
                Poll::Pending if clock.now() >= deadline => return None,
                Poll::Pending => {}
            }
            let _timer_guard = ThreadTimerGuard::new(self, &timer);
            let _other_guards =
                Vec::from_iter(other_limiters.iter().map(|limiter| ThreadTimerGuard::new(limiter, &timer)));
            if timer.fire_expired(&mut expired_entries) == Fired::Nothing {
                match timer.begin_sleep(waker.clone()).earliest().min(deadline) {
                    NEVER => thread::park(),
                    wake_at => clock.park_timeout(wake_at.saturating_sub(clock.now())),
                }
                timer.fire_expired(&mut expired_entries);
            }
        }
    }
}

/// Keeps a thread's timer registered with a limiter's tree until it is dropped.
struct ThreadTimerGuard<'a> {
    limiter: &'a Limiter,
    timer: &'a Timer,
}

impl<'a> ThreadTimerGuard<'a> {
    fn new(limiter: &'a Limiter, timer: &'a Arc<Timer>) -> Self {
        let mut guard = limiter.lock();
        if !guard.has_timer(|registered| std::ptr::eq(registered, &**timer)) {
            guard.add_timer(Arc::clone(timer));
        }
        Self { limiter, timer }
    }
}

impl Drop for ThreadTimerGuard<'_> {
    fn drop(&mut self) {
        self.limiter.lock().retain_timers(|registered| !std::ptr::eq(registered, self.timer));
    }
}
