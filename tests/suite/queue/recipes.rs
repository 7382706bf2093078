//! The rate, the bound and the shutdown of each recipe in docs/consumers.md. The files in `guide/` are its code blocks.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tokio::time::{Instant, sleep};
use tokio_shaper::test::Timeline;

use test_support::paused::*;

#[test]
fn guide_contains_exactly_the_tested_recipes() {
    let guide = include_str!("../../../docs/consumers.md");
    let code_blocks = guide.split("```rust\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let recipes = [
        include_str!("guide/channel.rs"),
        include_str!("guide/results.rs"),
        include_str!("guide/tenants.rs"),
        include_str!("guide/fetch.rs"),
        include_str!("guide/partitions.rs"),
        include_str!("guide/prefetch.rs"),
        include_str!("guide/batches.rs"),
    ];
    assert_eq!(Vec::from_iter(code_blocks), recipes);
}

mod channel {
    use super::*;
    include!("guide/channel.rs");

    #[tokio::test(start_paused = true)]
    async fn jobs_match_rate_and_shutdown_loses_none() {
        let (sender, mut jobs) = tokio::sync::mpsc::channel(100);
        (0..100).for_each(|job| sender.try_send(job).unwrap());
        let timeline = Timeline::new();
        consume(&mut jobs, new_bucket(10, 1), sleep(ms(2_050)), |_| timeline.record(1)).await;
        timeline.assert_obeys(&bucket_policy(10, 1));
        assert_eq!((timeline.total(), jobs.len()), (21, 79));
    }
}

mod results {
    use super::*;
    include!("guide/results.rs");

    #[tokio::test(start_paused = true)]
    async fn bytes_match_rate_and_shutdown_returns_held_message() {
        let messages = futures_util::stream::iter((0..).map(|index| Ok(vec![index; 100])));
        let timeline = Timeline::new();
        let record = |message: Vec<u8>| timeline.record(message.len() as u64);
        let held_message = consume(messages, new_bucket(1_000, 100), sleep(ms(2_050)), record).await;
        timeline.assert_obeys(&bucket_policy(1_000, 100));
        assert_eq!((timeline.total(), held_message.unwrap()), (2_100, Some(vec![21; 100])));
    }

    #[tokio::test(start_paused = true)]
    async fn error_is_returned_without_waiting_for_tokens() {
        let messages = futures_util::stream::iter([Err(io::Error::other("disconnected"))]);
        let result = consume(messages, parse_limiter("blocked"), sleep(secs(1)), drop).await;
        assert_eq!(result.unwrap_err().to_string(), "disconnected");
    }
}

mod tenants {
    use super::*;
    include!("guide/tenants.rs");

    #[tokio::test(start_paused = true)]
    async fn tenants_receive_rate_or_permits_and_shutdown_completes_all_jobs() {
        let starts = [Timeline::new(), Timeline::new()];
        let mut workers = JoinSet::new();
        let sender = start_workers(&mut workers, |_, (timeline, service_ms): (Timeline, u64)| {
            timeline.record(1);
            sleep(ms(service_ms))
        })
        .unwrap();
        for (tenant, timeline, service_ms) in [("slow", &starts[0], 1_000), ("fast", &starts[1], 10)] {
            (0..100).for_each(|_| sender.try_send(tenant.into(), (timeline.clone(), service_ms)).unwrap());
        }
        drop(sender);
        assert_eq!(measure_duration(workers.join_all()).await, secs(50));
        starts[0].assert_most_in(ms(999), 2);
        starts[1].assert_obeys(&"10/s".parse().unwrap());
        assert!(starts[1].end() <= secs(10));
        assert_eq!(starts.map(|timeline| timeline.total()), [100; 2]);
    }
}

mod fetch {
    use super::*;
    include!("guide/fetch.rs");

    /// Receives for `receive_ms` from a broker with a round trip of 20 ms that is empty for `idle_ms`, and shuts down.
    /// Asserts that every fetched message is delivered, and returns the deliveries before the shutdown.
    async fn run_consumer(policy: &str, poller_count: usize, idle_ms: u64, receive_ms: u64) -> Timeline {
        let (fetches, deliveries) = (Timeline::new(), Timeline::new());
        let available_at = Instant::now() + ms(idle_ms);
        let broker_fetches = fetches.clone();
        let mut receiver = start_fetching(parse_limiter(policy), poller_count, move |max_count| {
            let fetches = broker_fetches.clone();
            async move {
                tokio::time::sleep_until(available_at.max(Instant::now() + ms(20))).await;
                fetches.record(max_count as u64);
                vec![(); max_count]
            }
        });
        let receive_all = async {
            while receiver.recv().await.is_some() {
                deliveries.record(1);
                assert!(fetches.total() - deliveries.total() <= ((poller_count + 1) * BATCH_SIZE) as u64);
            }
        };
        tokio::time::timeout(ms(receive_ms), receive_all).await.unwrap_err();
        receiver.close();
        let remaining_count = futures_util::StreamExt::count(receiver).await as u64;
        assert_eq!(deliveries.total() + remaining_count, fetches.total());
        assert!(fetches.events().len() as u64 * BATCH_SIZE as u64 <= fetches.total());
        deliveries.assert_obeys(&policy.parse().unwrap());
        deliveries
    }

