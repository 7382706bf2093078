//! The operations that the window algorithms have in addition to [`Algorithm`].

use super::usage::UsageEntry;
use super::window_params::WindowParams;
use crate::meter::algorithm::Algorithm;
use crate::meter::debit_record::DebitRecord;
use crate::time::Nanos;

/// The state of a window algorithm. The default value has no usage.
pub(crate) trait WindowAlgorithm: Algorithm<Params = WindowParams> + Clone + Default {
    /// Counts `tokens` against the limit unconditionally.
    fn debit(&mut self, params: &WindowParams, tokens: u64, now: Nanos);

    /// Returns the start of the period in which a debit at `debited_at` counts. Not valid for a calendar window.
    fn round_down_debit_time(&self, params: &WindowParams, debited_at: Nanos) -> Nanos;

    /// Returns the usage that counts at `now`, in order of increasing time to live.
    fn to_usage(&self, params: &WindowParams, now: Nanos) -> Vec<UsageEntry>;

    /// Creates the state that approximates `usage`, which must be in order of increasing time to live.
    fn from_usage(usage: &[UsageEntry], params: &WindowParams, now: Nanos) -> Self;

    /// Returns debits, oldest first, from which [`replay_debit`](Self::replay_debit) rebuilds the state at `now`.
    fn unexpired_debits(&self, params: &WindowParams, now: Nanos) -> impl Iterator<Item = DebitRecord>;

    /// Applies one of the [`unexpired_debits`](Self::unexpired_debits) of a saved state.
    fn replay_debit(&mut self, params: &WindowParams, tokens: u64, debited_at: Nanos) {
        self.debit(params, tokens, debited_at);
    }
}
