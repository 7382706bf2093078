//! The address of a server, without credentials.

use std::fmt;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Address {
    Tcp {
        host: Arc<str>,
        port: u16,
    },
    #[cfg(unix)]
    Unix(Arc<std::path::Path>),
}

impl Address {
    /// Resolves an address that the server at `self` reported. An empty `host` means the host of `self`. Returns
    /// `None` for `?`, which a cluster reports for a server whose endpoint it does not know.
    pub(super) fn resolve_reported(&self, host: &str, port: u16) -> Option<Self> {
        let host = match host {
            "?" => return None,
            "" => Arc::clone(self.host()?),
            _ => host.into(),
        };
        Some(Self::Tcp { host, port })
    }

    pub(super) fn host(&self) -> Option<&Arc<str>> {
        match self {
            Self::Tcp { host, .. } => Some(host),
            #[cfg(unix)]
            Self::Unix(_) => None,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            #[cfg(unix)]
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}
