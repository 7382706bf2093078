//! Acquiring from several limiters at once: `acquire_all`, its variants, and adapters with two limiters.

use futures_util::{FutureExt, StreamExt, poll, stream};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};
use tokio_shaper::test::{Mock, Timeline};
use tokio_shaper::{
    DeniedKind, Limiter, Policy, Rate, ShapeStreamExt, Throttled, acquire_all, acquire_all_within,
    try_acquire_all,
};

use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn try_acquire_all_is_atomic_and_retry_after_covers_all_limiters() {
    let full = new_bucket(10, 10);
    let slow = new_drained_bucket(1, 10);
    let fast = new_drained_bucket(10, 10);
    let costs = [(&full, 5), (&fast, 5), (&slow, 2)];
    assert_eq!(try_acquire_all(&costs).unwrap_err().retry_after(), Some(secs(2)));
    assert_eq!((full.available(), full.stats().refusals(), slow.stats().refusals()), (10, 0, 1));
    sleep(secs(2)).await;
    assert_eq!(try_acquire_all(&costs), Ok(()));
    assert_eq!([&full, &slow, &fast].map(Limiter::available), [5, 0, 5]);
    assert_eq!(try_acquire_all(&[(&full, 4), (&full, 4)]).unwrap_err().retry_after(), Some(ms(300)));
    assert_eq!(try_acquire_all(&[]), Ok(()));
    assert_eq!(try_acquire_all(&[(&Limiter::new(Policy::blocked()), 0)]), Ok(()));
}

