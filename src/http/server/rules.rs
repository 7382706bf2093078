//! The list of a layer's rules, and the operations that charge a request to all of the local rules or to none.
//!
//! A local rule is charged in one of two ways. It is *reserved*, as a [`Grant`](crate::Grant), if the response or a
//! remote rule may cause a refund later. Otherwise it is *debited*, which is faster and allocates nothing.

use std::ops::Index;

use smallvec::SmallVec;

use super::delay_permit::DelayPermit;
use super::pending_grants::PendingGrants;
use super::rule::Rule;
use super::rule_limiter::{Charge, LocalLimiter, RefundTarget};
use crate::denied::Denied;
use crate::http::key::KeyError;
use crate::http::request_view::RequestView;
use crate::limiter::{QuotaStatus, acquire_all_within, debit_all_or_none};
use crate::sys::ClockReading;

/// The charges of one request, indexed like the rules.
pub(super) type Charges = SmallVec<[Charge; 4]>;

#[derive(Clone, Debug, Default)]
pub(super) struct Rules {
    /// In order of insertion, except that the local global rules come last.
    rules: Vec<Rule>,
    has_remote: bool,
    /// Whether every local rule is reserved, and not only those with a response predicate.
    reserves_all: bool,
}

/// A nonzero charge to a local rule.
#[derive(Clone, Copy)]
struct RuleCharge<'a> {
    rule_index: usize,
    limiter: &'a LocalLimiter,
    charge: Charge,
}

/// A completed debit, which is refunded if a later rule denies the request.
struct RuleDebit<'a> {
    rule_index: usize,
    limiter: &'a LocalLimiter,
    refund_target: RefundTarget,
}

/// A denial whose retry time also covers the cached denials of the remote rules.
pub(super) struct MergedDenial {
    pub(super) denied: Denied,
    /// The quota of the remote rule with the longest cached denial, if that denial implies a balance of zero.
    pub(super) remote_quota: Option<QuotaStatus>,
}

impl Rules {
    pub(super) fn push(&mut self, rule: Rule) {
        self.has_remote |= rule.limiter.as_local().is_none();
        // `wait_for_local` waits for the reserved rules first. A global rule must not hold its tokens while a request
        // waits for its own key, so if a global rule is reserved, the keyed rules before it are reserved too.
        self.reserves_all |= self.has_remote || (rule.is_local_global() && rule.has_response_predicate());
        self.rules.push(rule);
        self.rules.sort_by_key(Rule::is_local_global);
    }

    pub(super) fn as_slice(&self) -> &[Rule] {
        &self.rules
    }

    #[inline]
    pub(super) fn has_remote(&self) -> bool {
        self.has_remote
    }

    #[inline]
    pub(super) fn reserves_all(&self) -> bool {
        self.reserves_all
    }

    #[inline]
    fn is_reserved(&self, rule_index: usize) -> bool {
        self.reserves_all || self.rules[rule_index].has_response_predicate()
    }

    /// Whether no rule is remote, is reserved or needs the request's `Parts`.
    pub(super) fn supports_fast_path(&self) -> bool {
        self.rules.iter().enumerate().all(|(index, rule)| !self.is_reserved(index) && !rule.needs_parts())
    }

    /// Charges `request` to all of the rules or to none. Requires [`supports_fast_path`](Self::supports_fast_path).
    ///
    /// Returns `None`, and charges nothing, if a key cannot be extracted.
    #[inline(always)]
    pub(super) fn try_fast_path(&self, request: &RequestView<'_>) -> Option<Result<(), Denied>> {
        match &self.rules[..] {
            [rule] => {
                let limiter = rule.limiter.as_local()?;
                let charge = rule.compute_charge(request).ok()?;
                Some(limiter.try_acquire(charge))
            }
            [first_rule, last_rule] => self.try_two_rule_fast_path(first_rule, last_rule, request),
            _ => self.try_multi_rule_fast_path(request),
        }
    }

