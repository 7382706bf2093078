//! Copies files or a pipe under one shared bandwidth limit.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Parser;
use futures_util::{StreamExt, stream};
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressState, ProgressStyle};
use same_file::Handle;
use tokio::fs::{File, OpenOptions};
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio_shaper::adaptive::Timetable;
use tokio_shaper::{Limiter, ParseError, Policy, Throttled};

/// Copies files or a pipe under one shared bandwidth limit, and shows the throughput of each copy.
#[derive(Parser)]
struct Args {
    /// The total bandwidth limit, such as 512k, 1.5M, 8Mbps, 250kB/s,burst=1MB or off, or a timetable such as "Mon-Fri-08:00,512k 19:00,off". In a pair such as 1M:2M, the first limit is for writes and the second for reads
    #[arg(long, visible_alias = "bwlimit", allow_hyphen_values = true, value_parser = parse_limit)]
    rate: Limits,
    /// The files to read, or - for standard input
    #[arg(required = true)]
    from: Vec<PathBuf>,
    /// The file or directory to write to, or - for standard output
    to: PathBuf,
}

/// The upload limit and the download limit.
#[derive(Clone)]
enum Limits {
    Fixed((Policy, Policy)),
    Scheduled((Timetable, Timetable)),
}

/// Parses `--rate`: as timetables if `text` has a time of day, and otherwise as policies.
fn parse_limit(text: &str) -> Result<Limits, ParseError> {
    let has_time = text
        .as_bytes()
        .windows(5)
        .any(|bytes| matches!(bytes, [b'0'..=b'9', b':', b'0'..=b'9', b'0'..=b'9', b',' | b' ' | b'-']));
    if has_time {
        Timetable::from_bwlimit_pair(text).map(Limits::Scheduled)
    } else {
        Policy::from_bwlimit_pair(text).map(Limits::Fixed)
    }
}

/// Each copy in progress holds two file descriptors and a buffer.
const MAX_CONCURRENT_COPIES: usize = 16;

/// An open input, and a handle that identifies its file independently of the path.
struct Input<T> {
    io: T,
    identity: Handle,
}

/// The source and destination paths of one copy.
struct CopyJob<'a> {
    source: &'a Path,
    destination: PathBuf,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Args { rate, from, to } = Args::parse();
    let (shared_limiter, chunk_size) = create_limiter(rate)?;
    let jobs = Vec::from_iter(from.iter().map(|source| {
        let destination = match source.file_name() {
            Some(name) if name != "-" && to.is_dir() => to.join(name),
            _ => to.clone(),
        };
        CopyJob { source, destination }
    }));
    check_path_conflicts(&jobs)?;

    let bars = MultiProgress::new();
    let copies = stream::iter(&jobs).map(|job| {
        copy_file(job.source, &job.destination, shared_limiter.child(Policy::unlimited()), chunk_size, &bars)
    });
    let results = copies.buffer_unordered(MAX_CONCURRENT_COPIES).collect::<Vec<_>>().await;
    let errors = results.into_iter().filter_map(Result::err);
    let messages = Vec::from_iter(errors.map(|error| format!("{error:#}")));
    ensure!(messages.is_empty(), messages.join("\n"));
    Ok(())
}

/// Returns the limiter that all copies share, and the chunk size in bytes. A copy reads and writes the same bytes, so
/// the limits of both directions apply to it.
fn create_limiter(limits: Limits) -> anyhow::Result<(Limiter, usize)> {
    match limits {
        Limits::Fixed((upload, download)) => {
            let is_blocked = upload.burst() == 0 || download.burst() == 0;
            ensure!(!is_blocked, "--rate must be greater than zero: a blocked copy would never finish");
            let (upload, upload_chunk_size) = tune_policy(upload);
            let (download, download_chunk_size) = tune_policy(download);
            let limiter = Limiter::new(upload.clone());
            let limiter = if download == upload { limiter } else { limiter.child(download) };
            Ok((limiter, upload_chunk_size.min(download_chunk_size)))
        }
        Limits::Scheduled((upload, download)) => {
            let (policy, chunk_size) = tune_policy(Policy::unlimited());
            let upload_limiter = Limiter::new(policy.clone());
            let download_limiter = upload_limiter.child(policy);
            tokio::spawn(upload.steer(upload_limiter));
            tokio::spawn(download.steer(download_limiter.clone()));
            Ok((download_limiter, chunk_size))
        }
    }
}

