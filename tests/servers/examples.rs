//! Runs the examples as subprocesses. They use real time, so the tests assert only upper bounds on rates.

use std::path::PathBuf;
use std::process::{Output, Stdio};
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::Command;
use tokio_shaper::Snapshot;

use test_support::paused::*;

/// Returns a command that runs the prebuilt example `name`, and kills it on drop.
pub(crate) fn build_example_command(name: &str) -> Command {
    let profile_directory = std::env::current_exe().unwrap().ancestors().nth(2).map(PathBuf::from).unwrap();
    // `shape` and `api_client` are the binaries of their own packages.
    let directory = if matches!(name, "shape" | "api_client") {
        profile_directory
    } else {
        profile_directory.join("examples")
    };
    let program = directory.join(format!("{name}{}", std::env::consts::EXE_SUFFIX));
    assert!(program.exists(), "{} is not built: run scripts/test", program.display());
    let mut command = Command::new(program);
    command.kill_on_drop(true);
    command
}

/// Asserts that the process succeeded, and returns its standard output.
#[track_caller]
pub(crate) fn expect_stdout(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Asserts that the process failed without a panic, and that its standard error contains `expected_error`.
#[track_caller]
fn assert_fails(output: Output, expected_error: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && message.contains(expected_error) && !message.contains("panicked"),
        "{message}"
    );
}

#[tokio::test]
async fn examples_print_help_and_report_invalid_arguments() {
    for (name, args, expected_error) in [
        ("shape", &["--rate", "10mb/s"][..], "bits or bytes"),
        ("shape", &["--then", "0/s"], "must be greater than zero"),
        ("copy", &["--rate", "-1/s", "a", "b"], "negative"),
        ("copy", &["--rate", "blocked", "a", "b"], "never finish"),
        ("copy", &["--rate", "1MB/s", "no-such-file", "-"], "cannot read no-such-file"),
        ("copy", &["--bwlimit", "500", "a", "b"], "bytes to curl and KiB to rsync"),
        ("copy", &["--rate", "1M", "a", "b", "c"], "specify a directory"),
        ("copy", &["--rate", "25:00,1M", "a", "b"], "not a time"),
        ("api_client", &["--state", "Cargo.toml"], "not a snapshot"),
        ("udp", &["--rate", "off"], "a rate with no options"),
        ("udp", &["--rate", "1k"], "too few datagrams"),
        ("proxy", &["--to", "http://localhost"], "HOST:PORT"),
        ("consumer", &["--stream", "jobs", "--messages", "5"], "period is missing"),
        ("tenants", &["--link", "1/s"], "at least 10kB/s"),
        ("framed", &["--bytes", "4kb/s"], "bits or bytes"),
        ("algorithms", &["--out", "no/such/directory.svg"], "cannot write"),
        ("proxy", &["--to", "1", "--latency", "50"], "unit"),
        ("proxy", &["--to", "1", "--up", "1,5MB/s"], "comma"),
        ("proxy", &["--to", "1", "--trace", "no-such-file"], "cannot read no-such-file"),
        ("proxy", &["--to", "1", "--trace", "Cargo.toml"], "line 1 of the trace"),
        ("quic", &["--loss", "2"], "between 0 and 1"),
        ("quic", &["--loss", "100%"], "timed out"),
    ] {
        assert!(
            expect_stdout(build_example_command(name).arg("--help").output().await.unwrap())
                .contains("Usage:")
        );
        assert_fails(build_example_command(name).args(args).output().await.unwrap(), expected_error);
    }
}

#[tokio::test]
async fn shape_summary_compares_configured_and_measured_rates() {
    let stdout =
        expect_stdout(build_example_command("shape").args(["--seconds", "1"]).output().await.unwrap());
    let table: Vec<Vec<_>> =
        stdout.lines().rev().take(2).map(|row| row.split_whitespace().collect()).collect();
    assert_eq!([table[1][0], table[0][0]], ["4.00", "1.00"], "{stdout}");
    for row in table {
        let error_percent: f64 = row[4].trim_end_matches('%').parse().unwrap();
        assert!(-100.0 < error_percent && error_percent < 15.0, "{stdout}");
    }
}

#[tokio::test]
async fn shape_limits_each_of_1000_connections_and_reports_cpu_usage() {
    let args = ["--seconds", "1", "--connections", "1000", "--each", "2kB/s"];
    let stdout = expect_stdout(build_example_command("shape").args(args).output().await.unwrap());
    let table: Vec<Vec<_>> =
        stdout.lines().rev().take(2).map(|row| row.split_whitespace().collect()).collect();
    assert_eq!([table[1][0], table[0][0]], ["2.00", "1.00"], "{stdout}");
    for row in table {
        let [error_percent, cpu_percent] =
            [row[4], row[row.len() - 1]].map(|cell| cell.trim_end_matches('%').parse::<f64>().unwrap());
        assert!(-100.0 < error_percent && error_percent < 30.0 && cpu_percent > 0.0, "{stdout}");
    }
}