    #[tokio::test(start_paused = true)]
    async fn eight_pollers_deliver_only_limit_after_idle_broker() {
        assert_eq!(run_consumer("10/s,sliding-log", 8, 15_000, 24_500).await.total(), 100);
    }

    #[tokio::test(start_paused = true)]
    async fn one_poller_delivers_full_rate_of_leaky_bucket() {
        assert_eq!(run_consumer("200/s,leaky-bucket", 1, 0, 3_018).await.total(), 600);
    }
}

mod partitions {
    use std::cell::{Cell, RefCell};

    use super::*;
    include!("guide/partitions.rs");

    /// Two partitions with unlimited records. Partition 1 is revoked after `REVOCATION_MS`.
    #[derive(Default)]
    struct MockConsumer {
        next_offsets: [Cell<u64>; 2],
        paused_flags: [Cell<bool>; 2],
        pause_count: Cell<usize>,
        has_revoked: Cell<bool>,
        commits: [RefCell<Vec<u64>>; 2],
        first_partition_starts: Timeline,
        started_at: Option<Instant>,
    }

    const REVOCATION_MS: u64 = 2_000;
    const SHUTDOWN_MS: u64 = 10_000;

    impl Consumer for MockConsumer {
        async fn next_event(&self) -> Option<Event> {
            loop {
                let elapsed = self.started_at.unwrap().elapsed();
                if elapsed >= ms(SHUTDOWN_MS) {
                    return None;
                }
                if elapsed >= ms(REVOCATION_MS) && !self.has_revoked.get() {
                    self.has_revoked.set(true);
                    return Some(Event::Revoked { partition: 1 });
                }
                let partition_count = if self.has_revoked.get() { 1 } else { 2 };
                if let Some(index) = (0..partition_count).find(|&index| !self.paused_flags[index].get()) {
                    let offset = self.next_offsets[index].get();
                    self.next_offsets[index].set(offset + 1);
                    assert!(
                        offset as usize <= self.commits[index].borrow().len() + CAPACITY_PER_PARTITION + 1
                    );
                    return Some(Event::Record { partition: index as u32, offset });
                }
                sleep(ms(10)).await;
            }
        }

        fn set_paused(&self, partition: u32, is_paused: bool) {
            self.paused_flags[partition as usize].set(is_paused);
            self.pause_count.set(self.pause_count.get() + usize::from(is_paused && partition == 0));
        }

        async fn process_and_commit(&self, partition: u32, offset: u64) {
            if partition == 0 {
                self.first_partition_starts.record(1);
            }
            sleep(ms(offset * 7 % 10)).await;
            self.commits[partition as usize].borrow_mut().push(offset);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn partitions_commit_in_order_and_pause_once_per_half_capacity() {
        let consumer = MockConsumer { started_at: Some(Instant::now()), ..MockConsumer::default() };
        let (sender, receiver) = tokio_shaper::queue::Builder::new(10_000)
            .capacity_a_key(CAPACITY_PER_PARTITION)
            .fair_with_permits(tokio_shaper::Keyed::new(bucket_policy(100, 1)), 1);
        let workers = futures_util::future::join_all((0..4).map(|_| run_worker(&consumer, receiver.clone())));
        let duration =
            measure_duration(async { tokio::join!(read_partitions(&consumer, sender), workers) }).await;
        assert_duration_near(duration, SHUTDOWN_MS, 10);
        consumer.first_partition_starts.assert_obeys(&bucket_policy(100, 1));
        for (commits, expected_count) in consumer.commits.iter().zip([1_000, 200]) {
            let commits = commits.borrow();
            assert!(commits.len().abs_diff(expected_count) <= 1, "{} commits", commits.len());
            assert!(commits.iter().copied().eq(0..commits.len() as u64));
        }
        assert!(!consumer.paused_flags[1].get(), "the revoked partition is still paused");
        assert!((20..=22).contains(&consumer.pause_count.get()), "{} pauses", consumer.pause_count.get());
    }
}

mod prefetch {
    use tokio::sync::{Semaphore, mpsc};

    use super::*;
    include!("guide/prefetch.rs");

    const PREFETCH_COUNT: usize = 50;

