//! Tests of the meters. The fast paths and the refunds are compared with simple reference computations.

use fastrand::Rng;

use super::accumulated::AccumulatedTokens;
use super::debit_record::DebitRecord;
use super::definition::Meter;
use crate::Policy;
use crate::time::{NEVER, Nanos};

const MILLISECOND: Nanos = 1_000_000;

const WINDOW_OPTIONS: [&str; 4] =
    ["fixed-window", "segmented-window,segments=4", "sliding-window", "sliding-log"];

fn parse_policy(policy_text: &str) -> Policy {
    policy_text.parse().unwrap()
}

fn create_meter(policy_text: &str) -> Meter {
    Meter::new(&parse_policy(policy_text), 0)
}

/// Returns the balance at `now` of a bucket with the policy `1/ns,burst=100`, after `debits`.
fn compute_reference_balance(debits: &[DebitRecord], now: Nanos) -> i128 {
    let mut balance: i128 = 100;
    let mut updated_at = 0;
    for debit in debits {
        balance = (balance + i128::from(debit.debited_at - updated_at)).min(100) - i128::from(debit.tokens);
        updated_at = debit.debited_at;
    }
    (balance + i128::from(now - updated_at)).min(100)
}

#[test]
fn low_watermark_is_at_most_half_of_bucket_capacity() {
    let meter = create_meter("100/s,burst=100,slack=0s");
    assert_eq!([1, 70, 100].map(|requested_tokens| meter.max_low_watermark(requested_tokens)), [50, 30, 0]);
}

#[test]
fn low_watermark_excludes_half_of_slack() {
    assert_eq!(create_meter("1000/s,burst=100,slack=20ms").max_low_watermark(100), 10);
}

#[test]
fn try_debit_matches_balance_check_followed_by_debit() {
    let window_policies = WINDOW_OPTIONS.map(|option| format!("40/100ns,{option}"));
    for policy_text in
        window_policies.iter().map(String::as_str).chain(["3/7ns,burst=40", "unlimited", "blocked"])
    {
        let mut meter = create_meter(policy_text);
        let mut reference = create_meter(policy_text);
        let mut rng = Rng::with_seed(1);
        let mut now = 0;
        for _ in 0..1_000 {
            now += rng.u64(..30);
            let tokens = rng.u64(1..25);
            let held_tokens = rng.u64(..5);
            let expects_grant = reference.balance(now) >= (tokens + held_tokens).into();
            assert_eq!(meter.try_debit(tokens, held_tokens, now), expects_grant, "{policy_text}");
            reference.debit(if expects_grant { tokens } else { 0 }, now);
            assert_eq!(meter.balance(now), reference.balance(now), "{policy_text}");
        }
    }
}

#[test]
fn initial_credit_is_debited_first_and_refunded_only_up_to_amount_spent() {
    for policy_text in ["10/s,initial=15", "10/s,fixed-window,initial=15"] {
        let mut meter = create_meter(policy_text);
        assert_eq!(meter.accumulated_balance(0), 15);
        assert!(meter.try_debit(12, 0, 0));
        meter.refund(4, 0, 0, 0);
        meter.refund(4, 0, 0, 0);
        assert_eq!(meter.balance(0), 11);
        assert_eq!(meter.max_immediate_tokens(), 15);
        meter.debit(5, 1);
        meter.debit(1, 2);
        meter.refund(1, 2, 0, 2);
        assert_eq!(
            meter.max_immediate_tokens(),
            10,
            "the initial credit received a refund for a debit that it did not cover"
        );
    }
    let mut meter = create_meter("10/s,initial=15");
    meter.change_policy(&parse_policy("10/s,burst=20"), 0, 0);
    assert_eq!(meter.balance(0), 15);
}