/// Returns the policy to enforce and the chunk size in bytes.
///
/// A rate without options gets small chunks and no initial burst, so that throughput is the same in every
/// second. Its 100 ms of slack compensates for disk stalls. Any other `policy` is returned unchanged.
fn tune_policy(policy: Policy) -> (Policy, usize) {
    let Some(rate) = policy.rate().filter(|&rate| policy == Policy::bandwidth(rate)) else {
        return (policy, 1 << 20);
    };
    let chunk_size = (rate.as_per_second() / 500.0).clamp(1_024.0, 1_048_576.0) as usize;
    (Policy::token_bucket(rate, chunk_size as u64).slack(Duration::from_millis(100)).initial(0), chunk_size)
}

/// Fails if one of `jobs` would overwrite the source or the destination of another.
fn check_path_conflicts(jobs: &[CopyJob<'_>]) -> anyhow::Result<()> {
    let mut destinations = HashSet::new();
    for CopyJob { destination, .. } in jobs {
        ensure!(
            destinations.insert(destination),
            "multiple files would be written to {}; specify a directory, and inputs with distinct file names",
            destination.display()
        );
        if jobs.len() > 1 && destination.is_file() {
            let is_input = jobs.iter().any(|job| {
                job.source.is_file() && same_file::is_same_file(job.source, destination).unwrap_or(false)
            });
            ensure!(!is_input, "cannot write to {}: it is the same file as an input", destination.display());
        }
    }
    Ok(())
}

/// Copies `from` to `to` at the rate of `limiter`, with a progress bar in `bars`.
async fn copy_file(
    from: &Path,
    to: &Path,
    limiter: Limiter,
    chunk_size: usize,
    bars: &MultiProgress,
) -> anyhow::Result<()> {
    let input = open_input(from).await.with_context(|| format!("cannot read {}", from.display()))?;
    let output = open_output(to, &input.identity).await;
    let output = output.with_context(|| format!("cannot write to {}", to.display()))?;

    let metadata = input.identity.as_file().metadata()?;
    let speedometer = limiter.speedometer(Duration::from_secs(2));
    let (bar, template) = if metadata.is_file() {
        (ProgressBar::new(metadata.len()), "{prefix:20!} {wide_bar} {bytes:>10}/{total_bytes:10} {speed:>12}")
    } else {
        (ProgressBar::no_length(), "{prefix:20!} {spinner} {bytes} {speed}")
    };
    let write_speed = move |_: &ProgressState, line: &mut dyn std::fmt::Write| {
        _ = write!(line, "{}/s", HumanBytes(speedometer.per_second() as u64))
    };
    let style = ProgressStyle::with_template(template)?.with_key("speed", write_speed);
    let bar = bars.add(bar.with_style(style).with_prefix(from.display().to_string()));

    let mut output = Throttled::new(bar.wrap_async_write(output)).limit_writes(limiter);
    let copy_result =
        tokio::io::copy_buf(&mut BufReader::with_capacity(chunk_size, input.io), &mut output).await;
    bar.finish_and_clear();
    let bytes = copy_result.with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))?;
    let mean_rate = HumanBytes((bytes as f64 / bar.elapsed().as_secs_f64()) as u64);
    bars.suspend(|| eprintln!("{}: {} at {mean_rate}/s", from.display(), HumanBytes(bytes)));
    Ok(())
}

/// Opens `path` for reading, or standard input if `path` is `-`.
async fn open_input(path: &Path) -> anyhow::Result<Input<Pin<Box<dyn AsyncRead>>>> {
    if path == Path::new("-") {
        return Ok(Input { io: Box::pin(tokio::io::stdin()), identity: Handle::stdin()? });
    }
    let file = File::open(path).await?;
    ensure!(!file.metadata().await?.is_dir(), "it is a directory");
    let identity = Handle::from_file(file.try_clone().await?.into_std().await)?;
    Ok(Input { io: Box::pin(file), identity })
}

/// Opens `path` for writing, or standard output if `path` is `-`. Truncates a regular file only after
/// checking that it is not `input`.
async fn open_output(path: &Path, input: &Handle) -> anyhow::Result<Pin<Box<dyn AsyncWrite>>> {
    let validate_output = |handle: Handle| {
        let is_regular_file = handle.as_file().metadata()?.is_file();
        ensure!(!is_regular_file || handle != *input, "it is the same file as the input");
        Ok(is_regular_file)
    };
    if path == Path::new("-") {
        validate_output(Handle::stdout()?)?;
        return Ok(Box::pin(tokio::io::stdout()));
    }
    let file = OpenOptions::new().write(true).create(true).truncate(false).open(path).await?;
    let is_regular_file = validate_output(Handle::from_file(file.try_clone().await?.into_std().await)?)?;
    if is_regular_file {
        file.set_len(0).await?;
    }
    Ok(Box::pin(file))
}