#[tokio::test]
async fn shape_limits_independent_connections_and_reports_wakes() {
    let args = ["--seconds", "1", "--connections", "10", "--each", "1MB/s", "--independent", "--wakes"];
    let stdout = expect_stdout(build_example_command("shape").args(args).output().await.unwrap());
    let row = Vec::from_iter(stdout.lines().nth(2).unwrap().split_whitespace());
    // The default shared limit, which this mode omits, would be 1 MB/s by then.
    assert_eq!([row[1], row[2], row[4]], ["10.00", "MB/s", "MB/s"], "{stdout}");
    assert!(row[3].parse::<f64>().unwrap() > 2.0, "{stdout}");
    assert!(row[6].parse::<u32>().unwrap() >= 10, "{stdout}");
}

#[tokio::test]
async fn framed_is_throttled_by_message_limit_then_byte_limit() {
    let stdout =
        expect_stdout(build_example_command("framed").args(["--lines", "3"]).output().await.unwrap());
    let arrival_times_ms: Vec<u64> =
        stdout.lines().map(|line| line.split_whitespace().next().unwrap().parse().unwrap()).collect();
    assert!(
        arrival_times_ms.len() == 6 && arrival_times_ms[2] >= 190 && arrival_times_ms[5] >= 900,
        "{stdout}"
    );
}

#[tokio::test]
async fn algorithms_plot_matches_svg_in_docs() {
    let svg_file = tempfile::NamedTempFile::new().unwrap();
    expect_stdout(
        build_example_command("algorithms").arg("--out").arg(svg_file.path()).output().await.unwrap(),
    );
    assert!(
        std::fs::read_to_string(svg_file)
            .unwrap()
            .lines()
            .eq(include_str!("../../docs/algorithms.svg").lines())
    );
}

#[tokio::test]
async fn tenants_reports_throughput_of_active_tenants() {
    let stdout =
        expect_stdout(build_example_command("tenants").args(["--seconds", "1"]).output().await.unwrap());
    let active_tenant_counts = stdout.lines().skip(2).map(|row| row.matches("B/s").count() - 1);
    assert_eq!(active_tenant_counts.collect::<Vec<_>>(), [1, 2, 3, 3, 4, 2], "{stdout}");
}

