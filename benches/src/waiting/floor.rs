//! Lower bounds on the CPU cost of waiting.
//!
//! These limiters read the clock and take one lock per call, and wake as often as ours should. They have no offer
//! expiry, cancellation, priorities or statistics, so they are not usable designs.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::io::AsyncWrite;

const NANOS_PER_MILLI: u64 = 1_000_000;

/// The burst and the slack of `Policy::bandwidth`, as a duration.
const BUCKET_DEPTH_NANOS: u64 = 110 * NANOS_PER_MILLI;

/// The number of one-millisecond slots in a [`WakerWheel`], which exceeds the longest sleep.
const WHEEL_SLOT_COUNT: u64 = 256;

/// Returns the nanoseconds since [`BUCKET_DEPTH_NANOS`] before the first call.
fn read_nanos() -> u64 {
    static START: LazyLock<quanta::Instant> = LazyLock::new(quanta::Instant::now);
    BUCKET_DEPTH_NANOS + START.elapsed().as_nanos() as u64
}

/// Spawns a task that wakes the wakers that `collect` appends, once per `period`.
fn spawn_waking_task(period: Duration, mut collect: impl FnMut(&mut Vec<Waker>) + Send + 'static) {
    tokio::spawn(async move {
        let mut interval = tokio::time::interval(period);
        let mut wakers = Vec::new();
        loop {
            interval.tick().await;
            collect(&mut wakers);
            wakers.drain(..).for_each(Waker::wake);
        }
    });
}

pub trait FloorLimiter: Unpin {
    /// Returns between 1 and `max_tokens` tokens.
    fn poll_tokens(&mut self, cx: &mut Context<'_>, max_tokens: u64) -> Poll<u64>;
}

/// A timer with one list of wakers per millisecond.
pub struct WakerWheel {
    slots: Vec<Vec<Waker>>,
    /// The first millisecond whose slot has not been woken.
    next_millis: u64,
}

impl WakerWheel {
    /// Creates a wheel whose task runs every `period_millis`.
    pub fn spawn(period_millis: u64) -> Arc<Mutex<Self>> {
        let slots = vec![Vec::new(); WHEEL_SLOT_COUNT as usize];
        let wheel = Arc::new(Mutex::new(Self { slots, next_millis: read_nanos() / NANOS_PER_MILLI }));
        let task_wheel = Arc::clone(&wheel);
        spawn_waking_task(Duration::from_millis(period_millis), move |wakers| {
            let wheel = &mut *task_wheel.lock().unwrap();
            let now_millis = read_nanos() / NANOS_PER_MILLI;
            while wheel.next_millis <= now_millis {
                wakers.append(&mut wheel.slots[(wheel.next_millis % WHEEL_SLOT_COUNT) as usize]);
                wheel.next_millis += 1;
            }
        });
        wheel
    }

