//! The files that OpenSSL makes either work, or get a message with the file, the cause and the fix.

use std::process::Command;

use npud_client::{Client, Tls};
use tempfile::TempDir;

use crate::support::*;

/// Defines `issue NAME [OPTIONS OF x509]`, which uses the key in `$key` and the extensions in `$ext`.
const PRELUDE: &str = r#"
ec() { echo "-newkey ec -pkeyopt ec_paramgen_curve:$1"; }
key=$(ec P-256) ext=subjectAltName=IP:127.0.0.1 ca=ca
issue() {
  openssl req -new $key -nodes -subj "${subject:-/CN=$1}" -keyout $1.key -out $1.csr
  openssl x509 -req -in $1.csr -CA $ca.pem -CAkey $ca.key -extfile <(echo -e "$ext") "${@:2}" -out $1.pem
}
authority() { openssl req -x509 $key -nodes -subj /CN=$1 -keyout $1.key -out $1.pem "${@:2}"; }
"#;

struct Files(TempDir);

impl Files {
    fn new() -> Self {
        let files = Self(tempfile::tempdir().unwrap());
        files.run("authority ca; issue good");
        files
    }

    fn run(&self, script: &str) {
        let mut bash = Command::new("bash");
        bash.args(["-ec", &format!("{PRELUDE}{script}")]).current_dir(&self.0);
        let output = bash.output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    fn flags(&self, name: &str) -> [String; 4] {
        let flag = |flag, file: &str| format!("--{flag}={}", self.path(file));
        let (cert, key) = (format!("{name}.pem"), format!("{name}.key"));
        let listen = "--listen=127.0.0.1:0".to_owned();
        [listen, flag("server-cert", &cert), flag("server-key", &key), flag("client-ca", "ca.pem")]
    }

    /// Returns whether `--check` accepts these files for the daemon, and what it says.
    async fn check(&self, name: &str) -> (bool, String) {
        let output = npud().args(["serve", "--check"]).args(self.flags(name)).output().await;
        let output = output.unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.success(), text)
    }

    async fn serve(&self, name: &str) -> Daemon {
        let flags = self.flags(name);
        let setup = Setup::default().args(&flags.each_ref().map(String::as_str));
        setup.expecting_warnings().start().await
    }

    fn tls(&self, name: &str) -> npud_client::Result<Tls> {
        let [cert, key] = ["pem", "key"].map(|kind| self.path(&format!("{name}.{kind}")));
        Tls::from_files(self.path("ca.pem"), cert, key)
    }

    async fn connect(&self, daemon: &Daemon, name: &str) -> Result<(), String> {
        let connected =
            Client::connect_tls(daemon.address("listen"), &self.tls(name).unwrap()).await;
        connected.map(drop).map_err(|error| error.to_string())
    }
}

pub async fn the_check_and_a_client_name_an_unusable_file_with_its_cause_and_fix() {
    let files = Files::new();
    let locked = ["x.key", "passphrase", "openssl pkey"];
    for (script, phrases) in [
        ("openssl ec -in good.key -aes256 -passout pass:abcd -out x.key", locked),
        ("openssl pkey -in good.key -aes256 -passout pass:abcd -out x.key", locked),
        ("openssl pkey -in good.key -outform DER -out x.key", ["x.key", "DER", "pkey -inform"]),
        ("openssl x509 -in good.pem -outform DER -out x.pem", ["x.pem", "DER", "x509 -inform"]),
        (
            "openssl pkcs12 -export -in good.pem -inkey good.key -passout pass: -out x.pem",
            ["x.pem", "PKCS #12", "openssl pkcs12"],
        ),
        ("openssl crl2pkcs7 -nocrl -certfile good.pem -out x.pem", ["x.pem", "#7", "print_certs"]),
        ("openssl x509 -in good.pem -trustout -out x.pem", ["x.pem", "trust settings", "x509"]),
        ("cp good.csr x.pem", ["x.pem", "request", "sign it"]),
        ("cp good.pem x.key", ["x.key", "\"CERTIFICATE\" instead", "swapped"]),
        (": >x.pem", ["x.pem", "empty", "again"]),
        ("head -3 good.pem >x.pem", ["x.pem", "cut short", "copy it again"]),
        ("cp ca.key x.key", ["x.key", "another key", "Name the key"]),
        ("cat ca.pem good.pem >x.pem", ["x.pem", "wrong order", "first"]),
        ("key=$(ec P-521) issue x", ["x.key", "P-521", "Use a P-256"]),
        ("key=$(ec secp256k1) issue x", ["x.key", "secp256k1", "Use a P-256"]),
        ("key='-newkey rsa:1024' issue x", ["x.key", "1024 bits", "2048"]),
        ("key='-newkey ed448' issue x", ["x.key", "Ed448", "Ed25519"]),
        ("key+=' -pkeyopt ec_param_enc:explicit' issue x", ["x.key", "explicit", "Use a P-256"]),
        ("ext=1.2.3.4=critical,ASN1:NULL issue x", ["x.pem", "extension 1.2.3.4", "without"]),
        // OpenSSL 3.2 makes version 1 only on request, and older releases only by default.
        (
            "openssl req -x509v1 -in good.csr -CA ca.pem -CAkey ca.key -config /dev/null -out x.pem ||
             openssl x509 -req -in good.csr -CA ca.pem -CAkey ca.key -out x.pem",
            ["x.pem", "version 1", "-extfile"],
        ),
    ] {
        files.run(&format!("cp good.pem x.pem; cp good.key x.key; {script}"));
        let (is_valid, message) = files.check("x").await;
        assert!(!is_valid, "{script}");
        says(&message, &phrases);
        says(&files.tls("x").unwrap_err().to_string(), &phrases);
    }
}

