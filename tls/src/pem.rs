//! Reads PEM files, and recognizes the other files that are often given in their place.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, PrivateKeyDer,
};

use crate::{BadFile, bad_file};

/// A large CA's revocation list has tens of megabytes.
const MOST_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Wanted {
    Certificate,
    Key,
    RevocationList,
}

impl Wanted {
    fn noun(self) -> &'static str {
        match self {
            Self::Certificate => "certificate",
            Self::Key => "unencrypted private key",
            Self::RevocationList => "revocation list",
        }
    }

    /// The subcommand of `openssl` for such a file.
    fn tool(self) -> &'static str {
        match self {
            Self::Certificate => "x509",
            Self::Key => "pkey",
            Self::RevocationList => "crl",
        }
    }
}

/// Returns at least one certificate.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, BadFile> {
    read(path, Wanted::Certificate)
}

pub fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>, BadFile> {
    read(path, Wanted::Key).map(|mut keys| keys.remove(0))
}

pub fn read_revocation_lists(
    path: &Path,
) -> Result<Vec<CertificateRevocationListDer<'static>>, BadFile> {
    read(path, Wanted::RevocationList)
}

fn read<T: PemObject>(path: &Path, wanted: Wanted) -> Result<Vec<T>, BadFile> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MOST_BYTES).read_to_end(&mut bytes))
        .map_err(|error| unreadable(path, &error))?;
    // Text that was pasted from YAML or from a page is often indented.
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    let text = text.lines().map(str::trim).collect::<Vec<_>>().join("\n");
    let items = T::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>();
    let problem = match items {
        Ok(items) if !items.is_empty() => return Ok(items),
        _ if is_encrypted(&text, wanted) => "holds a key that is encrypted with a passphrase, and \
            npud cannot ask for one. Decrypt it with `openssl pkey -in FILE -out NEW`"
            .to_owned(),
        Ok(_) => {
            format!("holds no {} in PEM: {}", wanted.noun(), describe(&bytes, &text, wanted))
        }
        Err(error) => format!("is bad PEM ({error}). It was cut short or changed; copy it again"),
    };
    Err(bad_file(path, problem))
}

fn is_encrypted(text: &str, wanted: Wanted) -> bool {
    // The traditional form's header also keeps a certificate in the same file from being read.
    text.contains("Proc-Type: 4,ENCRYPTED")
        || (wanted == Wanted::Key && text.contains("BEGIN ENCRYPTED PRIVATE KEY"))
}

/// Says what a file is, and how to get the wanted file from it.
fn describe(bytes: &[u8], text: &str, wanted: Wanted) -> String {
    let label = |line| str::strip_prefix(line, "-----BEGIN ")?.strip_suffix("-----");
    let label = text.lines().filter_map(label).find(|label| *label != "EC PARAMETERS");
    let advice = match (label, bytes) {
        (Some("CERTIFICATE REQUEST" | "NEW CERTIFICATE REQUEST"), _) => {
            "it is a certificate request. Have the CA sign it, and name the signed certificate"
        }
        (Some("TRUSTED CERTIFICATE"), _) if wanted == Wanted::Certificate => {
            "it has OpenSSL's trust settings. Remove them with `openssl x509 -in FILE -out NEW`"
        }
        (Some("PKCS7"), _) => {
            "it is a PKCS #7 bundle. Convert it with `openssl pkcs7 -print_certs -in FILE -out NEW`"
        }
        (Some("OPENSSH PRIVATE KEY"), _) => "it is an SSH key. Name a key that `openssl` has made",
        (Some("DSA PRIVATE KEY" | "SM2 PRIVATE KEY"), _) if wanted == Wanted::Key => {
            return format!("npud cannot use a DSA or SM2 key. {}", crate::algorithms::KEY_ADVICE);
        }
        (Some(label), _) => {
            let label: String = label.chars().take(40).collect();
            return format!("it holds {label:?} instead. Check that the files are not swapped");
        }
        (None, []) => "it is empty. Run the command that made it again, and read its errors",
        // A sequence that starts with the number 3.
        (None, [0x30, 0x82, _, _, 2, 1, 3, ..] | [0x30, 0x80, 2, 1, 3, ..]) => {
            "it is a PKCS #12 bundle. Convert it with `openssl pkcs12 -nodes -in FILE -out NEW`"
        }
        (None, [0x30, ..]) => {
            let tool = wanted.tool();
            return format!(
                "it looks like DER. Convert it with `openssl {tool} -inform DER -in FILE -out NEW`"
            );
        }
        (None, _) => {
            "it has no line that starts with -----BEGIN. Name the file that `openssl` made"
        }
    };
    advice.to_owned()
}

fn unreadable(path: &Path, error: &io::Error) -> BadFile {
    let uid = rustix::process::geteuid().as_raw();
    let advice = match (error.kind(), fs::metadata(path)) {
        (io::ErrorKind::PermissionDenied, Ok(file)) => format!(
            ". It has owner {}, group {} and mode {:03o}. Let uid {uid} read it, for example with \
             `chgrp` to a group of that user and `chmod 640`",
            file.uid(),
            file.gid(),
            file.mode() & 0o777
        ),
        (io::ErrorKind::PermissionDenied, Err(_)) => {
            format!(". Let uid {uid} enter each folder above it, or move the file")
        }
        _ => String::new(),
    };
    bad_file(path, format_args!("cannot be read: {error}{advice}"))
}
