//! Finds what would make the other end refuse a certificate. Each text follows the file's name.

use std::time::SystemTime;

use humantime::format_rfc3339_seconds as date;
use x509_cert::Certificate;
use x509_cert::der::asn1::ObjectIdentifier;
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage, SubjectAltName};

use crate::algorithms::{self, KEY_ADVICE, SIGNATURE_ADVICE, VERIFYING_BITS};

pub const VERSION_1: &str = "is a version 1 certificate, and npud needs version 3. Issue it again \
    with an extension, as with `openssl x509 -req -extfile FILE`";
pub const IS_A_CA: &str = "is a CA's certificate (CA:TRUE), as a self-signed one from \
    `openssl req -x509` is. Issue a separate certificate from that CA, or make it again with \
    `-addext basicConstraints=critical,CA:FALSE`";
pub const NO_HOST_NAME: &str = "has no subjectAltName, and a common name does not count as a host \
    name. Issue it again with `subjectAltName=DNS:HOST,IP:ADDRESS`";

/// Whose certificate it is.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Daemon,
    Client,
}

impl Role {
    fn purpose(self) -> ObjectIdentifier {
        ObjectIdentifier::new_unwrap(match self {
            Self::Daemon => "1.3.6.1.5.5.7.3.1",
            Self::Client => "1.3.6.1.5.5.7.3.2",
        })
    }
}

pub fn wrong_purpose(role: Role) -> String {
    let purpose = if role == Role::Daemon { "serverAuth" } else { "clientAuth" };
    format!("is not for this use. Issue it again with `extendedKeyUsage={purpose}`")
}

pub fn wrong_signature(algorithm: &str) -> String {
    format!("is signed with {algorithm}, which npud cannot check. {SIGNATURE_ADVICE}")
}

pub fn of_leaf(certificate: &Certificate, role: Role) -> Vec<String> {
    let fields = certificate.tbs_certificate();
    let purposes = fields.get_extension::<ExtendedKeyUsage>().ok().flatten();
    let is_nameless = match role {
        Role::Daemon => matches!(fields.get_extension::<SubjectAltName>(), Ok(None)),
        Role::Client => matches!(fields.subject().common_name(), Ok(None)),
    };
    let no_name = match role {
        Role::Daemon => NO_HOST_NAME,
        Role::Client => "has no common name, which names the user. Issue it with `-subj /CN=NAME`",
    };
    let flaws = [
        outside_validity(certificate),
        (is_a_ca(certificate) == Some(true)).then(|| IS_A_CA.to_owned()),
        unchecked_signature(certificate),
        purposes.filter(|(_, it)| !it.0.contains(&role.purpose())).map(|_| wrong_purpose(role)),
        is_nameless.then(|| no_name.to_owned()),
    ];
    flaws.into_iter().flatten().collect()
}

pub fn of_intermediate(certificate: &Certificate) -> Option<String> {
    // The other end ignores a root that is sent along.
    if is_self_signed(certificate) {
        return None;
    }
    let not_a_ca = "is no CA. Issue it again with `basicConstraints=critical,CA:TRUE`";
    let flaw = outside_validity(certificate)
        .or_else(|| unchecked_signature(certificate))
        .or_else(|| (is_a_ca(certificate) != Some(true)).then(|| not_a_ca.to_owned()))?;
    Some(format!("has the intermediate {:?}, which {flaw}", subject(certificate)))
}

pub fn of_authority(certificate: &Certificate) -> Option<String> {
    let name = subject(certificate);
    if let Some(key) = algorithms::unusable_key(certificate, VERIFYING_BITS) {
        return Some(format!(
            "has the CA {name:?} with {key}, which npud cannot use. {KEY_ADVICE}"
        ));
    }
    (is_a_ca(certificate) != Some(true) && !is_self_signed(certificate)).then(|| {
        let issuer = certificate.tbs_certificate().issuer().to_string();
        format!("has {name:?}, which is no CA. Name the certificate of its issuer, {issuer:?}")
    })
}

/// The TLS library knows only some of the standard extensions, whose ids start with 2.5.29.
pub fn unknown_critical_extension(certificate: &Certificate) -> Option<String> {
    const KNOWN: [&str; 6] = ["15", "17", "19", "30", "31", "37"];
    let critical = certificate.tbs_certificate().extensions()?.iter().filter(|it| it.critical);
    let id = critical
        .map(|extension| extension.extn_id.to_string())
        .find(|id| id.strip_prefix("2.5.29.").is_none_or(|last| !KNOWN.contains(&last)))?;
    Some(format!(
        "has the critical extension {id}, which npud does not know. Issue it again without \
         `critical` for that extension"
    ))
}

fn subject(certificate: &Certificate) -> String {
    certificate.tbs_certificate().subject().to_string()
}

fn is_self_signed(certificate: &Certificate) -> bool {
    certificate.tbs_certificate().subject() == certificate.tbs_certificate().issuer()
}

fn is_a_ca(certificate: &Certificate) -> Option<bool> {
    Some(certificate.tbs_certificate().get_extension::<BasicConstraints>().ok()??.1.ca)
}

fn unchecked_signature(certificate: &Certificate) -> Option<String> {
    algorithms::unusable_signature(certificate.signature_algorithm()).map(|it| wrong_signature(&it))
}

fn outside_validity(certificate: &Certificate) -> Option<String> {
    let (validity, now) = (certificate.tbs_certificate().validity(), SystemTime::now());
    let (start, end) = (validity.not_before.to_system_time(), validity.not_after.to_system_time());
    if end <= now {
        return Some(format!("expired at {}. Issue a new certificate", date(end)));
    }
    (now < start).then(|| {
        format!("is not valid before {}. Check the clocks of this host and the CA's", date(start))
    })
}