pub async fn a_certificate_that_the_other_end_refuses_is_explained() {
    let files = Files::new();
    let good = files.serve("good").await;
    for (script, phrases) in [
        ("issue x -sha512", ["ECDSA and SHA-512", "-sha256"]),
        ("issue x -sha1", ["ECDSA and SHA-1", "-sha256"]),
        ("cp ca.pem x.pem; cp ca.key x.key", ["CA:TRUE", "CA:FALSE"]),
        (
            "ext+='\\nextendedKeyUsage=codeSigning' issue x",
            ["not for this use", "extendedKeyUsage="],
        ),
    ] {
        files.run(script);
        says(&files.check("x").await.1, &[&["x.pem "], &phrases[..]].concat());
        says(&files.connect(&good, "x").await.unwrap_err(), &[&["x.pem "], &phrases[..]].concat());
        within(TIMEOUT, "the audit line", async || good.log().contains(phrases[0])).await;
        let flawed = files.serve("x").await;
        says(&files.connect(&flawed, "good").await.unwrap_err(), &phrases);
        flawed.stop().await;
    }

    files.run("ext=keyUsage=digitalSignature subject=/O=nameless issue x");
    says(&files.check("x").await.1, &["x.pem has no subjectAltName"]);
    says(&files.connect(&good, "x").await.unwrap_err(), &["x.pem has no common name"]);
    files.run("authority other; ca=other issue x");
    says(&files.connect(&good, "x").await.unwrap_err(), &["x.pem", "`client-ca`"]);
    files.run("cp other.pem ca.pem");
    says(&files.connect(&good, "x").await.unwrap_err(), &["a CA that is not in", "ca.pem"]);
    files.run("cp good.pem ca.pem");
    says(&files.check("good").await.1, &["ca.pem has \"CN=good\", which is no CA"]);
    files.run("key=$(ec P-521) authority ca");
    says(&files.check("good").await.1, &["ca.pem has the CA", "P-521"]);
    good.stop().await;
}

pub async fn each_usual_kind_of_key_works() {
    let files = Files::new();
    for script in [
        "key='-newkey rsa:2048'; authority ca; issue x -sha512; openssl rsa -traditional -in x.key -out x.key",
        "key='-newkey ed25519'; authority ca; issue x",
        "key=$(ec P-384); authority ca; issue x; openssl ec -in x.key -out x.key",
        "authority ca; issue x; cat x.key ca.pem >>x.pem; sed -i 's/^/  /; s/$/\\r/' x.pem; cp x.pem x.key",
        "authority ca; ext=basicConstraints=critical,CA:TRUE issue sub; ca=sub issue x; cat sub.pem >>x.pem",
    ] {
        files.run(script);
        let (is_valid, message) = files.check("x").await;
        assert!(is_valid && !message.contains("Warning"), "{script}: {message}");
        let daemon = files.serve("x").await;
        assert_eq!(files.connect(&daemon, "x").await, Ok(()), "{script}");
        daemon.stop().await;
    }
}
