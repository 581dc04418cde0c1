//! Connects to a running daemon, inspects it, and checks it when it ends.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Output;

use npud_client::Client;
use npud_sim::inspect;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::process::Child;
use tonic::transport::{Channel, Endpoint};

use super::{Setup, TIMEOUT, npud};

pub struct Daemon {
    pub(super) process: Child,
    pub(super) folder: TempDir,
    /// The variables that a client process needs to use the same simulated chips.
    pub(super) client_env: Vec<(&'static str, PathBuf)>,
    pub(super) setup: Setup,
    pub(super) checked: bool,
}

impl Daemon {
    pub async fn start() -> Self {
        Setup::default().start().await
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn socket(&self) -> PathBuf {
        self.path("npud.sock")
    }

    pub fn pid(&self) -> u32 {
        self.process.id().unwrap()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    /// Whether the daemon was started with some variable set to this value.
    pub fn has(&self, value: &str) -> bool {
        self.setup.env.iter().any(|(_, set)| set == value)
    }

    /// The audit lines of one kind of event.
    pub fn audited(&self, event: &str) -> Vec<String> {
        let is_one = |line: &&str| line.replace('"', "").contains(&format!(" event={event} "));
        self.log().lines().filter(is_one).map(str::to_owned).collect()
    }

    pub fn tcp_address(&self) -> SocketAddr {
        self.address("tcp")
    }

    /// Returns the address that the daemon logged in this field.
    pub fn address(&self, field: &str) -> SocketAddr {
        let log = self.log().replace("\":\"", "=");
        let address = |word: &str| word.strip_prefix(field)?.strip_prefix('=')?.parse().ok();
        log.split([' ', '"', '\n']).find_map(address).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid().cast_signed()).unwrap(), signal).unwrap();
    }

    pub async fn client(&self) -> Client {
        npud_client::use_simulator(npud_sim::join);
        Client::connect_unix(self.socket()).await.unwrap()
    }

    /// Connects for the generated gRPC clients, which then use the default lease.
    pub async fn channel(&self) -> Channel {
        Endpoint::from_shared(format!("unix://{}", self.socket().display()))
            .unwrap()
            .connect()
            .await
            .unwrap()
    }

    /// Runs a subcommand against this daemon.
    pub async fn cli(&self, args: &[&str]) -> Output {
        npud()
            .args(args)
            .env("NPUD_SOCKET", self.socket())
            .current_dir(&self.folder)
            .output()
            .await
            .unwrap()
    }

    /// Runs a subcommand that must succeed, and returns its stdout.
    pub async fn output(&self, args: &[&str]) -> String {
        let output = self.cli(args).await;
        assert!(output.status.success(), "{args:?}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Runs a subcommand that must fail, and returns its stdout and stderr.
    pub async fn error_output(&self, args: &[&str]) -> String {
        let output = self.cli(args).await;
        assert!(!output.status.success(), "{args:?}: {output:?}");
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }

    pub fn inject(&self, faults: &str) {
        self.try_inject(faults).unwrap();
    }

    pub fn try_inject(&self, faults: &str) -> std::io::Result<()> {
        inspect::inject(&self.path("sim"), self.pid(), faults)
    }

    /// Removes the injected faults. Returns how often each function was called since the first `inject`.
    pub fn disarm(&self) -> BTreeMap<String, u64> {
        inspect::disarm(&self.path("sim"), self.pid()).unwrap()
    }

    /// The CANN objects that the daemon holds, by kind.
    pub fn live_objects(&self) -> BTreeMap<String, u64> {
        inspect::live_objects(&self.path("sim"), self.pid()).unwrap()
    }

    pub fn live(&self, kind: &str) -> u64 {
        self.live_objects().get(kind).copied().unwrap_or(0)
    }

    pub fn violations(&self) -> Vec<String> {
        inspect::violations(&self.path("sim")).unwrap()
    }

    /// Reads one of the daemon's files in `/proc`.
    pub fn proc_file(&self, name: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{name}", self.pid())).unwrap()
    }

    fn status(&self, field: &str) -> u64 {
        let status = self.proc_file("status");
        let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        value.trim_end_matches("kB").trim().parse().unwrap()
    }

    pub fn anonymous_kib(&self) -> u64 {
        self.status("RssAnon:")
    }

    pub fn threads(&self) -> u64 {
        self.status("Threads:")
    }

    pub fn descriptors(&self) -> u64 {
        fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count() as u64
    }

    /// Stops the daemon, and checks that it misused nothing, leaked nothing and did not panic.
    pub async fn stop(mut self) {
        self.signal(Signal::TERM);
        let status = tokio::time::timeout(TIMEOUT, self.process.wait()).await.unwrap().unwrap();
        let log = self.log();
        assert!(
            status.success() && !log.contains("panicked") && !log.contains("still busy"),
            "{status}"
        );
        assert!(self.setup.expects_warnings || !log.contains("WARN"));
        assert!(!self.socket().exists());
        self.check_violations();
    }

    /// Kills the daemon, to imitate a crash.
    pub async fn kill(&mut self) {
        self.process.kill().await.unwrap();
        self.check_violations();
    }

    /// Kills the daemon without checking for violations, because the test has checked them itself.
    pub async fn discard(mut self) {
        self.process.kill().await.unwrap();
        self.checked = true;
    }

    /// Waits for the daemon to exit.
    pub async fn exit(&mut self) -> std::process::ExitStatus {
        let status = self.process.wait().await.unwrap();
        self.check_violations();
        status
    }

    fn check_violations(&mut self) {
        assert_eq!(self.violations(), [""; 0]);
        self.checked = true;
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.end_keepers();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let last = lines[lines.len().saturating_sub(100)..].join("\n");
            eprintln!("{:?} last logged:\n{last}", self.setup);
        } else {
            assert!(self.checked, "end each test with `stop`");
        }
    }
}
