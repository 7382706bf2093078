//! The stub that replaces this module when the `calendar` feature is disabled.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use crate::limiter::Limiter;

/// Uninhabited: deserializing a `timetable` field always fails.
#[derive(Clone, PartialEq, Eq, Serialize)]
pub(super) enum Timetable {}

impl<'de> Deserialize<'de> for Timetable {
    fn deserialize<D: Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        Err(D::Error::custom("`timetable` requires the `calendar` feature of tokio-shaper"))
    }
}

pub(super) enum TimetableTask {}

impl TimetableTask {
    pub(super) fn start(timetable: &Timetable, _: &Limiter) -> Self {
        match *timetable {}
    }

    pub(super) fn stop(self) {
        match self {}
    }
}