#[tokio::test(start_paused = true)]
async fn cost_above_burst_is_denied() {
    let full = new_bucket(10, 10);
    let blocked_limiter = Limiter::new(Policy::blocked());
    for costs in [[(&blocked_limiter, 1), (&full, 11)], [(&full, 6), (&full, 5)]] {
        let results =
            [try_acquire_all(&costs), acquire_all(&costs).await, acquire_all_within(&costs, secs(9)).await];
        assert_eq!(results.map(|result| result.unwrap_err().kind()), [DeniedKind::TooLarge; 3]);
    }
    let drained = new_drained_bucket(10, 10);
    let reduce_burst = async {
        sleep(ms(100)).await;
        drained.set_policy(bucket_policy(10, 2));
    };
    let costs = [(&full, 5), (&drained, 5)];
    let (result, ()) = tokio::join!(acquire_all(&costs), reduce_burst);
    assert_eq!(result.unwrap_err().kind(), DeniedKind::TooLarge);
    assert_eq!((full.stats().granted, drained.stats().granted), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn waiting_for_one_limiter_holds_no_tokens_of_other() {
    for is_reversed in [false, true] {
        let full = new_bucket(10, 10);
        let slow = new_drained_bucket(1, 5);
        let mut costs = [(&full, 10), (&slow, 5)];
        if is_reversed {
            costs.reverse();
        }
        let mut acquire = Box::pin(acquire_all(&costs));
        assert!(poll!(&mut acquire).is_pending());
        assert_eq!(full.try_acquire(10), Ok(()));
        assert_eq!(measure_duration(async { acquire.await.unwrap() }).await, secs(5));
        assert_eq!((full.available(), slow.available()), (0, 0));

        assert!(timeout(secs(2), acquire_all(&costs)).await.is_err());
        assert_eq!((full.available(), slow.available(), slow.stats().waiters), (10, 2, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn repeated_limiter_waits_for_sum_of_costs() {
    let limiter = new_drained_bucket(10, 10);
    assert_eq!(measure_duration(acquire_all(&[(&limiter, 3), (&limiter, 4)])).await, ms(700));
    assert_eq!(limiter.stats().granted, 7);
}

#[tokio::test(start_paused = true)]
async fn acquire_all_within_is_denied_immediately_or_at_deadline() {
    let fast = new_drained_bucket(10, 10);
    let slow = new_drained_bucket(1, 10);
    let costs = [(&fast, 1), (&slow, 2)];
    let denied = acquire_all_within(&costs, secs(1)).now_or_never().unwrap().unwrap_err();
    assert_eq!((denied.kind(), denied.retry_after()), (DeniedKind::TimedOut, Some(secs(2))));
    assert_eq!(measure_duration(async { acquire_all_within(&costs, secs(2)).await.unwrap() }).await, secs(2));
    let timed_acquire = measure_duration(async { acquire_all_within(&costs, secs(3)).await.unwrap_err() });
    let (elapsed, ()) = tokio::join!(timed_acquire, async { slow.pause_for(secs(60)) });
    assert_eq!(elapsed, secs(3));
}

#[tokio::test(start_paused = true)]
async fn no_limiter_order_deadlocks_or_starves() {
    for (rate, burst, contender_count) in [(10, 1, 0), (10, 1, 5), (1_000, 1, 20), (100, 10, 20)] {
        let limiters = [
            new_drained_bucket(rate, burst),
            new_drained_bucket(rate + 3, burst),
            new_drained_bucket(2 * rate, burst),
        ];
        let direct_acquires =
            limiters.each_ref().map(|limiter| spawn_acquire_loops(limiter, contender_count, burst));
        let multi_acquires = [[0, 1, 2], [2, 1, 0], [1, 0, 2], [1, 2, 0]].map(|order| {
            let limiters = limiters.clone();
            let timeline = Timeline::new();
            let task_timeline = timeline.clone();
            tokio::spawn(async move {
                while acquire_all(&order.map(|index| (&limiters[index], burst))).await.is_ok() {
                    task_timeline.record(burst);
                }
            });
            timeline
        });
        let grant_interval = ms(1_000 * burst / rate);
        sleep(grant_interval * 3_000).await;
        for timeline in &multi_acquires {
            timeline.during(..grant_interval * 3_000).assert_longest_gap(grant_interval * 300);
        }
        for (limiter, direct_acquires) in limiters.iter().zip(&direct_acquires) {
            Timeline::merge(multi_acquires.iter().chain([direct_acquires])).assert_obeys(&limiter.policy());
            limiter.pause_for(secs(1_000_000));
        }
        let slowest_limiter_tokens =
            Timeline::merge(multi_acquires.iter().chain([&direct_acquires[0]])).total();
        // With no spare burst, tokens overflow until all three limiters have tokens at the same time.
        assert!(
            slowest_limiter_tokens >= 1_800 * burst,
            "{slowest_limiter_tokens} tokens at {rate}/s with {contender_count} contenders"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn io_obeys_operation_and_byte_limits() {
    for (buffer_size, write_count) in [(10, 1_000), (500, 200)] {
        let operation_limiter = new_drained_bucket(100, 1);
        let byte_limiter = new_drained_bucket(10_000, 10_000);
        let buffer = vec![0; buffer_size];
        let mut disk = Throttled::new(Mock::new())
            .limit_writes(byte_limiter.clone())
            .limit_write_ops(operation_limiter.clone());
        let elapsed = measure_duration(async {
            for _ in 0..write_count {
                disk.write_all(&buffer).await.unwrap();
            }
        })
        .await;
        assert_eq!(elapsed, secs(10));
        assert_eq!(
            (operation_limiter.stats().granted, byte_limiter.stats().granted),
            (write_count, write_count * buffer_size as u64)
        );
    }

    let operation_limiter = new_bucket(1, 2);
    let mut disk = Throttled::new(&b"one\ntwo\nsix\n"[..]).limit_read_ops(operation_limiter.clone());
    assert_eq!(disk.read(&mut []).await.unwrap() + disk.read(&mut [0; 4]).await.unwrap(), 4);
    assert_eq!(measure_duration(disk.lines().next_line()).await, secs(0));
    assert_eq!(operation_limiter.stats().granted, 2);
}

#[tokio::test(start_paused = true)]
async fn writers_saturating_operation_and_byte_limits_all_progress() {
    let operation_limiter = new_drained_bucket(1_000, 10);
    let byte_limiter = new_drained_bucket(MB, 20_000);
    let timelines = [100, 100, 1_000, 4_000, 4_000].map(|buffer_size| {
        let timeline = Timeline::new();
        let mut disk = Throttled::new(timeline.watch(Mock::new()))
            .limit_writes(byte_limiter.clone())
            .limit_write_ops(operation_limiter.clone());
        tokio::spawn(async move { while disk.write_all(&vec![0; buffer_size]).await.is_ok() {} });
        timeline
    });
    sleep(secs(10)).await;
    for timeline in &timelines {
        timeline.assert_longest_gap(ms(100));
    }
    Timeline::merge(&timelines).assert_obeys(&byte_limiter.policy());
    Timeline::merge(&timelines).assert_rate(Rate::per_second(MB), 0.05);
    assert!((9_500..=10_010).contains(&operation_limiter.stats().granted), "{:?}", operation_limiter.stats());
}

#[tokio::test(start_paused = true)]
async fn stream_obeys_message_and_byte_limits() {
    let message_limiter = new_bucket(10, 1);
    let byte_limiter = new_bucket(100, 100);
    let timeline = Timeline::new();
    let items = stream::iter([1, 1, 1, 99, 250, 1])
        .throttled_by(byte_limiter.clone(), |&size| size)
        .throttled(message_limiter.clone());
    timeline.watch(items).count().await;
    assert_eq!(event_times_ms(&timeline), [0, 100, 200, 300, 2_790, 2_890]);
    assert_eq!((message_limiter.stats().granted, byte_limiter.stats().granted), (6, 353));
}

#[tokio::test(start_paused = true)]
async fn multi_acquire_on_contended_limiters_completes_within_few_dispatches() {
    for limiter_count in 2..=4 {
        let mut limiters = Vec::new();
        for _ in 0..limiter_count {
            limiters.push(new_bucket(1, 1));
            spawn_acquire_loops(limiters.last().unwrap(), 1, 1);
            sleep(ms(230)).await;
        }
        let costs: Vec<_> = limiters.iter().map(|limiter| (limiter, 1)).collect();
        let elapsed = measure_duration(acquire_all(&costs)).await;
        assert!(elapsed <= secs(4 * limiter_count), "{limiter_count} limiters took {elapsed:?}");
    }

    let slow = Limiter::new(Policy::leaky_bucket(Rate::per_minute(1)));
    let fast = new_bucket(10, 1);
    spawn_acquire_loops(&slow, 1, 1);
    let fast_contender = spawn_acquire_loops(&fast, 1, 1);
    sleep(ms(50)).await;
    assert!(measure_duration(acquire_all(&[(&slow, 1), (&fast, 1)])).await <= secs(121));
    fast_contender.assert_longest_gap(ms(200));
}

#[tokio::test(start_paused = true)]
async fn multi_acquires_with_shared_ancestor_do_not_deadlock() {
    for (child_policy, contender_count) in
        [(Policy::unlimited(), 0), (Policy::unlimited(), 2), (bucket_policy(4, 1), 2)]
    {
        let root = new_bucket(10, 2);
        let middle = root.child(Policy::unlimited());
        let first_leaf = middle.child(child_policy.clone());
        let second_leaf = root.child(child_policy).child(Policy::unlimited());
        let direct_acquires = [
            spawn_acquire_loops(&first_leaf, contender_count, 1),
            spawn_acquire_loops(&second_leaf, contender_count, 1),
            spawn_acquire_loops(&root, contender_count, 2),
        ];
        let multi_acquires = Timeline::new();
        let acquire_loops = (0..8).map(async |_| {
            for _ in 0..5 {
                acquire_all(&[(&first_leaf, 1), (&second_leaf, 1)]).await.unwrap();
                multi_acquires.record(2);
            }
        });
        let completion_timeout = secs(if contender_count == 0 { 9 } else { 240 });
        timeout(completion_timeout, futures_util::future::join_all(acquire_loops)).await.unwrap();
        Timeline::merge(direct_acquires.iter().chain([&multi_acquires])).assert_obeys(&root.policy());
        assert_eq!(middle.stats().granted, direct_acquires[0].total() + 40);
        root.set_policy(Policy::blocked());
    }

    let limiter = new_bucket(100, 5);
    tokio::spawn(stream::repeat(()).throttled_by(limiter.clone(), |()| 5).count());
    sleep(secs(1)).await;
    assert!(measure_duration(acquire_all(&[(&limiter, 1); 3])).await <= ms(100));
}

#[tokio::test(start_paused = true)]
async fn zero_cost_does_not_wait_for_blocked_limiter() {
    let drained = new_drained_bucket(10, 1);
    let blocked = Limiter::new(Policy::blocked());
    assert_eq!(measure_duration(acquire_all(&[(&drained, 1), (&blocked, 0)])).await, ms(100));
}

#[tokio::test(start_paused = true)]
async fn nested_wrappers_under_one_parent_progress_and_are_both_charged() {
    let link = Limiter::new("100kB/s,initial=0".parse().unwrap());
    let new_child = || link.child(Policy::unlimited());
    let inner = Throttled::new(tokio::io::sink()).limit_writes(new_child());
    let mut socket = Throttled::new(inner).limit_writes(new_child());
    let write = socket.write_all(&[0; 100_000]);
    assert_duration_near(measure_duration(timeout(secs(9), write)).await, 2_000, 100);
}

#[tokio::test(start_paused = true)]
async fn multi_acquire_started_before_policy_change_does_not_block_others() {
    for initial_policy in [Policy::blocked(), Policy::token_bucket(Rate::per_hour(10), 10).initial(0)] {
        let first = Limiter::new(initial_policy);
        let second = Limiter::new("1/h,initial=0".parse().unwrap());
        let mut acquire = Box::pin(async { acquire_all(&[(&first, 10), (&second, 1)]).await });
        assert!(timeout(ms(10), &mut acquire).await.is_err());
        first.set_policy(bucket_policy(100, 10));
        let contender = spawn_acquire_loops(&first, 1, 5);
        assert!(timeout(secs(60), acquire).await.is_err());
        contender.assert_rate(Rate::per_second(100), 0.02);
    }
}

#[tokio::test(start_paused = true)]
async fn operation_and_byte_limits_under_one_parent_progress_or_wait_without_spinning() {
    for (parent_policy, should_complete) in
        [("1000/s,burst=3", true), ("101/s,fixed-window", true), ("10/s,burst=1", false)]
    {
        let parent = Limiter::new(parent_policy.parse().unwrap());
        let [byte_limiter, operation_limiter] = [(); 2].map(|()| parent.child(Policy::unlimited()));
        let mut disk =
            Throttled::new(Mock::new()).limit_writes(byte_limiter).limit_write_ops(operation_limiter);
        let mut write = Box::pin(disk.write_all(&[0; 500]));
        let mut poll_count = 0;
        let counted_write = std::future::poll_fn(|cx| {
            poll_count += 1;
            assert!(poll_count < 5_000, "write was polled {poll_count} times under {parent:?}");
            write.as_mut().poll(cx)
        });
        assert_eq!(timeout(secs(60), counted_write).await.is_ok(), should_complete, "{parent:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn reserve_all_does_not_exceed_burst_after_pause() {
    let word_limiter = parse_limiter("6000/min");
    let request_limiter = parse_limiter("600/min");
    let timeline = Timeline::new();
    request_limiter.pause_for(secs(120));
    for (word_limiter, request_limiter, timeline) in
        vec![(word_limiter, request_limiter, timeline.clone()); 30]
    {
        tokio::spawn(async move {
            let costs = [(&word_limiter, 1_000), (&request_limiter, 1)];
            timeline.record(tokio_shaper::reserve_all(&costs).await.unwrap()[0].amount());
        });
    }
    sleep(secs(361)).await;
    assert_eq!([timeline.during(..secs(121)).total(), timeline.total()], [6_000, 30_000]);
}

#[tokio::test(start_paused = true)]
async fn each_reserve_all_grant_is_settled_along_its_path() {
    let policies = algorithm_policies(Rate::per_day(100)).into_iter().filter(|policy| policy.burst() > 1);
    for (policy, pause_duration) in policies.flat_map(|policy| [(policy.clone(), secs(0)), (policy, secs(1))])
    {
        let root = Limiter::new(policy.clone());
        let other_root = Limiter::new(policy.clone());
        let first_child = root.child(policy.clone());
        let second_child = root.child(policy.clone());
        assert!(
            tokio_shaper::reserve_all(&[(&other_root, 1), (&first_child, 60), (&second_child, 60)])
                .await
                .is_err()
        );
        second_child.pause_for(pause_duration);
        let grants = tokio_shaper::reserve_all(&[
            (&first_child, 40),
            (&other_root, 9),
            (&second_child, 30),
            (&other_root, 0),
        ])
        .await
        .unwrap();
        assert_eq!((root.available(), root.stats().unsettled), (30, 70));
        sleep(secs(1)).await;
        for (grant, used_tokens) in grants.into_iter().zip([5, 2, 35, 1]) {
            grant.settle(used_tokens);
        }
        assert_eq!(
            [&root, &other_root].map(|limiter| (limiter.available(), limiter.stats().granted)),
            [(60, 40), (97, 3)],
            "{policy}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn frequently_polled_multi_acquire_waiting_on_one_limiter_is_not_queued_on_other() {
    let contended = new_bucket(10, 1);
    let slow = new_drained_bucket(1, 5);
    let costs = [(&contended, 1), (&slow, 5)];
    let mut acquire = tokio_test::task::spawn(acquire_all(&costs));
    assert!(acquire.poll().is_pending());
    let contenders = spawn_acquire_loops(&contended, 2, 1);
    for _ in 0..400 {
        sleep(ms(10)).await;
        assert!(!acquire.is_woken());
        assert!(acquire.poll().is_pending());
    }
    assert_eq!(contenders.total(), 40);
}
