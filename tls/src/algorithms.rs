//! The keys and signatures that the TLS library supports, and the names of the usual others.

use std::ops::RangeInclusive;

use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::der::Encode;
use x509_cert::der::asn1::{ObjectIdentifier, UintRef};

pub const KEY_ADVICE: &str = "Use a P-256, P-384, Ed25519 or RSA key (2048, 3072 or 4096 bits), as from \
    `openssl req -newkey ec -pkeyopt ec_paramgen_curve:P-256`, and issue the certificate again";
pub const SIGNATURE_ADVICE: &str = "Issue it again with SHA-256 or SHA-384 (`-sha256`), from a CA \
    with a P-256, P-384, Ed25519 or RSA key";

/// The sizes of the RSA keys that can sign, and of those whose signatures can be checked.
pub const SIGNING_BITS: RangeInclusive<usize> = 2048..=4096;
pub const VERIFYING_BITS: RangeInclusive<usize> = 2048..=8192;

/// Describes the certificate's key, if it cannot be used.
pub fn unusable_key(certificate: &Certificate, rsa_bits: RangeInclusive<usize>) -> Option<String> {
    let key = certificate.tbs_certificate().subject_public_key_info();
    let bytes = key.subject_public_key.raw_bytes();
    let kind = match &*key.algorithm.oid.to_string() {
        "1.3.101.112" => return None,
        "1.2.840.113549.1.1.1" => {
            let modulus = *Vec::<UintRef<'_>>::from_der(bytes).ok()?.first()?;
            let bits = 8 * modulus.as_bytes().len();
            return (!rsa_bits.contains(&bits)).then(|| format!("an RSA key of {bits} bits"));
        }
        "1.2.840.10045.2.1" => {
            let curve = key.algorithm.parameters.as_ref()?.decode_as::<ObjectIdentifier>();
            match curve.map(|curve| curve.to_string()).as_deref() {
                Ok("1.2.840.10045.3.1.7" | "1.3.132.0.34") if bytes.first() == Some(&4) => {
                    return None;
                }
                Ok("1.2.840.10045.3.1.7" | "1.3.132.0.34") => "an EC key in compressed form",
                Ok("1.3.132.0.35") => "a key on the curve P-521",
                Ok("1.3.132.0.10") => "a key on the curve secp256k1",
                Ok("1.2.156.10197.1.301") => "a key on the curve SM2",
                Ok(other) => return Some(format!("a key on the curve {other}")),
                Err(_) => "an EC key with explicit parameters in place of a named curve",
            }
        }
        "1.2.840.113549.1.1.10" => "an RSA-PSS key",
        "1.2.840.10040.4.1" => "a DSA key",
        "1.3.101.113" => "an Ed448 key",
        other => return Some(format!("a key of the algorithm {other}")),
    };
    Some(kind.to_owned())
}

/// Names the signature's algorithm, if a signature of that algorithm cannot be checked.
pub fn unusable_signature(algorithm: &x509_cert::AlgorithmIdentifier) -> Option<String> {
    // The library knows an algorithm by the contents of this sequence.
    let parameters = algorithm.parameters.as_ref().map_or(Ok(Vec::new()), Encode::to_der).ok()?;
    let encoded = [algorithm.oid.to_der().ok()?, parameters].concat();
    let supported = crate::provider().signature_verification_algorithms.all;
    let is_supported = supported.iter().any(|it| *it.signature_alg_id() == *encoded);
    (!is_supported).then(|| signature_name(algorithm.oid))
}

pub fn signature_name(algorithm: ObjectIdentifier) -> String {
    let name = match &*algorithm.to_string() {
        "1.2.840.10045.4.1" => "ECDSA and SHA-1",
        "1.2.840.10045.4.3.1" => "ECDSA and SHA-224",
        "1.2.840.10045.4.3.4" => "ECDSA and SHA-512",
        "1.2.840.113549.1.1.4" => "RSA and MD5",
        "1.2.840.113549.1.1.5" => "RSA and SHA-1",
        "1.2.840.113549.1.1.14" => "RSA and SHA-224",
        "1.2.840.113549.1.1.10" => "RSA-PSS and another salt length than `rsa_pss_saltlen:digest`",
        "1.2.156.10197.1.501" => "SM2 and SM3",
        "1.3.101.113" => "Ed448",
        other => return format!("the algorithm {other}"),
    };
    name.to_owned()
}
