//! `Speedometer`: measurement of the rate at which a limiter grants tokens.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::limiter::Limiter;
use crate::sys::lock;
use crate::time::{Nanos, TICK, to_nanos};

/// The token count is interpolated linearly between samples.
const SAMPLES_PER_WINDOW: u64 = 20;

/// Measures the rate of a limiter over a trailing window. Clones share the same samples.
///
/// Created by [`Limiter::speedometer`].
#[derive(Clone, Debug)]
#[doc(alias = "RateEstimator")]
pub struct Speedometer(Arc<RateSamples>);

#[derive(Debug)]
struct RateSamples {
    limiter: Limiter,
    window_duration: Nanos,
    /// In chronological order, starting with the last sample at or before the start of the window.
    samples: Mutex<VecDeque<RateSample>>,
}

#[derive(Clone, Copy, Debug)]
struct RateSample {
    sampled_at: Nanos,
    /// The limiter's cumulative count, which wraps on overflow.
    settled_tokens: u64,
}

impl Limiter {
    /// Starts measuring the rate over the trailing `window`, for example for a progress display.
    ///
    /// The rate includes the tokens of the limiter's children. To measure one of several transfers, give each its
    /// own [child](Self::child).
    ///
    /// Measuring adds no cost to an acquire. Until the speedometer is dropped, it samples the [stats](Self::stats)
    /// 20 times per `window`: in a task if it was created in a runtime, and otherwise on a thread.
    ///
    /// # Panics
    ///
    /// Panics if called in a runtime that has no time driver.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use std::time::Duration;
    /// use tokio_shaper::Limiter;
    ///
    /// let limiter = Limiter::new("100/s,leaky-bucket".parse().unwrap());
    /// let speed = limiter.speedometer(Duration::from_secs(1));
    /// for _ in 0..300 {
    ///     limiter.acquire(1).await;
    /// }
    /// assert!((speed.per_second() - 100.0).abs() < 2.0);
    /// # }
    /// ```
    pub fn speedometer(&self, window: Duration) -> Speedometer {
        let window_duration = to_nanos(window).max(TICK);
        let samples =
            Arc::new(RateSamples { limiter: self.clone(), window_duration, samples: Mutex::default() });
        samples.sample_rate();
        spawn_sampler(Arc::downgrade(&samples), Duration::from_nanos(samples.sample_interval()));
        Speedometer(samples)
    }
}

/// Takes a sample every `interval` until `samples` is dropped.
fn spawn_sampler(samples: Weak<RateSamples>, interval: Duration) {
    if tokio::runtime::Handle::try_current().is_ok() {
        // Created outside the task, so that a missing time driver panics in the caller.
        let mut sleep = tokio::time::sleep(interval);
        tokio::spawn(async move {
            loop {
                sleep.await;
                let Some(samples) = samples.upgrade() else { return };
                samples.sample_rate();
                sleep = tokio::time::sleep(interval);
            }
        });
    } else {
        // If the thread fails to start, only calls to `per_second` take samples.
        _ = std::thread::Builder::new().name("tokio-shaper".into()).spawn(move || {
            while let Some(samples) = samples.upgrade() {
                samples.sample_rate();
                // Do not keep the limiter alive during the sleep.
                drop(samples);
                std::thread::sleep(interval);
            }
        });
    }
}

impl Speedometer {
    /// Returns the mean tokens per second over the window, or since creation if that is shorter.
    pub fn per_second(&self) -> f64 {
        self.0.sample_rate()
    }
}

impl RateSamples {
    fn sample_interval(&self) -> Nanos {
        (self.window_duration / SAMPLES_PER_WINDOW).max(TICK)
    }

    /// Takes a sample, and returns the rate over the window in tokens per second.
    ///
    /// The sample is stored only if half an interval has elapsed since the last, which bounds the sample count.
    fn sample_rate(&self) -> f64 {
        // Reading the stats may wake a waiter, so it must precede the lock.
        let settled_tokens = self.limiter.stats().settled_tokens();
        let mut samples = lock(&self.samples);
        let last_sampled_at = samples.back().map(|sample| sample.sampled_at);
        let now = self.limiter.clock().now().max(last_sampled_at.unwrap_or(0));
        let current = RateSample { sampled_at: now, settled_tokens };
        if last_sampled_at.is_none_or(|sampled_at| now - sampled_at >= self.sample_interval() / 2) {
            samples.push_back(current);
        }

        let window_start = now.saturating_sub(self.window_duration).max(samples[0].sampled_at);
        while samples.get(1).is_some_and(|sample| sample.sampled_at <= window_start) {
            samples.pop_front();
        }
        if now == window_start {
            return 0.0;
        }
        // Interpolate between the two oldest samples to exclude the tokens before `window_start`.
        let first = samples[0];
        let second = samples.get(1).copied().unwrap_or(current);
        let tokens_before_window = second.tokens_since(first) * (window_start - first.sampled_at) as f64
            / (second.sampled_at - first.sampled_at).max(1) as f64;
        let tokens_in_window = (current.tokens_since(first) - tokens_before_window).max(0.0);
        tokens_in_window * 1e9 / (now - window_start) as f64
    }
}

impl RateSample {
    /// Returns the signed difference between the counts, allowing for wraparound.
    fn tokens_since(self, earlier: Self) -> f64 {
        self.settled_tokens.wrapping_sub(earlier.settled_tokens) as i64 as f64
    }
}
