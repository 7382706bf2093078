//! Real Redis servers on loopback. The `REDIS_SERVER` environment variable selects another executable, such
//! as `valkey-server`.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use redis::FromRedisValue;
use tokio::net::TcpStream;

pub struct Server {
    pub port: u16,
    process: Child,
    args: Vec<String>,
    directory: tempfile::TempDir,
}

pub fn find_free_port() -> u16 {
    // Stay below the ephemeral port range. A cluster server also listens on `port + 10_000` for its bus.
    let is_free = |port: u16| std::net::TcpListener::bind(("127.0.0.1", port)).is_ok();
    std::iter::repeat_with(|| fastrand::u16(10_000..20_000))
        .find(|&port| is_free(port) && is_free(port + 10_000))
        .unwrap()
}

fn spawn(directory: &Path, args: &[String]) -> Child {
    let program = std::env::var("REDIS_SERVER").unwrap_or("redis-server".into());
    let mut command = Command::new(&program);
    command.current_dir(directory).arg("redis.conf").args(args).stdout(Stdio::null());
    command.spawn().unwrap_or_else(|error| panic!("failed to start {program}: {error}; run scripts/test"))
}

/// Polls `condition` every 20 ms until it returns `true`. Panics with `description` after 60 s.
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = std::time::Instant::now();
    while start.elapsed() < Duration::from_secs(60) {
        if condition().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    panic!("timed out after 60 s waiting until {description}");
}

impl Server {
    /// Starts a server with the configuration lines in `config`, in which `PORT` is replaced by the port
    /// number.
    pub async fn start(config: &[&str]) -> Self {
        let port = find_free_port();
        let directory = tempfile::tempdir().unwrap();
        let is_sentinel = config.iter().any(|line| line.starts_with("sentinel"));
        let config = format!(
            "bind 127.0.0.1\nport PORT\n{}{}\n",
            if is_sentinel { "" } else { "save ''\n" },
            config.join("\n")
        );
        std::fs::write(directory.path().join("redis.conf"), config.replace("PORT", &port.to_string()))
            .unwrap();
        let args = if is_sentinel { vec!["--sentinel".to_owned()] } else { Vec::new() };
        let server = Self { port, process: spawn(directory.path(), &args), args, directory };
        server.wait_for_port().await;
        server
    }

    async fn wait_for_port(&self) {
        wait_until("Redis accepts connections", async || {
            TcpStream::connect(("127.0.0.1", self.port)).await.is_ok()
        })
        .await;
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Runs `command_line`, whose arguments are separated by single spaces.
    pub async fn run<T: FromRedisValue>(&self, command_line: &str) -> T {
        self.try_run(command_line).await.unwrap()
    }

    pub async fn try_run<T: FromRedisValue>(&self, command_line: &str) -> redis::RedisResult<T> {
        self.send(redis::Cmd::new().arg(command_line.split(' ').collect::<Vec<_>>())).await
    }

    /// Returns the value of `field` in the reply to `INFO`.
    pub async fn fetch_info<T: FromRedisValue>(&self, field: &str) -> T {
        self.run::<redis::InfoDict>("INFO").await.get(field).unwrap()
    }

    pub async fn is_redis_6(&self) -> bool {
        self.fetch_info::<String>("redis_version").await.starts_with("6.")
    }

    /// Returns the CPU time that the server has used.
    pub async fn fetch_cpu_time(&self) -> Duration {
        let user_seconds = self.fetch_info::<f64>("used_cpu_user").await;
        Duration::from_secs_f64(user_seconds + self.fetch_info::<f64>("used_cpu_sys").await)
    }

    /// Sets `maxmemory` to 1 byte, so that the server rejects every write that allocates.
    pub async fn exhaust_memory(&self) {
        self.run::<()>("CONFIG SET maxmemory 1").await;
    }

    pub async fn send<T: FromRedisValue>(&self, command: &redis::Cmd) -> redis::RedisResult<T> {
        let config =
            redis::AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
        let client = redis::Client::open(self.url()).unwrap();
        let mut connection = client.get_multiplexed_async_connection_with_config(&config).await.unwrap();
        command.query_async(&mut connection).await
    }

    pub fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    /// Kills the server and starts it again on the same port, with no data.
    pub async fn restart(&mut self) {
        self.kill();
        self.process = spawn(self.directory.path(), &self.args);
        self.wait_for_port().await;
    }

    pub fn send_signal(&self, name: &str) {
        send_signal(self.process.id(), name);
    }
}

/// Sends the signal called `name`, such as `STOP`, to the process `process_id`.
pub fn send_signal(process_id: u32, name: &str) {
    let status = Command::new("sh").args(["-c", &format!("kill -{name} {process_id}")]).status().unwrap();
    assert!(status.success());
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
