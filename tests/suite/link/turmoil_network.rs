//! Determinism in a turmoil simulation, where each host has its own paused runtime.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_shaper::{Keyed, Limiter, Share, Throttled};
use turmoil::net::{TcpListener, TcpStream};

use test_support::paused::*;

/// One completed read by a client.
#[derive(PartialEq)]
struct Arrival {
    elapsed: Duration,
    client_id: u8,
    byte_count: usize,
}

type Arrivals = Arc<Mutex<Vec<Arrival>>>;

/// Sends 3 kB on each connection, limited by its account's key. The number of accounts exceeds `max_keys`.
async fn run_server() -> turmoil::Result {
    let link = Limiter::new("200kB/s".parse()?);
    let customers = link.child_with("150kB/s".parse()?, Share::default().weight(3));
    let accounts = Keyed::builder("20kB/s".parse()?).parent(customers).max_keys(8).build()?;
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 80)).await?;
    loop {
        let mut socket = listener.accept().await?.0;
        let accounts = accounts.clone();
        let link = link.clone();
        // Use `spawn_local`, because a runtime that shuts down drops its other tasks in a nondeterministic
        // order.
        tokio::task::spawn_local(async move {
            let account = socket.read_u8().await?;
            let limiter = if account % 8 == 0 { link } else { accounts.limiter(&account) };
            Throttled::new(socket).limit_writes(limiter).write_all(&[0; 3_000]).await
        });
    }
}

async fn run_client(id: u8, arrivals: Arrivals) -> turmoil::Result {
    let connect_limiter = Limiter::new("20/s,sliding-log".parse()?);
    let read_limiter = Limiter::new("30kB/s".parse()?);
    for round in (0..=u8::MAX).cycle() {
        connect_limiter.acquire(1).await;
        let download = async {
            let mut socket =
                Throttled::new(TcpStream::connect("server:80").await?).limit_reads(read_limiter.clone());
            socket.write_u8(round.wrapping_mul(id)).await?;
            while let read_size @ 1.. = socket.read(&mut [0; 1_000]).await? {
                let elapsed = turmoil::sim_elapsed().unwrap();
                arrivals.lock().unwrap().push(Arrival { elapsed, client_id: id, byte_count: read_size });
            }
            std::io::Result::Ok(())
        };
        let _ = tokio::time::timeout(ms(400), download).await;
    }
    Ok(())
}

fn run_simulation(seed: u64) -> Vec<Arrival> {
    let mut sim = turmoil::Builder::new().rng_seed(seed).max_message_latency(ms(20)).build();
    let arrivals = Arrivals::default();
    sim.host("server", run_server);
    for id in 1..=16 {
        let arrivals = Arc::clone(&arrivals);
        sim.host(format!("client{id}"), move || run_client(id, Arc::clone(&arrivals)));
    }
    for step in 0..6_000 {
        match step {
            2_000 => sim.bounce("client3"),
            3_000 => sim.bounce("server"),
            _ => _ = sim.step().unwrap(),
        }
    }
    std::mem::take(&mut arrivals.lock().unwrap())
}

#[test]
fn same_seed_produces_same_timeline() {
    let timeline = run_simulation(7);
    let total_bytes: usize = timeline.iter().map(|arrival| arrival.byte_count).sum();
    assert!((700_000..=6 * 200_000 + 2 * 22_000).contains(&total_bytes), "{total_bytes} bytes");
    assert!(timeline == run_simulation(7), "two runs with seed 7 have different timelines");
    assert!(timeline != run_simulation(8), "seeds 7 and 8 have identical timelines");
}
