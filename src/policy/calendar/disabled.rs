//! The stub that replaces this module when the `calendar` feature is disabled.

use crate::policy::error::{ParseError, ParseErrorKind};
use crate::policy::period::{BillingDay, Period};

/// Uninhabited, so that the compiler eliminates all code that handles a calendar.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Calendar {}

impl Calendar {
    pub(crate) const IS_SUPPORTED: bool = false;

    pub(super) fn intern(_: Period, _zone_name: &str, _: BillingDay) -> Result<Self, ParseError> {
        let message = "a calendar quota requires the `calendar` feature of tokio-shaper";
        Err(ParseError::from_kind(ParseErrorKind::FeatureDisabled, message))
    }

    #[cfg(feature = "redis")]
    pub(crate) fn from_alignment(period: Period, alignment: &str) -> Result<Self, ParseError> {
        Self::intern(period, alignment, BillingDay::FIRST)
    }

    #[cfg(feature = "redis")]
    pub(crate) fn format_alignment(self) -> String {
        match self {}
    }

    pub(crate) fn period(self) -> Period {
        match self {}
    }

    pub(super) fn zone_name(self) -> &'static str {
        match self {}
    }

    pub(super) fn billing_day(self) -> BillingDay {
        match self {}
    }

    pub(crate) fn end(self, _unix_nanos: i128) -> i128 {
        match self {}
    }
}