#[test]
fn wrapping_tat_decisions_match_bucket() {
    for policy_text in ["3/7ns,burst=40", "999999937/s,burst=40", "4000000000000/ns,burst=40", "0/s,burst=40"]
    {
        let mut meter = create_meter(policy_text);
        let mut reference = create_meter(policy_text);
        let mut rng = Rng::with_seed(2);
        let mut now = 1 << 62;
        for _ in 0..20 {
            let (params, mut state) = meter.export_wrapping_tat(0, now).unwrap();
            assert!(params.expires_at >= now + 30_000, "{policy_text}");
            for _ in 0..20 {
                now += rng.u64(..30);
                let tokens = [rng.u64(1..45), 40, 41, 1 << 63][rng.usize(..4)];
                let mut is_granted = false;
                if params.is_valid_for(tokens, now) {
                    match params.try_debit(state, tokens, now) {
                        Ok(new_state) => {
                            state = new_state;
                            is_granted = true;
                        }
                        Err(missing_units) => {
                            let available_at = now.saturating_add(params.accrual_duration(missing_units));
                            assert_eq!(available_at, reference.available_at(tokens, now), "{policy_text}");
                        }
                    }
                }
                assert_eq!(is_granted, reference.try_debit(tokens, 0, now), "{policy_text}");
                if is_granted && rng.bool() {
                    state = params.refund(state, tokens / 2).unwrap();
                    reference.refund(tokens / 2, now, 0, now);
                }
            }
            // If a product wrapped before `expires_at`, the state would be misread as a debt.
            assert!(params.try_debit(state, 0, params.expires_at - 1).is_ok());
            assert!(!params.is_valid_for(0, params.expires_at));
            assert_eq!(params.refund(state, 41), None);
            meter.import_wrapping_tat(0, state);
            assert_eq!(meter.balance(now), reference.balance(now), "{policy_text}");
        }
    }
}

#[test]
fn wrapping_tat_export_fails_for_active_slack_open_grant_large_values_or_window() {
    let mut with_waiter = create_meter("10/s");
    with_waiter.start_waiting(0);
    let mut with_open_grant = create_meter("10/s");
    with_open_grant.open_grant(0);
    let mut with_large_debt = create_meter("10/s");
    with_large_debt.debit(u64::MAX, 0);
    let with_large_burst = create_meter(&format!("1/ns,burst={},initial=0", 1u64 << 57));
    let window = create_meter("10/s,sliding-log");
    for mut meter in [with_waiter, with_open_grant, with_large_debt, with_large_burst, window] {
        assert!(meter.export_wrapping_tat(0, 0).is_none(), "{meter:?}");
    }
}

#[test]
fn late_refund_restores_balance_of_bucket_without_debit() {
    for seed in 0..300 {
        let mut meter = create_meter("1/ns,burst=100");
        let mut rng = Rng::with_seed(seed);
        let mut debits = Vec::new();
        let mut now = 0;
        meter.open_grant(0);
        for _ in 0..14 {
            now += rng.u64(1..25);
            let tokens = rng.u64(..40);
            debits.push(DebitRecord { debited_at: now, tokens });
            meter.debit(tokens, now);
            let index = rng.usize(..debits.len());
            let refunded_tokens = rng.u64(..=debits[index].tokens) * rng.u64(..2);
            debits[index].tokens -= refunded_tokens;
            meter.refund(refunded_tokens, debits[index].debited_at, 0, now);
            assert_eq!(meter.balance(now), compute_reference_balance(&debits, now), "seed {seed}");
        }
    }
}

#[test]
fn full_peak_history_overestimates_only_peak_closest_to_neighbour() {
    // Each peak is 4 tokens below the previous one, except for one that is 1 token below.
    let debits = Vec::from_iter(
        (1..=17).map(|step| DebitRecord { debited_at: step * 10, tokens: if step == 9 { 11 } else { 14 } }),
    );
    for index in 0..debits.len() {
        let mut meter = create_meter("1/ns,burst=100");
        meter.open_grant(0);
        for debit in &debits {
            meter.debit(debit.tokens, debit.debited_at);
        }
        // The refund far exceeds the debit, so the free capacity at the next peak determines the result.
        meter.refund(1_000, debits[index].debited_at, 0, 170);
        let free_capacity = match debits.get(index + 1) {
            Some(next_debit) => 100 - compute_reference_balance(&debits[..=index], next_debit.debited_at),
            None => 1_000,
        };
        let merge_error = i128::from(index == 8);
        let expected_balance =
            (compute_reference_balance(&debits, 170) + free_capacity - merge_error).min(100);
        assert_eq!(meter.balance(170), expected_balance, "index {index}");
    }
}

