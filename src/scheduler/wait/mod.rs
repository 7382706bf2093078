//! Waiters, and how tokens reach them.
//!
//! A tree's only waiter is an [`InlineWaiter`], which allocates nothing. Any other use of the tree promotes
//! it into a [`Dispatcher`]. The dispatcher *dispatches* the flow that the fair queues select: it wakes the
//! flow's first waiter with an *offer* of tokens, which the waiter *claims* when it is polled.
//!
//! The data structures are in `waiter`, `waiter_handle`, `wait_list`, `inline_waiter`, `slow_pollers`,
//! `sleeper_queue`, `pool`, `class_state`, `dispatcher` and `wait_state`. Each file below adds one mechanism to the dispatcher, and
//! calls only those listed before it:
//!
//! | File | Mechanism |
//! |---|---|
//! | `low_watermark` | leaves tokens in the balance for slow pollers |
//! | `precedence` | lets an immediate call with a higher priority or a guarantee pass the waiters |
//! | `membership` | adds a request above the burst to the pools on its path, and removes it |
//! | `offer` | makes, claims, expires and ends offers |
//! | `remainder` | lets a flow spend one offer over consecutive calls |
//! | `accumulation` | debits a request above the burst in parts |
//! | `window_starvation` | keeps a large request on a window from being starved |
//! | `dispatch` | selects the next flow, and makes an offer or computes a deadline |
//! | `sleeper` | lets a waiter that only its own node limits bypass the fair queues |
//! | `direct_backlog` | adds and completes a direct acquire while others stay queued |
//! | `claim` | handles a poll of a waiter |
//! | `refund` | handles tokens that a waiter returns |

mod accumulation;
mod claim;
mod class_state;
mod direct_backlog;
mod dispatch;
mod dispatcher;
mod inline_waiter;
mod low_watermark;
mod membership;
mod offer;
mod pool;
mod precedence;
mod refund;
mod remainder;
mod sleeper;
mod sleeper_queue;
mod slow_pollers;
mod wait_list;
mod wait_state;
mod waiter;
mod waiter_handle;
mod window_starvation;

pub(super) use self::dispatcher::{Dispatcher, MAX_RETAINED_CAPACITY};
pub(super) use self::inline_waiter::InlineWaiter;
pub(super) use self::wait_state::WaitState;
pub(crate) use self::waiter::WaiterKind;
pub(super) use self::waiter::{Offer, WaiterState};
pub(crate) use self::waiter_handle::WaiterHandle;
