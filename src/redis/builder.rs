//! Connection settings, and the constructors of `Store`.

use std::fmt;
use std::time::Duration;

use super::client::{Certificates, Connector, ScriptClient, SentinelCredentials, Topology};
use super::error::Error;
use super::probe::{connect_and_monitor, connect_in_background};
use super::store::Store;

/// The connection settings of a [`Store`]. See [`Store::server`], [`Store::sentinel`] and [`Store::cluster`].
#[must_use]
pub struct StoreBuilder {
    topology: Topology,
    urls: Vec<String>,
    certificates: Certificates,
    timeout: Duration,
    prefix: String,
}

impl Store {
    /// Connects to one server with the default settings. `url` is, for example, `redis://host` or
    /// `rediss://:password@host`.
    ///
    /// For `rediss://`, the application [selects the rustls provider](crate::guide::fleet#tls).
    ///
    /// # Errors
    ///
    /// See [`StoreBuilder::connect`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes its connections and stores nothing in Redis.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Self::server(url).connect().await
    }

    /// Returns a builder for one server. If the server belongs to a cluster, the store uses the whole cluster.
    pub fn server(url: &str) -> StoreBuilder {
        StoreBuilder::new(Topology::Server, [url])
    }

    /// Returns a builder for the primary that the Sentinels at `urls` monitor under the name `service`.
    ///
    /// The user, password, database and TLS setting of the first URL apply to the primary. A Sentinel that requires a
    /// password receives the same one, unless [`StoreBuilder::sentinel_credentials`] sets another.
    pub fn sentinel(urls: impl IntoIterator<Item = impl Into<String>>, service: &str) -> StoreBuilder {
        StoreBuilder::new(Topology::Sentinel { service: service.into(), credentials: None }, urls)
    }

    /// Returns a builder for a cluster. `urls` names one or more of its servers.
    pub fn cluster(urls: impl IntoIterator<Item = impl Into<String>>) -> StoreBuilder {
        StoreBuilder::new(Topology::Cluster, urls)
    }
}

impl StoreBuilder {
    fn new(topology: Topology, urls: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            topology,
            urls: urls.into_iter().map(Into::into).collect(),
            certificates: Certificates::default(),
            timeout: Duration::from_millis(250),
            prefix: "shaper".into(),
        }
    }

    /// Sets how long a call waits for Redis before its [`Outage`](super::Outage) policy decides it. The default is
    /// 250 ms.
    ///
    /// Time during which the local runtime is too busy to send the call or read its reply does not count.
    #[doc(alias = "timeout")]
    pub fn deadline(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sets the prefix of every Redis key. The default is `shaper`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Sets the user and password for the Sentinels, if they differ from those of the primary. For a Sentinel that has
    /// only `requirepass`, `user` is `default`.
    ///
    /// It has no effect on a builder that [`Store::sentinel`] did not create.
    pub fn sentinel_credentials(mut self, user: &str, password: &str) -> Self {
        if let Topology::Sentinel { credentials, .. } = &mut self.topology {
            *credentials = Some(SentinelCredentials::new(user, password));
        }
        self
    }

    /// Trusts the certificates in `pem` for `rediss://` URLs, instead of the system's root certificates.
    pub fn root_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.certificates.root_pem = Some(pem.into());
        self
    }

    /// Presents this certificate to `rediss://` servers, which require one by default. `chain` and `private_key`
    /// are in PEM format.
    pub fn client_certificate(mut self, chain: impl Into<Vec<u8>>, private_key: impl Into<Vec<u8>>) -> Self {
        self.certificates.set_client_identity(chain.into(), private_key.into());
        self
    }

    /// Connects, and checks that Redis can decide a call. In a cluster, one primary that can is sufficient.
    ///
    /// # Errors
    ///
    /// Fails if a URL, a certificate or the password is invalid, if a
    /// [permission](crate::guide::fleet#permissions) is missing, if the server is a replica or rejects writes, or if it
    /// does not accept a connection within 3 s or reply within the [timeout](Self::deadline). [`Error::kind`]
    /// distinguishes these cases.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes its connections and stores nothing in Redis.
    pub async fn connect(self) -> Result<Store, Error> {
        let store = self.build_store()?;
        connect_and_monitor(&store.shared.client, &store.shared.prefix).await?;
        Ok(store)
    }

    /// Returns the store immediately and connects in the background, so that an application can start while Redis
    /// is down.
    ///
    /// Until Redis replies, calls follow their [`Outage`](super::Outage) policy. Whatever would make
    /// [`connect`](Self::connect) fail is logged, and the store is not [healthy](super::StoreStats::healthy).
    ///
    /// # Errors
    ///
    /// Fails if a URL or a certificate cannot be parsed.
    ///
    /// # Panics
    ///
    /// Panics if called outside a Tokio runtime.
    pub fn connect_lazily(self) -> Result<Store, Error> {
        let store = self.build_store()?;
        connect_in_background(&store.shared.client, &store.shared.prefix);
        Ok(store)
    }

    fn build_store(self) -> Result<Store, Error> {
        let connector = Connector::from_urls(&self.urls, &self.certificates)?;
        Ok(Store::new(ScriptClient::new(self.topology, connector, self.timeout), &self.prefix))
    }
}

impl fmt::Debug for StoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreBuilder").field("topology", &self.topology).finish_non_exhaustive()
    }
}