#[tokio::test]
async fn copy_throttles_files_and_pipes() {
    let directory = tempfile::tempdir().unwrap();
    let data = random_bytes(600_000);
    let from = directory.path().join("from");
    let to = directory.path().join("to");
    std::fs::write(&from, &data).unwrap();
    std::fs::write(&to, random_bytes(700_000)).unwrap();
    let started_at = Instant::now();
    expect_stdout(
        build_example_command("copy").args(["--rate", "1MB/s"]).args([&from, &to]).output().await.unwrap(),
    );
    assert!(started_at.elapsed() >= ms(490) && std::fs::read(&to).unwrap() == data);

    let started_at = Instant::now();
    expect_stdout(
        build_example_command("copy")
            .args(["--rate", "08:00,1MB 19:00,1000kB"])
            .args([&from, &to])
            .output()
            .await
            .unwrap(),
    );
    assert!(started_at.elapsed() >= ms(490) && std::fs::read(&to).unwrap() == data);

    let mut pipe_copy = build_example_command("copy");
    let mut pipe_copy = pipe_copy
        .args(["--rate", "80Mbps", "-", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut input = pipe_copy.stdin.take().unwrap();
    tokio::spawn(async move { input.write_all(&random_bytes(600_000)).await.unwrap() });
    assert!(pipe_copy.wait_with_output().await.unwrap().stdout == data);
}

#[tokio::test]
async fn copy_shares_limit_among_files_and_does_not_overwrite_inputs() {
    let source_directory = tempfile::tempdir().unwrap();
    let output_directory = tempfile::tempdir().unwrap();
    let files = ["a", "b", "c"].map(|name| source_directory.path().join(name));
    for file in &files {
        std::fs::write(file, random_bytes(200_000)).unwrap();
    }
    let run_copy = async || {
        build_example_command("copy")
            .args(["--bwlimit", "1000k"])
            .args(&files)
            .arg(output_directory.path())
            .output()
            .await
            .unwrap()
    };
    let started_at = Instant::now();
    let output = run_copy().await;
    assert_eq!(String::from_utf8_lossy(&output.stderr).matches("195.31 KiB at").count(), 3);
    assert!(started_at.elapsed() >= ms(470));
    assert!(std::fs::read(output_directory.path().join("c")).unwrap() == random_bytes(200_000));

    let conflicting_path = output_directory.path().join("a");
    std::fs::remove_file(&conflicting_path).unwrap();
    std::fs::hard_link(&files[1], &conflicting_path).unwrap();
    assert_fails(run_copy().await, "same file as an input");
}

#[tokio::test]
async fn udp_plots_histograms_for_both_timers() {
    let svg_file = tempfile::NamedTempFile::new().unwrap();
    let stdout = expect_stdout(
        build_example_command("udp")
            .args(["--seconds", "1", "--rate", "1M", "--out"])
            .arg(svg_file.path())
            .output()
            .await
            .unwrap(),
    );
    assert_eq!(
        [stdout, std::fs::read_to_string(svg_file).unwrap()]
            .map(|text| text.matches("of the gaps within").count()),
        [2, 2]
    );
}

#[tokio::test]
async fn copy_does_not_truncate_input() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("file");
    let link = directory.path().join("link");
    std::fs::write(&file, "precious").unwrap();
    std::fs::hard_link(&file, &link).unwrap();
    let stdin_path = PathBuf::from("-");
    for paths in [[&file, &file], [&file, &link], [&file, &directory.path().to_owned()], [&stdin_path, &file]]
    {
        let mut copy = build_example_command("copy");
        copy.args(["--rate", "1MB/s"]).args(paths).stdin(std::fs::File::open(&file).unwrap());
        assert_fails(copy.output().await.unwrap(), "same file");
        assert_eq!(std::fs::read_to_string(&file).unwrap(), "precious");
    }
}

/// Runs two concurrent 400 kB downloads with curl through `proxy_count` proxies, which share a limit of
/// 1 MB/s, and returns the elapsed time.
pub(crate) async fn download_through_proxies(proxy_count: usize, extra_args: &[&str]) -> Duration {
    let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut proxies = Vec::new();
    for _ in 0..proxy_count {
        let mut proxy = build_example_command("proxy");
        proxy
            .args(["--listen", "0", "--down", "1MB/s", "--to"])
            .arg(server.local_addr().unwrap().to_string());
        let mut proxy = proxy.args(extra_args).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(proxy.stdout.as_mut().unwrap()).lines().next_line().await.unwrap().unwrap();
        let address = line.split([' ', ',']).nth(2).unwrap().to_owned();
        assert!(address.starts_with("127.0.0.1:"), "{line}");
        proxies.push((address, proxy));
    }
    tokio::spawn(async move {
        while let Ok((mut client, _)) = server.accept().await {
            tokio::spawn(async move {
                let mut request = Vec::new();
                while !request.ends_with(b"\r\n\r\n") {
                    request.push(client.read_u8().await.unwrap());
                }
                client.write_all(b"HTTP/1.0 200 OK\r\n\r\n").await.unwrap();
                client.write_all(&random_bytes(400_000)).await.unwrap();
            });
        }
    });

    let started_at = Instant::now();
    let run_curl = |index: usize| {
        let address = &proxies[index % proxy_count].0;
        Command::new("curl").args(["--silent", "--noproxy", "*", "--max-time", "60", address]).output()
    };
    let (first_download, second_download) =
        tokio::try_join!(run_curl(0), run_curl(1)).expect("cannot run curl");
    assert!(
        first_download.stdout == random_bytes(400_000) && second_download.stdout == random_bytes(400_000)
    );
    assert!(started_at.elapsed() >= ms(690));
    started_at.elapsed()
}

#[tokio::test]
async fn proxy_shares_limit_among_curl_downloads() {
    download_through_proxies(1, &[]).await;
}

#[tokio::test]
async fn proxy_with_latency_delays_download_by_one_round_trip() {
    // 700 ms for the 700 kB that exceed the burst, plus 150 ms of latency in each direction.
    assert!(download_through_proxies(1, &["--latency", "150ms", "--jitter", "10ms"]).await >= ms(990));
}

fn write_trace_file(text: &str) -> tempfile::TempPath {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    std::fs::write(&path, text).unwrap();
    path
}

#[tokio::test]
async fn proxy_replays_trace_of_each_direction() {
    let [slow_trace, fast_trace] = ["3\n", "1\n"].map(write_trace_file);
    let args = ["--trace", slow_trace.to_str().unwrap(), "--up-trace", fast_trace.to_str().unwrap()];
    // 800 kB at 1,500 bytes per 3 ms.
    assert!(download_through_proxies(1, &args).await >= ms(1_590));
}

async fn run_quic(args: &[&str]) -> String {
    expect_stdout(build_example_command("quic").args(args).output().await.unwrap())
}

/// Returns the words after `label` on its line of `stdout`.
fn find_fields<'a>(stdout: &'a str, label: &str) -> Vec<&'a str> {
    stdout.lines().find_map(|line| line.strip_prefix(label)).unwrap().split_whitespace().collect()
}