    fn insert(&mut self, deadline_nanos: u64, waker: Waker) {
        let millis = deadline_nanos.div_ceil(NANOS_PER_MILLI).max(self.next_millis);
        self.slots[(millis % WHEEL_SLOT_COUNT) as usize].push(waker);
    }
}

/// A bucket with one waiter, optionally under a parent that always has tokens.
pub struct SoleWaiterBucket {
    state: Arc<Mutex<BucketState>>,
    nanos_per_token: u64,
    /// The balance that a sleep waits for: 50 ms of the rate, and at least 1.
    wake_tokens: u64,
    /// The time at which the parent's balance is zero, at one nanosecond per token.
    parent_empty_at: Option<Arc<AtomicU64>>,
    wheel: Arc<Mutex<WakerWheel>>,
}

struct BucketState {
    /// The time at which the balance is zero.
    empty_at: u64,
    /// Gives the allocation the size of a real limiter.
    _padding: [u8; 400],
}

impl SoleWaiterBucket {
    pub fn new(rate: u64, parent_empty_at: Option<Arc<AtomicU64>>, wheel: &Arc<Mutex<WakerWheel>>) -> Self {
        Self {
            state: Arc::new(Mutex::new(BucketState { empty_at: 0, _padding: [0; 400] })),
            nanos_per_token: 1_000 * NANOS_PER_MILLI / rate,
            wake_tokens: (rate / 20).max(1),
            parent_empty_at,
            wheel: Arc::clone(wheel),
        }
    }
}

impl FloorLimiter for SoleWaiterBucket {
    fn poll_tokens(&mut self, cx: &mut Context<'_>, max_tokens: u64) -> Poll<u64> {
        let now = read_nanos();
        let min_empty_at = now - BUCKET_DEPTH_NANOS;
        let mut state = self.state.lock().unwrap();
        let empty_at = state.empty_at.max(min_empty_at);
        let tokens = max_tokens.min(now.saturating_sub(empty_at) / self.nanos_per_token);
        if tokens < max_tokens.min(self.wake_tokens.div_ceil(2)) {
            drop(state);
            let deadline = empty_at + self.wake_tokens * self.nanos_per_token;
            self.wheel.lock().unwrap().insert(deadline, cx.waker().clone());
            return Poll::Pending;
        }
        state.empty_at = empty_at + tokens * self.nanos_per_token;
        if let Some(parent) = &self.parent_empty_at {
            _ = parent.fetch_update(Relaxed, Relaxed, |empty_at| Some(empty_at.max(min_empty_at) + tokens));
        }
        Poll::Ready(tokens)
    }
}

/// A saturated limiter that serves its flows in a round robin.
#[derive(Default)]
pub struct RoundRobin {
    wakers: VecDeque<Waker>,
    /// The number of flows that have been dequeued. A flow is served once this exceeds its queue index.
    dequeued_count: u64,
    last_debit_nanos: u64,
}

impl RoundRobin {
    /// Creates a limiter that serves `flows_per_second` flows, in one batch per 4 ms.
    pub fn spawn(flows_per_second: u64) -> Arc<Mutex<Self>> {
        let limiter = Arc::new(Mutex::new(Self::default()));
        let task_limiter = Arc::clone(&limiter);
        spawn_waking_task(Duration::from_millis(4), move |wakers| {
            let limiter = &mut *task_limiter.lock().unwrap();
            let flow_count = limiter.wakers.len().min(flows_per_second as usize / 250);
            wakers.extend(limiter.wakers.drain(..flow_count));
            limiter.dequeued_count += flow_count as u64;
        });
        limiter
    }
}

/// A flow that spends `quantum` tokens over consecutive calls each time that it is served.
pub struct RoundRobinFlow {
    limiter: Arc<Mutex<RoundRobin>>,
    quantum: u64,
    remaining_tokens: u64,
    /// `Some` while it waits.
    queue_index: Option<u64>,
}

impl RoundRobinFlow {
    pub fn new(limiter: &Arc<Mutex<RoundRobin>>, quantum: u64) -> Self {
        Self { limiter: Arc::clone(limiter), quantum, remaining_tokens: 0, queue_index: None }
    }
}

impl FloorLimiter for RoundRobinFlow {
    fn poll_tokens(&mut self, cx: &mut Context<'_>, max_tokens: u64) -> Poll<u64> {
        let now = read_nanos();
        let mut limiter = self.limiter.lock().unwrap();
        match self.queue_index {
            Some(index) if index >= limiter.dequeued_count => return Poll::Pending,
            Some(_) => {
                self.queue_index = None;
                self.remaining_tokens = self.quantum;
            }
            None if self.remaining_tokens == 0 => {
                self.queue_index = Some(limiter.dequeued_count + limiter.wakers.len() as u64);
                limiter.wakers.push_back(cx.waker().clone());
                return Poll::Pending;
            }
            None => {}
        }
        let tokens = self.remaining_tokens.min(max_tokens);
        self.remaining_tokens -= tokens;
        limiter.last_debit_nanos = now;
        Poll::Ready(tokens)
    }
}

/// Discards as many bytes as its limiter allows.
pub struct FloorWriter<L>(pub L);

impl<L: FloorLimiter> AsyncWrite for FloorWriter<L> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.get_mut().0.poll_tokens(cx, buf.len() as u64).map(|tokens| Ok(tokens as usize))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
