//! Runs a test in a process of its own, on a host of its own.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use npud_sim::inspect;

use super::peer;

pub const ROLE: &str = "SIM_TEST_ROLE";
const HOME: &str = "SIM_TEST_HOME";
const TIME_LIMIT_SECONDS: u32 = 60;

pub type Variables<'a> = &'a [(&'a str, &'a str)];

/// Returns a directory that lasts as long as the test.
pub fn home() -> PathBuf {
    env::var_os(HOME).unwrap().into()
}

pub fn host_dir() -> PathBuf {
    host_dir_in(&home())
}

/// Returns how many objects of this kind the process has.
pub fn live(kind: &str) -> u64 {
    let objects = inspect::live_objects(&host_dir(), std::process::id()).unwrap();
    objects.get(kind).copied().unwrap_or(0)
}

/// The path is longer than a socket address can be, to test that such a path works.
fn host_dir_in(home: &Path) -> PathBuf {
    home.join("long".repeat(30)).join("host")
}

/// A command that runs the current test again, with none of the simulator's variables.
pub fn rerun(wrapper: &[&str], role: &str) -> Command {
    let mut words = wrapper.iter().map(PathBuf::from).chain(env::current_exe());
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(["--exact", "--nocapture", "--quiet"]);
    command.arg(thread::current().name().unwrap()).env(ROLE, role);
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("NPUD_SIM_") || text.starts_with("ASCEND_") {
            command.env_remove(&name);
        }
    }
    command
}

/// Runs `body` in a fresh process, and checks that it caused no violation.
pub fn alone(variables: Variables<'_>, body: impl FnOnce()) {
    violating(&[], variables, body);
}

/// Runs `body` in a fresh process. Each violation must start with the expected text, in order.
pub fn violating(expected: &[&str], variables: Variables<'_>, body: impl FnOnce()) {
    if let Ok(role) = env::var(ROLE) {
        // SAFETY: it only arms a timer, which ends this process should the test hang.
        unsafe { libc::alarm(TIME_LIMIT_SECONDS) };
        if role == peer::ROLE {
            return peer::serve_orders();
        }
        body();
        return fs::write(home().join("finished"), "").unwrap();
    }
    let home = tempfile::tempdir().unwrap();
    let dir = host_dir_in(home.path());
    let mut command = rerun(&[], "test");
    command.env(HOME, home.path()).env("NPUD_SIM_DIR", &dir).current_dir(home.path());
    let output = command.envs(variables.iter().copied()).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    let finished = output.status.success() && home.path().join("finished").exists();
    assert!(finished, "{}\n{log}", output.status);

    let printed: Vec<_> = log.lines().filter_map(|line| line.strip_prefix("npud-sim: ")).collect();
    let as_expected = printed.iter().zip(expected).all(|(line, start)| line.starts_with(start));
    assert!(as_expected && printed.len() == expected.len(), "{printed:#?}");
    if dir.exists() {
        assert_eq!(inspect::violations(&dir).unwrap(), printed);
    }
}

pub fn on_new_thread<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(body).join().unwrap())
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never held");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Sleeps long enough for another thread to reach the call in which it should block.
pub fn pause() {
    thread::sleep(Duration::from_millis(50));
}

/// A number from this process's status file, such as `RssShmem` in KiB.
pub fn status_of_self(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}