/// This example runs in paused time, so the lower bounds on its rate are reliable.
#[tokio::test]
async fn quic_uploads_10_mb_intact_with_and_without_loss() {
    for (loss, expected_mbit_per_second, expected_lost_fraction) in
        [("0", 8.0..10.0, 0.0..=0.0), ("2%", 0.5..8.0, 0.015..=0.025)]
    {
        let stdout =
            run_quic(&["--megabytes", "10", "--rate", "10Mbit/s", "--latency", "40ms", "--loss", loss]).await;
        let parse_field = |label, index: usize| find_fields(&stdout, label)[index].parse::<f64>().unwrap();
        let checksums = find_fields(&stdout, "checksums:");
        assert_eq!((parse_field("received:", 0), checksums[0]), (1e7, checksums[2]), "{stdout}");
        assert!(expected_mbit_per_second.contains(&parse_field("throughput:", 0)), "{stdout}");
        let lost_fraction = parse_field("datagrams:", 2) / parse_field("datagrams:", 0);
        assert!(expected_lost_fraction.contains(&lost_fraction), "{stdout}");
        assert_eq!(stdout.matches("Mbit/s |#").count(), 20, "{stdout}");
    }
}

#[tokio::test]
async fn quic_over_lossy_trace_repeats_exactly_for_same_seed() {
    // 3 Mbit/s for 800 ms, and then an outage of 200 ms.
    let timestamps_ms = (0..800).step_by(4).chain([1_000]);
    let trace = write_trace_file(&String::from_iter(timestamps_ms.map(|time_ms| format!("{time_ms}\n"))));
    let run_with_seed = async |seed| {
        run_quic(&["--megabytes", "1", "--loss", "2%", "--trace", trace.to_str().unwrap(), "--seed", seed])
            .await
    };
    let stdout = run_with_seed("1").await;
    assert_eq!(stdout, run_with_seed("1").await);
    assert_ne!(stdout, run_with_seed("2").await);
}

#[tokio::test]
async fn adaptive_runs_on_real_load_and_plot_matches_svg_in_docs() {
    let stdout =
        expect_stdout(build_example_command("adaptive").args(["--seconds", "1"]).output().await.unwrap());
    assert!(stdout.lines().count() >= 1 && stdout.contains("1000 jobs per second"), "{stdout}");
    let svg_file = tempfile::NamedTempFile::new().unwrap();
    expect_stdout(
        build_example_command("adaptive").arg("--plot").arg(svg_file.path()).output().await.unwrap(),
    );
    assert!(
        std::fs::read_to_string(svg_file)
            .unwrap()
            .lines()
            .eq(include_str!("../../docs/adaptive.svg").lines())
    );
}

#[tokio::test]
async fn api_client_snapshot_loads_after_kill_and_refunds_no_request() {
    let directory = tempfile::tempdir().unwrap();
    let mut rng = fastrand::Rng::with_seed(0);
    let path = directory.path().join("quota");
    let mut completed_call_count = 0;
    for _ in 0..25 {
        let mut client = build_example_command("api_client");
        client
            .args([
                "--calls",
                "999999",
                "--requests",
                "999999",
                "--tokens",
                "99999999",
                "--daily",
                "999999",
                "--state",
            ])
            .arg(&path);
        let mut client = client.stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(client.stdout.take().unwrap()).lines();
        let first_line = lines.next_line().await.unwrap().unwrap();
        let remaining_quota: u64 = first_line.split(' ').next().unwrap().parse().unwrap();
        let is_just_past_midnight = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() % 86_400 < 600;
        assert!(
            remaining_quota <= 999_999 - completed_call_count || is_just_past_midnight,
            "{first_line}, after {completed_call_count} calls"
        );
        lines.next_line().await.unwrap().unwrap();
        tokio::time::sleep(std::time::Duration::from_micros(rng.u64(..30_000))).await;
        client.kill().await.unwrap();
        completed_call_count += 1;
        while lines.next_line().await.unwrap().is_some() {
            completed_call_count += 1;
        }
        assert!(Snapshot::load(&path).unwrap().is_some());
    }
}
