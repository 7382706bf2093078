//! An independent token bucket that checks the bytes written to the socket. It shares no code with the
//! limiter.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use tokio::io::AsyncWrite;
use tokio::net::TcpStream;

/// Checks the bound of a `bandwidth` policy: at most `rate × (t + 110 ms)` bytes in any interval of length
/// `t`.
#[derive(Clone)]
pub struct Audit(Arc<Mutex<AuditState>>);

struct AuditState {
    rate: f64,
    /// The maximum number of bytes by which an interval that ends at `updated_at` exceeds `rate`.
    excess: f64,
    updated_at: Instant,
    max_excess_ratio: f64,
    total_bytes: u64,
}

impl AuditState {
    fn advance_to_now(&mut self) {
        let before = self.updated_at;
        self.updated_at = Instant::now();
        self.excess = (self.excess - self.rate * (self.updated_at - before).as_secs_f64()).max(0.0);
    }
}

impl Audit {
    pub fn new(rate: u64) -> Self {
        Self(Arc::new(Mutex::new(AuditState {
            rate: rate as f64,
            excess: 0.0,
            updated_at: Instant::now(),
            max_excess_ratio: 0.0,
            total_bytes: 0,
        })))
    }

    /// Sets the audited rate. Call it before an increase of the limiter's rate, and after a decrease.
    pub fn set_rate(&self, rate: u64) {
        let mut state = self.0.lock().unwrap();
        state.advance_to_now();
        // A limiter retains its balance across a policy change, clamped to the new burst.
        state.excess = (state.excess + 0.11 * (rate as f64 - state.rate).min(0.0)).max(0.0);
        state.rate = rate as f64;
    }

    /// Records a write of `bytes`. Its tokens were debited after `polled_at` and the thread may have stalled
    /// since, so the tokens that accrued after `polled_at` are subtracted.
    fn record(&self, bytes: usize, polled_at: Instant) {
        let mut state = self.0.lock().unwrap();
        state.advance_to_now();
        state.excess += (bytes as f64 - state.rate * (state.updated_at - polled_at).as_secs_f64()).max(0.0);
        state.max_excess_ratio = state.max_excess_ratio.max(state.excess / (state.rate * 0.11));
        state.total_bytes += bytes as u64;
    }

    /// Returns the maximum excess so far, as a fraction of the burst plus the slack. A value above 1 violates
    /// the bound.
    pub fn max_excess_ratio(&self) -> f64 {
        self.0.lock().unwrap().max_excess_ratio
    }

    pub fn total_bytes(&self) -> u64 {
        self.0.lock().unwrap().total_bytes
    }
}

pub struct Audited {
    pub socket: TcpStream,
    pub audits: Vec<Audit>,
    /// When the enclosing `Throttled` was last polled.
    pub polled_at: Instant,
}

impl AsyncWrite for Audited {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.socket).poll_write(cx, buf))?;
        self.audits.iter().for_each(|audit| audit.record(written, self.polled_at));
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
