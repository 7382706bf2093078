//! Backoff for a thread that finds a lock or an atomic contended.

/// The number of spin-loop hints in a [`spin_wait`].
const MAX_SPIN_COUNT: u32 = 100;

/// The number of attempts that [`retry_with_backoff`] makes.
const MAX_ATTEMPTS: u32 = 10;

/// Spins for about 1 to 2 µs without accessing memory, so that another thread can keep a contended cache line.
#[cold]
pub(crate) fn spin_wait() {
    spin(MAX_SPIN_COUNT);
}

fn spin(spin_count: u32) {
    for _ in 0..spin_count {
        std::hint::spin_loop();
    }
}

/// How long a thread spins before its first retry of a contended lock.
#[derive(Clone, Copy)]
pub(super) enum InitialBackoff {
    /// For a lock that the other thread may take again at once. It can then make several consecutive calls.
    Long,
    /// For a lock that is taken once per wait, and so is free as soon as the other thread releases it.
    Short,
}

/// Calls `try_lock` until it returns a guard, at most [`MAX_ATTEMPTS`] times. The spin before each call doubles, up to that
/// of a [`spin_wait`].
pub(super) fn retry_with_backoff<G>(backoff: InitialBackoff, try_lock: impl Fn() -> Option<G>) -> Option<G> {
    let initial_spin_count = match backoff {
        InitialBackoff::Long => MAX_SPIN_COUNT,
        InitialBackoff::Short => 8,
    };
    (0..MAX_ATTEMPTS).find_map(|attempt| {
        spin((initial_spin_count << attempt).min(MAX_SPIN_COUNT));
        try_lock()
    })
}
