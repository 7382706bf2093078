//! The sliding log: one entry for each debit, which counts against the limit for exactly one period.

use std::collections::VecDeque;

use super::usage::UsageEntry;
use super::window_algorithm::WindowAlgorithm;
use super::window_params::WindowParams;
use crate::meter::algorithm::Algorithm;
use crate::meter::debit_record::DebitRecord;
use crate::time::Nanos;

/// The log is exact up to this number of entries. Beyond it, entries are merged.
const MAX_ENTRIES: usize = 1_024;

/// A merge combines the entries of each interval of `period / MERGE_INTERVALS_PER_PERIOD` into the latest one, which
/// delays an expiry by less than 1% of the period. The intervals are fixed in time, so another merge adds no delay.
const MERGE_INTERVALS_PER_PERIOD: u64 = 128;

/// The debits in order of time. The amounts are wrapping cumulative sums, so any range sums in one subtraction.
#[derive(Clone, Debug, Default)]
pub(crate) struct SlidingLog {
    entries: VecDeque<LogEntry>,
    /// The wrapping sum of all debits.
    total_tokens: u64,
    /// The wrapping sum of the debits that have been removed from the front of `entries`.
    removed_tokens: u64,
}

#[derive(Clone, Copy, Debug)]
struct LogEntry {
    debited_at: Nanos,
    /// The wrapping sum of all debits up to and including this one.
    cumulative_tokens: u64,
}

/// Returns the time at which a debit made at `debited_at` stops counting.
#[inline]
fn compute_expiry(params: &WindowParams, debited_at: Nanos) -> Nanos {
    debited_at.saturating_add(params.period)
}

impl SlidingLog {
    /// Returns the wrapping sum of all debits before the entry at `index`.
    fn cumulative_tokens_before(&self, index: usize) -> u64 {
        index.checked_sub(1).map_or(self.removed_tokens, |index| self.entries[index].cumulative_tokens)
    }

    /// Returns the number of entries that have expired at `now`.
    fn count_expired(&self, params: &WindowParams, now: Nanos) -> usize {
        self.entries.partition_point(|entry| compute_expiry(params, entry.debited_at) <= now)
    }

    #[inline]
    pub(super) fn remove_expired(&mut self, params: &WindowParams, now: Nanos) {
        while let Some(entry) = self.entries.front() {
            if now < compute_expiry(params, entry.debited_at) {
                break;
            }
            self.removed_tokens = entry.cumulative_tokens;
            self.entries.pop_front();
        }
    }

    /// Logs a debit of `tokens` at `debited_at` if the balance at `now` is at least `min_balance`, and returns
    /// whether it did.
    #[inline]
    pub(super) fn try_debit_backdated(
        &mut self,
        params: &WindowParams,
        tokens: u64,
        min_balance: u64,
        debited_at: Nanos,
        now: Nanos,
    ) -> bool {
        self.remove_expired(params, now);
        let used_tokens = self.total_tokens.wrapping_sub(self.removed_tokens);
        let is_granted = used_tokens.checked_add(min_balance).is_some_and(|sum| sum <= params.limit);
        if is_granted {
            self.push_entry(params, tokens, debited_at);
        }
        is_granted
    }

    /// Logs a debit of `tokens` at `debited_at` unconditionally. The usage saturates at `u64::MAX`.
    pub(super) fn debit_backdated(
        &mut self,
        params: &WindowParams,
        tokens: u64,
        debited_at: Nanos,
        now: Nanos,
    ) {
        self.remove_expired(params, now);
        let used_tokens = self.total_tokens.wrapping_sub(self.removed_tokens);
        self.push_entry(params, tokens.min(u64::MAX - used_tokens), debited_at);
    }

    /// Appends an entry, or adds `tokens` to the last entry if that is no older than `debited_at`.
    #[inline]
    fn push_entry(&mut self, params: &WindowParams, tokens: u64, debited_at: Nanos) {
        self.total_tokens = self.total_tokens.wrapping_add(tokens);
        match self.entries.back_mut() {
            Some(last) if last.debited_at >= debited_at => last.cumulative_tokens = self.total_tokens,
            _ if tokens == 0 => {}
            _ => {
                if self.entries.len() == MAX_ENTRIES {
                    self.merge_entries(params);
                }
                self.entries.push_back(LogEntry { debited_at, cumulative_tokens: self.total_tokens });
            }
        }
    }

