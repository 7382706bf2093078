//! Measures how evenly calls and datagrams are spaced, and the CPU cost of a high-resolution wake. Requires
//! Linux and `iperf3`.

use std::net::{TcpListener, TcpStream, UdpSocket};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cpu_time::ProcessTime;
use futures_util::{SinkExt, StreamExt, sink, stream};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use tokio::io::AsyncWriteExt;
use tokio::io::unix::AsyncFd;
use tokio_shaper::{Limiter, Policy, Rate, ShapeSinkExt, ShapeStreamExt, Throttled, queue};

use crate::measure::*;

const RUN_DURATION: Duration = Duration::from_secs(2);
const DATAGRAM_SIZE: usize = 1_200;

fn build_pacer(rate: u64, size: u64) -> Limiter {
    Limiter::new(Policy::token_bucket(Rate::per_second(rate * size), size).slack(Duration::from_millis(1)))
}

/// Repeats `step` for `RUN_DURATION`, and returns the time at which each repetition ended.
async fn record_times(mut step: impl AsyncFnMut()) -> Vec<Instant> {
    let start = Instant::now();
    let mut times = Vec::with_capacity(100_000);
    while start.elapsed() < RUN_DURATION {
        step().await;
        times.push(Instant::now());
    }
    times
}

/// Returns the sorted absolute differences between each gap and `1 / rate`, in microseconds, and the rate
/// error in percent.
fn compute_errors(times: &[Instant], rate: f64) -> (Vec<f64>, f64) {
    let mut errors = Vec::from_iter(
        times.windows(2).map(|pair| ((pair[1] - pair[0]).as_secs_f64() - 1.0 / rate).abs() * 1e6),
    );
    errors.sort_by(f64::total_cmp);
    let measured = errors.len() as f64 / (times[errors.len()] - times[0]).as_secs_f64();
    (errors, 100.0 * (measured / rate - 1.0))
}

/// Formats the percentage of gaps within 30 µs of `1 / rate` and the rate error, for the median of three runs
/// by that percentage.
fn measure_evenness(rate: u64, run: impl Fn() -> Vec<Instant>) -> String {
    let mut runs = [(); 3].map(|()| {
        let (errors, rate_error) = compute_errors(&run(), rate as f64);
        (100.0 * errors.partition_point(|&error| error <= 30.0) as f64 / errors.len() as f64, rate_error)
    });
    runs.sort_by(|a, b| a.0.total_cmp(&b.0));
    format!("{:.0}%, at {:+.1}%", runs[1].0, runs[1].1)
}

fn run_acquire(rate: u64) -> Vec<Instant> {
    let limiter = build_pacer(rate, 1);
    runtime(1).block_on(record_times(async || limiter.acquire(1).await))
}

fn run_timerfd(rate: u64) -> Vec<Instant> {
    runtime(1).block_on(async {
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK).unwrap();
        let gap = Timespec { tv_sec: 0, tv_nsec: 1_000_000_000 / rate as i64 };
        rustix::time::timerfd_settime(
            &timer,
            TimerfdTimerFlags::empty(),
            &Itimerspec { it_interval: gap, it_value: gap },
        )
        .unwrap();
        #[allow(deprecated)]
        let timer = AsyncFd::with_interest(timer, tokio::io::Interest::READABLE).unwrap();
        record_times(async || {
            timer.readable().await.unwrap().clear_ready();
            _ = rustix::io::read(&timer, &mut [0; 8]);
        })
        .await
    })
}

fn compare_gaps() {
    for rate in [300, 4_000, 15_000] {
        let theirs = measure_evenness(rate, || {
            let limiter = governor(rate, 1);
            runtime(1).block_on(record_times(async || limiter.until_ready().await))
        });
        let ticks = measure_evenness(rate, || {
            runtime(1).block_on(async {
                let mut interval = tokio::time::interval(Duration::from_secs(1) / rate as u32);
                record_times(async || _ = interval.tick().await).await
            })
        });
        let label = format!("gaps within 30 µs of even, at {rate} per second");
        let peers = format!("{theirs}; {ticks}; {}", measure_evenness(rate, || run_timerfd(rate)));
        row(
            &label,
            &measure_evenness(rate, || run_acquire(rate)),
            "governor; Tokio's `interval`; a bare timerfd",
            &peers,
            "",
        );

        let measure_cpu_per_wake = |run: fn(u64) -> Vec<Instant>| {
            let start = ProcessTime::now();
            let wake_count = run(rate).len();
            start.elapsed().as_nanos() as f64 / wake_count as f64
        };
        let (ours, theirs) =
            run_alternately(3, || measure_cpu_per_wake(run_acquire), || measure_cpu_per_wake(run_timerfd));
        let [ours_text, theirs_text] = [ours, theirs].map(|nanos| format!("{:.1} µs", nanos / 1e3));
        row(
            "CPU per wake, at the same rate",
            &ours_text,
            "a bare timerfd",
            &theirs_text,
            &format!("{:.2}x", theirs / ours),
        );
    }
}

