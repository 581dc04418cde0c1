//! `npud exec`: C programs that were written for CANN, and run through the daemon.

mod differential;
mod programs;
mod revealing;
mod starting;

use std::path::{Path, PathBuf};
use std::process::Stdio;

use tempfile::TempDir;
use tokio::process::Command;

use crate::support::{Daemon, TIMEOUT, TlsServer, npud};

#[derive(Clone, Copy, Debug)]
enum Transport {
    Socket,
    Tls,
    PlainTcp,
}

const LOCAL_AND_REMOTE: [Transport; 2] = [Transport::Socket, Transport::Tls];

/// A compiled program, in a folder with the simulator as its CANN and with two kernel objects.
struct Program(TempDir);

impl Program {
    /// The program's `RPATH` names the simulator, so `npud exec` must win over that.
    async fn build(source: &str) -> Self {
        let program = Self(tempfile::tempdir().unwrap());
        let libraries = program.path("cann");
        std::fs::create_dir(&libraries).unwrap();
        // The simulator lacks some functions that `npud exec` has, so the program is linked against those.
        let built = |name| std::env::current_exe().unwrap().with_file_name(name);
        std::os::unix::fs::symlink(built("libnpud_exec.so"), program.path("libascendcl.so"))
            .unwrap();
        for name in ["libascendcl.so", "libruntime.so"] {
            std::os::unix::fs::symlink(built("libnpud_sim.so"), libraries.join(name)).unwrap();
        }
        std::fs::write(program.path("basic.o"), npud_sim::kernel_object()).unwrap();
        std::fs::write(program.path("probes.o"), npud_sim::probe_object()).unwrap();
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/npud/exec/programs");
        let mut compile = Command::new("cc");
        compile
            .args(["-Wall", "-Wextra", "-Werror", "-pthread", "-o", "program"])
            .arg(sources.join(source));
        compile.args(["-L.", "-Wl,--as-needed,-z,lazy,--disable-new-dtags", "-lascendcl", "-ldl"]);
        compile.arg(format!("-Wl,-rpath,{}", libraries.display()));
        assert!(compile.current_dir(&program.0).status().await.unwrap().success());
        program
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn directly(&self) -> Command {
        let mut command = Command::new(self.path("program"));
        command.env_clear().current_dir(&self.0).kill_on_drop(true);
        command
    }

    fn on_socket(&self, daemon: &Daemon) -> Command {
        let mut command = npud();
        command
            .args(["exec", "--", "./program"])
            .env("NPUD_SOCKET", daemon.socket())
            .current_dir(&self.0);
        command
    }

    fn through(&self, server: &TlsServer, transport: Transport) -> Command {
        let (TlsServer { daemon, authority }, mut command) = (server, npud());
        command.arg("exec").current_dir(&self.0);
        match transport {
            Transport::Socket => command.arg("--socket").arg(daemon.socket()),
            Transport::PlainTcp => command.arg("--plain-tcp").arg(daemon.tcp_address().to_string()),
            Transport::Tls => {
                authority.issue("alice", "alice", 2100);
                for (flag, file) in [
                    ("--tls-ca", "ca.pem"),
                    ("--tls-cert", "alice.pem"),
                    ("--tls-key", "alice.key"),
                ] {
                    command.arg(flag).arg(authority.path(file));
                }
                command.arg("--address").arg(daemon.address("listen").to_string())
            }
        };
        command.arg("./program");
        command
    }
}

/// Runs a program that must succeed, and returns its stdout and its stderr.
async fn succeed(command: &mut Command) -> (String, String) {
    let output = tokio::time::timeout(6 * TIMEOUT, command.stdin(Stdio::null()).output()).await;
    let output = output.unwrap_or_else(|_| panic!("{command:?} hung")).unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    let last = stdout.lines().next_back().unwrap_or_default();
    assert!(output.status.success(), "{command:?}: {}\n{last}\n{stderr}", output.status);
    (stdout, stderr)
}
