//! Measures the cost of waiting: thousands of tasks on a shared limiter, on children, or on limiters of their own.

mod floor;
mod harness;
mod workloads;

use std::process::Command;
use std::time::Duration;

use self::harness::{Measurement, measure_tasks};
use self::workloads::{
    Topology, Transfer, Workload, create_independent_acquire_workload, create_shared_acquire_workload,
    create_shared_stream_workload, create_transfer_workload,
};
use crate::measure::row;

/// Callgrind slows a program about twenty times, so it runs this fraction of the tasks and of the shared rates.
const CALLGRIND_SCALE_DIVISOR: u32 = 8;

const TOPOLOGIES: [Topology; 3] = [Topology::Shared, Topology::Children, Topology::Independent];

fn create_main_workloads() -> Vec<Workload> {
    let transfer = Transfer::Write { buffer_size: 2_000 };
    let mut workloads = Vec::from(TOPOLOGIES.map(|topology| create_transfer_workload(topology, transfer)));
    workloads.extend([create_shared_acquire_workload(), create_independent_acquire_workload()]);
    workloads
}

/// Prints a row for each implementation of `workload` beside ours, as the median of `round_count` alternating runs.
fn compare_cpu(workload: &Workload, thread_count: usize, round_count: usize) {
    let (unit_name, unit_size) = workload.unit;
    let cpu_per_unit = |run: &Measurement| run.cpu_nanos / run.unit_count * unit_size;
    let mut runs = vec![Vec::new(); workload.implementations.len()];
    for _ in 0..round_count {
        for (implementation, runs) in workload.implementations.iter().zip(&mut runs) {
            let duration = Duration::from_secs(1);
            runs.push(measure_tasks(thread_count, workload.task_count, duration, &implementation.start));
        }
    }
    let medians = Vec::from_iter(runs.into_iter().map(|mut runs| {
        runs.sort_by(|left, right| cpu_per_unit(left).total_cmp(&cpu_per_unit(right)));
        runs[round_count / 2]
    }));
    let expected_rate = workload.rate_per_task as f64 * f64::from(workload.task_count);
    let format_run = |run: &Measurement| {
        format!(
            "{:.0} ns per {unit_name}, {:.3} wakes, at {:.1}% of the rate",
            cpu_per_unit(run),
            run.poll_count / run.unit_count * unit_size,
            run.unit_count / run.seconds / expected_rate * 100.0
        )
    };
    let label = format!("CPU: {}{}", workload.label, if thread_count == 1 { "" } else { ", 2 threads" });
    let ours = &medians[0];
    for (peer, theirs) in workload.implementations.iter().zip(&medians).skip(1) {
        let ratio = format!("{:.2}x", cpu_per_unit(theirs) / cpu_per_unit(ours));
        row(&label, &format_run(ours), peer.name, &format_run(theirs), &ratio);
    }
}

pub fn run_main_workloads() {
    for workload in create_main_workloads() {
        for thread_count in [1, 2] {
            compare_cpu(&workload, thread_count, 9);
        }
    }
}

pub fn run_variants() {
    let transfers = [
        Transfer::Write { buffer_size: 512 },
        Transfer::Write { buffer_size: 65_536 },
        Transfer::Read { buffer_size: 2_000 },
    ];
    for topology in TOPOLOGIES {
        for transfer in transfers {
            compare_cpu(&create_transfer_workload(topology, transfer), 1, 1);
        }
    }
    compare_cpu(&create_transfer_workload(Topology::Keys, Transfer::Write { buffer_size: 2_000 }), 1, 1);
    compare_cpu(&create_shared_stream_workload(), 1, 1);
    for (topology, task_count, label) in [
        (Topology::Shared, 10, "10 writers of 2000 B on one 1 MB/s"),
        (Topology::Shared, 100, "100 writers of 2000 B on one 10 MB/s"),
        (Topology::Shared, 1_000, "1,000 writers of 2000 B on one 100 MB/s"),
        (Topology::Shared, 40_000, "40,000 writers of 2000 B on one 4 GB/s"),
        (Topology::Children, 40_000, "40,000 writers of 2000 B each on a 100 kB/s child of 10 GB/s"),
    ] {
        let mut workload = create_transfer_workload(topology, Transfer::Write { buffer_size: 2_000 });
        // The floor's quantum is valid only at the scale of the main workloads.
        workload.implementations.pop();
        compare_cpu(&Workload { label: label.to_owned(), task_count, ..workload }, 1, 3);
    }
}

/// Runs one implementation for Callgrind, and prints its unit count. `arguments` are the index of the workload, the index
/// of the implementation, and the duration in milliseconds.
pub fn run_for_callgrind(arguments: &[String]) {
    let [workload_index, implementation_index, millis] =
        [0, 1, 2].map(|index| arguments[index].parse::<usize>().unwrap());
    let workload = &create_main_workloads()[workload_index];
    let start = &workload.implementations[implementation_index].start;
    let duration = Duration::from_millis(millis as u64);
    println!(
        "{}",
        measure_tasks(1, workload.task_count / CALLGRIND_SCALE_DIVISOR, duration, start).unit_count
    );
}

/// Returns the instructions, the atomic instructions and the units of one run under Callgrind.
fn count_events(workload_index: usize, implementation_index: usize, millis: usize) -> [f64; 3] {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--collect-bus=yes", "--callgrind-out-file=/dev/null"])
        .arg(std::env::current_exe().unwrap())
        .arg("--callgrind")
        .args([workload_index, implementation_index, millis].map(|number| number.to_string()))
        .output()
        .expect("this group requires valgrind");
    let log = String::from_utf8(output.stderr).unwrap();
    let (_, totals) =
        log.split_once("Collected :").unwrap_or_else(|| panic!("Callgrind printed no totals: {log}"));
    let mut totals = totals.split_whitespace().map(|word| word.parse().unwrap());
    let unit_count = String::from_utf8(output.stdout).unwrap().trim().parse().unwrap();
    [totals.next().unwrap(), totals.next().unwrap(), unit_count]
}

/// Prints the instructions per unit. Subtracting a short run from a long one removes the setup and the warm-up.
pub fn run_counts() {
    for (workload_index, workload) in create_main_workloads().iter().enumerate() {
        let (unit_name, unit_size) = workload.unit;
        let measure = |implementation_index| {
            let [short, long] =
                [0, 1_500].map(|millis| count_events(workload_index, implementation_index, millis));
            let [instructions, atomics, units] = [0, 1, 2].map(|index| long[index] - short[index]);
            let [instructions, atomics] = [instructions, atomics].map(|count| count / units * unit_size);
            (instructions, format!("{instructions:.0} per {unit_name}, {atomics:.1} of them atomic"))
        };
        let (our_instructions, our_text) = measure(0);
        for (index, peer) in workload.implementations.iter().enumerate().skip(1) {
            let (instructions, text) = measure(index);
            let ratio = format!("{:.2}x", instructions / our_instructions);
            row(
                &format!("instructions: an eighth of {}", workload.label),
                &our_text,
                peer.name,
                &text,
                &ratio,
            );
        }
    }
}