fn measure_each_api() {
    const RATE: u64 = 4_000;
    let items = || {
        let mut items = stream::repeat(()).throttled(build_pacer(RATE, 1));
        runtime(1).block_on(record_times(async || _ = items.next().await))
    };
    let sent = || {
        let mut sink = sink::drain().throttled_sink(build_pacer(RATE, 1));
        runtime(1).block_on(record_times(async || sink.send(()).await.unwrap()))
    };
    let queued = || {
        let (sender, mut receiver) = queue::channel(build_pacer(RATE, 1), 8);
        runtime(1).block_on(record_times(async || _ = (sender.try_send(()), receiver.recv().await)))
    };
    let written = || {
        let mut device = Throttled::new(tokio::io::sink())
            .limit_writes(build_pacer(RATE, DATAGRAM_SIZE as u64))
            .whole_packets();
        runtime(1).block_on(record_times(async || device.write_all(&[0; DATAGRAM_SIZE]).await.unwrap()))
    };
    let run_100_tasks = |thread_count| {
        let limiter = build_pacer(RATE, 1);
        let grant_times = Arc::new(Mutex::new(Vec::new()));
        let runtime = runtime(thread_count);
        for (limiter, grant_times) in vec![(limiter, Arc::clone(&grant_times)); 100] {
            runtime.spawn(async move {
                loop {
                    limiter.acquire(1).await;
                    grant_times.lock().unwrap().push(Instant::now());
                }
            });
        }
        runtime.block_on(async { tokio::time::sleep(RUN_DURATION).await });
        std::mem::take(&mut *grant_times.lock().unwrap())
    };
    let blocking = || {
        let limiter = build_pacer(RATE, 1);
        runtime(1).block_on(record_times(async || limiter.blocking_acquire(1)))
    };
    let apis: [(_, &dyn Fn() -> _); 7] = [
        ("a stream", &items),
        ("a sink", &sent),
        ("a queue", &queued),
        ("writes of packets", &written),
        ("100 tasks", &|| run_100_tasks(1)),
        ("100 tasks on 2 threads", &|| run_100_tasks(2)),
        ("`blocking_acquire`", &blocking),
    ];
    for (api, run) in apis {
        row(
            &format!("gaps within 30 µs of even, at 4000 per second: {api}"),
            &measure_evenness(RATE, run),
            "",
            "",
            "",
        );
    }
}

/// Calls `send` with a port on 127.0.0.1, and returns the 90th percentile of the gap error in microseconds,
/// for datagrams expected at 50 Mbit/s.
///
/// iperf3's client requires its server, so its control connection and its UDP handshake are forwarded to
/// `server_port`.
fn measure_gap_error(server_port: u16, send: impl FnOnce(u16) + Send) -> f64 {
    let control = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = control.local_addr().unwrap().port();
    let socket = UdpSocket::bind(("127.0.0.1", port)).unwrap();
    let mut buffer = [0; 2_048];
    let mut times = Vec::new();
    std::thread::spawn(move || {
        let client_stream = control.accept().unwrap().0;
        let server_stream = TcpStream::connect(("127.0.0.1", server_port)).unwrap();
        std::thread::scope(|scope| {
            [(&client_stream, &server_stream), (&server_stream, &client_stream)]
                .map(|(mut from, mut to)| _ = scope.spawn(move || std::io::copy(&mut from, &mut to)))
        });
    });
    socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| send(port));
        let relay_socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        while let Ok((len, from)) = socket.recv_from(&mut buffer) {
            if len == DATAGRAM_SIZE {
                times.push(Instant::now());
            } else {
                let len = relay_socket
                    .send_to(&buffer[..len], ("127.0.0.1", server_port))
                    .and(relay_socket.recv(&mut buffer))
                    .unwrap();
                socket.send_to(&buffer[..len], from).unwrap();
            }
        }
    });
    let (errors, _) = compute_errors(&times, 50e6 / 8.0 / DATAGRAM_SIZE as f64);
    errors[errors.len() * 9 / 10]
}

fn compare_datagrams() {
    let ours = || {
        measure_gap_error(0, |port| {
            runtime(1).block_on(async {
                let limiter = Limiter::new("50Mbit/s,burst=1200,slack=1ms".parse().unwrap());
                let socket = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
                record_times(async || {
                    _ = (
                        limiter.acquire(1_200).await,
                        socket.send_to(&[0; DATAGRAM_SIZE], ("127.0.0.1", port)).await,
                    )
                })
                .await;
            })
        })
    };
    let theirs = || {
        let iperf = |args: String| {
            Command::new("iperf3")
                .args(args.split(' '))
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .expect("failed to spawn `iperf3`, which must be installed")
        };
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut server_process = iperf(format!("-s -1 -B 127.0.0.1 -p {port}"));
        std::thread::sleep(Duration::from_millis(300));
        let error = measure_gap_error(port, |port| {
            _ = iperf(format!("-c 127.0.0.1 -p {port} -u -b 50M -l 1200 -t 2")).wait()
        });
        server_process.kill().unwrap();
        server_process.wait().unwrap();
        error
    };
    let (ours, theirs) = run_alternately(3, ours, theirs);
    let label = "the 90th percentile of the error in a gap, for datagrams of 1,200 B at 50 Mbit/s";
    row(
        label,
        &format!("{ours:.0} µs"),
        "`iperf3 -u`",
        &format!("{theirs:.0} µs"),
        &format!("{:.1}x", theirs / ours),
    );
}

pub fn run() {
    compare_gaps();
    measure_each_api();
    compare_datagrams();
}
