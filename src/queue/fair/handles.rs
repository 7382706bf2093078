//! The creation of a fair queue's handles, and the methods that all of them have.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::num::NonZeroU32;
use std::sync::Arc;

use super::permit::PermitReceiver;
use super::receiver::FairReceiver;
use super::sender::FairSender;
use super::shared::QueueShared;
use super::state::QueueState;
use crate::keyed::Keyed;
use crate::queue::options::{ItemCallbacks, QueueOptions};
use crate::queue::stats::{Monitor, QueueStats};

pub(crate) fn create_queue<K: Hash + Eq + Clone + Send + 'static, T: Send + 'static>(
    keyed: Keyed<K>,
    options: QueueOptions,
    callbacks: ItemCallbacks<T>,
) -> (FairSender<K, T>, FairReceiver<K, T>) {
    let shared = Arc::new(QueueShared::new(keyed, options, callbacks));
    (FairSender { shared: Arc::clone(&shared) }, FairReceiver::new(shared))
}

pub(crate) fn create_queue_with_permits<K: Hash + Eq + Clone + Send + 'static, T: Send + 'static>(
    keyed: Keyed<K>,
    options: QueueOptions,
    callbacks: ItemCallbacks<T>,
    max_in_flight_per_key: NonZeroU32,
) -> (FairSender<K, T>, PermitReceiver<K, T>) {
    let options = QueueOptions { max_in_flight_per_key: Some(max_in_flight_per_key), ..options };
    let (sender, inner) = create_queue(keyed, options, callbacks);
    (sender, PermitReceiver { inner })
}

/// Implements the common methods for `$handle`, whose `QueueShared` is at the path `$field`.
macro_rules! impl_common_methods {
    ($handle:ident, $($field:ident).+) => {
        impl<K: Hash + Eq + Clone + Send + 'static, T: Send + 'static> $handle<K, T> {
            /// Removes and returns all queued items immediately, without consuming tokens, for example at shutdown.
            ///
            /// The items of each key are in the order in which they were sent.
            pub fn drain(&self) -> Vec<(K, T)> {
                self.$($field).+.with_current_state(QueueState::drain)
            }

            /// Removes and returns the queued items of `key` in order, without consuming tokens, for example when its
            /// partition is revoked.
            ///
            /// Items that are in flight keep their permits. Cancel any waiting `send` for `key` first, or it will use the
            /// capacity that this call frees.
            pub fn drain_key<Q>(&self, key: &Q) -> Vec<T>
            where
                K: Borrow<Q>,
                Q: Hash + Eq + ?Sized,
            {
                self.$($field).+.with_current_state(|state| state.drain_key(key))
            }

            /// Returns the queue's current statistics. The running time is linear in the number of keys that have items.
            pub fn stats(&self) -> QueueStats {
                self.$($field).+.with_current_state(|state| state.compute_stats())
            }

            /// Returns a handle that can only read the statistics.
            pub fn monitor(&self) -> Monitor {
                self.$($field).+.create_monitor()
            }
        }

        impl<K, T> fmt::Debug for $handle<K, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($handle)).finish_non_exhaustive()
            }
        }
    };
}
impl_common_methods!(FairSender, shared);
impl_common_methods!(FairReceiver, shared);
impl_common_methods!(PermitReceiver, inner.shared);
