//! How the program reports its failure: the priority of its last message, and its exit status.

use std::io;
use std::process::ExitCode;

use crate::config::Misconfigured;
use crate::{logging, systemd};

/// `EX_CONFIG`. The units name it in `RestartPreventExitStatus=`.
const BAD_CONFIGURATION: u8 = 78;
const BAD_USAGE: u8 = 2;

/// The daemon must exit even if its stderr is blocked, so its message goes through the log.
pub fn report(error: &anyhow::Error, is_daemon: bool) -> ExitCode {
    // A closed pipe needs no message, as in `npud inspect NAME | head`.
    if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) {
        let message = as_error(&format!("npud: {}", npud_text::printable(&format!("{error:#}"))));
        if is_daemon { logging::fatal(&message) } else { eprintln!("{message}") }
    }
    match is_daemon && error.is::<Misconfigured>() && systemd::is_a_service() {
        true => BAD_CONFIGURATION.into(),
        false => ExitCode::FAILURE,
    }
}

/// Exits after a mistake in the command line, or after printing the help.
pub fn exit_with_usage(error: &clap::Error) -> ! {
    let is_daemon = std::env::args_os().nth(1).is_some_and(|it| it == "serve" || it == "keeper");
    if !error.use_stderr() {
        error.exit();
    }
    match systemd::stderr_is_the_journal() {
        true => eprintln!("{}", as_error(&error.to_string())),
        false => drop(error.print()),
    }
    let is_service = is_daemon && systemd::is_a_service();
    std::process::exit(if is_service { BAD_CONFIGURATION } else { BAD_USAGE }.into())
}

/// The journal takes each line's priority from a prefix, and 3 is `err`.
fn as_error(message: &str) -> String {
    let prefix = if systemd::stderr_is_the_journal() { "<3>" } else { "" };
    let lines = message.lines().filter(|line| !line.is_empty());
    lines.map(|line| format!("{prefix}{line}")).collect::<Vec<_>>().join("\n")
}
