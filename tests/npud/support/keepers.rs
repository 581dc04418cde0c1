//! A daemon's keepers, and restarts of the daemon.

use std::collections::BTreeMap;
use std::fs;

use npud_keeper::Files;
use npud_sim::inspect;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Command;

use super::{Daemon, Setup, TIMEOUT, npud, system, within};

impl Daemon {
    pub async fn with_keepers() -> Self {
        Setup::default().with_keepers().start().await
    }

    pub fn keeper_files(&self, device: u32) -> Files {
        Files { folder: self.path("keepers"), device }
    }

    pub fn running_keeper(&self, device: u32) -> Option<u32> {
        self.keeper_files(device).running_keeper().unwrap()
    }

    pub fn keeper_pid(&self, device: u32) -> u32 {
        self.running_keeper(device).expect("the chip has no keeper")
    }

    pub fn signal_keeper(&self, device: u32, signal: Signal) {
        kill_process(Pid::from_raw(self.keeper_pid(device).cast_signed()).unwrap(), signal)
            .unwrap();
    }

    pub fn kill_keeper(&self, device: u32) {
        self.signal_keeper(device, Signal::KILL);
        assert!(self.keeper_files(device).wait_for_exit().unwrap());
    }

    /// The CANN objects that a chip's keeper holds, by kind. With no keeper there are none.
    pub fn kept_objects(&self, device: u32) -> BTreeMap<String, u64> {
        let objects = |pid| inspect::live_objects(&self.path("sim"), pid).ok();
        self.running_keeper(device).and_then(objects).unwrap_or_default()
    }

    /// Waits until the chip's keeper holds this many blocks of memory.
    pub async fn wait_for_blocks(&self, device: u32, count: u64) {
        let blocks = || self.kept_objects(device).get("memory").copied().unwrap_or(0);
        within(TIMEOUT, &format!("{count} blocks on chip {device}"), async || blocks() == count)
            .await;
    }

    /// Makes a command that runs `npud keeper` on this daemon's folder and simulated host.
    pub fn keeper_command(&self) -> Command {
        let mut command = npud();
        command.args(["keeper", "--sim", "--keeper-dir"]).arg(self.path("keepers"));
        system::end_with_this_thread(command.env("NPUD_SIM_DIR", self.path("sim")));
        command
    }

    /// Ends the daemon with SIGKILL or SIGTERM, and leaves its keepers running.
    pub async fn end(&mut self, signal: Signal) {
        self.signal(signal);
        let status = tokio::time::timeout(TIMEOUT, self.process.wait()).await.unwrap().unwrap();
        let log = self.log();
        assert!(
            signal == Signal::KILL || (status.success() && !log.contains("still busy")),
            "{status}"
        );
        assert!(
            !log.contains("panicked") && (self.setup.expects_warnings || !log.contains("WARN"))
        );
    }

    /// Starts the next daemon, with a new log. If it fails, the error is that log.
    pub async fn try_start_again(&mut self) -> Result<(), String> {
        self.process = self.setup.command(self.folder.path()).spawn().unwrap();
        self.wait_for_start().await
    }

    pub async fn start_again(&mut self) {
        self.try_start_again().await.unwrap();
    }

    pub async fn restart(&mut self, signal: Signal) {
        self.end(signal).await;
        self.start_again().await;
    }

    /// Changes the settings of the later daemons.
    pub fn change_setup(&mut self, change: impl FnOnce(Setup) -> Setup) {
        self.setup = change(self.setup.clone());
    }

    /// Keepers are detached, so they would outlive the test.
    pub(super) fn end_keepers(&self) {
        for device in (0..npud_sim::MAX_DEVICES).filter(|_| self.setup.has_keepers()) {
            let files = self.keeper_files(device);
            let pid =
                files.running_keeper().ok().flatten().filter(|&pid| pid != std::process::id());
            pid.and_then(|pid| Pid::from_raw(pid.cast_signed()))
                .map(|pid| kill_process(pid, Signal::KILL));
            let log = fs::read_to_string(files.log()).unwrap_or_default();
            assert!(std::thread::panicking() || !log.contains("panicked"), "{log}");
        }
    }
}
