//! A daemon with a configuration file and a CA of its own.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hyper_util::rt::TokioIo;
use npud_client::{Client, Tls};
use npud_ring::handshake::{PROTOCOL, Resource};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer, DnType,
    IsCa, KeyIdMethod, KeyPair, RevokedCertParams, date_time_ymd,
};
use rustix::process::Signal;
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};
use tonic::transport::{Channel, Endpoint};

use super::raw_ring::RawRing;
use super::{Daemon, Setup, TIMEOUT, within};

const LISTEN: &str = "listen = '127.0.0.1:0'\nserver-cert = 'server.pem'\nserver-key = 'server.key'\n\
                      client-ca = 'ca.pem'\nclient-crl = 'crl.pem'\n";

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

impl Authority {
    pub fn new() -> Self {
        Self::named("npud-ca")
    }

    pub fn named(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let authority = Self { issuer, folder: tempfile::tempdir().unwrap() };
        fs::write(authority.path("ca.pem"), authority.issuer.pem()).unwrap();
        authority.issue("server", "server", 2100);
        authority.revoke(&[]);
        authority
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes `FILE.pem` and `FILE.key`, valid for 127.0.0.1 until the start of `year`.
    pub fn issue(&self, file: &str, common_name: &str, year: i32) {
        self.issue_with(file, common_name, |params| params.not_after = date_time_ymd(year, 1, 1));
    }

    pub fn issue_briefly(&self, name: &str, lifetime: Duration) {
        self.issue_with(name, name, |it| it.not_after = (SystemTime::now() + lifetime).into());
    }

    fn issue_with(&self, file: &str, name: &str, change: impl FnOnce(&mut CertificateParams)) {
        let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params.serial_number = Some(file.as_bytes().to_vec().into());
        change(&mut params);
        let key = KeyPair::generate().unwrap();
        let certificate = params.signed_by(&key, &self.issuer).unwrap();
        fs::write(self.path(&format!("{file}.pem")), certificate.pem()).unwrap();
        fs::write(self.path(&format!("{file}.key")), key.serialize_pem()).unwrap();
    }

    pub fn revoke(&self, files: &[&str]) {
        let revoked = |file: &&str| RevokedCertParams {
            serial_number: file.as_bytes().to_vec().into(),
            revocation_time: date_time_ymd(2020, 1, 1),
            reason_code: None,
            invalidity_date: None,
        };
        let list = CertificateRevocationListParams {
            this_update: date_time_ymd(2020, 1, 1),
            next_update: date_time_ymd(2100, 1, 1),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: files.iter().map(revoked).collect(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        let list = list.signed_by(&self.issuer).unwrap();
        fs::write(self.path("crl.pem"), list.pem().unwrap()).unwrap();
    }

    /// Returns the TLS settings of a client with the certificate in `file`, which trusts `trusted`.
    pub fn tls(&self, file: &str, trusted: &Self) -> Tls {
        let [cert, key] = ["pem", "key"].map(|kind| self.path(&format!("{file}.{kind}")));
        Tls::from_files(trusted.path("ca.pem"), cert, key).unwrap()
    }
}

pub struct TlsServer {
    pub daemon: Daemon,
    pub authority: Authority,
}

impl TlsServer {
    /// Appends `config` to the settings that make the daemon listen with TLS.
    pub async fn start(config: &str) -> Self {
        Self::start_with(Setup::default(), Authority::new(), config).await
    }

    /// Starts a daemon that listens on plain TCP too, and on which everyone may launch kernels.
    pub async fn on_all_transports(setup: Setup) -> Self {
        let config = "plain-tcp = '127.0.0.1:0'\n[[rights]]\nothers = true\nallow = ['launch']";
        Self::start_with(setup, Authority::new(), config).await
    }

    pub async fn start_with(setup: Setup, authority: Authority, config: &str) -> Self {
        let file = authority.path("npud.toml");
        fs::write(&file, format!("{LISTEN}{config}")).unwrap();
        Self { daemon: setup.env("NPUD_CONFIG", file.display()).start().await, authority }
    }

    pub async fn client(&self, name: &str) -> Client {
        Client::connect_tls(self.daemon.address("listen"), &self.tls(name)).await.unwrap()
    }

    /// The TLS settings of a client that does not use the client library.
    pub fn rustls_config(&self, name: &str) -> Arc<ClientConfig> {
        self.authority.issue(name, name, 2100);
        let file = |kind| self.authority.path(&format!("{name}.{kind}"));
        let mut roots = RootCertStore::empty();
        roots.add(self.authority.issuer.der().clone()).unwrap();
        let chain = vec![PemObject::from_pem_file(file("pem")).unwrap()];
        #[allow(deprecated, reason = "the alternative, aws-lc, takes minutes to build")]
        let mut config = ClientConfig::builder_with_provider(ring::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, PemObject::from_pem_file(file("key")).unwrap())
            .unwrap();
        config.alpn_protocols = vec![b"h2".to_vec()];
        config.into()
    }

    /// Asks for a remote ring: over TLS with this certificate, or else over plain TCP.
    pub async fn ring(
        &self,
        name: Option<&str>,
        lease: u64,
        resource: Resource,
    ) -> Result<RawRing, npud_proto::v1::Error> {
        let address = self.daemon.address(if name.is_some() { "listen" } else { "tcp" });
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let Some(name) = name else { return RawRing::remote(socket, lease, resource).await };
        let tls = TlsConnector::from(self.rustls_config(name));
        let connecting =
            tls.with_alpn(vec![PROTOCOL.to_vec()]).connect(address.ip().into(), socket);
        RawRing::remote(connecting.await.unwrap(), lease, resource).await
    }

    pub async fn plain_channel(&self) -> Channel {
        let address = format!("http://{}", self.daemon.tcp_address());
        Channel::from_shared(address).unwrap().connect().await.unwrap()
    }

    /// Connects for the generated gRPC clients.
    pub async fn channel(&self, name: &str) -> Channel {
        let tls = TlsConnector::from(self.rustls_config(name));
        let address = self.daemon.address("listen");
        let connect = tower::service_fn(move |_| {
            let tls = tls.clone();
            async move {
                let socket = TcpStream::connect(address).await?;
                socket.set_nodelay(true)?;
                tls.connect(address.ip().into(), socket).await.map(TokioIo::new)
            }
        });
        let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
        endpoint.connect_with_connector(connect).await.unwrap()
    }

    pub fn tls(&self, name: &str) -> Tls {
        self.authority.issue(name, name, 2100);
        self.authority.tls(name, &self.authority)
    }

    /// Reloads with a new `config`, and returns whether the daemon accepted it.
    pub async fn reload(&self, config: &str) -> bool {
        self.reload_whole(&format!("{LISTEN}{config}")).await
    }

    /// Like `reload`, but does not add the settings that make the daemon listen.
    pub async fn reload_whole(&self, config: &str) -> bool {
        fs::write(self.authority.path("npud.toml"), config).unwrap();
        let start = self.daemon.log().len();
        self.daemon.signal(Signal::HUP);
        within(TIMEOUT, "the reload", async || self.daemon.log()[start..].contains("reloaded"))
            .await;
        !self.daemon.log()[start..].contains("not reloaded")
    }
}
