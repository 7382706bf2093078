//! Locking of a standard `Mutex` whose critical sections typically take tens of nanoseconds.

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use super::backoff::{InitialBackoff, retry_with_backoff};

#[cfg(test)]
thread_local! {
    /// The number of calls to [`lock`] on this thread. Tests use it to check that a path is lock-free.
    pub(crate) static LOCK_COUNT: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// Locks `mutex` and ignores poisoning: a panic in user code cannot leave the guarded state partly updated.
#[inline(always)]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    lock_with_backoff(mutex, InitialBackoff::Long)
}

/// Like [`lock`], for a mutex that no thread locks in a tight loop.
#[inline(always)]
pub(super) fn lock_promptly<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    lock_with_backoff(mutex, InitialBackoff::Short)
}

#[inline(always)]
fn lock_with_backoff<T>(mutex: &Mutex<T>, backoff: InitialBackoff) -> MutexGuard<'_, T> {
    #[cfg(test)]
    LOCK_COUNT.set(LOCK_COUNT.get() + 1);
    try_lock(mutex).unwrap_or_else(|| lock_contended(mutex, backoff))
}

#[inline(always)]
fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// Retries with backoff, and then blocks.
///
/// `Mutex::lock` spins on the lock word, so with two busy threads the guarded state moves between their caches on
/// every call. Backoff lets each thread make several consecutive calls, which is four times as fast for both.
#[cold]
fn lock_contended<T>(mutex: &Mutex<T>, backoff: InitialBackoff) -> MutexGuard<'_, T> {
    match retry_with_backoff(backoff, || try_lock(mutex)) {
        Some(guard) => guard,
        None => mutex.lock().unwrap_or_else(PoisonError::into_inner),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn try_lock_succeeds_on_poisoned_mutex() {
        let mutex = Mutex::new(());
        let poison_mutex = || {
            let _guard = lock(&mutex);
            panic!("deliberate panic while the mutex is locked")
        };
        std::panic::catch_unwind(poison_mutex).unwrap_err();
        assert!(mutex.is_poisoned() && try_lock(&mutex).is_some());
    }
}
