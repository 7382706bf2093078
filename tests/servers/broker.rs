//! The `consumer` example against a real NATS server, in real time.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::time::Instant;

use async_nats::jetstream;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::examples::build_example_command;
use test_support::paused::*;

const MESSAGE_COUNT: u64 = 10_000;

struct Broker {
    address: String,
    context: jetstream::Context,
    _server: Child,
    _store: tempfile::TempDir,
}

/// Starts a NATS server whose stream `jobs` contains `message_count` messages of 100 bytes each.
async fn start_broker(message_count: u64) -> Broker {
    let store = tempfile::tempdir().unwrap();
    let mut server = Command::new("nats-server");
    server.args(["--addr", "127.0.0.1", "--port", "-1", "--jetstream", "--store_dir"]).arg(store.path());
    let mut server = server
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .expect("failed to start nats-server; run scripts/test");
    let mut log = BufReader::new(server.stderr.take().unwrap()).lines();
    let address = loop {
        if let Some((_, address)) =
            log.next_line().await.unwrap().unwrap().split_once("client connections on ")
        {
            break address.to_owned();
        }
    };
    tokio::spawn(async move { while let Ok(Some(_)) = log.next_line().await {} });

    let context = jetstream::new(async_nats::connect(&address).await.unwrap());
    let config = jetstream::stream::Config {
        name: "jobs".into(),
        subjects: vec!["job.*".into()],
        ..Default::default()
    };
    context.create_stream(config).await.unwrap();
    for sequence in 1..=message_count {
        context.publish("job.noisy", format!("{sequence:0100}").into()).await.unwrap().await.unwrap();
    }
    Broker { address, context, _server: server, _store: store }
}

#[derive(PartialEq)]
struct Delivery {
    sequence: u64,
    delivery_count: u64,
}

/// Runs the consumer until it drains the stream, or kills it after `max_lines` lines of output. Returns one
/// `Delivery` per line.
async fn run_consumer(
    broker: &Broker,
    message_policy: &str,
    byte_policy: &str,
    max_lines: usize,
) -> Vec<Delivery> {
    let mut consumer = build_example_command("consumer");
    consumer.args(["--server", &broker.address, "--stream", "jobs", "--ack-wait", "3", "--drain"]);
    let mut consumer = consumer
        .args(["--messages", message_policy, "--bytes", byte_policy])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(consumer.stdout.take().unwrap()).lines();
    let mut deliveries = Vec::new();
    while let Some(line) = lines.next_line().await.unwrap() {
        let fields: Vec<u64> = line.split(' ').map(|field| field.parse().unwrap()).collect();
        deliveries.push(Delivery { sequence: fields[2], delivery_count: fields[1] });
        if deliveries.len() == max_lines {
            consumer.start_kill().unwrap();
        }
    }
    assert!(consumer.wait().await.unwrap().success() || deliveries.len() >= max_lines);
    deliveries
}

#[tokio::test]
async fn paced_consumer_receives_each_message_once() {
    let broker = start_broker(MESSAGE_COUNT).await;
    let start = Instant::now();
    let deliveries = run_consumer(&broker, "2000/s,burst=200", "1MB/s", usize::MAX).await;
    assert!((ms(4_890)..secs(30)).contains(&start.elapsed()), "{:?}", start.elapsed());
    assert!(
        deliveries
            .into_iter()
            .eq((1..=MESSAGE_COUNT).map(|sequence| Delivery { sequence, delivery_count: 1 }))
    );
}

#[tokio::test]
async fn killed_consumer_loses_no_messages() {
    let broker = start_broker(MESSAGE_COUNT).await;
    let start = Instant::now();
    let first_run = run_consumer(&broker, "100000/s", "250kB/s", 5_000).await;
    assert!(start.elapsed() >= ms(1_890), "{:?}", start.elapsed());
    assert!(first_run.len() < MESSAGE_COUNT as usize, "the first run received {} messages", first_run.len());
    let second_run = run_consumer(&broker, "4000/s,burst=400", "unlimited", usize::MAX).await;
    assert!(first_run.len() + second_run.len() <= MESSAGE_COUNT as usize + 1_000);
    assert!(
        first_run
            .iter()
            .chain(&second_run)
            .map(|delivery| delivery.sequence)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .eq(1..=MESSAGE_COUNT)
    );
}

#[tokio::test]
async fn sparse_tenants_are_served_beside_backlog_and_restart_loses_no_messages() {
    const BACKLOG_SIZE: u64 = 20_000;
    let broker = start_broker(BACKLOG_SIZE).await;
    let mut sequences = Vec::new();
    let publish_sparse = async {
        for sequence in 1..=200 {
            broker
                .context
                .publish(format!("job.quiet{}", sequence % 50), (BACKLOG_SIZE + sequence).to_string().into())
                .await
                .unwrap()
                .await
                .unwrap();
            tokio::time::sleep(ms(10)).await;
        }
    };
    let consume = async {
        for max_lines in [5_000, usize::MAX] {
            let mut consumer = build_example_command("consumer");
            consumer.args([
                "--server",
                &broker.address,
                "--stream",
                "jobs",
                "--ack-wait",
                "3",
                "--drain",
                "--messages",
                "9000/s",
            ]);
            consumer.args(["--tenants", "1500/s,burst=150"]).stdout(Stdio::piped()).stderr(Stdio::null());
            let start = Instant::now();
            let mut consumer = consumer.spawn().unwrap();
            let mut backlog_count = 0;
            let mut lines = BufReader::new(consumer.stdout.take().unwrap()).lines();
            while let Some(line) = lines.next_line().await.unwrap() {
                sequences.push(line.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
                backlog_count += u32::from(sequences[sequences.len() - 1] <= BACKLOG_SIZE);
                assert!(f64::from(backlog_count) <= 165.0 + 1_500.0 * start.elapsed().as_secs_f64());
                if sequences.len() == max_lines {
                    consumer.start_kill().unwrap();
                }
            }
            assert!(consumer.wait().await.unwrap().success() || max_lines != usize::MAX);
        }
    };
    tokio::time::timeout(secs(120), async { tokio::join!(publish_sparse, consume) }).await.unwrap();
    let sparse_sequences =
        BTreeSet::from_iter(sequences[..15_000].iter().filter(|&&sequence| sequence > BACKLOG_SIZE));
    assert_eq!(sparse_sequences.len(), 200);
    assert!(BTreeSet::from_iter(sequences.iter().copied()).into_iter().eq(1..=BACKLOG_SIZE + 200));
}
