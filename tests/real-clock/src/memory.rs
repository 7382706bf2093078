//! Heap usage and allocation counts.

use std::task::{Context, Waker};
use std::time::Duration;

use allocation_counter::measure;
use tokio::io::AsyncWriteExt;
use tokio_shaper::{Keyed, Limiter, Policy, Rate, Snapshot, Throttled};

use crate::threads::new_bucket;

#[test]
fn idle_connection_uses_at_most_512_bytes_before_and_after_wait() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let open_socket = |byte_count| {
        let mut socket = Throttled::new(tokio::io::sink()).limit_writes(new_bucket(100_000, 100));
        runtime.block_on(async {
            socket.write_all(&vec![0; byte_count]).await.unwrap();
            tokio::time::sleep(Duration::from_millis(2)).await;
        });
        socket
    };
    open_socket(5_000);
    for byte_count in [0, 5_000] {
        let mut socket = None;
        let heap_bytes = measure(|| socket = Some(open_socket(byte_count))).bytes_current as usize;
        let size = heap_bytes + size_of::<Throttled<()>>();
        assert!(size <= 512, "{size} bytes");
        assert_eq!(runtime.metrics().num_alive_tasks(), 1);
    }
}

#[test]
fn single_waiter_does_not_allocate_once_runtime_has_timer() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let root = new_bucket(10_000, 10);
    let child = new_bucket(1 << 30, 1 << 30).child(new_bucket(10_000, 10).policy());
    let mut socket = Throttled::new(tokio::io::sink()).limit_writes(new_bucket(100_000, 100));
    // Warm up first, because Tokio's internal queues allocate during the first waits.
    runtime.block_on(new_bucket(1_000, 1).acquire(5));
    let allocated = measure(|| {
        runtime.block_on(async {
            for _ in 0..20 {
                for (limiter, tokens) in [(&root, 10), (&child, 10), (&root, 200)] {
                    limiter.acquire(tokens).await;
                }
                socket.write_all(&[0; 1_500]).await.unwrap();
                let _ = tokio::time::timeout(Duration::ZERO, root.acquire(10_000)).await;
            }
        });
    });
    assert_eq!(allocated.count_total, 0);
    assert_eq!(runtime.metrics().num_alive_tasks(), 1);
    assert!(!root.stats().waited.is_zero());
}

#[test]
fn uncontended_try_acquire_does_not_allocate() {
    let limiter = new_bucket(1, 100);
    assert_eq!(measure(|| (0..500).for_each(|_| _ = limiter.try_acquire(1))).count_total, 0);
}

#[test]
fn dropped_children_free_all_memory() {
    let root = new_bucket(1, 1);
    let create_and_drop_children =
        || drop(Vec::from_iter((0..1_000).map(|_| root.child(Policy::unlimited()).child(Policy::blocked()))));
    assert_eq!(measure(create_and_drop_children).bytes_current, 0);
}

#[test]
fn dropped_children_free_memory_regardless_of_retained_child() {
    for retained_index in [0, 25_000, 49_999] {
        let root = new_bucket(1, 1);
        let mut children = Vec::with_capacity(50_000);
        let mut add_children = || children.extend((0..50_000).map(|_| root.child(Policy::unlimited())));
        let allocated_bytes = measure(&mut add_children).bytes_current;
        let _retained_child = children.swap_remove(retained_index);
        let freed_bytes = -measure(|| children.clear()).bytes_current;
        assert!(freed_bytes > allocated_bytes / 100 * 99, "freed {freed_bytes} of {allocated_bytes} bytes");
    }
}

#[test]
fn keys_with_parent_free_memory_while_one_is_retained() {
    let keyed = Keyed::builder(new_bucket(1, 1).policy()).parent(new_bucket(1, 1)).build().unwrap();
    let mut handles = Vec::with_capacity(100_000);
    let allocated_bytes =
        measure(|| handles.extend((0..100_000u64).map(|key| keyed.limiter(&key)))).bytes_current;
    let _retained_handle = handles.pop();
    let freed_bytes = -measure(|| {
        handles.clear();
        std::thread::sleep(Duration::from_millis(1_100));
        for _ in 0..1_000 {
            _ = keyed.available(&0);
        }
    })
    .bytes_current;
    assert!(
        freed_bytes > allocated_bytes / 100 * 99,
        "freed {freed_bytes} of {allocated_bytes} bytes; {} keys remain",
        keyed.len()
    );
    assert_eq!(keyed.len(), 1, "freed {freed_bytes} of {allocated_bytes} bytes; {} keys remain", keyed.len());
}

#[test]
fn key_is_compacted_after_handle_is_dropped() {
    let keyed = Keyed::new(Policy::leaky_bucket(Rate::per_hour(1)));
    let allocations = measure(|| (0..200_000u64).for_each(|key| keyed.limiter(&key).try_acquire(1).unwrap()));
    assert!(allocations.bytes_max < 50 * 200_000, "{allocations:?}");
}

