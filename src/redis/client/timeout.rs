//! A timeout that excludes stalls of the local runtime.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::failure::{Failure, FailureKind};

/// Each interval yields to the runtime once. This many are enough to connect, send a call and read its reply.
const MAX_INTERVAL_COUNT: u32 = 32;

/// Tokio's timer resolution would noticeably lengthen a shorter interval.
const MIN_INTERVAL: Duration = Duration::from_millis(4);

/// Longer timeouts are clamped to this, so that computing a deadline cannot overflow.
const MAX_TIMEOUT: Duration = Duration::from_secs(86_400);

/// Runs `call` with `timeout` divided into at most 32 intervals.
///
/// An overrun does not consume later intervals, so a stall of the local runtime is not reported as a server timeout.
pub(super) async fn run_with_timeout<T>(
    timeout: Duration,
    call: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let interval_count = (timeout.div_duration_f32(MIN_INTERVAL) as u32).clamp(1, MAX_INTERVAL_COUNT);
    let interval = timeout.min(MAX_TIMEOUT) / interval_count;
    let mut call = pin!(call);
    let mut deadline = Instant::now();
    for _ in 0..interval_count {
        deadline = (deadline + interval).max(Instant::now() + interval / 2);
        if let Ok(result) = timeout_at(deadline, &mut call).await {
            return result;
        }
    }
    Err(Failure::new(FailureKind::Timeout, format!("no reply within {timeout:?}")))
}
