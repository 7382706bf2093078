//! The four window algorithms, the static dispatch over them, and a limiter's window with its debt.

mod any_window;
mod calendar_window;
mod fixed_window;
mod policy_change;
mod segmented_window;
mod sliding_log;
mod sliding_window;
mod usage;
mod window_algorithm;
mod window_meter;
mod window_params;

pub(super) use self::any_window::WindowState;
pub(crate) use self::any_window::{AnyWindow, WindowContainer, WindowVariant, dispatch_window};
pub(super) use self::window_algorithm::WindowAlgorithm;
pub(super) use self::window_meter::WindowMeter;
pub(crate) use self::window_params::WindowParams;
