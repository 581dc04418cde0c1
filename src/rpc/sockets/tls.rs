//! Mutual TLS: the daemon's certificates, and who a caller's certificate says that they are.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, PrivateKeyDer, UnixTime,
};
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use tokio_rustls::rustls::{self, RootCertStore, ServerConfig};
use tokio_rustls::server::TlsStream;
use x509_cert::Certificate;
use x509_cert::crl::CertificateList;
use x509_cert::der::Decode;

use crate::broker::User;

/// How soon an open connection notices that its certificate has expired, if the clock jumps.
const RECHECK_TIME: Duration = Duration::from_secs(60);

pub struct Tls {
    acceptor: TlsAcceptor,
    verifier: Arc<dyn ClientCertVerifier>,
}

/// The certificates in force. A reload replaces them.
pub type CurrentTls = watch::Receiver<Arc<Tls>>;

/// What a caller proved in the handshake.
pub(super) struct Proof {
    pub user: User,
    chain: Vec<CertificateDer<'static>>,
    expiry: SystemTime,
}

impl Tls {
    /// Adds to `warnings` the problems that should not stop local callers from being served.
    pub fn load(
        cert: &Path,
        key: &Path,
        ca: &Path,
        crl: Option<&Path>,
        warnings: &mut Vec<String>,
    ) -> anyhow::Result<Self> {
        #[allow(deprecated, reason = "the alternative, aws-lc, takes minutes to build")]
        let provider = Arc::new(ring::default_provider());
        let mut roots = RootCertStore::empty();
        let authorities: Vec<CertificateDer<'_>> = read_pem(ca, "certificate")?;
        for root in &authorities {
            roots.add(root.clone()).with_context(|| format!("{} is no CA", ca.display()))?;
        }
        let revoked = crl.map_or(Ok(Vec::new()), |crl| read_pem(crl, "revocation list"))?;
        for issuer in revoked.iter().filter_map(|list| unknown_issuer(list, &authorities)) {
            warnings.push(format!(
                "`client-crl` has a list from {issuer:?}, which is not in {}; it revokes nothing, \
                 unless that is an intermediate CA",
                ca.display()
            ));
        }
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
            .with_crls(revoked)
            // Otherwise one CA's list would block the callers of every other CA.
            .allow_unknown_revocation_status()
            .build()
            .with_context(|| match crl {
                Some(crl) => format!(
                    "{} cannot be used; it must be a version 2 list, which `openssl ca` makes \
                     only if its configuration has `crlnumber`",
                    crl.display()
                ),
                None => format!("{} cannot be used", ca.display()),
            })?;

        let chain: Vec<CertificateDer<'_>> = read_pem(cert, "certificate")?;
        let expiry = parse(&chain[0]).map(|leaf| expiry(&leaf));
        let expiry = expiry.with_context(|| cert.display().to_string())?;
        if expiry <= SystemTime::now() {
            let (cert, date) = (cert.display(), humantime::format_rfc3339_seconds(expiry));
            warnings.push(format!("{cert} expired at {date}, so remote callers will refuse it"));
        }
        let private_key: PrivateKeyDer<'_> = read_pem(key, "unencrypted private key")?.remove(0);
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier.clone())
            .with_single_cert(chain, private_key)
            .with_context(|| {
                format!("{} cannot serve as the key of {}", key.display(), cert.display())
            })?;
        config.alpn_protocols = vec![npud_ring::handshake::PROTOCOL.to_vec(), b"h2".to_vec()];
        // A resumed session would skip the check of the certificate.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Self { acceptor: Arc::new(config).into(), verifier })
    }

    pub(super) async fn accept(
        &self,
        socket: TcpStream,
    ) -> anyhow::Result<(TlsStream<TcpStream>, Proof)> {
        let stream = self.acceptor.accept(socket).await?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let leaf = parse(chain.first().context("there is no certificate")?)?;
        let name = leaf.tbs_certificate().subject().common_name()?;
        let name = name.context("the certificate has no common name")?;
        let user = User::certificate(&name.value()).map_err(anyhow::Error::msg)?;
        Ok((stream, Proof { user, expiry: expiry(&leaf), chain }))
    }
}

impl Proof {
    /// Waits until the certificate would no longer be accepted, and returns the reason.
    pub async fn invalidated(self, mut current: CurrentTls) -> rustls::Error {
        loop {
            let verifier = current.borrow_and_update().verifier.clone();
            let (leaf, issuers) = (&self.chain[0], &self.chain[1..]);
            if let Err(error) = verifier.verify_client_cert(leaf, issuers, UnixTime::now()) {
                return error;
            }
            // It is still valid during the second of its expiry.
            let left = self.expiry.duration_since(SystemTime::now()).unwrap_or_default();
            tokio::select! {
                () = tokio::time::sleep(left.min(RECHECK_TIME) + Duration::from_secs(1)) => {}
                Ok(()) = current.changed() => {}
            }
        }
    }
}

/// Returns at least one item.
fn read_pem<T: PemObject>(path: &Path, what: &str) -> anyhow::Result<Vec<T>> {
    let bytes =
        std::fs::read(path).with_context(|| format!("could not read {}", path.display()))?;
    let items = T::pem_slice_iter(encoding_rs::UTF_8.decode(&bytes).0.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .with_context(|| format!("{} is bad PEM", path.display()))?;
    ensure!(!items.is_empty(), "{} holds no {what} in PEM", path.display());
    Ok(items)
}

/// The issuer of a revocation list, if that is none of `authorities`.
fn unknown_issuer(
    list: &CertificateRevocationListDer<'_>,
    authorities: &[CertificateDer<'_>],
) -> Option<String> {
    let list: CertificateList = CertificateList::from_der(list).ok()?;
    let issuer = list.tbs_cert_list.issuer;
    let mut known = authorities.iter().filter_map(|authority| parse(authority).ok());
    (!known.any(|it| *it.tbs_certificate().subject() == issuer)).then(|| issuer.to_string())
}

fn parse(der: &[u8]) -> anyhow::Result<Certificate> {
    Certificate::from_der(der).context("the certificate is malformed")
}

fn expiry(certificate: &Certificate) -> SystemTime {
    certificate.tbs_certificate().validity().not_after.to_system_time()
}
