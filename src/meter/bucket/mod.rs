//! The token bucket: the algorithm, a limiter's state, and two 64-bit encodings of that state.

mod bucket_meter;
mod gcra;
mod packed_tat;
mod peak_history;
mod plain_bucket;
mod wrapping_tat;

pub(super) use self::bucket_meter::BucketMeter;
pub(super) use self::gcra::Depth;
pub(crate) use self::gcra::{BucketParams, Tat};
pub(crate) use self::packed_tat::{PackedTat, PackedTatParams};
pub(super) use self::peak_history::PeakHistory;
pub(crate) use self::plain_bucket::PlainBucket;
pub(crate) use self::wrapping_tat::WrappingTatParams;
