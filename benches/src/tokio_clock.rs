//! The fastest configuration of async-speed-limit.

use std::pin::Pin;
use std::time::{Duration, Instant};

use tokio::time::{Sleep, sleep};

/// A clock that makes async-speed-limit sleep on Tokio's timer instead of its own timer thread.
#[derive(Clone, Default)]
pub struct TokioClock;

impl TokioClock {
    /// Creates a limiter of `rate` bytes per second whose refill period, 50 ms, is our wake interval.
    pub fn create_tuned_limiter(rate: f64) -> async_speed_limit::Limiter<Self> {
        async_speed_limit::Limiter::builder(rate).refill(Duration::from_millis(50)).build()
    }
}

impl async_speed_limit::clock::Clock for TokioClock {
    type Instant = Instant;
    type Delay = Pin<Box<Sleep>>;

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn sleep(&self, duration: Duration) -> Self::Delay {
        Box::pin(sleep(duration))
    }
}
