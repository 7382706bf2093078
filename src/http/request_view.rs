//! A borrowed view of the parts of a request that determine its key and its cost.

use http::request::Parts;
use http::{Extensions, HeaderMap, Request};

/// A view of either a whole `Request` or its `Parts`.
///
/// User closures take `&Parts`, but splitting a request into parts costs as much as a rate-limit decision. A layer
/// without such closures therefore views the whole request.
pub(super) struct RequestView<'a> {
    pub(super) headers: &'a HeaderMap,
    pub(super) extensions: &'a Extensions,
    parts: Option<&'a Parts>,
}

impl<'a> RequestView<'a> {
    /// Panics if the view was created from a whole `Request`.
    pub(super) fn parts(&self) -> &'a Parts {
        self.parts.expect("a rule that needs `Parts` must not be evaluated on the fast path")
    }
}

impl<'a, B> From<&'a Request<B>> for RequestView<'a> {
    #[inline(always)]
    fn from(request: &'a Request<B>) -> Self {
        Self { headers: request.headers(), extensions: request.extensions(), parts: None }
    }
}

impl<'a> From<&'a Parts> for RequestView<'a> {
    #[inline(always)]
    fn from(parts: &'a Parts) -> Self {
        Self { headers: &parts.headers, extensions: &parts.extensions, parts: Some(parts) }
    }
}
