//! Named limits from a document, with live reload. Requires the `config` feature.
//!
//! ```no_run
//! # async fn run() -> Result<(), tokio_shaper::config::ConfigError> {
//! use tokio_shaper::config::{self, Document, Limits};
//!
//! let limits = Limits::new(&Document::read("limits.toml")?)?;
//! tokio::spawn(limits.clone().follow(config::watch("limits.toml")?));
//! let link = limits.limiter("link")?;
//! # Ok(()) }
//! ```
//!
//! The [guide](crate::guide::production) specifies the format.

mod changes;
mod document;
mod error;
mod file;
mod limits;
mod location;
mod parse;
mod precheck;
mod redact;
#[cfg(feature = "redis")]
mod redis;
mod registry;
mod removed_override;
mod size_limits;
#[cfg_attr(not(feature = "calendar"), path = "timetable/disabled.rs")]
mod timetable;
mod validate;

pub use self::changes::Changes;
pub use self::document::Document;
pub use self::error::{ConfigError, ConfigErrorKind};
pub use self::file::watch;
pub use self::limits::{Limits, ReloadStats};
#[cfg(feature = "redis")]
pub use self::redis::watch_redis;
