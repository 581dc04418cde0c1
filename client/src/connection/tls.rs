//! The certificates of a remote client.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::{Error, Reason, Result};

/// The CA that a client trusts, and the client's own certificate and key.
#[derive(Clone, Debug)]
pub struct Tls {
    pub(crate) config: Arc<ClientConfig>,
    pub(crate) server_name: Option<String>,
}

impl Tls {
    /// Reads three PEM files: the CA of the daemon's certificate, this client's certificate
    /// followed by any intermediates, and this client's key.
    pub fn from_files(
        ca: impl AsRef<Path>,
        cert: impl AsRef<Path>,
        key: impl AsRef<Path>,
    ) -> Result<Self> {
        let (ca, cert, key) = (ca.as_ref(), cert.as_ref(), key.as_ref());
        let mut roots = RootCertStore::empty();
        for root in read_pem(ca, "certificate")? {
            roots.add(root).map_err(|error| unusable(ca, format_args!("is no CA: {error}")))?;
        }
        let chain = read_pem(cert, "certificate")?;
        let private_key = read_pem(key, "unencrypted private key")?.remove(0);
        #[allow(deprecated, reason = "the alternative, aws-lc, takes minutes to build")]
        let mut config = ClientConfig::builder_with_provider(ring::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|it| {
                it.with_root_certificates(roots).with_client_auth_cert(chain, private_key)
            })
            .map_err(|error| {
                let problem = format!("cannot serve as the key of {}: {error}", cert.display());
                unusable(key, problem)
            })?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Self { config: config.into(), server_name: None })
    }

    /// Sets the name that the daemon's certificate must have. The default is the address's host,
    /// which is wrong for a tunnel.
    pub fn with_server_name(self, name: impl Into<String>) -> Self {
        Self { server_name: Some(name.into()), ..self }
    }
}

/// Reads the items of one kind from a PEM file. It is an error if there are none.
fn read_pem<T: PemObject>(path: &Path, what: &str) -> Result<Vec<T>> {
    let bytes = std::fs::read(path)
        .map_err(|error| unusable(path, format_args!("cannot be read: {error}")))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    match T::pem_slice_iter(text.as_bytes()).collect::<std::result::Result<Vec<_>, _>>() {
        Ok(items) if items.is_empty() => {
            Err(unusable(path, format_args!("holds no {what} in PEM")))
        }
        outcome => outcome.map_err(|error| unusable(path, format_args!("is bad PEM: {error}"))),
    }
}

fn unusable(path: &Path, problem: impl Display) -> Error {
    Error::new(Reason::BadTlsFile, format!("{} {problem}", path.display()))
}
