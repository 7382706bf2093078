//! [`Follower`], which applies the limits that a server reports to the limiters of its client.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{HeaderMap, StatusCode};

use super::advice::{Advice, DEFAULT_RESET_DELAY, Remainder};
use super::response_history::{ResponseEffect, ResponseHistory};
use crate::limiter::{BalanceCheckpoint, Limiter};
use crate::sys::lock;
use crate::time::to_nanos;

const DEFAULT_MAX_PAUSE: Duration = Duration::from_secs(3_600);

/// How long a remaining quota applies if its reset delay is zero, which may have been rounded down.
const ZERO_RESET_DELAY: Duration = Duration::from_secs(1);

/// Synchronizes a client's limiters with the limits that one server reports. Clones share their state.
///
/// A follower pauses its limiters or lowers their balances, and never retries a request. The guide
/// [specifies the rules](crate::guide::apis#how-a-response-is-applied), and has an
/// [example](crate::guide::apis#requests-and-tokens). [`PaceLayer`](super::PaceLayer) includes a follower.
#[derive(Clone, Debug)]
#[doc(alias = "ServerLimitTracker")]
pub struct Follower {
    limits: FollowedLimits,
    settings: FollowerSettings,
}

/// The limiters to which one server's responses apply, and the history of those responses.
#[derive(Clone, Debug)]
pub(super) struct FollowedLimits {
    pub(super) request_limiter: Limiter,
    token_limiter: Option<Limiter>,
    history: Arc<Mutex<ResponseHistory>>,
}

/// The state of some [`FollowedLimits`] at the time a request was sent.
#[derive(Debug)]
pub(super) struct RequestRecord {
    sequence_number: u64,
    request_checkpoint: BalanceCheckpoint,
    token_checkpoint: Option<BalanceCheckpoint>,
}

#[derive(Clone)]
pub(super) struct FollowerSettings {
    pub(super) max_pause: Duration,
    pub(super) parse_response: Arc<ResponseParser>,
}

// `parse_response` runs before any state is modified, so a panic in it cannot break an invariant.
impl UnwindSafe for FollowerSettings {}
impl RefUnwindSafe for FollowerSettings {}

type ResponseParser = dyn Fn(StatusCode, &HeaderMap) -> Advice + Send + Sync;

/// A request in flight, as recorded by [`Follower::sent`]. Drop it if the request fails without a response.
#[derive(Debug)]
#[must_use = "call `answered` with the status and the headers of the response"]
pub struct Sent {
    follower: Follower,
    record: RequestRecord,
}

impl Follower {
    /// Creates a follower that applies the server's limit on requests to `request_limiter`.
    pub fn new(request_limiter: Limiter) -> Self {
        Self {
            limits: FollowedLimits::new(request_limiter, Arc::default()),
            settings: FollowerSettings::default(),
        }
    }

    /// Also applies the server's limit on tokens, such as those of a language model, to `token_limiter`.
    #[must_use]
    pub fn tokens(mut self, token_limiter: Limiter) -> Self {
        self.limits.token_limiter = Some(token_limiter);
        self
    }

    /// Sets the maximum time for which one response can pause a limiter or lower its balance. The default is one hour.
    #[must_use]
    pub fn max_pause(mut self, max_pause: Duration) -> Self {
        self.settings.max_pause = max_pause;
        self
    }

    /// Parses responses with `parse_response` instead of [`Advice::read`], to which it may delegate.
    #[must_use]
    #[doc(alias = "header_parser")]
    pub fn dialect(
        mut self,
        parse_response: impl Fn(StatusCode, &HeaderMap) -> Advice + Send + Sync + 'static,
    ) -> Self {
        self.settings.parse_response = Arc::new(parse_response);
        self
    }

    /// Records that a request is being sent. Call this after the request has acquired its tokens.
    pub fn sent(&self) -> Sent {
        let record = self.limits.record_request(self.limits.request_limiter.checkpoint_balance());
        Sent { follower: self.clone(), record }
    }
}

impl Sent {
    /// Parses the response, applies it to the follower's limiters, and returns what was parsed.
    ///
    /// Settle the request's grants before calling this.
    #[doc(alias = "record_response")]
    pub fn answered(self, status: StatusCode, headers: &HeaderMap) -> Advice {
        self.follower.limits.apply_response(&self.follower.settings, &self.record, status, headers)
    }
}

impl FollowedLimits {
    pub(super) fn new(request_limiter: Limiter, history: Arc<Mutex<ResponseHistory>>) -> Self {
        Self { request_limiter, token_limiter: None, history }
    }

    /// Records that a request is being sent. `request_checkpoint` is from after the request acquired its token.
    pub(super) fn record_request(&self, request_checkpoint: BalanceCheckpoint) -> RequestRecord {
        let token_checkpoint = self.token_limiter.as_ref().map(Limiter::checkpoint_balance);
        RequestRecord {
            sequence_number: lock(&self.history).record_request(),
            request_checkpoint,
            token_checkpoint,
        }
    }

    /// Parses the response to the request of `record`, and applies it to the limiters.
    pub(super) fn apply_response(
        &self,
        settings: &FollowerSettings,
        record: &RequestRecord,
        status: StatusCode,
        headers: &HeaderMap,
    ) -> Advice {
        let Self { request_limiter, token_limiter, history } = self;
        let advice = (settings.parse_response)(status, headers);
        let ResponseEffect { pause, is_latest_report } =
            lock(history).record_response(record.sequence_number, &advice, status);
        let max_pause = to_nanos(settings.max_pause);

        let apply_remainder = |limiter: &Limiter, checkpoint, remainder| match remainder {
            // The server's window may end before the limiter's, so pause instead of lowering the balance to zero.
            Some(Remainder { left: 0, .. }) if !pause.is_zero() => {
                limiter.pause_with_gradual_resume(to_nanos(pause), max_pause);
            }
            Some(Remainder { left, reset }) => {
                let reset_delay = match reset {
                    Some(Duration::ZERO) => ZERO_RESET_DELAY,
                    reset => reset.unwrap_or(DEFAULT_RESET_DELAY),
                };
                limiter.clamp_to_reported_balance(checkpoint, left, to_nanos(reset_delay).min(max_pause));
            }
            None => {}
        };
        if is_latest_report {
            if let (Some(token_limiter), Some(checkpoint)) = (token_limiter, record.token_checkpoint) {
                apply_remainder(token_limiter, checkpoint, advice.tokens);
            }
            apply_remainder(request_limiter, record.request_checkpoint, advice.requests);
        }
        if !pause.is_zero() {
            request_limiter.pause_with_gradual_resume(to_nanos(pause), max_pause);
            if let Some(token_limiter) = token_limiter {
                token_limiter.pause_for(pause.min(settings.max_pause));
            }
        }
        advice
    }
}

impl Default for FollowerSettings {
    fn default() -> Self {
        Self { max_pause: DEFAULT_MAX_PAUSE, parse_response: Arc::new(Advice::read) }
    }
}

impl fmt::Debug for FollowerSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FollowerSettings").field("max_pause", &self.max_pause).finish_non_exhaustive()
    }
}
