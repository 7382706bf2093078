//! Builds the TLS configuration, and opens TLS connections.

use std::io;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};

use super::tls_provider::select_provider;
use crate::redis::error::{Error, ErrorKind};

const NO_PROVIDER_MESSAGE: &str = "rustls has no provider; enable exactly one of its features `aws_lc_rs` and \
                                   `ring`, or call `CryptoProvider::install_default` first";

#[derive(Default)]
pub(crate) struct Certificates {
    /// The trusted roots, or `None` for those of the system.
    pub(crate) root_pem: Option<Vec<u8>>,
    client_identity: Option<ClientIdentity>,
}

struct ClientIdentity {
    chain_pem: Vec<u8>,
    private_key_pem: Vec<u8>,
}

impl Certificates {
    pub(crate) fn set_client_identity(&mut self, chain_pem: Vec<u8>, private_key_pem: Vec<u8>) {
        self.client_identity = Some(ClientIdentity { chain_pem, private_key_pem });
    }

    pub(super) fn build_connector(&self) -> Result<TlsConnector, Error> {
        let provider = select_provider().ok_or_else(|| config_error(NO_PROVIDER_MESSAGE))?;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::from_source(ErrorKind::InvalidTlsConfig, error))?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.root_pem {
            Some(pem) => parse_certificates(pem, "root_certificate")?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        if roots.is_empty() {
            return Err(config_error("found no valid root certificate; set one with `root_certificate`"));
        }
        let builder = builder.with_root_certificates(roots);
        let config = match &self.client_identity {
            None => builder.with_no_client_auth(),
            Some(ClientIdentity { chain_pem, private_key_pem }) => {
                // Discard the parser's error, which may quote a line of the key.
                let private_key = PrivateKeyDer::from_pem_slice(private_key_pem)
                    .map_err(|_| config_error("`private_key` contains no private key in PEM format"))?;
                builder
                    .with_client_auth_cert(parse_certificates(chain_pem, "client_certificate")?, private_key)
                    .map_err(|error| Error::from_source(ErrorKind::InvalidTlsConfig, error))?
            }
        };
        Ok(Arc::new(config).into())
    }
}

/// Makes one handshake for each of `names`, until the server's certificate is valid for one. If it is valid for none,
/// returns the error for the first.
pub(super) async fn connect_tls<F: Future<Output = io::Result<TcpStream>>>(
    connector: &TlsConnector,
    names: &[Arc<str>],
    open_socket: impl Fn() -> F,
) -> io::Result<TlsStream<TcpStream>> {
    let mut first_error = None;
    for name in names.iter().filter_map(|name| ServerName::try_from(name.to_string()).ok()) {
        match connector.connect(name, open_socket().await?).await {
            Err(error) if is_certificate_error(&error) => _ = first_error.get_or_insert(error),
            result => return result,
        }
    }
    Err(first_error.unwrap_or_else(|| io::Error::other("the host is not a valid TLS server name")))
}

fn is_certificate_error(error: &io::Error) -> bool {
    matches!(
        error.get_ref().and_then(|error| error.downcast_ref()),
        Some(rustls::Error::InvalidCertificate(_))
    )
}

/// Parses one or more certificates. The parser's error is discarded, because `pem` may also contain a private key.
fn parse_certificates(pem: &[u8], setting_name: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(config_error(format!("`{setting_name}` contains no certificate in PEM format"))),
    }
}

fn config_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidTlsConfig, message)
}
