//! Every owner of an open grant closes it, so that no tokens stay unsettled.

use std::panic::UnwindSafe;

use futures_util::FutureExt;
use tokio::io::AsyncBufReadExt;
use tokio::task::coop::{consume_budget, has_budget_remaining};

use crate::{Limiter, Throttled, reserve_all};

fn create_limiter() -> Limiter {
    Limiter::new("1/h,burst=100".parse().unwrap())
}

fn count_unsettled_tokens(limiter: &Limiter) -> u64 {
    limiter.visit_state(|state| state.meter.unsettled_tokens())
}

#[tokio::test(start_paused = true)]
async fn reserve_that_yields_has_no_open_grant() {
    let limiter = create_limiter();
    while has_budget_remaining() {
        consume_budget().await;
    }
    let mut reserve = Box::pin(limiter.reserve(7..=7));
    assert!(reserve.as_mut().now_or_never().is_none());
    assert_eq!(count_unsettled_tokens(&limiter), 0);
    drop(reserve);
    assert_eq!(limiter.available(), 100);
}

#[tokio::test(start_paused = true)]
async fn waiting_reserve_all_refunds_and_closes_earlier_grants() {
    let full_limiter = create_limiter();
    let empty_limiter = create_limiter();
    empty_limiter.charge(100);
    let costs = [(&full_limiter, 7), (&empty_limiter, 1)];
    let mut reserve = Box::pin(reserve_all(&costs));
    assert!(reserve.as_mut().now_or_never().is_none());
    assert_eq!(count_unsettled_tokens(&full_limiter), 0);
    assert_eq!(full_limiter.available(), 100);
}

#[tokio::test(start_paused = true)]
async fn replacing_read_limiter_closes_peek_grant_and_releases_handle() {
    let first_limiter = create_limiter();
    let second_limiter = create_limiter();
    let mut reader = Throttled::new(&b"abcde"[..]).limit_reads(first_limiter.clone());
    reader.fill_buf().await.unwrap();
    assert_eq!(count_unsettled_tokens(&first_limiter), 5);

    reader.set_read_limiter(second_limiter.clone());
    assert_eq!(count_unsettled_tokens(&first_limiter), 0);
    assert!(!first_limiter.is_shared());

    reader.fill_buf().await.unwrap();
    assert_eq!(count_unsettled_tokens(&second_limiter), 5);
    drop(reader);
    assert_eq!(count_unsettled_tokens(&second_limiter), 0);
    assert_eq!(second_limiter.available(), 100);
}

#[test]
fn acquire_futures_are_unwind_safe() {
    fn assert_unwind_safe(_: impl UnwindSafe) {}
    let limiter = create_limiter();
    assert_unwind_safe(limiter.acquire(1));
    assert_unwind_safe(limiter.ready());
    assert_unwind_safe(limiter.reserve(1..=1));
}
