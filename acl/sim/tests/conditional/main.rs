//! The simulator's tests that need namespaces. `#[test]` has no effect here: list each test in `main`.

#![allow(unsafe_code)]

mod ipc;
#[path = "../../../../tests/conditional/runner.rs"]
mod runner;
#[allow(dead_code, reason = "these tests use only a part of it")]
#[path = "../sim/support/mod.rs"]
mod support;

use std::process::{Command, ExitCode};

use runner::Requirement;

const PID_NAMESPACES: Requirement = Requirement {
    what: "`unshare` and the right to create pid namespaces",
    // A test starts this binary again, also inside a namespace. Only the first process checks.
    is_met: || std::env::var_os(support::harness::ROLE).is_some() || unshare_command().is_some(),
};

/// Finds a command that starts a program in a new pid namespace. The second form needs no root.
fn unshare_command() -> Option<&'static [&'static str]> {
    let commands: [&[&str]; 2] = [
        &["unshare", "--kill-child", "-pf", "--mount-proc"],
        &["unshare", "--kill-child", "-Urpf", "--mount-proc"],
    ];
    commands.into_iter().find(|command| {
        let probe = Command::new(command[0]).args(&command[1..]).arg("true").output();
        probe.is_ok_and(|output| output.status.success())
    })
}

fn main() -> ExitCode {
    runner::run(vec![runner::trial(
        "ipc::nested_processes_learn_their_bare_tgids",
        &[PID_NAMESPACES],
        ipc::nested_processes_learn_their_bare_tgids,
    )])
}
