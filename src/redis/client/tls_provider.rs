//! Selects the rustls provider without a panic.
//!
//! rustls panics if the application has installed no provider and its features do not select exactly one, and it has no
//! call that reports those features. It has a module for each enabled provider, so name resolution detects them.

use std::sync::Arc;

use tokio_rustls::rustls::crypto::CryptoProvider;

/// Stands in for the module of a provider that is not enabled.
#[allow(dead_code, reason = "unused if both providers are enabled")]
mod disabled_provider {
    pub(super) fn default_provider() -> Option<super::CryptoProvider> {
        None
    }
}

/// Returns the installed provider, or else the only one that is enabled.
#[allow(deprecated, unused_imports, clippy::useless_conversion, reason = "depends on the features of rustls")]
pub(super) fn select_provider() -> Option<Arc<CryptoProvider>> {
    use self::{disabled_provider as aws_lc_rs, disabled_provider as ring};
    CryptoProvider::get_default().cloned().or_else(|| {
        // In this inner scope, the modules that rustls has shadow the two imports above.
        use tokio_rustls::rustls::crypto::*;
        let enabled_providers: [Option<CryptoProvider>; 2] =
            [aws_lc_rs::default_provider().into(), ring::default_provider().into()];
        let [first, second] = enabled_providers;
        first.xor(second).map(Arc::new)
    })
}
