//! A child's entry in its parent's fair queue, with its guaranteed rate if it has one.
//!
//! A child with a guarantee has two entries. While it has received no more than its guaranteed rate, the
//! guarantee is *active*, and the child uses an entry that outranks every priority, like a green class in
//! Linux's HTB. Those tokens are also charged to its weighted entry, so the guarantee is a lower bound on its
//! share, not an addition.

use std::time::Duration;

use super::sfq::{SfqEntry, StartTimeQueue};
use crate::meter::{Algorithm, BucketParams, Tat};
use crate::policy::Share;
use crate::time::Nanos;

/// Higher than the priority of any [`Share`].
const GUARANTEE_PRIORITY: i32 = i32::MAX;

#[derive(Debug)]
pub(super) struct ChildEntry {
    /// The entry with the weight and the priority of the child's share.
    pub(super) weighted: SfqEntry,
    guarantee: Option<Box<Guarantee>>,
}

#[derive(Debug)]
struct Guarantee {
    /// Its weight is the guaranteed rate, so oversubscribed guarantees are served in proportion.
    entry: SfqEntry,
    is_active: bool,
    params: BucketParams,
    /// A bucket that accrues at the guaranteed rate. A dispatch is debited afterwards, which may leave it in
    /// debt. The guarantee is active while it is not in debt.
    credit: Tat,
    /// The tokens of the last dispatch that were debited from `credit` and have not been refunded.
    refundable_tokens: u64,
}

impl ChildEntry {
    pub(super) fn new(share: Share, now: Nanos) -> Self {
        let guarantee = share.guaranteed.map(|rate| {
            let params = BucketParams::new(rate, 0, Duration::ZERO);
            Box::new(Guarantee {
                entry: SfqEntry::new(rate.as_per_second(), GUARANTEE_PRIORITY),
                is_active: true,
                params,
                credit: Tat::full(&params, now),
                refundable_tokens: 0,
            })
        });
        Self { weighted: SfqEntry::new(share.weight.into(), share.priority.into()), guarantee }
    }

    /// The guarantee's entry while the guarantee is active, and otherwise the weighted entry.
    #[inline]
    pub(super) fn active_entry(&mut self) -> &mut SfqEntry {
        match &mut self.guarantee {
            Some(guarantee) if guarantee.is_active => &mut guarantee.entry,
            _ => &mut self.weighted,
        }
    }

    #[inline]
    pub(super) fn has_guarantee(&self) -> bool {
        self.guarantee.is_some()
    }

    pub(super) fn is_guarantee_active(&self) -> bool {
        self.guarantee.as_ref().is_some_and(|guarantee| guarantee.is_active)
    }

    /// Accounts for a dispatch of `tokens` that was just charged to the active entry.
    ///
    /// If the guarantee is active, this debits its credit and charges the weighted entry too. `capacity` is
    /// the parent's. It bounds the credit, and the lead over its siblings that this gives the weighted entry.
    pub(super) fn charge_guarantee<M: Copy>(
        &mut self,
        queue: &StartTimeQueue<M>,
        tokens: u64,
        capacity: u64,
        now: Nanos,
    ) {
        let Some(guarantee) = &mut self.guarantee else { return };
        guarantee.refundable_tokens = if guarantee.is_active { tokens } else { 0 };
        guarantee.params.burst = capacity;
        guarantee.credit.debit(&guarantee.params, guarantee.refundable_tokens, now);
        if guarantee.is_active {
            queue.charge_unqueued(&mut self.weighted, tokens, capacity);
        }
    }

    /// Debits a dispatch of `tokens` from an inactive guarantee, unless its debt has reached
    /// `max_debt_tokens`.
    pub(super) fn charge_inactive_guarantee(&mut self, tokens: u64, max_debt_tokens: u64, now: Nanos) {
        if let Some(Guarantee { is_active: false, params, credit, .. }) = self.guarantee.as_deref_mut() {
            if credit.balance(params, now) > -i128::from(max_debt_tokens) {
                credit.debit(params, tokens, now);
            }
        }
    }

    /// Charges `tokens` to the weighted entry outside a dispatch. A negative amount is a credit, which is
    /// also refunded to the guarantee, up to what the last dispatch debited from it.
    pub(super) fn adjust_charge<M: Copy>(
        &mut self,
        queue: &mut StartTimeQueue<M>,
        member: M,
        tokens: i128,
        now: Nanos,
    ) {
        queue.adjust_charge(member, &mut self.weighted, tokens);
        if let Some(guarantee) = &mut self.guarantee {
            let refund_tokens = (-tokens).clamp(0, guarantee.refundable_tokens.into()) as u64;
            guarantee.refundable_tokens -= refund_tokens;
            guarantee.credit.refund(&guarantee.params, refund_tokens, now, now);
            queue.adjust_charge(member, &mut guarantee.entry, -i128::from(refund_tokens));
        }
    }

    /// Activates or deactivates the guarantee according to its credit, and moves `member` to the matching
    /// entry.
    ///
    /// Returns when an inactive guarantee becomes active. Returns `None` if it is active, or if there is
    /// none.
    pub(super) fn update_active_entry<M: Copy>(
        &mut self,
        queue: &mut StartTimeQueue<M>,
        member: M,
        max_lag_tokens: u64,
        now: Nanos,
    ) -> Option<Nanos> {
        let guarantee = self.guarantee.as_mut()?;
        let activates_at = guarantee.credit.available_at(&guarantee.params, 0, now);
        let was_active = guarantee.is_active;
        guarantee.is_active = activates_at <= now;
        if was_active && !guarantee.is_active {
            queue.transfer_entry(member, &mut guarantee.entry, &mut self.weighted, Some(max_lag_tokens));
        } else if !was_active && guarantee.is_active {
            queue.transfer_entry(member, &mut self.weighted, &mut guarantee.entry, Some(max_lag_tokens));
        }
        (activates_at > now).then_some(activates_at)
    }
}
