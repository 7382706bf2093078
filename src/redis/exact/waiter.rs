//! `RemoteWaiter`, the guard that counts one caller in a key's wait queue.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::denial_cache::CacheLookup;
use super::limit::{ExactLimit, RedisKey};
use super::script::MAX_SCRIPT_INTEGER;
use super::wait_queue::KeyWaitQueue;
use crate::denied::{Denied, DeniedKind};
use crate::time::to_nanos;

pub(crate) struct RemoteWaiter {
    limit: Arc<ExactLimit>,
    key: RedisKey,
    pub(super) queue: Arc<KeyWaitQueue>,
    /// This waiter's part of `queue.requested_tokens`.
    remaining_tokens: u64,
    enqueued_at: Instant,
}

impl RemoteWaiter {
    /// Adds a request for `tokens` to the queue of `key`. Fails with `TimedOut` if the earlier waiters make it
    /// impossible to grant the request within `max_wait`.
    pub(in crate::redis) fn enqueue(
        limit: &Arc<ExactLimit>,
        key: &RedisKey,
        tokens: u64,
        max_wait: Option<Duration>,
    ) -> Result<Self, Denied> {
        let mut state = limit.lock_state();
        if let Some((queue, max_wait)) = state.wait_queues.get(key).zip(max_wait) {
            let first_waiter_delay = match state.denial_cache.look_up(key, tokens) {
                CacheLookup::Denied(denied) => denied.retry_after(),
                CacheLookup::Stale | CacheLookup::Miss => None,
            };
            let min_wait = queue
                .estimate_queue_delay(tokens, &state.resolve_policy(key).policy)
                .saturating_add(first_waiter_delay.unwrap_or_default());
            if min_wait > max_wait {
                return Err(Denied::new(DeniedKind::TimedOut, to_nanos(min_wait), 0));
            }
        }
        let queue = state.wait_queues.entry(Arc::clone(key)).or_insert_with(|| Arc::new(KeyWaitQueue::new()));
        let queue = Arc::clone(queue);
        // Clamp the request, so that huge requests cannot overflow the sum.
        let tokens = tokens.min(MAX_SCRIPT_INTEGER).min(u64::MAX - queue.requested_tokens.load(Relaxed));
        queue.waiter_count.fetch_add(1, Relaxed);
        queue.requested_tokens.fetch_add(tokens, Relaxed);
        queue.max_request_tokens.fetch_max(tokens, Relaxed);
        state.waiter_count += 1;
        state.counters.record_exhaustion();
        Ok(Self {
            limit: Arc::clone(limit),
            key: Arc::clone(key),
            queue,
            remaining_tokens: tokens,
            enqueued_at: Instant::now(),
        })
    }

    /// Subtracts `tokens`, which the waiter no longer requires, from the queue's total.
    pub(super) fn reduce_request(&mut self, tokens: u64) {
        let tokens = tokens.min(self.remaining_tokens);
        self.remaining_tokens -= tokens;
        self.queue.requested_tokens.fetch_sub(tokens, Relaxed);
    }
}

impl Drop for RemoteWaiter {
    fn drop(&mut self) {
        self.reduce_request(self.remaining_tokens);
        let mut state = self.limit.lock_state();
        state.waiter_count -= 1;
        state.counters.record_wait(to_nanos(self.enqueued_at.elapsed()));
        let was_last_waiter = self.queue.waiter_count.fetch_sub(1, Relaxed) == 1;
        if was_last_waiter {
            state.wait_queues.remove(&self.key);
        }
    }
}
