//! Checks that the memory and the task count of a process do not grow.

pub struct Footprint {
    pub memory_megabytes: f64,
    pub task_count: f64,
}

/// Returns the current resource usage of this process.
pub fn sample_footprint() -> Footprint {
    let memory_megabytes = memory_stats::memory_stats().unwrap().physical_mem as f64 / 1e6;
    let task_count = tokio::runtime::Handle::current().metrics().num_alive_tasks() as f64;
    Footprint { memory_megabytes, task_count }
}

/// Asserts that each mean over the last fifth of `samples` is at most 5% above that over the second fifth.
pub fn assert_no_growth(process_name: &str, samples: &[Footprint]) {
    assert_metric_stable(process_name, "MB of memory", samples, |sample| sample.memory_megabytes);
    assert_metric_stable(process_name, "tasks", samples, |sample| sample.task_count);
}

fn assert_metric_stable(
    process_name: &str,
    unit: &str,
    samples: &[Footprint],
    metric: fn(&Footprint) -> f64,
) {
    let fifth = samples.len() / 5;
    let mean = |window: &[Footprint]| window.iter().map(metric).sum::<f64>() / fifth as f64;
    let early = mean(&samples[fifth..2 * fifth]);
    let late = mean(&samples[samples.len() - fifth..]);
    println!("{process_name}: {early:.0} {unit} in the second fifth, and {late:.0} in the last");
    assert!(late <= early * 1.05, "{process_name}: {unit} grew by over 5%, from {early:.0} to {late:.0}");
}
