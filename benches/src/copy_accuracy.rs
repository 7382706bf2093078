//! Measures how accurately the `copy` example holds its rate in each second. Requires `pv`.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Instant;

use crate::measure::*;

const DURATION_SECS: usize = 8;

#[derive(Clone, Copy)]
struct RateErrors {
    mean: f64,
    max: f64,
}

/// Runs `command` and returns the mean and the maximum error of its output per second, in percent of `rate`.
/// Time starts at the first byte.
fn measure_errors(command: &mut Command, rate: f64) -> RateErrors {
    let mut process = command
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .expect("failed to spawn `copy` or `pv`; `pv` must be installed");
    let mut output = process.stdout.take().unwrap();
    let mut buffer = vec![0; 1 << 20];
    let mut start = None;
    let mut bytes_per_second = [0.0; DURATION_SECS];
    loop {
        let read_len = output.read(&mut buffer).unwrap();
        let Some(byte_count) =
            bytes_per_second.get_mut(start.get_or_insert_with(Instant::now).elapsed().as_secs() as usize)
        else {
            break;
        };
        *byte_count += read_len as f64;
    }
    process.kill().unwrap();
    process.wait().unwrap();
    let errors = bytes_per_second.map(|bytes| 100.0 * (bytes / rate - 1.0).abs());
    RateErrors {
        mean: errors.iter().sum::<f64>() / DURATION_SECS as f64,
        max: errors.into_iter().fold(0.0, f64::max),
    }
}

pub fn run() {
    let root = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
    let build_arguments =
        ["build", "--quiet", "--release", "-p", "examples", "--example", "copy", "--target-dir", "target"];
    assert!(Command::new(env!("CARGO")).current_dir(root).args(build_arguments).status().unwrap().success());
    for mebibytes in [1, 100] {
        let rate_argument = format!("{mebibytes}M");
        let rate = f64::from(mebibytes << 20);
        let ours = measure_errors(
            Command::new(format!("{root}/target/release/examples/copy")).args([
                "--rate",
                &rate_argument,
                "/dev/zero",
                "-",
            ]),
            rate,
        );
        let theirs = measure_errors(Command::new("pv").args(["-L", &rate_argument, "/dev/zero"]), rate);
        let [our_text, their_text] =
            [ours, theirs].map(|RateErrors { mean, max }| format!("{mean:.2}%, {max:.2}%"));
        let label = format!("`copy` at {mebibytes} MiB/s: the mean and the worst error in a second");
        row(
            &label,
            &our_text,
            "`pv -L`",
            &their_text,
            &format!("{:.1}x, {:.1}x", theirs.mean / ours.mean, theirs.max / ours.max),
        );
    }
}
