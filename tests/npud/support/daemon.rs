//! Starts the real binary, and checks at its end that the simulator saw nothing wrong.

use std::fs::{self, File, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Output;

use npud_client::Client;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tonic::transport::{Channel, Endpoint};

use super::{PATIENCE, system, within};

/// The binary, with nothing of the tester's environment.
pub fn npud() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_npud"));
    command.env_clear().kill_on_drop(true);
    command
}

#[derive(Clone, Default, Debug)]
pub struct Setup {
    env: Vec<(String, String)>,
    args: Vec<String>,
    through_loader: bool,
    without_pidfds: bool,
    open_files: Option<u64>,
    expects_warnings: bool,
}

impl Setup {
    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.env.push((name.to_owned(), value.to_string()));
        self
    }

    pub fn args(mut self, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(|&arg| arg.to_owned()));
        self
    }

    pub fn without_pidfds(self) -> Self {
        Self { without_pidfds: true, ..self }
    }

    pub fn with_open_files(self, limit: u64) -> Self {
        Self { open_files: Some(limit), ..self }
    }

    pub fn expecting_warnings(self) -> Self {
        Self { expects_warnings: true, ..self }
    }

    pub async fn start(self) -> Daemon {
        let folder = tempfile::tempdir().unwrap();
        // Some tests act as other users.
        fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
        let path = |name| folder.path().join(name);
        let mut command = npud();
        command
            .args(["serve", "--socket-mode", "666", "--socket"])
            .arg(path("npud.sock"))
            .args(&self.args);
        if std::env::var_os(super::SUBMIT_ONLY).is_some() {
            command.arg("--no-shared-memory");
        }
        let mut client_env = vec![];
        if self.through_loader {
            let library = std::env::current_exe().unwrap().with_file_name("libnpud_sim.so");
            fs::create_dir(path("cann")).unwrap();
            symlink(&library, path("cann/libascendcl.so")).unwrap();
            symlink(&library, path("cann/libruntime.so")).unwrap();
            command.arg("--cann-dir").arg(path("cann"));
            client_env = vec![("NPUD_CANN_DIR", path("cann")), ("NPUD_SIM_DIR", path("sim"))];
        } else {
            command.arg("--sim");
        }
        if let Some(limit) = self.open_files {
            system::limit_open_files(&mut command, limit);
        }
        if self.without_pidfds {
            system::deny_pidfds(&mut command);
        }
        command
            .env("NPUD_SIM_DIR", path("sim"))
            .envs(self.env.clone())
            .stderr(File::create(path("log")).unwrap());
        let mut daemon = Daemon {
            process: command.spawn().unwrap(),
            folder,
            client_env,
            setup: self,
            checked: false,
        };
        within(PATIENCE, "the daemon's start", async || {
            assert!(daemon.process.try_wait().unwrap().is_none(), "{}", daemon.log());
            daemon.log().contains("serving")
        })
        .await;
        daemon
    }
}

/// Runs `test` on the linked-in simulator, and on its shared library through `--cann-dir`.
pub async fn on_both_back_ends(test: impl AsyncFn(&Daemon)) {
    run_on([Setup::default(), Setup { through_loader: true, ..Setup::default() }], test).await;
}

/// Runs `test` on both of the driver's memory managers, and on CANN 8.1's symbols.
pub async fn on_each_profile(test: impl AsyncFn(&Daemon)) {
    let setups = [("NPUD_SIM_SOC", "910B"), ("NPUD_SIM_SOC", "950"), ("NPUD_SIM_CANN", "8.1")];
    run_on(setups.map(|(name, value)| Setup::default().env(name, value)), test).await;
}

async fn run_on(setups: impl IntoIterator<Item = Setup>, test: impl AsyncFn(&Daemon)) {
    for setup in setups {
        let daemon = setup.start().await;
        tokio::time::timeout(6 * PATIENCE, test(&daemon)).await.expect("the test hung");
        daemon.stop().await;
    }
}

pub struct Daemon {
    process: Child,
    folder: TempDir,
    /// What a client process needs to reach the same chips.
    pub(super) client_env: Vec<(&'static str, PathBuf)>,
    setup: Setup,
    checked: bool,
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

    /// Whether it was started with this value for a variable.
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

    /// As its log names it.
    pub fn address(&self, field: &str) -> SocketAddr {
        let log = self.log().replace("\":\"", "=");
        let address = |word: &str| word.strip_prefix(field)?.strip_prefix('=')?.parse().ok();
        log.split([' ', '"', '\n']).find_map(address).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid().cast_signed()).unwrap(), signal).unwrap();
    }

    pub async fn client(&self) -> Client {
        Client::connect_unix(self.socket()).await.unwrap()
    }

    /// For the generated clients, under the default lease.
    pub async fn channel(&self) -> Channel {
        Endpoint::from_shared(format!("unix://{}", self.socket().display()))
            .unwrap()
            .connect()
            .await
            .unwrap()
    }

    /// Runs a subcommand against it.
    pub async fn cli(&self, args: &[&str]) -> Output {
        npud()
            .args(args)
            .env("NPUD_SOCKET", self.socket())
            .current_dir(&self.folder)
            .output()
            .await
            .unwrap()
    }

    /// What a subcommand prints, which must succeed.
    pub async fn output(&self, args: &[&str]) -> String {
        let output = self.cli(args).await;
        assert!(output.status.success(), "{args:?}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// All that a subcommand prints, which must fail.
    pub async fn complaint(&self, args: &[&str]) -> String {
        let output = self.cli(args).await;
        assert!(!output.status.success(), "{args:?}: {output:?}");
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }

    pub fn inject(&self, faults: &str) {
        npud_sim::inspect::inject(&self.path("sim"), self.pid(), faults).unwrap();
    }

    /// How many CANN objects of a kind the daemon holds.
    pub fn live(&self, kind: &str) -> u64 {
        npud_sim::inspect::live_objects(&self.path("sim"), self.pid())
            .unwrap()
            .get(kind)
            .copied()
            .unwrap_or(0)
    }

    pub fn anonymous_kib(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status
            .lines()
            .find_map(|line| {
                line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse().ok()
            })
            .unwrap()
    }

    /// Stops it, and checks that it misused nothing, leaked nothing and did not panic.
    pub async fn stop(mut self) {
        self.signal(Signal::TERM);
        let status = tokio::time::timeout(PATIENCE, self.process.wait()).await.unwrap().unwrap();
        let log = self.log();
        assert!(
            status.success() && !log.contains("panicked") && !log.contains("still busy"),
            "{status}"
        );
        assert!(self.setup.expects_warnings || !log.contains("WARN"));
        assert!(!self.socket().exists());
        self.check_violations();
    }

    /// Ends it as a crash would.
    pub async fn kill(&mut self) {
        self.process.kill().await.unwrap();
        self.check_violations();
    }

    /// Waits for it to end by itself.
    pub async fn exit(&mut self) -> std::process::ExitStatus {
        let status = self.process.wait().await.unwrap();
        self.check_violations();
        status
    }

    fn check_violations(&mut self) {
        assert_eq!(npud_sim::inspect::violations(&self.path("sim")).unwrap(), [""; 0]);
        self.checked = true;
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{:?} logged:\n{}", self.setup, self.log());
        } else {
            assert!(self.checked, "end each test with `stop`");
        }
    }
}
