//! A simulation of hours of calls to the mock API, in paused time. The tests and the benchmark share it.

use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::{BoxFuture, FutureExt, join_all};
use tokio::time::{Instant, sleep, timeout};

use api_client::{ApiLimits, BoxResult, MockApi};
use axum::http::{HeaderMap, StatusCode};

/// The upper bound on the cost of a call, in tokens. The mean cost is 300.
pub const MAX_CALL_COST: u64 = 500;

const WORKER_COUNT: u64 = 16;

/// The Unix time at which the simulation starts: 17 s after midnight UTC.
const START_UNIX_TIME: Duration = Duration::from_secs(20_822 * 86_400 + 17);

/// The client's successful calls, its denied calls, and the total cost of the successful ones.
#[derive(Clone, Copy, Debug, Default)]
pub struct CallCounts {
    pub success_count: u64,
    pub denial_count: u64,
    pub tokens: u64,
}

/// A simulated network path to the API. A request takes 20 to 80 ms, and its response up to 1 s more.
#[derive(Clone)]
pub struct Network {
    state: Arc<Mutex<NetworkState>>,
    started_at: Instant,
}

struct NetworkState {
    api: MockApi,
    counts: CallCounts,
    rng: fastrand::Rng,
}

impl Network {
    pub fn new(plan: ApiLimits) -> Self {
        tokio_shaper::test::set_wall_clock(UNIX_EPOCH + START_UNIX_TIME);
        let state = NetworkState {
            api: MockApi::new(plan),
            counts: CallCounts::default(),
            rng: fastrand::Rng::with_seed(1),
        };
        Self { state: Arc::new(Mutex::new(state)), started_at: Instant::now() }
    }

    fn random_u64(&self, range: std::ops::Range<u64>) -> u64 {
        self.state.lock().unwrap().rng.u64(range)
    }

    pub fn send(&self) -> BoxFuture<'_, BoxResult<(StatusCode, HeaderMap)>> {
        async {
            sleep(Duration::from_millis(self.random_u64(20..80))).await;
            let (status, headers) = {
                let cost = self.random_u64(100..MAX_CALL_COST);
                let mut state = self.state.lock().unwrap();
                let (status, headers) =
                    state.api.handle_request(cost, START_UNIX_TIME + self.started_at.elapsed());
                if status.is_success() {
                    state.counts.success_count += 1;
                    state.counts.tokens += cost;
                } else {
                    state.counts.denial_count += 1;
                }
                (status, headers)
            };
            let max_delay_ms = if status.is_success() { 1_000 } else { 80 };
            sleep(Duration::from_millis(self.random_u64(20..max_delay_ms))).await;
            Ok((status, headers))
        }
        .boxed()
    }

    /// Runs `call` in a loop on `WORKER_COUNT` workers for `hours` hours, while another client of the same
    /// quota makes `competing_calls_per_minute` calls per minute on average.
    pub async fn run(&self, hours: u64, competing_calls_per_minute: u64, call: impl AsyncFn()) -> CallCounts {
        let workers = join_all((0..WORKER_COUNT).map(|_| async {
            loop {
                call().await;
            }
        }));
        let competing_client = async {
            while let Some(max_gap_ms) = 120_000_u64.checked_div(competing_calls_per_minute) {
                sleep(Duration::from_millis(self.random_u64(1..max_gap_ms))).await;
                let cost = self.random_u64(100..MAX_CALL_COST);
                self.state
                    .lock()
                    .unwrap()
                    .api
                    .handle_request(cost, START_UNIX_TIME + self.started_at.elapsed());
            }
        };
        _ = timeout(
            Duration::from_secs(hours * 3_600 - 20),
            futures_util::future::join(workers, competing_client),
        )
        .await;
        self.state.lock().unwrap().counts
    }
}
