//! The `gateway` example: configuration reloads during a download, and its metrics.

use std::path::Path;
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use crate::examples::{build_example_command, expect_stdout};
use test_support::paused::secs;
use test_support::redis_server::{Server, wait_until};

struct Gateway {
    address: String,
    _process: Child,
}

fn build_document(rate: &str) -> String {
    include_str!("../../../examples/gateway.toml")
        .replace("\"1MB/s\"", &format!("'{rate}'"))
        .replace("5/min", "5/day")
}

impl Gateway {
    async fn start(config: &Path, extra_args: &[&str]) -> Self {
        let mut command = build_example_command("gateway");
        command
            .args(["--listen", "127.0.0.1:0", "--config"])
            .arg(config)
            .args(extra_args)
            .stderr(Stdio::null());
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let line =
            BufReader::new(process.stdout.as_mut().unwrap()).lines().next_line().await.unwrap().unwrap();
        Self { address: line.rsplit(' ').next().unwrap().to_owned(), _process: process }
    }

    fn curl_command(&self, path: &str) -> Command {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--noproxy", "*", "--max-time", "100", &format!("{}{path}", self.address)])
            .kill_on_drop(true);
        curl
    }

    async fn fetch_metrics(&self) -> String {
        expect_stdout(self.curl_command("/metrics").output().await.unwrap())
    }

    async fn fetch_metric(&self, name: &str) -> f64 {
        let text = self.fetch_metrics().await;
        let line = text
            .lines()
            .find_map(|line| line.strip_prefix("tokio_shaper_")?.strip_prefix(name)?.strip_prefix(' '));
        line.unwrap_or_else(|| panic!("metric `{name}` not found in:\n{text}")).parse().unwrap()
    }

    async fn wait_for_metric(&self, name: &str, value: f64) {
        wait_until(&format!("{name} is {value}"), async || self.fetch_metric(name).await == value).await;
    }

    async fn wait_for_rate(&self, rate: f64) {
        self.wait_for_metric(r#"limit_tokens_per_second{limiter="download"}"#, rate).await;
    }

    /// Runs `edits` during a download that takes 50 minutes at the initial rate, and asserts that it
    /// completes within 60 s of the last edit.
    async fn run_during_download(&self, edits: impl Future<Output = ()>) {
        let download = self.curl_command("/download").stdout(Stdio::piped()).spawn().unwrap();
        self.wait_for_metric(r#"waiters{limiter="download"}"#, 1.0).await;
        edits.await;
        let output = tokio::time::timeout(secs(60), download.wait_with_output()).await.unwrap().unwrap();
        assert!(output.stdout == [0; 3_000_000]);
        assert_eq!(self.fetch_metric(r#"granted_tokens_total{limiter="link"}"#).await, 3e6);
    }
}

#[cfg(unix)]
#[tokio::test]
async fn file_edits_apply_during_download_and_metrics_match_traffic() {
    let directory = tempfile::tempdir().unwrap();
    let path_of = |name: &str| directory.path().join(name);
    std::fs::write(path_of("limits.toml"), build_document("1kB/s")).unwrap();
    let gateway = Gateway::start(&path_of("limits.toml"), &[]).await;
    let replace_symlink = |target: &str, name: &str| {
        std::os::unix::fs::symlink(target, path_of("new")).unwrap();
        std::fs::rename(path_of("new"), path_of(name)).unwrap();
    };
    let publish_config_map = |version: &str, rate: &str| {
        std::fs::create_dir(path_of(version)).unwrap();
        std::fs::write(path_of(version).join("limits.toml"), build_document(rate)).unwrap();
        replace_symlink(version, "..data");
    };
    gateway
        .run_during_download(async {
            std::fs::write(path_of("limits.toml"), build_document("2kB/s")).unwrap();
            gateway.wait_for_rate(2e3).await;
            std::fs::write(
                path_of("saved"),
                format!("\u{feff}{}", build_document("24 kbit/s").replace('\n', "\r\n")),
            )
            .unwrap();
            std::fs::rename(path_of("saved"), path_of("limits.toml")).unwrap();
            gateway.wait_for_rate(3e3).await;
            std::fs::write(path_of("limits.toml"), "").unwrap();
            gateway.wait_for_metric("last_reload_successful", 0.0).await;
            gateway.wait_for_rate(3e3).await;
            publish_config_map("..1", "4kB/s");
            replace_symlink("..data/limits.toml", "limits.toml");
            gateway.wait_for_rate(4e3).await;
            publish_config_map("..2", "20MB/s");
        })
        .await;

    let mut served_count = 0;
    for _ in 0..8 {
        served_count +=
            u8::from(expect_stdout(gateway.curl_command("/").output().await.unwrap()) == "hello\n");
    }
    assert_eq!(served_count, 5);
    assert_eq!(gateway.fetch_metric(r#"granted_tokens_total{limiter="client"}"#).await, 5.0);
    assert_eq!(gateway.fetch_metric(r#"refusals_total{limiter="client",kind="exhausted"}"#).await, 3.0);
    assert_eq!(gateway.fetch_metric("last_reload_successful").await, 1.0);

    let text = gateway.fetch_metrics().await;
    assert!(!text.contains("127.0.0.1"));
    assert!(!text.contains("203.0.113.7"));
    check_with_promtool(&text).await;
}

async fn check_with_promtool(metrics: &str) {
    let mut promtool = Command::new("promtool");
    promtool.args(["check", "metrics"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut promtool = promtool.spawn().expect("failed to start promtool; run scripts/test");
    promtool.stdin.take().unwrap().write_all(metrics.as_bytes()).await.unwrap();
    expect_stdout(promtool.wait_with_output().await.unwrap());
}

#[tokio::test]
async fn redis_key_edits_apply_during_download_and_cached_copy_starts_gateway() {
    let mut server = Server::start(&[]).await;
    let directory = tempfile::tempdir().unwrap();
    let url = server.url();
    let cache_path = directory.path().join("copy.toml");
    let set_document = async |text: &str| {
        let mut connection =
            redis::Client::open(url.as_str()).unwrap().get_multiplexed_async_connection().await.unwrap();
        redis::cmd("SET").arg("gateway").arg(text).exec_async(&mut connection).await.unwrap();
    };
    set_document(&build_document("1kB/s")).await;
    let gateway = Gateway::start(&cache_path, &["--redis", &url]).await;
    gateway
        .run_during_download(async {
            set_document(&build_document("2kB/s")).await;
            gateway.wait_for_rate(2e3).await;
            set_document(&build_document("fast")).await;
            gateway.wait_for_metric("last_reload_successful", 0.0).await;
            set_document(&build_document("20MB/s")).await;
        })
        .await;
    check_with_promtool(&gateway.fetch_metrics().await).await;

    server.kill();
    gateway.wait_for_metric(r#"redis_up{store="limits"}"#, 0.0).await;
    let restarted = Gateway::start(&cache_path, &["--redis", &url]).await;
    restarted.wait_for_rate(2e7).await;
    server.restart().await;
    set_document(&build_document("5kB/s")).await;
    restarted.wait_for_rate(5e3).await;
}

#[tokio::test]
async fn alert_rules_pass_promtool_tests() {
    let rules_path = concat!(env!("CARGO_MANIFEST_DIR"), "/alerts/rules.test.yml");
    assert!(
        expect_stdout(Command::new("promtool").args(["test", "rules", rules_path]).output().await.unwrap())
            .contains("SUCCESS")
    );
}
