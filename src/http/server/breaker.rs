//! The state machine of the circuit breaker, which opens under sustained overload. It reads no clock.

use std::time::Duration;

use tokio::time::Instant;

#[derive(Clone, Copy, Debug)]
pub(super) struct BreakerSettings {
    /// How long the breaker must be saturated before it opens.
    pub(super) trip_delay: Duration,
    /// How long the breaker stays open before a request probes the limit again.
    pub(super) cooldown: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Breaker {
    #[default]
    Closed,
    /// Requests are finding the limit exhausted, but have not yet done so for `trip_delay`.
    Saturated {
        started_at: Instant,
        /// When a request last found the limit exhausted.
        last_exhausted_at: Instant,
        /// The retry delay of that request.
        last_retry_delay: Duration,
    },
    /// Every request of the rule receives the fallback response.
    Open { opened_at: Instant },
}

impl Breaker {
    /// Updates the state for a request that arrives at `now`, and returns whether the breaker is open for it.
    ///
    /// `retry_delay` is how long the request would have to wait for tokens, or `None` if it would not wait.
    pub(super) fn record_request(
        &mut self,
        settings: BreakerSettings,
        now: Instant,
        retry_delay: Option<Duration>,
    ) -> bool {
        if matches!(*self, Self::Open { opened_at } if now - opened_at < settings.cooldown) {
            return true;
        }
        // Some requests are admitted even during an overload, so an admission does not end the saturation. It ends
        // when no request has found the limit exhausted for the last retry delay plus a quarter of `trip_delay`.
        let has_recovered = |last_exhausted_at: Instant, last_retry_delay: Duration| {
            now - last_exhausted_at > last_retry_delay.saturating_add(settings.trip_delay / 4)
        };
        *self = match (*self, retry_delay) {
            (Self::Open { .. }, Some(_)) => Self::Open { opened_at: now },
            (Self::Saturated { started_at, last_exhausted_at, last_retry_delay }, Some(retry_delay))
                if !has_recovered(last_exhausted_at, last_retry_delay) =>
            {
                if now - started_at >= settings.trip_delay {
                    Self::Open { opened_at: now }
                } else {
                    Self::Saturated { started_at, last_exhausted_at: now, last_retry_delay: retry_delay }
                }
            }
            (_, Some(retry_delay)) => Self::Saturated {
                started_at: now,
                last_exhausted_at: now,
                last_retry_delay: retry_delay.min(settings.trip_delay),
            },
            (saturated @ Self::Saturated { .. }, None) => saturated,
            (_, None) => Self::Closed,
        };
        matches!(self, Self::Open { .. })
    }
}
