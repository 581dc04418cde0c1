//! Mutual TLS: the daemon's certificates, and who a caller's certificate says that they are.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow};
use npud_tls::{Authorities, Identity, Role};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::CertRevocationListError::{ParseError, UnsupportedCrlVersion};
use tokio_rustls::rustls::pki_types::{CertificateDer, CertificateRevocationListDer, UnixTime};
use tokio_rustls::rustls::server::VerifierBuilderError::InvalidCrl;
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use tokio_rustls::rustls::{self, ServerConfig};
use tokio_rustls::server::TlsStream;
use x509_cert::Certificate;
use x509_cert::crl::CertificateList;
use x509_cert::der::{Decode, Encode};

use crate::broker::User;
use crate::expiry::{Expiry, Validity};

/// How soon an open connection notices that its certificate has expired, if the clock jumps.
const RECHECK_TIME: Duration = Duration::from_secs(60);
const WARNING_INTERVAL: Duration = Duration::from_secs(24 * 3600);

pub struct Tls {
    acceptor: TlsAcceptor,
    verifier: Arc<dyn ClientCertVerifier>,
    /// For each file, the first of its items to expire.
    pub expiries: Vec<Expiry>,
}

/// The certificates in force. A reload replaces them.
pub type CurrentTls = watch::Receiver<Arc<Tls>>;

/// What a caller proved in the handshake.
pub(super) struct Proof {
    pub user: User,
    chain: Vec<CertificateDer<'static>>,
    pub validity: Validity,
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
        let (provider, authorities) = (npud_tls::provider(), Authorities::read(ca)?);
        let identity = Identity::read(cert, key, Role::Daemon)?;
        warnings.extend(authorities.flaws);
        warnings.extend(identity.flaws.iter().map(|it| format!("{it}, or callers may refuse it")));
        let revoked = crl.map_or(Ok(Vec::new()), npud_tls::read_revocation_lists)?;
        let lists: Vec<_> = revoked.iter().filter_map(parse_list).collect();
        warnings.extend(lists.iter().filter_map(|it| flaw_of(it, &authorities.certificates, ca)));
        let expiries = [
            first_expiry("server-cert", identity.certificates.iter().map(validity)),
            first_expiry("client-ca", authorities.certificates.iter().map(validity)),
            first_expiry("client-crl", lists.iter().filter_map(list_validity)),
        ];
        let roots = authorities.roots.into();
        let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider.clone())
            .with_crls(revoked)
            // Otherwise one CA's list would block the callers of every other CA.
            .allow_unknown_revocation_status()
            .build()
            .map_err(|error| match (crl, &error) {
                (Some(crl), InvalidCrl(ParseError | UnsupportedCrlVersion)) => anyhow!(
                    "{} cannot be used; it must be a version 2 list, which `openssl ca` makes \
                     only if its configuration has `crlnumber`",
                    crl.display()
                ),
                (Some(crl), InvalidCrl(_)) => anyhow!(
                    "{} cannot be used: {error}. Make a plain list with `openssl ca -gencrl`",
                    crl.display()
                ),
                _ => anyhow!("{} cannot be used: {error}", ca.display()),
            })?;

        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier.clone())
            .with_cert_resolver(identity.resolver);
        config.alpn_protocols = vec![npud_ring::handshake::PROTOCOL.to_vec(), b"h2".to_vec()];
        // A resumed session would skip the check of the certificate.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Self {
            acceptor: Arc::new(config).into(),
            verifier,
            expiries: expiries.into_iter().flatten().collect(),
        })
    }

    /// Logs each file that expires soon: now, after each reload, and once a day.
    pub async fn warn_of_expiry(mut current: CurrentTls) {
        loop {
            let tls = current.borrow_and_update().clone();
            for expiry in tls.expiries.iter().filter(|expiry| expiry.is_near()) {
                tracing::warn!("{}; renew it, and reload the daemon", expiry.describe());
            }
            if let Ok(Err(_)) = tokio::time::timeout(WARNING_INTERVAL, current.changed()).await {
                return;
            }
        }
    }

    pub(super) async fn accept(
        &self,
        socket: TcpStream,
    ) -> anyhow::Result<(TlsStream<TcpStream>, Proof)> {
        let stream =
            self.acceptor.accept(socket).await.map_err(|error| match npud_tls::explain_refusal(
                &error,
                Role::Client,
                "`client-ca`",
            ) {
                Some(cause) => anyhow!(cause),
                None => error.into(),
            })?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let leaf = parse(chain.first().context("there is no certificate")?)?;
        let name = leaf.tbs_certificate().subject().common_name()?;
        let name = name.context("the certificate has no common name")?;
        let user = User::certificate(&name.value()).map_err(anyhow::Error::msg)?;
        Ok((stream, Proof { user, validity: validity(&leaf), chain }))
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
            let left = self.validity.end.duration_since(SystemTime::now()).unwrap_or_default();
            tokio::select! {
                () = tokio::time::sleep(left.min(RECHECK_TIME) + Duration::from_secs(1)) => {}
                Ok(()) = current.changed() => {}
            }
        }
    }
}

fn parse_list(list: &CertificateRevocationListDer<'_>) -> Option<CertificateList> {
    CertificateList::from_der(list).ok()
}

/// Says why a revocation list will not do its job.
fn flaw_of(list: &CertificateList, authorities: &[Certificate], ca: &Path) -> Option<String> {
    let (issuer, name) = (&list.tbs_cert_list.issuer, list.tbs_cert_list.issuer.to_string());
    if !authorities.iter().any(|it| it.tbs_certificate().subject() == issuer) {
        return Some(format!(
            "`client-crl` has a list from {name:?}, which is not in {}; it revokes nothing, \
             unless that is an intermediate CA",
            ca.display()
        ));
    }
    if let Some(algorithm) = npud_tls::unusable_signature(&list.signature_algorithm) {
        return Some(format!(
            "`client-crl` has a list from {name:?} that is signed with {algorithm}, so each caller \
             from that CA is refused. Make it again with `default_md = sha256`"
        ));
    }
    (!authorities.iter().any(|authority| has_signed(authority, list))).then(|| {
        format!(
            "`client-crl` has a list from {name:?} that the CA of that name in {} did not sign, so \
             each caller from that CA is refused. Make it again with the CA's present key",
            ca.display()
        )
    })
}

fn has_signed(authority: &Certificate, list: &CertificateList) -> bool {
    let key = authority.tbs_certificate().subject_public_key_info().subject_public_key.raw_bytes();
    let (signed, signature) =
        (list.tbs_cert_list.to_der().unwrap_or_default(), list.signature.raw_bytes());
    let algorithms = npud_tls::provider().signature_verification_algorithms.all;
    algorithms.iter().any(|algorithm| algorithm.verify_signature(key, &signed, signature).is_ok())
}

fn parse(der: &[u8]) -> anyhow::Result<Certificate> {
    Certificate::from_der(der).context("the certificate is malformed")
}

fn validity(certificate: &Certificate) -> Validity {
    let validity = certificate.tbs_certificate().validity();
    Validity {
        start: validity.not_before.to_system_time(),
        end: validity.not_after.to_system_time(),
    }
}

fn list_validity(
    CertificateList { tbs_cert_list: list, .. }: &CertificateList,
) -> Option<Validity> {
    Some(Validity {
        start: list.this_update.to_system_time(),
        end: list.next_update?.to_system_time(),
    })
}

fn first_expiry(setting: &str, items: impl Iterator<Item = Validity>) -> Option<Expiry> {
    let validity = items.min_by_key(|validity| validity.end)?;
    Some(Expiry { name: setting.to_owned(), validity })
}
