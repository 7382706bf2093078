//! Rate caps: upper bounds on a policy's rate and burst, which a lease or a controller sets.

use super::definition::{Policy, PolicyKind};
use super::rate::Rate;

/// The denominator of a [`LeaseCap::Fraction`].
pub(crate) const PARTS_PER_MILLION: u32 = 1_000_000;

/// The part of a shared bucket that one instance may use. A change of the policy applies to it immediately.
#[derive(Clone, Debug)]
#[cfg_attr(
    not(any(test, feature = "redis")),
    expect(dead_code, reason = "only the Redis store holds leases")
)]
pub(crate) enum LeaseCap {
    /// Fractions of the policy's rate and burst, in parts per million.
    Fraction { rate: u32, burst: u32 },
    /// At most the rate and the burst of this policy.
    Local(Policy),
    /// No tokens, even if the policy is unlimited.
    Ended,
}

impl LeaseCap {
    /// Returns `policy` as limited by this lease. Only `Ended` affects a policy that is not a bucket.
    pub(crate) fn apply_to(&self, policy: &Policy) -> Policy {
        let PolicyKind::Bucket { rate, burst, slack } = policy.kind else {
            return if matches!(self, Self::Ended) { Policy::blocked() } else { policy.clone() };
        };
        match *self {
            Self::Fraction { rate: PARTS_PER_MILLION, burst: PARTS_PER_MILLION }
            | Self::Local(Policy { kind: PolicyKind::Unlimited, .. }) => {
                Policy::token_bucket(rate, burst).slack(slack)
            }
            Self::Fraction { rate: rate_fraction, burst: burst_fraction } => {
                Policy::token_bucket(scale_rate(rate, rate_fraction), scale_tokens(burst, burst_fraction))
                    .slack(slack)
            }
            Self::Local(ref max_policy @ Policy { kind: PolicyKind::Bucket { burst: 1.., .. }, .. }) => {
                clamp_policy(policy.clone(), max_policy)
            }
            Self::Local(_) | Self::Ended => Policy::blocked(),
        }
    }
}

/// Multiplies `tokens` by `fraction` parts per million, rounding down.
fn scale_tokens(tokens: u64, fraction: u32) -> u64 {
    (u128::from(tokens) * u128::from(fraction) / u128::from(PARTS_PER_MILLION)) as u64
}

/// Multiplies `rate` by `fraction` parts per million. It rounds down only if the exact result would overflow.
fn scale_rate(rate: Rate, fraction: u32) -> Rate {
    match (rate.amount().checked_mul(fraction.into()), rate.period().checked_mul(PARTS_PER_MILLION)) {
        (Some(amount), Some(period)) => Rate::new(amount, period),
        _ => Rate::new(scale_tokens(rate.amount(), fraction), rate.period()),
    }
}

/// The rate cap that a controller sets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum CapKind {
    /// Lowers the rate of the node's primary meter.
    Rate(Rate),
    /// Adds a secondary meter with this policy, which has a balance of its own.
    #[cfg_attr(not(feature = "calendar"), expect(dead_code, reason = "only a timetable caps with a policy"))]
    Policy(Policy),
}

/// Limits the rate of `policy` to that of `max_policy`, and also the burst if `policy` is a bucket.
///
/// If `policy` is unlimited, the result is `max_policy`.
pub(crate) fn clamp_policy(policy: Policy, max_policy: &Policy) -> Policy {
    match (policy.kind, max_policy.rate()) {
        _ if max_policy.burst() == 0 => Policy::blocked(),
        (_, None) => policy,
        (PolicyKind::Unlimited, _) => max_policy.clone(),
        (PolicyKind::Bucket { rate, burst, slack }, Some(max_rate)) => {
            let rate = if max_rate.as_per_second() < rate.as_per_second() { max_rate } else { rate };
            Policy::token_bucket(rate, burst.min(max_policy.burst())).slack(slack)
        }
        (_, Some(max_rate)) => clamp_rate(policy, max_rate),
    }
}

/// Limits the rate of `policy` to `max_rate`. A bucket's burst shrinks in proportion. A window keeps its
/// period.
pub(crate) fn clamp_rate(policy: Policy, max_rate: Rate) -> Policy {
    match policy.kind {
        PolicyKind::Unlimited => Policy::token_bucket(max_rate, Policy::bandwidth(max_rate).burst()),
        PolicyKind::Bucket { rate, burst, slack } if max_rate.as_per_second() < rate.as_per_second() => {
            let scaled_burst =
                (burst as f64 * max_rate.as_per_second() / rate.as_per_second()).round() as u64;
            Policy::token_bucket(max_rate, scaled_burst).slack(slack)
        }
        PolicyKind::Window { rate, kind } if max_rate.as_per_second() < rate.as_per_second() => {
            let window_tokens = max_rate.tokens_accrued_in(rate.period()).max(1);
            Policy::from_kind(PolicyKind::Window { rate: Rate::new(window_tokens, rate.period()), kind })
        }
        _ => policy,
    }
}