#[test]
fn refund_after_policy_change_is_bounded_by_both_bursts() {
    // Without the grant, the bucket would have been full under the old burst, and then clamped to the new one.
    for (old_policy, new_policy, now, later_tokens, expected_balance) in
        [("1/ns,burst=10", "1/ns,burst=50", 8, 0, 10), ("1/ns,burst=50", "1/ns,burst=10", 0, 6, 4)]
    {
        let mut meter = create_meter(old_policy);
        meter.open_grant(0);
        meter.debit(8, 0);
        meter.change_policy(&parse_policy(new_policy), 0, now);
        meter.debit(later_tokens, now);
        meter.refund(8, 0, 0, now);
        assert_eq!(meter.balance(now), expected_balance, "{old_policy}");
    }
}

#[test]
fn grant_opened_before_rate_change_is_refunded() {
    let mut meter = create_meter("1/s,burst=10");
    meter.open_grant(0);
    meter.debit(8, 0);
    meter.change_policy(&parse_policy("2/s,burst=10"), 0, 0);
    meter.refund(8, 0, 0, 0);
    assert_eq!(meter.balance(0), 10);
}

#[test]
fn refund_without_open_grant_is_reduced_by_untracked_accrual() {
    for (has_open_grant, expected_balance) in [(false, 20 + 3 + 7), (true, 20 + 3 + 10)] {
        let mut meter = create_meter("1/ns,burst=100,initial=30");
        if has_open_grant {
            meter.open_grant(0);
        }
        meter.debit(10, 0);
        meter.refund(10, 0, 3, 3);
        assert_eq!(meter.balance(3), expected_balance);
    }
}

#[test]
fn refund_of_accumulated_tokens_raises_peaks_for_earlier_grant() {
    let mut meter = create_meter("1/ns,burst=100");
    let mut accumulated = AccumulatedTokens::new(1);
    meter.open_grant(0);
    meter.debit(10, 0);
    meter.debit(50, 1);
    accumulated.record_debit(50, 1);
    meter.debit(30, 20);
    meter.refund_accumulated(&accumulated, 30, 20);
    meter.refund(10, 0, 0, 20);
    assert_eq!(
        meter.balance(20),
        compute_reference_balance(&[DebitRecord { debited_at: 20, tokens: 30 }], 20)
    );
}

#[test]
fn accumulated_tokens_are_refunded_to_window_after_many_empty_debits() {
    let mut meter = create_meter("10/s,sliding-log");
    let mut accumulated = AccumulatedTokens::new(0);
    meter.debit(10, 0);
    accumulated.record_debit(10, 0);
    for now in 1..1_000 {
        accumulated.record_debit(0, now);
    }
    meter.refund_accumulated(&accumulated, 0, 1_000);
    assert_eq!(meter.balance(1_000), 10);
}

#[test]
fn bucket_is_exact_when_units_exceed_64_bits() {
    let day = 86_400_000 * MILLISECOND;
    let mut meter = create_meter("7/day,burst=1000000000000,initial=0");
    assert_eq!(meter.available_at(7_000_000, 0), NEVER);
    assert_eq!(meter.balance(100_000 * day), 700_000);
    meter.debit(1_400_000, 0);
    assert_eq!(meter.available_at(0, 0), 200_000 * day);
}

#[test]
fn size_limits_depend_on_burst_capacity_and_window_algorithm() {
    let max_atomic_tokens = ["100/s,burst=50", "10000/s,burst=2"]
        .map(|policy_text| create_meter(policy_text).size_limits().max_atomic_tokens);
    assert_eq!(max_atomic_tokens, [50, 51]);
    let granularities =
        WINDOW_OPTIONS.map(|option| create_meter(&format!("2560/s,{option}")).size_limits().granularity);
    assert_eq!(granularities, [1, 1, 10, 1]);
}