    /// The steps of [`try_charge_multiple`](Self::try_charge_multiple), unrolled for the common case of two rules.
    #[inline(never)]
    fn try_two_rule_fast_path(
        &self,
        first_rule: &Rule,
        last_rule: &Rule,
        request: &RequestView<'_>,
    ) -> Option<Result<(), Denied>> {
        let first = RuleCharge::new(0, first_rule, first_rule.compute_charge(request).ok()?)?;
        let last = RuleCharge::new(1, last_rule, last_rule.compute_charge(request).ok()?)?;
        let now = ClockReading::now();
        if first.limiter.check_charge(first.charge, now).is_some() {
            return self.try_multi_rule_fast_path(request);
        }
        Some(last.limiter.try_debit(last.charge, now).and_then(|refund_target| {
            let result = first.limiter.try_debit(first.charge, now);
            result.map(drop).inspect_err(|_| last.limiter.refund(last.charge, refund_target, now))
        }))
    }

    #[inline(never)]
    fn try_multi_rule_fast_path(&self, request: &RequestView<'_>) -> Option<Result<(), Denied>> {
        let mut charges = Charges::new();
        self.compute_charges(request, &mut charges).ok()?;
        Some(self.try_charge_local(&charges).map(drop))
    }

    /// Appends the charge of `request` under each rule to `charges`.
    #[inline(always)]
    pub(super) fn compute_charges(
        &self,
        request: &RequestView<'_>,
        charges: &mut Charges,
    ) -> Result<(), KeyError> {
        for rule in &self.rules {
            charges.push(rule.compute_charge(request)?);
        }
        Ok(())
    }

