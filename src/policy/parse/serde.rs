//! Serialization of values as their text forms.

use crate::policy::definition::Policy;
use crate::policy::rate::Rate;
#[cfg(feature = "calendar")]
use crate::policy::timetable::Timetable;

/// Implements `Serialize` through `Display`, and `Deserialize` through `$parse`, which defaults to `FromStr`.
macro_rules! impl_serde_as_text {
    ($target:ty) => {
        $crate::policy::parse::impl_serde_as_text!($target, str::parse::<$target>);
    };
    ($target:ty, $parse:expr) => {
        impl ::serde::Serialize for $target {
            fn serialize<S: ::serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> ::serde::Deserialize<'de> for $target {
            fn deserialize<D: ::serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let text = <String as ::serde::Deserialize>::deserialize(deserializer)?;
                $parse(&text).map_err(::serde::de::Error::custom)
            }
        }
    };
}

impl_serde_as_text!(Rate);
impl_serde_as_text!(Policy);
#[cfg(feature = "calendar")]
impl_serde_as_text!(Timetable, Timetable::parse_stored);
pub(crate) use impl_serde_as_text;
