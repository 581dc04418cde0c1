//! Reads TLS files for the daemon and for its clients. Each message names the file, the cause and
//! the fix, because the TLS library's own errors name none of these.

mod algorithms;
mod flaws;
mod handshake;
mod pem;

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{self, RootCertStore};
use x509_cert::der::Decode;
use x509_cert::{Certificate, Version};

pub use algorithms::unusable_signature;
pub use flaws::Role;
pub use handshake::{explain_alert, explain_refusal};
pub use pem::read_revocation_lists;

/// A file that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadFile(String);

fn about(path: &Path, problem: impl Display) -> String {
    format!("{} {problem}", path.display())
}

fn bad_file(path: &Path, problem: impl Display) -> BadFile {
    BadFile(about(path, problem))
}

#[allow(deprecated, reason = "the alternative, aws-lc, takes minutes to build")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

/// The parser is stricter than the TLS library, so a certificate that it refuses may still work.
fn parse(certificate: &CertificateDer<'_>) -> Option<Certificate> {
    Certificate::from_der(certificate).ok()
}

/// The CAs that one end trusts.
pub struct Authorities {
    pub roots: RootCertStore,
    pub certificates: Vec<Certificate>,
    /// Why a certificate from one of these CAs may be refused.
    pub flaws: Vec<String>,
}

impl Authorities {
    pub fn read(path: &Path) -> Result<Self, BadFile> {
        let (mut roots, mut certificates) = (RootCertStore::empty(), Vec::new());
        for root in pem::read_certificates(path)? {
            certificates.extend(parse(&root));
            roots.add(root).map_err(|error| malformed(path, &error))?;
        }
        let flaws = certificates.iter().filter_map(flaws::of_authority);
        Ok(Self { roots, flaws: flaws.map(|flaw| about(path, flaw)).collect(), certificates })
    }
}

/// One end's own certificate and key.
pub struct Identity {
    pub resolver: Arc<SingleCertAndKey>,
    /// The certificate, and any intermediates.
    pub certificates: Vec<Certificate>,
    /// Why the other end may refuse the certificate.
    pub flaws: Vec<String>,
}

impl Identity {
    pub fn read(cert: &Path, key: &Path, role: Role) -> Result<Self, BadFile> {
        let chain = pem::read_certificates(cert)?;
        let private_key = pem::read_key(key)?;
        let leaf = parse(&chain[0]);
        let certificates: Vec<_> = chain.iter().filter_map(parse).collect();
        let flaws = leaf.iter().flat_map(|leaf| flaws::of_leaf(leaf, role));
        let flaws = flaws.chain(certificates.iter().skip(1).filter_map(flaws::of_intermediate));
        let flaws = flaws.map(|flaw| about(cert, flaw)).collect();
        let pair = pair(chain, private_key, leaf.as_ref(), (cert, key))?;
        Ok(Self { resolver: Arc::new(pair.into()), certificates, flaws })
    }
}

fn pair(
    chain: Vec<CertificateDer<'static>>,
    private_key: PrivateKeyDer<'static>,
    leaf: Option<&Certificate>,
    (cert, key): (&Path, &Path),
) -> Result<CertifiedKey, BadFile> {
    let not_its_key = |why: &str| {
        bad_file(key, format_args!("cannot serve as the key of {}: {why}", cert.display()))
    };
    let signer = provider().key_provider.load_private_key(private_key).map_err(|_| {
        let kind = leaf.and_then(|leaf| algorithms::unusable_key(leaf, algorithms::SIGNING_BITS));
        let cause = match kind {
            Some(kind) => format!("the certificate is for {kind}, which npud cannot use"),
            None => "the key is damaged, or npud cannot use its kind or its form".to_owned(),
        };
        not_its_key(&format!("{cause}. {}", algorithms::KEY_ADVICE))
    })?;
    let check = |certificate: &CertificateDer<'static>| {
        CertifiedKey::new(vec![certificate.clone()], signer.clone()).keys_match()
    };
    match check(&chain[0]) {
        Ok(()) => Ok(CertifiedKey::new(chain, signer)),
        Err(_) if chain.iter().any(|later| check(later).is_ok()) => Err(bad_file(
            cert,
            format_args!(
                "is in the wrong order. Put the certificate of {} first, and its CAs after it",
                key.display()
            ),
        )),
        Err(rustls::Error::InconsistentKeys(_)) => Err(not_its_key(
            "the certificate was issued for another key. Name the key that its request was made with",
        )),
        Err(_) if leaf.is_some_and(|it| it.tbs_certificate().version() != Version::V3) => {
            Err(bad_file(cert, flaws::VERSION_1))
        }
        Err(error) => Err(match leaf.and_then(flaws::unknown_critical_extension) {
            Some(flaw) => bad_file(cert, flaw),
            None => malformed(cert, &error),
        }),
    }
}

fn malformed(path: &Path, error: &rustls::Error) -> BadFile {
    let problem = format!(
        "holds a malformed certificate ({error}). Copy the file again, or issue a new certificate"
    );
    bad_file(path, problem)
}
