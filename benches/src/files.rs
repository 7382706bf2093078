//! Measures throttled file copies, in which each I/O call is dispatched to a blocking thread.

use std::path::Path;
use std::time::Instant;

use tokio::fs::File;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio_shaper::{Limiter, Policy, Rate, Throttled};

use crate::measure::*;

const FILE_SIZE: usize = 32 << 20;

/// Copies `source_path` through a buffer of `buffer_size` bytes, and returns the throughput in MB/s. A policy
/// of `None` leaves that direction unlimited.
fn measure_copy(
    source_path: &Path,
    buffer_size: usize,
    read_policy: Option<Policy>,
    write_policy: Option<Policy>,
) -> f64 {
    runtime(1).block_on(async {
        let mut source = Throttled::new(File::open(source_path).await.unwrap());
        let mut target = Throttled::new(File::create(source_path.with_extension("copy")).await.unwrap());
        source.set_read_limiter(read_policy.map(Limiter::new));
        target.set_write_limiter(write_policy.map(Limiter::new));
        let start = Instant::now();
        tokio::io::copy_buf(&mut BufReader::with_capacity(buffer_size, source), &mut target).await.unwrap();
        target.flush().await.unwrap();
        FILE_SIZE as f64 / 1e6 / start.elapsed().as_secs_f64()
    })
}

pub fn run() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("source");
    std::fs::write(&path, vec![1; FILE_SIZE]).unwrap();
    let limit = |rate| Some(Policy::bandwidth(Rate::per_second(rate)).initial(0));
    for (name, buffer_size) in [("8 KiB", 8 << 10), ("1 MiB", 1 << 20)] {
        let ample = || Some(Policy::bandwidth(Rate::per_second(100 * MAX_RATE)));
        let (ours, unlimited) = run_alternately(
            7,
            || measure_copy(&path, buffer_size, ample(), ample()),
            || measure_copy(&path, buffer_size, None, None),
        );
        let [ours_text, unlimited_text] = [ours, unlimited].map(|rate| format!("{rate:.0} MB/s"));
        let label = format!("copying a file by {name}, limit not reached");
        let ratio = ours / unlimited * 100.0;
        row(&label, &ours_text, "no limit", &unlimited_text, &format!("{ratio:.1}%"));

        let [read_error, write_error] =
            [[limit(20_000_000), None], [None, limit(20_000_000)]].map(|[read_policy, write_policy]| {
                measure_copy(&path, buffer_size, read_policy, write_policy) * 5.0 - 100.0
            });
        row(
            "the same at 20 MB/s, error",
            &format!("reads {read_error:+.2}%, writes {write_error:+.2}%"),
            "",
            "",
            "",
        );
    }
}
