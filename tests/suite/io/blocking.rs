//! The blocking API. Threads park in real time, so these tests assert only what holds on an overloaded
//! machine.

use std::io::{self, BufRead, BufReader, Cursor, IoSlice, Read, Seek, Write};
use std::sync::mpsc;
use std::time::Instant;

use tokio_shaper::{DeniedKind, Keyed, Policy, blocking};

use test_support::paused::*;

#[test]
fn blocking_io_preserves_data_and_charges_each_byte_once() {
    let data = random_bytes(60_000);
    let limiter = new_bucket(MB, 4_000);
    let start = Instant::now();
    let mut file = blocking::Throttled::new(Cursor::new(Vec::new()))
        .limit_writes(limiter.clone())
        .limit_reads(limiter.clone());
    file.write_all(&data[..30_000]).unwrap();
    let mut slices = &mut [IoSlice::new(&data[30_000..40_000]), IoSlice::new(&data[40_000..])][..];
    while !slices.is_empty() {
        let written = file.write_vectored(slices).unwrap();
        IoSlice::advance_slices(&mut slices, written);
    }
    let mut received = Vec::new();
    let mut lines = Vec::new();
    file.rewind().unwrap();
    file.read_to_end(&mut received).unwrap();
    file.rewind().unwrap();
    while file.read_until(b'\n', &mut lines).unwrap() > 0 {}
    assert!(received == data);
    assert!(lines == data);
    assert!(file.into_inner().into_inner() == data);
    assert!(start.elapsed() >= ms(165));
    assert_eq!(limiter.stats().granted, 180_000);
    assert_eq!(limiter.stats().unsettled, 0);
}

#[test]
fn blocking_whole_packets_are_not_truncated() {
    let limiter = new_bucket(100_000, 100);
    let start = Instant::now();
    let mut device = blocking::Throttled::new(Cursor::new(vec![0; 14_000])).whole_packets();
    device.set_read_limiter(limiter.clone());
    device.set_write_limiter(limiter);
    for _ in 0..5 {
        assert_eq!([device.read(&mut [0; 1_400]).unwrap(), device.write(&[0; 1_400]).unwrap()], [1_400; 2]);
    }
    assert!(start.elapsed() >= ms(125));
}

/// A writer that sends each buffer's length to `call_sender`, then blocks until `result_receiver` yields the
/// result to return.
struct BlockingWriter {
    call_sender: mpsc::Sender<usize>,
    result_receiver: mpsc::Receiver<io::Result<usize>>,
}

impl Write for BlockingWriter {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        self.call_sender.send(buf.len()).unwrap();
        self.result_receiver.recv().unwrap()
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn blocked_writer_delays_no_other_thread_and_would_block_retry_keeps_length() {
    let limiter = new_drained_bucket(10_000, 100);
    let (call_sender, call_receiver) = mpsc::channel();
    let (result_sender, result_receiver) = mpsc::channel();
    let mut writer = blocking::Throttled::new(BlockingWriter { call_sender, result_receiver })
        .limit_writes(limiter.clone());
    let thread = std::thread::spawn(move || {
        (writer.write(&[0; 999]).unwrap_err().kind(), writer.write(&[0; 999]).unwrap())
    });
    let first_size = call_receiver.recv().unwrap();
    io::copy(
        &mut blocking::Throttled::new(BufReader::new(io::repeat(0).take(1_000))).limit_reads(limiter.clone()),
        &mut io::sink(),
    )
    .unwrap();
    limiter.set_policy(bucket_policy(10_000, 1).slack(ms(1)));
    result_sender.send(Err(io::ErrorKind::WouldBlock.into())).unwrap();
    result_sender.send(Ok(5)).unwrap();
    assert!(call_receiver.recv().unwrap() >= first_size);
    assert_eq!(thread.join().unwrap(), (io::ErrorKind::WouldBlock, 5));
}

#[test]
fn blocking_acquire_within_is_denied_immediately_or_at_timeout() {
    let limiter = new_drained_bucket(100, 1);
    assert_eq!(limiter.blocking_acquire_within(2, secs(60)), Ok(()));
    assert_eq!(limiter.blocking_acquire_within(9_000, secs(60)).unwrap_err().kind(), DeniedKind::TimedOut);
    std::thread::scope(|scope| {
        let start = Instant::now();
        let waiter = scope.spawn(|| limiter.blocking_acquire_within(50, ms(600)));
        while limiter.stats().waiters == 0 {
            std::thread::yield_now();
        }
        limiter.set_policy(Policy::blocked());
        assert!(waiter.join().unwrap().is_err());
        assert!(start.elapsed() >= ms(600));
    });
    assert_eq!(limiter.stats().waiters, 0);
    assert_eq!(limiter.stats().refusals(), 2);

    let keyed = Keyed::<u8>::new("1/h".parse().unwrap());
    assert_eq!(
        [1, 1, 2].map(|key| keyed.blocking_acquire_within(&key, 1, secs(1)).is_ok()),
        [true, false, true]
    );
}
