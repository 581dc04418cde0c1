//! The certificates of a remote client.

use std::io;
use std::path::Path;
use std::sync::Arc;

use npud_tls::{Authorities, Identity, Role};
use tokio_rustls::rustls::ClientConfig;

use crate::{Error, Reason, Result};

/// The CA that a client trusts, and the client's own certificate and key.
#[derive(Clone, Debug)]
pub struct Tls {
    pub(crate) config: Arc<ClientConfig>,
    pub(crate) server_name: Option<String>,
    files: Arc<Files>,
}

/// What explains a failed handshake.
#[derive(Debug)]
struct Files {
    ca: String,
    cert: String,
    ca_flaws: Vec<String>,
    cert_flaws: Vec<String>,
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
        let authorities = Authorities::read(ca).map_err(unusable)?;
        let identity = Identity::read(cert, key, Role::Client).map_err(unusable)?;
        let mut config = ClientConfig::builder_with_provider(npud_tls::provider())
            .with_safe_default_protocol_versions()
            .map_err(unusable)?
            .with_root_certificates(authorities.roots)
            .with_client_cert_resolver(identity.resolver);
        config.alpn_protocols = vec![b"h2".to_vec()];
        let [ca, cert] = [ca, cert].map(|path| path.display().to_string());
        let files = Files { ca, cert, ca_flaws: authorities.flaws, cert_flaws: identity.flaws };
        Ok(Self { config: config.into(), server_name: None, files: files.into() })
    }

    /// Sets the name that the daemon's certificate must have. The default is the address's host,
    /// which is wrong for a tunnel.
    pub fn with_server_name(self, name: impl Into<String>) -> Self {
        Self { server_name: Some(name.into()), ..self }
    }

    /// Adds the cause and the fix, if this client has refused the daemon's certificate.
    pub(crate) fn explain_handshake(&self, error: io::Error) -> io::Error {
        let Some(cause) = npud_tls::explain_refusal(&error, Role::Daemon, &self.files.ca) else {
            return error;
        };
        let flaws: String = self.files.ca_flaws.iter().map(|flaw| format!(". {flaw}")).collect();
        io::Error::new(error.kind(), format!("{cause}{flaws}"))
    }

    /// Explains the alert with which the daemon has refused this client's certificate.
    pub(crate) fn explain_alert(&self, error: &io::Error) -> io::Error {
        let cause = self.own_flaws().unwrap_or_else(|| npud_tls::explain_alert(error).to_owned());
        let cert = &self.files.cert;
        let message = format!("it refused this client's certificate, {cert} ({error}). {cause}");
        io::Error::new(error.kind(), message)
    }

    pub(crate) fn explain_hang_up(&self) -> io::Error {
        let flaws = self.own_flaws().map(|flaws| format!(". {flaws}")).unwrap_or_default();
        io::Error::other(format!("it hung up after the handshake; its audit log says why{flaws}"))
    }

    fn own_flaws(&self) -> Option<String> {
        Some(self.files.cert_flaws.join(". ")).filter(|flaws| !flaws.is_empty())
    }
}

fn unusable(problem: impl ToString) -> Error {
    Error::new(Reason::BadTlsFile, problem.to_string())
}
