//! Controllers that adjust the rate of a [`Limiter`](crate::Limiter) by load, warm-up time or time of day.
//!
//! Each controller sets its own rate cap, and the lowest of the caps and the policy applies. A reload and a
//! controller therefore never overwrite each other. A cap reduces a bucket's burst proportionally, and reduces a
//! window's amount. The [guide](crate::guide::production#adaptive-rates) plots a controller.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
//! # fn read_cpu_load() -> f64 { 0.9 }
//! use std::time::Duration;
//! use tokio_shaper::adaptive::{Aimd, Load};
//! use tokio_shaper::{Limiter, Rate};
//!
//! // Reduce the rate by 20% each second while the CPU is above 80%.
//! let limiter = Limiter::new("1000/s".parse().unwrap());
//! let aimd = Aimd::new(Rate::per_second(10), Rate::per_second(1_000)).cut(0.2);
//! tokio::spawn(aimd.steer(limiter.clone(), Duration::from_secs(1), || Load::above(read_cpu_load(), 0.8)));
//!
//! tokio::time::sleep(Duration::from_millis(2_500)).await;
//! assert_eq!(limiter.effective_policy().rate().unwrap().as_per_second(), 640.0);
//! # }
//! ```

mod aimd;
mod bounds;
#[cfg(feature = "calendar")]
mod timetable;
mod warm_up;

pub use self::aimd::{Aimd, Load};
#[cfg(all(feature = "calendar", feature = "config"))]
pub(crate) use self::timetable::{TimetableController, run_timetable_loop};
pub use self::warm_up::WarmUp;
#[cfg(feature = "calendar")]
pub use crate::policy::Timetable;
