//! Conversion between a [`Meter`] and the state of its algorithm alone, which is what a compact key stores.

use super::algorithm::Algorithm;
use super::bucket::{BucketMeter, BucketParams, PackedTat, PackedTatParams, Tat};
use super::definition::{Meter, MeterKind};
use super::window::{WindowMeter, WindowParams, WindowVariant};

/// An algorithm's state that can be stored instead of a [`Meter`] for which [`Meter::fits_compact_state`] holds.
pub(crate) trait CompactState: Algorithm + Clone {
    fn into_meter(self, params: &Self::Params) -> Meter;

    /// Returns `true` if the state of `meter`, which must use this algorithm, is within the range of this type.
    fn can_represent(_meter: &Meter, _params: &Self::Params) -> bool {
        true
    }

    /// Returns `None` if `meter` uses another algorithm, or if its state is out of range.
    fn from_meter(meter: Meter, params: &Self::Params) -> Option<Self>;
}

impl Meter {
    /// Returns the state of the primary meter if it is a bucket.
    fn tat(&self) -> Option<Tat> {
        if let MeterKind::Bucket(bucket) = &self.kind { Some(bucket.tat) } else { None }
    }
}

impl CompactState for Tat {
    fn into_meter(self, params: &BucketParams) -> Meter {
        let mut bucket = BucketMeter::new(*params, 0, 0);
        bucket.tat = self;
        Meter::from_kind(MeterKind::Bucket(bucket))
    }

    fn from_meter(meter: Meter, _: &BucketParams) -> Option<Self> {
        meter.tat()
    }
}

impl CompactState for PackedTat {
    fn into_meter(self, params: &PackedTatParams) -> Meter {
        params.unpack(self).into_meter(&params.bucket)
    }

    fn can_represent(meter: &Meter, params: &PackedTatParams) -> bool {
        meter.tat().is_some_and(|tat| params.try_pack(tat).is_some())
    }

    fn from_meter(meter: Meter, params: &PackedTatParams) -> Option<Self> {
        params.try_pack(meter.tat()?)
    }
}

impl<W: WindowVariant> CompactState for W {
    fn into_meter(self, params: &WindowParams) -> Meter {
        let window = WindowMeter::from_state(*params, self.into_window_state());
        Meter::from_kind(MeterKind::Window(Box::new(window)))
    }

    fn from_meter(meter: Meter, _: &WindowParams) -> Option<Self> {
        let MeterKind::Window(window) = meter.kind else { return None };
        Self::from_window_state(window.state)
    }
}
