//! Ownership of an open grant.
//!
//! While a grant is open, the meters on its path record the history that an exact late refund needs. A grant that is
//! never closed would leave them recording for ever. So a grant is opened only into a [`GrantSlot`], which closes it
//! on drop.

use std::panic::UnwindSafe;

use super::guard::TreeGuard;
use super::handle::Limiter;
use crate::scheduler::{Debit, WaiterHandle, WaiterKind};

/// Owns at most one open grant on `limiter`, and closes it on drop. The tokens then stay spent.
///
/// A slot can be reused, so an adapter clones its limiter once and not for every grant.
#[derive(Debug)]
pub(crate) struct GrantSlot {
    limiter: Limiter,
    /// `Some` exactly while a grant is open.
    debit: Option<Debit>,
}

impl GrantSlot {
    /// Creates a slot with no open grant.
    #[inline]
    pub(crate) fn new(limiter: Limiter) -> Self {
        Self { limiter, debit: None }
    }

    /// The debit of the open grant, or a zero debit if there is none.
    #[inline]
    pub(super) fn debit(&self) -> Debit {
        self.debit.unwrap_or(Debit::ZERO)
    }

    /// Opens a grant for `debit`, which was made under the same `guard`. A previous grant is closed first.
    #[inline]
    pub(super) fn open(&mut self, guard: &mut TreeGuard<'_>, debit: Debit) {
        self.close(guard);
        guard.scheduler_mut().open_grant(self.limiter.node(), debit.tokens);
        self.debit = Some(debit);
    }

    /// Closes the grant, if one is open, without the second lock that dropping the slot would take.
    ///
    /// `guard` must come from a handle on the slot's limiter.
    #[inline]
    pub(super) fn close(&mut self, guard: &mut TreeGuard<'_>) {
        if let Some(debit) = self.debit.take() {
            guard.close_grant(debit.tokens);
        }
    }

    /// Refunds the granted tokens above `used_tokens`, or charges the excess, and closes the grant.
    #[inline]
    pub(super) fn settle(&mut self, used_tokens: u64) {
        let mut guard = self.limiter.lock();
        let debit = self.debit.take();
        guard.settle(
            WaiterKind::DirectAcquire,
            &WaiterHandle::NONE,
            debit.unwrap_or(Debit::ZERO),
            used_tokens,
        );
        if let Some(debit) = debit {
            guard.close_grant(debit.tokens);
        }
    }
}

impl Drop for GrantSlot {
    #[inline]
    fn drop(&mut self) {
        if let Some(debit) = self.debit {
            self.limiter.lock().close_grant(debit.tokens);
        }
    }
}

/// When the tokens of a request will be settled.
#[derive(Debug)]
pub(crate) enum SettleMode<'a> {
    /// In the poll that acquires them, or never. The lock-free paths may serve the request.
    SamePoll,
    /// At any later time. A grant is opened into this slot, which must belong to the same limiter.
    Delayed(&'a mut GrantSlot),
}

// The mutable reference would otherwise remove this auto trait from the public futures. A slot has a single mutable
// field, so a panic cannot leave it partly updated.
impl UnwindSafe for SettleMode<'_> {}

impl SettleMode<'_> {
    #[inline(always)]
    pub(super) fn reborrow(&mut self) -> SettleMode<'_> {
        match self {
            Self::SamePoll => SettleMode::SamePoll,
            Self::Delayed(slot) => SettleMode::Delayed(slot),
        }
    }

    /// Opens a grant for `debit`, which was made under the same `guard`, if it will be settled later.
    #[inline(always)]
    pub(super) fn open_grant_if_delayed(self, guard: &mut TreeGuard<'_>, debit: Debit) {
        if let Self::Delayed(slot) = self {
            slot.open(guard, debit);
        }
    }
}
