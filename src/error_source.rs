//! A cloneable holder for the underlying error of a public error type.

use std::error::Error;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

/// The value that an error returns from [`Error::source`].
///
/// The public error types are `Clone`, `UnwindSafe` and `RefUnwindSafe`, and `io::Error` is none of these.
/// The `Arc` provides `Clone`. Asserting unwind safety is correct because the error is never mutated.
pub(crate) struct ErrorSource(AssertUnwindSafe<Arc<dyn Error + Send + Sync>>);

impl ErrorSource {
    pub(crate) fn new(error: impl Error + Send + Sync + 'static) -> Self {
        Self(AssertUnwindSafe(Arc::new(error)))
    }

    /// Returns the error itself and not the `Arc`, so that callers can downcast it.
    pub(crate) fn as_error(&self) -> &(dyn Error + 'static) {
        self.0.0.as_ref()
    }
}

impl Clone for ErrorSource {
    fn clone(&self) -> Self {
        Self(AssertUnwindSafe(Arc::clone(&self.0)))
    }
}
