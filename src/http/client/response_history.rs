//! Per-server state that detects out-of-order responses and computes the pause after a denial.

use std::time::Duration;

use http::StatusCode;

use super::advice::Advice;

/// The pause after the first denial that specifies no delay. It doubles with each consecutive denial.
const INITIAL_BACKOFF: Duration = Duration::from_secs(1);

/// The maximum pause after a denial that specifies no delay.
const MAX_BACKOFF: Duration = Duration::from_secs(300);

/// The history of the requests to one server. Their sequence numbers start at 1, in the order in which they are sent.
#[derive(Debug, Default)]
pub(super) struct ResponseHistory {
    /// The sequence number of the latest request.
    last_sent: u64,
    /// The highest sequence number whose response reported a remaining quota.
    last_reported: u64,
    /// The number of consecutive denials.
    denial_count: u32,
    /// The value of `last_sent` at the latest denial. Requests up to it were already in flight, so their responses do
    /// not change `denial_count`.
    last_sent_at_denial: u64,
}

/// How one response must be applied to the limiters.
pub(super) struct ResponseEffect {
    /// The pause, before it is limited to `max_pause`. It is zero if there is none.
    pub(super) pause: Duration,
    /// Whether no response to a later request has reported a remaining quota.
    pub(super) is_latest_report: bool,
}

impl ResponseHistory {
    /// Whether the next denial would continue a series of denials.
    pub(super) fn is_backing_off(&self) -> bool {
        self.denial_count > 0
    }

    /// Records that a request is being sent, and returns its sequence number.
    pub(super) fn record_request(&mut self) -> u64 {
        self.last_sent += 1;
        self.last_sent
    }

    /// Records the response to the request `sequence_number`.
    pub(super) fn record_response(
        &mut self,
        sequence_number: u64,
        advice: &Advice,
        status: StatusCode,
    ) -> ResponseEffect {
        let is_latest_report = sequence_number > self.last_reported;
        let is_after_last_denial = sequence_number > self.last_sent_at_denial;
        let is_new_denial = is_after_last_denial && advice.is_refusal;

        if is_latest_report && (advice.requests.is_some() || advice.tokens.is_some()) {
            self.last_reported = sequence_number;
        }
        if is_new_denial {
            self.denial_count = self.denial_count.saturating_add(1);
            self.last_sent_at_denial = self.last_sent;
        } else if is_after_last_denial && !status.is_server_error() {
            self.denial_count = 0;
        }

        let reset_delay =
            if is_latest_report || advice.is_refusal { find_exhausted_reset(advice) } else { None };
        let pause = match advice.wait.or(reset_delay) {
            // A delay of zero is accepted only once in a series of denials, since a repeated one is evidently wrong.
            Some(delay) if !delay.is_zero() || self.denial_count <= 1 => delay,
            _ if is_new_denial => {
                INITIAL_BACKOFF.saturating_mul(2_u32.saturating_pow(self.denial_count - 1)).min(MAX_BACKOFF)
            }
            _ => Duration::ZERO,
        };
        ResponseEffect { pause, is_latest_report }
    }
}

/// Returns the longest nonzero reset delay among the limits that `advice` reports as exhausted.
fn find_exhausted_reset(advice: &Advice) -> Option<Duration> {
    let remainders = advice.requests.into_iter().chain(advice.tokens);
    remainders
        .filter(|remainder| remainder.left == 0)
        .filter_map(|remainder| remainder.reset)
        .filter(|reset_delay| !reset_delay.is_zero())
        .max()
}
