//! Static dispatch over the window algorithms. No other file lists all four.
//!
//! A limiter stores one state, and a shard of keys stores a table of states. Both use [`AnyWindow`], each with its
//! own [`WindowContainer`], so a table selects its algorithm once and has no tag in each entry.

use super::fixed_window::FixedWindow;
use super::segmented_window::SegmentedWindow;
use super::sliding_log::SlidingLog;
use super::sliding_window::SlidingWindow;
use super::window_algorithm::WindowAlgorithm;
use super::window_params::WindowParams;
use crate::policy::WindowKind;

/// Defines what an [`AnyWindow`] stores for each algorithm.
pub(crate) trait WindowContainer {
    /// The type that is stored for the algorithm `W`.
    type Storage<W: WindowVariant>;

    /// Creates the storage with no usage.
    fn create_storage<W: WindowVariant>(params: &WindowParams) -> Self::Storage<W>;
}

/// The storage of `C` for a window algorithm that is selected at run time. Access it with [`dispatch_window!`].
#[derive(Debug)]
pub(crate) enum AnyWindow<C: WindowContainer> {
    Fixed(C::Storage<FixedWindow>),
    Segmented(C::Storage<SegmentedWindow>),
    Sliding(C::Storage<SlidingWindow>),
    Log(C::Storage<SlidingLog>),
}

impl<C: WindowContainer> AnyWindow<C> {
    /// Creates the storage, with no usage, for the algorithm that implements `kind`.
    pub(crate) fn new(kind: WindowKind, params: &WindowParams) -> Self {
        match kind {
            WindowKind::Fixed | WindowKind::Calendar(_) => Self::Fixed(C::create_storage(params)),
            WindowKind::Segmented(_) => Self::Segmented(C::create_storage(params)),
            WindowKind::Sliding => Self::Sliding(C::create_storage(params)),
            WindowKind::Log => Self::Log(C::create_storage(params)),
        }
    }
}

/// Evaluates `$body` with `$storage` bound to the content of the [`AnyWindow`] `$window`.
///
/// This is a macro because `$body` is compiled once for each algorithm, and a closure cannot be generic.
macro_rules! dispatch_window {
    ($window:expr, $storage:ident => $body:expr) => {
        match $window {
            $crate::meter::AnyWindow::Fixed($storage) => $body,
            $crate::meter::AnyWindow::Segmented($storage) => $body,
            $crate::meter::AnyWindow::Sliding($storage) => $body,
            $crate::meter::AnyWindow::Log($storage) => $body,
        }
    };
}

pub(crate) use dispatch_window;

/// The container that stores one state of the algorithm.
#[derive(Debug)]
pub(crate) struct SingleState;

impl WindowContainer for SingleState {
    type Storage<W: WindowVariant> = W;

    fn create_storage<W: WindowVariant>(_: &WindowParams) -> W {
        W::default()
    }
}

/// One state of any window algorithm.
pub(crate) type WindowState = AnyWindow<SingleState>;

/// A window algorithm that has a variant in [`AnyWindow`].
pub(crate) trait WindowVariant: WindowAlgorithm {
    fn into_window_state(self) -> WindowState;

    /// Returns `None` if `state` belongs to another algorithm.
    fn from_window_state(state: WindowState) -> Option<Self>;
}

macro_rules! impl_window_variant {
    ($variant:ident, $algorithm:ty) => {
        impl WindowVariant for $algorithm {
            fn into_window_state(self) -> WindowState {
                AnyWindow::$variant(self)
            }

            fn from_window_state(state: WindowState) -> Option<Self> {
                if let AnyWindow::$variant(state) = state { Some(state) } else { None }
            }
        }
    };
}

impl_window_variant!(Fixed, FixedWindow);
impl_window_variant!(Segmented, SegmentedWindow);
impl_window_variant!(Sliding, SlidingWindow);
impl_window_variant!(Log, SlidingLog);