#[test]
fn availability_of_request_above_window_limit_is_measured_from_first_part() {
    let available_at_ms = WINDOW_OPTIONS.map(|option| {
        create_meter(&format!("10/s,{option}")).available_at(25, 5_600 * MILLISECOND) / MILLISECOND
    });
    assert_eq!(available_at_ms, [7_000, 7_500, 7_000, 7_600]);
}

#[test]
fn window_debt_gives_negative_balance_and_survives_algorithm_change() {
    let mut meter = create_meter("10/s,sliding-window");
    meter.debit(11, 0);
    assert!((0..1_100).step_by(50).all(|now_ms| meter.balance(now_ms * MILLISECOND) < 0));

    let mut meter = create_meter("10/s,fixed-window");
    meter.debit(35, 0);
    meter.change_policy(&parse_policy("10/s,sliding-log"), 0, 0);
    assert_eq!(meter.available_at(0, 0), 3_000 * MILLISECOND);
}

#[test]
fn sliding_log_expires_entries_individually_until_merged() {
    // The merge interval is 1,000 ns, so the 1,024 entries merge into 103.
    let mut meter = create_meter("5000/128us,sliding-log");
    for index in 0..1_024 {
        meter.debit(1, index * 100);
    }
    for index in 0..2_000 {
        meter.debit(0, 102_301 + index);
    }
    assert_eq!(meter.balance(128_250), 5_000 - 1_021);
    meter.debit(1, 110_000);
    let used_tokens =
        [128_899, 128_900, 129_899, 129_900, 230_299, 230_300].map(|now| 5_000 - meter.balance(now));
    assert_eq!(used_tokens, [1_025, 1_015, 1_015, 1_005, 5, 1]);
}

#[test]
fn window_refund_applies_only_to_entry_of_original_debit() {
    let mut meter = create_meter("10/100ns,sliding-log");
    meter.debit(3, 0);
    meter.debit(4, 10);
    meter.refund(4, 10, 0, 20);
    assert_eq!(meter.balance(20), 7);
    assert_eq!(meter.balance(100), 10);
    meter.debit(5, 100);
    meter.refund(3, 0, 0, 100);
    assert_eq!(meter.balance(100), 5);

    let mut meter = create_meter("10/100ns,sliding-window");
    meter.debit(6, 0);
    meter.debit(3, 100);
    meter.refund(4, 0, 0, 100);
    assert_eq!(meter.balance(100), 5);
    meter.refund(2, 0, 0, 200);
    assert_eq!(meter.balance(200), 7);
}

#[test]
fn refund_at_time_of_policy_change_is_bounded_by_both_bursts() {
    // The refund exceeds the debit, so the peak history determines the result.
    for (old_burst, new_burst, later_tokens, expected_balance) in
        [(10, 50, 0, 2 + 8), (50, 45, 5, 42 - 5 + 3)]
    {
        let mut meter = create_meter(&format!("1/ns,burst={old_burst}"));
        meter.open_grant(0);
        meter.debit(8, 5);
        meter.change_policy(&parse_policy(&format!("1/ns,burst={new_burst}")), 0, 5);
        meter.debit(later_tokens, 5);
        meter.refund(20, 5, 0, 5);
        assert_eq!(meter.balance(5), expected_balance);
    }
}

#[test]
fn refund_at_time_of_change_from_window_is_bounded_by_new_burst() {
    let mut meter = create_meter("10/s,fixed-window");
    meter.open_grant(0);
    meter.debit(8, 5);
    meter.change_policy(&parse_policy("1/s,burst=4"), 0, 5);
    meter.debit(2, 5);
    meter.refund(8, 5, 0, 5);
    assert_eq!(meter.balance(5), 2);
}

#[test]
fn window_balance_is_negative_before_repayment_even_if_future_window_is_empty() {
    let mut meter = create_meter("10/100ns,fixed-window");
    meter.debit(11, 0);
    meter.refund(1, 100, 0, 100);
    assert_eq!(meter.balance(99), -1);
}