#[test]
fn existing_key_lookup_does_not_allocate() {
    let keyed = Keyed::<String>::new(Policy::token_bucket(Rate::per_hour(1), 500));
    keyed.try_acquire("ada", 1).unwrap();
    assert_eq!(measure(|| (0..1_000).for_each(|_| _ = keyed.try_acquire("ada", 1))).count_total, 0);
}

#[test]
fn keys_use_at_most_40_bytes_each_and_sweep_frees_them() {
    let keyed = Keyed::new(Policy::leaky_bucket(Rate::per_hour(1)));
    let mut heap_bytes = 0;
    for keys in (0..10).map(|step| step * 50_000..(step + 1) * 50_000) {
        heap_bytes += measure(|| keys.for_each(|key: u64| keyed.try_acquire(&key, 1).unwrap())).bytes_current;
        assert!(heap_bytes <= 40 * keyed.len() as i64, "{heap_bytes} bytes for {} keys", keyed.len());
    }
    heap_bytes += measure(|| {
        keyed.set_policy(Policy::leaky_bucket(Rate::per_second(1_000))).unwrap();
        std::thread::sleep(Duration::from_millis(1_100));
        for _ in 0..200 {
            _ = keyed.available(&0);
        }
    })
    .bytes_current;
    assert_eq!(heap_bytes, 0);
    assert_eq!(keyed.len(), 0);
}

#[test]
fn link_allocates_for_bytes_in_flight_and_at_most_1000_bytes_when_idle() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let bytes = vec![0; 1_000_000];
    let mut ends = None;
    runtime.block_on(async { tokio::time::sleep(Duration::from_millis(1)).await });
    let write_allocations = measure(|| {
        let (mut writer, reader) = tokio_shaper::link::Link::new().latency(Duration::from_millis(20)).pair();
        runtime.block_on(writer.write_all(&bytes)).unwrap();
        ends = Some((writer, reader));
    });
    let (_, reader) = ends.as_mut().unwrap();
    let read_allocations =
        measure(|| _ = runtime.block_on(tokio::io::AsyncReadExt::read_exact(reader, &mut bytes.clone())));
    let idle_bytes = write_allocations.bytes_current + read_allocations.bytes_current;
    assert!(
        write_allocations.bytes_max < 1_005_000,
        "peak: {} bytes, idle: {idle_bytes} bytes",
        write_allocations.bytes_max
    );
    assert!(idle_bytes <= 1_000, "peak: {} bytes, idle: {idle_bytes} bytes", write_allocations.bytes_max);
}

#[test]
fn children_that_waited_free_memory_while_one_still_waits() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let _runtime_guard = runtime.enter();
    let start_wait = |child: Limiter| {
        let mut call = Box::pin(async move { child.acquire(1).await });
        assert!(call.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        call
    };
    let drained_policy = Policy::leaky_bucket(Rate::per_hour(1)).initial(0);
    for (root_policy, child_policy) in
        [(drained_policy.clone(), Policy::unlimited()), (Policy::unlimited(), drained_policy)]
    {
        let root = Limiter::new(root_policy);
        let mut calls = Vec::with_capacity(200_000);
        let mut add_calls =
            || calls.extend((0..200_000).map(|_| start_wait(root.child(child_policy.clone()))));
        let allocated_bytes = measure(&mut add_calls).bytes_current;
        let _retained_call = calls.pop();
        let retained_bytes = allocated_bytes + measure(|| calls.clear()).bytes_current;
        assert!(retained_bytes < allocated_bytes / 40, "{retained_bytes} of {allocated_bytes} bytes remain");
    }
}

#[test]
fn loading_snapshot_uses_about_its_file_size() {
    let keyed = Keyed::<u32>::new(Policy::token_bucket(Rate::per_day(1_000), 1_000));
    (0..20_000).for_each(|key| keyed.try_acquire(&key, 1).unwrap());
    let text = keyed.snapshot().to_string();
    let path = std::env::temp_dir().join(format!("tokio-shaper-memory-{}", std::process::id()));
    for (bytes, is_valid) in [
        (text.clone().into_bytes(), true),
        (text.trim_end().replace('\n', "\r\n").into_bytes(), true),
        ([&text.as_bytes()[..99], &vec![0xff; 3_000_000]].concat(), false),
    ] {
        std::fs::write(&path, &bytes).unwrap();
        let peak_bytes = measure(|| assert_eq!(Snapshot::load(&path).is_ok(), is_valid)).bytes_max as usize;
        assert!(peak_bytes <= bytes.len() + 10_000, "{peak_bytes} bytes for a file of {}", bytes.len());
    }
    std::fs::remove_file(path).unwrap();
}
