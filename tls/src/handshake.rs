//! Explains a handshake that has failed because of a certificate.

use std::io;

use tokio_rustls::rustls::{self, AlertDescription, CertificateError};
use x509_cert::der::asn1::ObjectIdentifier;
use x509_cert::der::{Decode, SliceReader};

use crate::algorithms::{KEY_ADVICE, signature_name};
use crate::flaws::{self, Role};

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

/// Says why this end has refused the certificate of the other end, whose role is `role`.
/// `authorities` names the CAs that this end trusts.
pub fn explain_refusal(error: &io::Error, role: Role, authorities: &str) -> Option<String> {
    use CertificateError::*;
    let fault = match tls_error(error)? {
        rustls::Error::InvalidCertificate(fault) => fault,
        rustls::Error::InvalidCertRevocationList(_) => {
            return Some(format!(
                "the revocation list cannot be checked with the CA in {authorities}. Make it again \
                 with that CA's key, and with `default_md = sha256`"
            ));
        }
        _ => return None,
    };
    let flaw = match fault {
        UnknownIssuer => format!(
            "is from a CA that is not in {authorities}. Add that CA there, or add the \
             intermediates to the certificate's file"
        ),
        BadSignature => format!(
            "was not signed by the CA of the same name in {authorities}. If the CA was made again, \
             issue the certificate again"
        ),
        Expired | ExpiredContext { .. } => "has expired. Issue a new certificate".to_owned(),
        NotValidYet | NotValidYetContext { .. } => {
            "is not valid yet. Check the clocks of both hosts".to_owned()
        }
        NotValidForNameContext { presented, .. } if presented.is_empty() => {
            flaws::NO_HOST_NAME.to_owned()
        }
        NotValidForName | NotValidForNameContext { .. } => "is for another host name. Give one of \
            its names as the TLS name (--tls-name), or add this host to its subjectAltName"
            .to_owned(),
        InvalidPurpose | InvalidPurposeContext { .. } => flaws::wrong_purpose(role),
        UnsupportedSignatureAlgorithmContext { signature_algorithm_id, .. } => {
            let mut encoded = SliceReader::new(signature_algorithm_id).ok()?;
            flaws::wrong_signature(&signature_name(ObjectIdentifier::decode(&mut encoded).ok()?))
        }
        UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
            format!("or its CA has a key that npud cannot use. {KEY_ADVICE}")
        }
        // rustls passes on these errors of its verifier without types of its own.
        Other(inner) => match &*inner.to_string() {
            "CaUsedAsEndEntity" => flaws::IS_A_CA.to_owned(),
            "UnsupportedCertVersion" => flaws::VERSION_1.to_owned(),
            "EndEntityUsedAsCa" => "has an intermediate that is no CA. Issue the intermediate \
                again with `basicConstraints=critical,CA:TRUE`"
                .to_owned(),
            _ => return None,
        },
        _ => return None,
    };
    let owner = if role == Role::Daemon { "daemon" } else { "caller" };
    // The library's own words help a search, but not its dump of each supported algorithm.
    let detail = error.to_string();
    let detail = detail.split(" {").next().unwrap_or_default();
    Some(format!("the {owner}'s certificate {flaw} ({detail})"))
}

/// Says what a client can do about the alert with which the daemon has refused its certificate.
pub fn explain_alert(error: &io::Error) -> &'static str {
    match tls_error(error) {
        Some(rustls::Error::AlertReceived(AlertDescription::UnknownCA)) => {
            "Its CA is not in the daemon's `client-ca`, or its file lacks the intermediates"
        }
        Some(rustls::Error::AlertReceived(AlertDescription::CertificateRevoked)) => {
            "It is listed in the daemon's `client-crl`. Ask for a new certificate"
        }
        _ => "The daemon's audit log says why",
    }
}
