//! Compares tokio-shaper with its peers, and writes the rows to results.md. See docs/performance.md.

mod acquire_apis;
mod adapters;
mod connections;
mod copy_accuracy;
mod decisions;
mod fair_queue;
mod files;
mod fleet;
mod http;
mod keys;
mod links;
mod low_call_rate;
mod matrix;
mod measure;
mod memory;
mod messages;
mod metrics_and_reload;
#[cfg(target_os = "linux")]
mod pacing;
mod quotas;
mod report;
mod scale;
mod sockets;
mod tenants;
mod tokio_clock;
mod waiters;
mod waiting;

use std::io::{BufRead, BufReader};
use std::process::{Command, ExitCode, Stdio};

const GROUPS: &[(&str, fn())] = &[
    ("waiting", waiting::run_main_workloads),
    ("waiting-variants", waiting::run_variants),
    ("waiting-counts", waiting::run_counts),
    ("tcp-writers", connections::run_over_tcp),
    #[cfg(target_os = "linux")]
    ("pacing", pacing::run),
    ("copy-accuracy", copy_accuracy::run),
    ("fair-queue", fair_queue::run),
    ("links", links::run),
    ("paused", run_paused_benchmarks),
    ("quotas", quotas::run),
    ("low-call-rate", low_call_rate::run),
    ("waiters", waiters::run),
    ("decisions", decisions::run),
    ("adapters", adapters::run),
    ("messages", messages::run),
    ("keys", keys::run),
    ("tenants", tenants::run),
    ("sockets", sockets::run),
    ("files", files::run),
    ("exact", fleet::run_exact_limits),
    ("leases", fleet::run_leased_limits),
    ("instances", fleet::run_many_instances),
    ("layers", http::run_in_memory),
    ("http", http::run_over_tcp),
    ("metrics-and-reload", metrics_and_reload::run),
    ("memory", memory::run),
    ("scale", scale::run),
    ("below", matrix::run_below_limit),
    ("at", matrix::run_at_limit),
];

/// Whether this build has Tokio's `test-util`, which disables the fast paths that the benchmark measures.
///
/// The glob import shadows the local `pause` only if Tokio exports one, and the two return types differ in size.
fn has_tokio_test_util() -> bool {
    #[allow(dead_code, reason = "it is shadowed in a build with `test-util`")]
    fn pause() -> u8 {
        0
    }
    fn returns_unit<R>(_: fn() -> R) -> bool {
        size_of::<R>() == 0
    }
    {
        #[allow(unused_imports, reason = "it supplies `pause` only in a build with `test-util`")]
        use tokio::time::*;
        returns_unit(pause)
    }
}

/// Runs the package `paused-benchmarks`, which needs a separate build with Tokio's `test-util`.
fn run_paused_benchmarks() {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR")).args(["bench", "--quiet", "-p", "paused-benchmarks"]);
    assert!(cargo.status().unwrap().success());
}

/// Runs `group` in a child process, so that it inherits no threads or memory. Returns its rows, or `None` if it fails.
fn run_in_child_process(group: &str) -> Option<String> {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let mut process = command.args(["--group", group]).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(process.stdout.take().unwrap()).lines().map(|line| line.unwrap() + "\n");
    let rows = lines.inspect(|line| print!("{line}")).collect();
    process.wait().unwrap().success().then_some(rows)
}

/// Runs each group whose name contains one of `filters`, or every group if `filters` is empty.
fn run_groups(filters: &[String]) -> ExitCode {
    let group_names: Vec<_> = GROUPS.iter().map(|(name, _)| *name).collect();
    let matches_no_group = |filter: &&String| !group_names.iter().any(|name| name.contains(filter.as_str()));
    if let Some(filter) = filters.iter().find(matches_no_group) {
        eprintln!("The filter {filter:?} matches no group. The groups are: {}", group_names.join(" "));
        return ExitCode::FAILURE;
    }
    let mut exit_code = ExitCode::SUCCESS;
    for &name in &group_names {
        if !filters.is_empty() && !filters.iter().any(|filter| name.contains(filter.as_str())) {
            continue;
        }
        match run_in_child_process(name) {
            Some(rows) => report::write_results(&group_names, name, &rows),
            None => exit_code = ExitCode::FAILURE,
        }
    }
    exit_code
}

fn main() -> ExitCode {
    if has_tokio_test_util() {
        eprintln!(
            "This build has Tokio's `test-util`, which disables the fast paths. \
             Select the benchmark alone: cargo bench -p benchmarks"
        );
        return ExitCode::FAILURE;
    }
    // `cargo bench` adds `--bench`.
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    match arguments.split_first() {
        Some((flag, instance_arguments)) if flag == "--instance" => fleet::run_instance(instance_arguments),
        Some((flag, run_arguments)) if flag == "--callgrind" => waiting::run_for_callgrind(run_arguments),
        Some((flag, [group])) if flag == "--group" => {
            let (_, run) = GROUPS.iter().find(|(name, _)| name == group).expect("`--group` names a group");
            run();
        }
        _ => return run_groups(&arguments),
    }
    ExitCode::SUCCESS
}