    /// Keeps only the latest entry of each merge interval. Its cumulative sum includes the removed entries.
    #[cold]
    fn merge_entries(&mut self, params: &WindowParams) {
        let interval = (params.period / MERGE_INTERVALS_PER_PERIOD).max(1);
        let entries = self.entries.make_contiguous();
        let mut retained_count = 0;
        let mut next_index = 0;
        while let Some(entry) = entries.get(next_index) {
            let max_debited_at = (entry.debited_at / interval * interval).saturating_add(interval - 1);
            next_index += entries[next_index..].partition_point(|entry| entry.debited_at <= max_debited_at);
            entries[retained_count] = entries[next_index - 1];
            retained_count += 1;
        }
        self.entries.truncate(retained_count);
    }
}

impl Algorithm for SlidingLog {
    type Params = WindowParams;

    fn full(_: &WindowParams, _: Nanos) -> Self {
        Self::default()
    }

    fn balance(&self, params: &WindowParams, now: Nanos) -> i128 {
        let expired_tokens = self.cumulative_tokens_before(self.count_expired(params, now));
        params.balance_after(self.total_tokens.wrapping_sub(expired_tokens))
    }

    #[inline]
    fn try_debit(&mut self, params: &WindowParams, tokens: u64, min_balance: u64, now: Nanos) -> bool {
        self.try_debit_backdated(params, tokens, min_balance, now, now)
    }

    fn refund(&mut self, params: &WindowParams, tokens: u64, debited_at: Nanos, now: Nanos) {
        if now >= compute_expiry(params, debited_at) {
            return;
        }
        let index = self.entries.partition_point(|entry| entry.debited_at < debited_at);
        let Some(entry) = self.entries.get(index) else { return };
        let entry_tokens = entry.cumulative_tokens.wrapping_sub(self.cumulative_tokens_before(index));
        let refunded_tokens = tokens.min(entry_tokens);
        self.total_tokens = self.total_tokens.wrapping_sub(refunded_tokens);
        self.entries.range_mut(index..).for_each(|entry| {
            entry.cumulative_tokens = entry.cumulative_tokens.wrapping_sub(refunded_tokens)
        });
        if refunded_tokens == entry_tokens {
            self.entries.remove(index);
        }
    }

    fn available_at(&self, params: &WindowParams, tokens: u64, now: Nanos) -> Nanos {
        let exceeds_limit =
            |expired_tokens: u64| self.total_tokens.wrapping_sub(expired_tokens) > params.limit - tokens;
        if !exceeds_limit(self.removed_tokens) {
            return now;
        }
        // The request fits once the entries up to and including this one have expired.
        let index = self.entries.partition_point(|entry| exceeds_limit(entry.cumulative_tokens));
        compute_expiry(params, self.entries[index].debited_at).max(now)
    }
}

impl WindowAlgorithm for SlidingLog {
    fn debit(&mut self, params: &WindowParams, tokens: u64, now: Nanos) {
        self.debit_backdated(params, tokens, now, now);
    }

    fn round_down_debit_time(&self, _: &WindowParams, debited_at: Nanos) -> Nanos {
        debited_at
    }

    fn to_usage(&self, params: &WindowParams, now: Nanos) -> Vec<UsageEntry> {
        self.unexpired_debits(params, now)
            .map(|debit| UsageEntry {
                time_to_live: compute_expiry(params, debit.debited_at) - now,
                tokens: debit.tokens,
            })
            .collect()
    }

    fn from_usage(usage: &[UsageEntry], params: &WindowParams, now: Nanos) -> Self {
        let mut log = Self::default();
        for entry in usage {
            let age = params.period - entry.time_to_live.max(1);
            log.debit_backdated(params, entry.tokens, now.saturating_sub(age), now);
        }
        log
    }

    fn unexpired_debits(&self, params: &WindowParams, now: Nanos) -> impl Iterator<Item = DebitRecord> {
        (self.count_expired(params, now)..self.entries.len()).map(|index| {
            let entry = self.entries[index];
            let tokens = entry.cumulative_tokens.wrapping_sub(self.cumulative_tokens_before(index));
            DebitRecord { debited_at: entry.debited_at, tokens }
        })
    }
}
