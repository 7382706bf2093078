//! Random callers on random trees under random reconfiguration. No task busy-loops, every waiter completes, and no
//! token remains held. The scheduler's internal assertions check its other invariants.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;

use fastrand::Rng;
use futures_util::{StreamExt, poll, stream};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::runtime::Builder;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{Instant, sleep, timeout};
use tokio_shaper::test::Mock;
use tokio_shaper::{Limiter, Policy, Rate, ShapeStreamExt, Share, Throttled, acquire_all};

use test_support::paused::*;

fn generate_policy(rng: &mut Rng) -> Policy {
    let rate = Rate::new(rng.u64(1..200), ms([20, 100, 1_000][rng.usize(..3)]));
    match rng.usize(..10) {
        0 => Policy::unlimited(),
        1 => Policy::blocked(),
        2..6 => Policy::token_bucket(rate, rng.u64(1..4).pow(rng.u32(..5))),
        choice => window_policies(rate)[choice - 6].clone(),
    }
}

/// Runs one operation, selected by `operation_index`, on `primary` or on both limiters.
async fn run_operation(operation_index: u8, primary: &Limiter, secondary: &Limiter, tokens: u64) {
    let data = vec![0; tokens as usize];
    let new_slow_writer = || Mock::new().at_most(9).delay(ms(tokens % 3));
    match operation_index {
        0 => primary.acquire(tokens).await,
        1 => _ = acquire_all(&[(primary, tokens), (secondary, 1)]).await,
        2 => primary.reserve(1..=tokens).await.settle(tokens / 2),
        3 => {
            primary.ready().await;
            primary.charge(tokens);
        }
        4 => {
            let items =
                stream::iter(0..3).throttled(primary.clone()).throttled_by(secondary.clone(), |_| tokens);
            items.count().await;
        }
        5 => Throttled::new(new_slow_writer()).limit_writes(primary.clone()).write_all(&data).await.unwrap(),
        6 => {
            let mut disk = Throttled::new(new_slow_writer())
                .limit_writes(primary.clone())
                .limit_write_ops(secondary.clone());
            disk.write_all(&data).await.unwrap();
        }
        7 | 8 => {
            let writer = Throttled::new(new_slow_writer())
                .limit_writes(primary.clone())
                .limit_writes(secondary.clone());
            let mut writer = if operation_index == 8 { writer.whole_packets() } else { writer };
            writer.write_all(&data).await.unwrap();
        }
        9 => {
            let reader =
                Throttled::new(&data[..]).limit_reads(primary.clone()).limit_reads(secondary.clone());
            _ = reader.lines().next_line().await;
        }
        10 => {
            // The second request replaces the first, if that one times out.
            let mut acquirer = primary.acquirer();
            _ = timeout(ms(tokens), acquirer.acquire(tokens * 2)).await;
            for _ in 0..tokens {
                acquirer.transfer(2, |_| Ok::<_, ()>(1)).await.unwrap();
            }
        }
        _ => {
            let reader = Throttled::new(BufReader::new(&data[..])).limit_reads(primary.clone());
            _ = reader.lines().next_line().await;
        }
    }
}

async fn run_scenario(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let should_stop = Rc::new(Cell::new(false));
    let mut limiters: Vec<Limiter> = Vec::new();
    for _ in 0..rng.usize(1..6) {
        let share =
            Share::default().priority(rng.i16(-1..=1)).guaranteed(Rate::per_second(rng.u64(..2) * 30));
        limiters.push(match limiters.get(rng.usize(..=limiters.len())) {
            Some(parent) => parent.child_with(generate_policy(&mut rng), share),
            None => Limiter::new(generate_policy(&mut rng)),
        });
    }
    let callers: Vec<_> = (0..rng.usize(1..8))
        .map(|_| {
            let [primary, secondary] = [(); 2].map(|()| limiters[rng.usize(..limiters.len())].clone());
            let operation_index = rng.u8(..12);
            let polling_mode = rng.u8(..4);
            let mut rng = rng.fork();
            let should_stop = Rc::clone(&should_stop);
            let mut operation_loop = Box::pin(async move {
                while !should_stop.get() {
                    let mut operation =
                        pin!(run_operation(operation_index, &primary, &secondary, rng.u64(1..8).pow(2)));
                    match polling_mode {
                        0 => _ = timeout(ms(rng.u64(..200)), operation).await,
                        1 => {
                            while poll!(&mut operation).is_pending() {
                                sleep(ms(rng.u64(1..300))).await;
                            }
                        }
                        _ => operation.await,
                    }
                    sleep(ms(1)).await;
                }
            });
            let mut last_polled_at = Instant::now();
            let mut same_instant_poll_count = 0;
            spawn_local(poll_fn(move |cx| {
                let now = Instant::now();
                if now == last_polled_at {
                    same_instant_poll_count += 1;
                } else {
                    same_instant_poll_count = 0;
                }
                last_polled_at = now;
                assert!(
                    same_instant_poll_count < 2_000,
                    "seed {seed}: operation {operation_index} is in a busy loop"
                );
                operation_loop.as_mut().poll(cx)
            }))
        })
        .collect();
    for _ in 0..20 {
        sleep(ms(rng.u64(..400))).await;
        let limiter = &limiters[rng.usize(..limiters.len())];
        match rng.u8(..6) {
            0 => limiter.pause_for(ms(rng.u64(..300))),
            1 => limiter.set_share(Share::default().weight(rng.u32(1..9))),
            2 => _ = limiter.try_acquire(rng.u64(..20)),
            _ => limiter.set_policy(generate_policy(&mut rng)),
        }
    }

    should_stop.set(true);
    for limiter in &limiters {
        limiter.set_policy(bucket_policy(10_000, 1_000));
    }
    for caller in callers {
        timeout(secs(120), caller)
            .await
            .unwrap_or_else(|_| panic!("seed {seed}: a caller did not complete within 120 s"))
            .unwrap();
    }
    sleep(secs(60)).await;
    for limiter in &limiters {
        assert_eq!((limiter.available(), limiter.stats().waiters), (1_000, 0), "seed {seed}");
    }
}

#[test]
fn random_reconfiguration_causes_no_busy_loop_lost_wakeup_or_token_leak() {
    for seed in seed_range(3_000) {
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        LocalSet::new().block_on(&runtime, run_scenario(seed));
    }
}
