//! The public methods of `Limiter`.

pub(crate) mod adapter_matrix;
mod grants;
mod multi_acquire;
mod speedometer;
mod stats;
