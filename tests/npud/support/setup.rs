//! Starts the real binary, on a private socket and a simulated host of its own.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use tokio::process::Command;

use super::{Daemon, TIMEOUT, system, within};

/// Makes a command that runs the binary with an empty environment.
pub fn npud() -> Command {
    let binary = super::setting::<PathBuf>("NPUD_TEST_BINARY");
    let mut command = Command::new(binary.unwrap_or(env!("CARGO_BIN_EXE_npud").into()));
    command.env_clear().kill_on_drop(true);
    command
}

#[derive(Clone, Default, Debug)]
pub struct Setup {
    pub(super) env: Vec<(String, String)>,
    args: Vec<String>,
    through_loader: bool,
    without_pidfds: bool,
    with_keepers: bool,
    open_files: Option<u64>,
    umask: Option<u32>,
    pub(super) expects_warnings: bool,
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

    pub fn with_keepers(self) -> Self {
        Self { with_keepers: true, ..self }
    }

    pub fn through_loader(self) -> Self {
        Self { through_loader: true, ..self }
    }

    pub fn with_open_files(self, limit: u64) -> Self {
        Self { open_files: Some(limit), ..self }
    }

    #[allow(dead_code, reason = "only a conditional test needs it")]
    pub fn with_umask(self, mask: u32) -> Self {
        Self { umask: Some(mask), ..self }
    }

    pub fn expecting_warnings(self) -> Self {
        Self { expects_warnings: true, ..self }
    }

    pub async fn start(self) -> Daemon {
        self.try_start().await.unwrap_or_else(|log| panic!("the daemon did not start:\n{log}"))
    }

    /// If the daemon exits with a failure, the error is its log.
    pub async fn try_start(self) -> Result<Daemon, String> {
        let folder = tempfile::tempdir().unwrap();
        // Some tests act as other users.
        fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
        let path = |name| folder.path().join(name);
        let mut client_env = vec![];
        if self.through_loader {
            let library = std::env::current_exe().unwrap().with_file_name("libnpud_sim.so");
            fs::create_dir(path("cann")).unwrap();
            symlink(&library, path("cann/libascendcl.so")).unwrap();
            symlink(&library, path("cann/libruntime.so")).unwrap();
            client_env = vec![("NPUD_CANN_DIR", path("cann")), ("NPUD_SIM_DIR", path("sim"))];
        }
        let process = self.command(folder.path()).spawn().unwrap();
        let mut daemon = Daemon { process, folder, client_env, setup: self, checked: false };
        daemon.wait_for_start().await.map(|()| daemon)
    }

    pub fn has_keepers(&self) -> bool {
        self.with_keepers || std::env::var_os(super::WITH_KEEPERS).is_some()
    }

    /// Makes the command of a daemon whose files are in `folder`.
    pub(super) fn command(&self, folder: &Path) -> Command {
        let mut command = npud();
        command
            .args(["serve", "--socket-mode", "666", "--socket"])
            .arg(folder.join("npud.sock"))
            .args(&self.args);
        if std::env::var_os(super::SUBMIT_ONLY).is_some() {
            command.arg("--no-shared-memory");
        }
        if self.through_loader {
            command.arg("--cann-dir").arg(folder.join("cann"));
        } else {
            command.arg("--sim");
        }
        if self.has_keepers() {
            command.arg("--keeper-dir").arg(folder.join("keepers"));
        }
        system::end_with_this_thread(&mut command);
        if let Some(limit) = self.open_files {
            system::limit_open_files(&mut command, limit);
        }
        if let Some(mask) = self.umask {
            system::set_umask(&mut command, mask);
        }
        if self.without_pidfds {
            system::act_as_linux_4_19(&mut command);
        }
        command
            .env("NPUD_SIM_DIR", folder.join("sim"))
            .envs(self.env.clone())
            .stderr(File::create(folder.join("log")).unwrap());
        command
    }
}

impl Daemon {
    /// If the daemon exits with a failure, the error is its log.
    pub(super) async fn wait_for_start(&mut self) -> Result<(), String> {
        within(TIMEOUT, "the daemon's start", async || {
            self.process.try_wait().unwrap().is_some() || self.log().contains("serving")
        })
        .await;
        if self.process.try_wait().unwrap().is_none() {
            return Ok(());
        }
        assert_eq!(self.exit().await.code(), Some(1));
        Err(self.log())
    }
}

/// The simulator's variables for each kind of host that the daemon handles differently.
pub const PROFILES: [(&str, &str); 4] = [
    ("NPUD_SIM_SOC", "910B"),
    ("NPUD_SIM_SOC", "950"),
    ("NPUD_SIM_CANN", "8.1"),
    ("NPUD_SIM_SOC", "310P"),
];

/// Runs `test` on the linked-in simulator, and on its shared library through `--cann-dir`.
pub async fn on_both_back_ends(test: impl AsyncFn(&Daemon)) {
    run_on([Setup::default(), Setup::default().through_loader()], test).await;
}

/// Runs `test` on both of the driver's memory managers, and on CANN 8.1's symbols.
pub async fn on_each_profile(test: impl AsyncFn(&Daemon)) {
    run_on(PROFILES[..3].iter().map(|(name, value)| Setup::default().env(name, value)), test).await;
}

async fn run_on(setups: impl IntoIterator<Item = Setup>, test: impl AsyncFn(&Daemon)) {
    for setup in setups {
        let daemon = setup.start().await;
        tokio::time::timeout(6 * TIMEOUT, test(&daemon)).await.expect("the test hung");
        daemon.stop().await;
    }
}