    /// Iterates over the nonzero charges to local rules, in the order of the rules.
    #[inline(always)]
    fn iter_local_charges<'a>(
        &'a self,
        charges: &'a [Charge],
    ) -> impl DoubleEndedIterator<Item = RuleCharge<'a>> {
        let indexed_charges = self.rules.iter().zip(charges).enumerate();
        indexed_charges.filter_map(|(rule_index, (rule, &charge))| RuleCharge::new(rule_index, rule, charge))
    }

    /// Returns the longest denial among the local rules. It debits nothing.
    pub(super) fn check_local(&self, charges: &[Charge]) -> Option<Denied> {
        let now = ClockReading::now();
        self.iter_local_charges(charges)
            .filter_map(|RuleCharge { limiter, charge, .. }| limiter.check_charge(charge, now))
            .reduce(Denied::max_by_retry_delay)
    }

    /// For each local global rule with a nonzero charge, yields its index among those rules and its denial, if any.
    /// It debits nothing.
    pub(super) fn check_global_rules<'a>(
        &'a self,
        charges: &'a [Charge],
    ) -> impl Iterator<Item = (usize, Option<Denied>)> {
        let now = ClockReading::now();
        let first_index = self.rules.partition_point(|rule| !rule.is_local_global());
        self.iter_local_charges(charges).filter_map(move |RuleCharge { rule_index, limiter, charge }| {
            Some((rule_index.checked_sub(first_index)?, limiter.check_charge(charge, now)))
        })
    }

    /// Charges all of the local rules or none, without waiting. The retry time of a denial covers all of them.
    #[inline(always)]
    pub(super) fn try_charge_local(&self, charges: &[Charge]) -> Result<PendingGrants, Denied> {
        let ([rule], &[charge]) = (&self.rules[..], charges) else {
            return self.try_charge_multiple(charges);
        };
        let mut pending_grants = PendingGrants::default();
        match RuleCharge::new(0, rule, charge) {
            Some(rule_charge) if self.is_reserved(0) => rule_charge.try_reserve(&mut pending_grants)?,
            Some(rule_charge) => rule_charge.limiter.try_acquire(charge)?,
            None => {}
        }
        Ok(pending_grants)
    }

    fn try_charge_multiple(&self, charges: &[Charge]) -> Result<PendingGrants, Denied> {
        let now = ClockReading::now();
        let mut pending_grants = PendingGrants::default();
        let Some(first_index) = self.select_first_rule(charges, now) else { return Ok(pending_grants) };
        let denied = match debit_all_or_none(
            (first_index..charges.len()).chain(0..first_index),
            #[inline(always)]
            |rule_index| match RuleCharge::new(rule_index, &self.rules[rule_index], charges[rule_index]) {
                None => Ok(None),
                // Dropping `pending_grants` rolls back the reserved rules.
                Some(rule_charge) if self.is_reserved(rule_index) => {
                    rule_charge.try_reserve(&mut pending_grants).map(|()| None)
                }
                Some(rule_charge) => rule_charge.try_debit(now).map(Some),
            },
            |debit| debit.limiter.refund(charges[debit.rule_index], debit.refund_target, now),
        ) {
            Ok(()) => return Ok(pending_grants),
            Err(denied) => denied,
        };
        // Refund the grants before the check, so that they do not lengthen the retry time.
        drop(pending_grants);
        Err(self.check_local(charges).map_or(denied, |longest| denied.max_by_retry_delay(longest)))
    }

    /// Returns the index of the local rule to charge first, or `None` if no local rule has a nonzero charge.
    ///
    /// It selects the rule that may deny the request, so that only a race causes a rollback. If no earlier rule would
    /// deny it, that is the last rule, which is not checked. The last rule is global if any rule is, and a global
    /// limiter is slower to check than to debit.
    #[inline(always)]
    fn select_first_rule(&self, charges: &[Charge], now: ClockReading) -> Option<usize> {
        let mut local_charges = self.iter_local_charges(charges);
        let last_rule = local_charges.next_back()?;
        let denying_rule = local_charges
            .find(|RuleCharge { limiter, charge, .. }| limiter.check_charge(*charge, now).is_some());
        Some(denying_rule.map_or(last_rule.rule_index, |rule_charge| rule_charge.rule_index))
    }

    /// Charges all of the local rules or none, waiting for as long as `permit` allows.
    ///
    /// It waits for each reserved rule in order, and then for the other rules in one multi-acquire.
    pub(super) async fn wait_for_local(
        &self,
        charges: &[Charge],
        permit: &DelayPermit<'_>,
    ) -> Result<PendingGrants, Denied> {
        let mut pending_grants = PendingGrants::default();
        let mut debited_limiters = Vec::new();
        for RuleCharge { rule_index, limiter, charge } in Vec::from_iter(self.iter_local_charges(charges)) {
            let limiter = limiter.resolve_limiter(charge.key);
            if self.is_reserved(rule_index) {
                let grant = limiter.reserve_within(charge.cost, permit.remaining_wait()).await?;
                pending_grants.push(rule_index, grant);
            } else {
                debited_limiters.push((limiter, charge.cost));
            }
        }
        let costs = Vec::from_iter(debited_limiters.iter().map(|(limiter, cost)| (limiter, *cost)));
        acquire_all_within(&costs, permit.remaining_wait()).await?;
        Ok(pending_grants)
    }

    /// Returns the quota of the most restrictive local rule, ignoring unlimited ones.
    pub(super) fn compute_local_quota(&self, charges: &[Charge]) -> Option<QuotaStatus> {
        self.iter_local_charges(charges)
            .map(|RuleCharge { limiter, charge, .. }| limiter.compute_quota(charge))
            .filter(|quota| quota.limit < u64::MAX)
            .reduce(QuotaStatus::min_by_remaining)
    }
}

impl Index<usize> for Rules {
    type Output = Rule;

    #[inline]
    fn index(&self, rule_index: usize) -> &Rule {
        &self.rules[rule_index]
    }
}

impl<'a> RuleCharge<'a> {
    /// Returns `None` if the cost is zero or `rule` is remote.
    #[inline(always)]
    fn new(rule_index: usize, rule: &'a Rule, charge: Charge) -> Option<Self> {
        if charge.cost == 0 {
            return None;
        }
        Some(Self { rule_index, limiter: rule.limiter.as_local()?, charge })
    }

    #[inline(always)]
    fn try_debit(self, now: ClockReading) -> Result<RuleDebit<'a>, Denied> {
        let refund_target = self.limiter.try_debit(self.charge, now)?;
        Ok(RuleDebit { rule_index: self.rule_index, limiter: self.limiter, refund_target })
    }

    /// Reserves the tokens, and adds their grant to `pending_grants`.
    fn try_reserve(self, pending_grants: &mut PendingGrants) -> Result<(), Denied> {
        let grant = self.limiter.try_reserve(self.charge)?;
        pending_grants.push(self.rule_index, grant);
        Ok(())
    }
}
