//! An actor is a client in a separate process. It is this test binary, which reads one order per line.

use std::fmt::Display;
use std::path::PathBuf;
use std::process::Stdio;
use std::str::FromStr;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use super::{Daemon, TIMEOUT, system};

/// This prefix separates the actor's answers from the test runner's own output.
pub const ANSWER: &str = "answer: ";

/// Makes a command that runs one ignored test as a client of `daemon`, with piped stdin and stdout.
pub fn this_test_binary(daemon: &Daemon, wrapper: &[&str], test: &str) -> Command {
    let mut words = wrapper.iter().map(PathBuf::from).chain([std::env::current_exe().unwrap()]);
    let mut command = Command::new(words.next().unwrap());
    command
        .args(words)
        .args(["--exact", test, "--ignored", "--nocapture"])
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
        .env("NPUD_SOCKET", daemon.socket())
        .envs(daemon.client_env.clone())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    system::end_with_this_thread(&mut command);
    command
}

pub struct Actor {
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
    /// The actor's lease and TGID, as the daemon reports them.
    pub lease: u64,
    pub bare_tgid: u32,
}

impl Actor {
    pub async fn start(daemon: &Daemon) -> Self {
        Self::start_with(daemon, &[], &[]).await
    }

    pub async fn start_with(daemon: &Daemon, wrapper: &[&str], env: &[(&str, &str)]) -> Self {
        let mut command = this_test_binary(daemon, wrapper, "support::actor_process::act");
        let mut process = command.env("ACTOR", "1").envs(env.iter().copied()).spawn().unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut actor = Self { process, answers, lease: 0, bare_tgid: 0 };
        actor.lease = actor.get("lease").await;
        actor.bare_tgid = actor.get("tgid").await;
        actor
    }

    /// Sends an order without waiting for the answer.
    pub async fn tell(&mut self, order: impl Display) {
        self.process
            .stdin
            .as_mut()
            .unwrap()
            .write_all(format!("{order}\n").as_bytes())
            .await
            .unwrap();
    }

    /// Waits for the next answer, which is a value, `ok`, or an error's reason.
    pub async fn answer(&mut self) -> String {
        loop {
            // One order may be a whole scenario, on a loaded machine.
            let line = tokio::time::timeout(6 * TIMEOUT, self.answers.next_line())
                .await
                .expect("the actor is silent");
            if let Some((_, answer)) =
                line.unwrap().expect("the actor has ended").split_once(ANSWER)
            {
                return answer.to_owned();
            }
        }
    }

    pub async fn ask(&mut self, order: impl Display) -> String {
        self.tell(order).await;
        self.answer().await
    }

    pub async fn get<T: FromStr>(&mut self, order: impl Display) -> T {
        let answer = self.ask(&order).await;
        answer.parse().unwrap_or_else(|_| panic!("`{order}` gave {answer}"))
    }

    pub async fn must(&mut self, order: impl Display) {
        assert_eq!(self.ask(&order).await, "ok", "{order}");
    }

    /// Like `must`, but returns the error that the actor got.
    pub async fn attempt(&mut self, order: impl Display) -> npud_client::Result<()> {
        match self.ask(&order).await {
            answer if answer == "ok" => Ok(()),
            answer if answer == "different" => panic!("`{order}` found other bytes"),
            reason => {
                let message = self.ask("why").await;
                Err(npud_proto::v1::Error { reason, message, ..Default::default() }.into())
            }
        }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.bare_tgid.cast_signed()).unwrap(), signal).unwrap();
    }

    pub async fn kill(mut self) {
        self.signal(Signal::KILL);
        self.process.wait().await.unwrap();
    }
}