    /// A broker delivers a message only while it has a credit, which an acknowledgement of either kind returns.
    #[tokio::test(start_paused = true)]
    async fn every_message_is_processed_once_and_no_credit_leaks() {
        let credits = Arc::new(Semaphore::new(PREFETCH_COUNT));
        let (publisher, mut ready_messages) = mpsc::unbounded_channel();
        let (nack_sender, mut nacks) = mpsc::unbounded_channel::<((&str, u64), Duration)>();
        let nack_count = Arc::new(AtomicU64::new(0));
        let messages =
            (0..200).map(|id| ("flood", id)).chain((200..230).map(|id| ("slow", id))).chain([("quiet", 230)]);
        messages.for_each(|message| publisher.send(message).unwrap());
        let broker_credits = Arc::clone(&credits);
        let deliveries =
            futures_util::stream::poll_fn(move |cx| ready_messages.poll_recv(cx)).then(move |message| {
                let credits = Arc::clone(&broker_credits);
                async move {
                    credits.acquire().await.unwrap().forget();
                    (message.0.to_owned(), message)
                }
            });
        let receiver = start_queue(Box::pin(deliveries.take_until(sleep(secs(100)))), nack_sender);
        let (broker_credits, broker_nack_count) = (Arc::clone(&credits), Arc::clone(&nack_count));
        tokio::spawn(async move {
            while let Some((message, delay)) = nacks.recv().await {
                broker_credits.add_permits(1);
                broker_nack_count.fetch_add(u64::from(message.0 == "flood"), Relaxed);
                let publisher = publisher.clone();
                tokio::spawn(async move {
                    sleep(delay).await;
                    publisher.send(message)
                });
            }
        });

        let start = Instant::now();
        let flood = Timeline::new();
        let processed_ids = Mutex::new(Vec::new());
        let process =
            async |(_, (tenant, id), _permit): (String, (&'static str, u64), tokio_shaper::queue::Permit)| {
                match tenant {
                    "flood" => flood.record(1),
                    "slow" => sleep(secs(4)).await,
                    _ => assert_eq!(start.elapsed(), ms(0)),
                }
                processed_ids.lock().unwrap().push(id);
                credits.add_permits(1);
            };
        receiver.clone().for_each_concurrent(8, process).await;
        let mut processed_ids = processed_ids.into_inner().unwrap();
        processed_ids.sort_unstable();
        assert_eq!(processed_ids, Vec::from_iter(0..=230));
        assert!(receiver.stats().expired > 0);
        assert_eq!(credits.available_permits(), PREFETCH_COUNT);
        flood.assert_obeys(&Policy::leaky_bucket(Rate::per_second(10)));
        flood.assert_rate(Rate::per_second(10), 0.01);
        assert!(nack_count.load(Relaxed) <= 200, "{nack_count:?} negative acknowledgements");
    }
}

mod batches {
    use super::*;
    include!("guide/batches.rs");

    #[tokio::test(start_paused = true)]
    async fn batches_match_row_or_byte_rate_within_size_limits() {
        let [row_policy, byte_policy] = [bucket_policy(1_000, 100), bucket_policy(50_000, 10_000)];
        // The first input is limited by rows, and the second by bytes. The last batch of each is partial.
        for (row_len, expected_ms, expected_batch_count) in [(10, 1_950, 21), (500, 20_300, 103)] {
            let (rows, bytes) = (Timeline::new(), Timeline::new());
            let write = async |batch: &[String]| {
                assert!(batch.len() <= MAX_ROW_COUNT && batch.concat().len() <= MAX_BYTE_COUNT);
                rows.record(batch.len() as u64);
                bytes.record(batch.concat().len() as u64);
            };
            let limiters = [&row_policy, &byte_policy].map(|policy| Limiter::new(policy.clone()));
            let input = tokio_stream::iter(vec!["x".repeat(row_len); 2_050]);
            let duration = measure_duration(write_batches(input, &limiters[0], &limiters[1], write)).await;
            assert_duration_near(duration, expected_ms, 1);
            assert_eq!((rows.total(), rows.events().len()), (2_050, expected_batch_count));
            rows.assert_obeys(&row_policy);
            bytes.assert_obeys(&byte_policy);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn batch_above_either_burst_is_written_at_rate() {
        for policies in [["50/s", "1MB/s"], ["1000/s", "500/s"]] {
            let limiters = policies.map(parse_limiter);
            let rows = Timeline::new();
            let write = async |batch: &[String]| rows.record(batch.len() as u64);
            let input = tokio_stream::iter(vec!["x".repeat(10); 500]);
            let duration = measure_duration(write_batches(input, &limiters[0], &limiters[1], write)).await;
            assert_eq!(rows.total(), 500);
            assert_duration_near(duration, 9_000, 10);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn sparse_row_is_written_after_max_delay() {
        let input = tokio_stream::once("x".repeat(2 * MAX_BYTE_COUNT)).chain(tokio_stream::pending());
        let limiters = [(); 2].map(|()| parse_limiter("unlimited"));
        let rows = Timeline::new();
        let write = async |batch: &[String]| rows.record(batch.len() as u64);
        tokio::time::timeout(secs(1), write_batches(input, &limiters[0], &limiters[1], write))
            .await
            .unwrap_err();
        assert_eq!(event_times_ms(&rows), [MAX_DELAY.as_millis()]);
    }
}
