//! A client in a process of its own: this test binary again, told what to do line by line.

use std::fmt::Display;
use std::path::PathBuf;
use std::process::Stdio;
use std::str::FromStr;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use super::{Daemon, PATIENCE, system};

/// Tells the actor's answers from the test runner's own output.
pub const ANSWER: &str = "answer: ";

/// Runs one ignored test as a client of `daemon`, with pipes to and from it.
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
    /// As the daemon sees them.
    pub lease: u64,
    pub bare_tgid: u32,
}

impl Actor {
    pub async fn start(daemon: &Daemon) -> Self {
        Self::start_with(daemon, &[], &[]).await
    }

    pub async fn as_user(daemon: &Daemon, uid: u32, gids: &str) -> Self {
        Self::start_with(daemon, &[], &[("ACTOR_UID", &uid.to_string()), ("ACTOR_GIDS", gids)])
            .await
    }

    pub async fn in_container(daemon: &Daemon) -> Self {
        Self::start_with(daemon, &["unshare", "-pf", "--mount-proc", "--kill-child"], &[]).await
    }

    pub async fn start_with(daemon: &Daemon, wrapper: &[&str], env: &[(&str, &str)]) -> Self {
        let mut command = this_test_binary(daemon, wrapper, "support::stage::act");
        let mut process = command.env("ACTOR", "1").envs(env.iter().copied()).spawn().unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut actor = Self { process, answers, lease: 0, bare_tgid: 0 };
        actor.lease = actor.get("lease").await;
        actor.bare_tgid = actor.get("tgid").await;
        actor
    }

    /// Gives an order, and does not wait.
    pub async fn tell(&mut self, order: impl Display) {
        self.process
            .stdin
            .as_mut()
            .unwrap()
            .write_all(format!("{order}\n").as_bytes())
            .await
            .unwrap();
    }

    /// The next answer: a value, `ok`, or an error's reason.
    pub async fn answer(&mut self) -> String {
        loop {
            // One order may be a whole scenario, on a loaded machine.
            let line = tokio::time::timeout(6 * PATIENCE, self.answers.next_line())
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

    /// The same, but gives the error that the actor got.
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
