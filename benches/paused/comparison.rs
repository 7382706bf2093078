//! Times a simulation with `Link` and with its peers, and prints a row of the results table.

use std::time::{Duration, Instant};

/// The one-way delay of every simulation.
pub const LATENCY: Duration = Duration::from_millis(50);

const RUN_COUNT: usize = 5;

/// The name of a simulator, and a function that runs the workload on it.
pub type Peer<'a> = (&'a str, &'a dyn Fn());

pub fn create_turmoil_builder() -> turmoil::Builder {
    let mut builder = turmoil::Builder::new();
    builder.min_message_latency(LATENCY).max_message_latency(LATENCY).simulation_duration(Duration::MAX);
    builder
}

/// Runs the simulations in alternation, and compares the median of `ours` with that of each of `peers`.
pub fn compare_simulations(workload: &str, ours: &dyn Fn(), peers: &[Peer<'_>]) {
    // Freeing a large block raises glibc's trim threshold. Otherwise page faults add up to 60 ms to a run, depending on
    // what earlier runs left in the heap.
    drop(std::hint::black_box(vec![0_u8; 30 << 20]));
    let simulations = Vec::from_iter([ours].into_iter().chain(peers.iter().map(|peer| peer.1)));
    let mut times_ms = vec![Vec::new(); simulations.len()];
    for _ in 0..RUN_COUNT {
        for (simulate, times_ms) in simulations.iter().zip(&mut times_ms) {
            let start = Instant::now();
            simulate();
            times_ms.push(start.elapsed().as_secs_f64() * 1e3);
        }
    }
    times_ms.iter_mut().for_each(|times_ms| times_ms.sort_by(f64::total_cmp));
    let our_ms = times_ms[0][RUN_COUNT / 2];
    for ((peer_name, _), peer_times_ms) in peers.iter().zip(&times_ms[1..]) {
        let peer_ms = peer_times_ms[RUN_COUNT / 2];
        println!(
            "| real time to simulate {workload} at {} ms | {our_ms:.1} ms | {peer_name} | {peer_ms:.1} ms | {:.1}x |",
            LATENCY.as_millis(),
            peer_ms / our_ms
        );
    }
}
