//! Runs tests that have requirements, and checks those requirements at run time.
//!
//! The simulator's conditional tests use this file too.

use std::process::ExitCode;
use std::{env, panic, thread};

use libtest_mimic::{Arguments, Completion, Trial};

/// Something that a test needs from the machine or from the user who runs it.
pub struct Requirement {
    /// It completes the sentence "This test needs ...".
    pub what: &'static str,
    pub is_met: fn() -> bool,
}

/// If a requirement is missing, the test is reported as ignored. With `CI=true` it fails instead.
pub fn trial(name: &'static str, needs: &'static [Requirement], test: fn()) -> Trial {
    Trial::ignorable_test(name, move || {
        let missing: Vec<_> =
            needs.iter().filter(|need| !(need.is_met)()).map(|need| need.what).collect();
        if missing.is_empty() {
            // Like Rust's own harness, give each test a new thread with the test's name. A test
            // may change its thread's uid, and its child processes end with its thread.
            let thread = thread::Builder::new().name(name.to_owned()).spawn(test)?;
            thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
            return Ok(Completion::Completed);
        }
        let reason = format!("needs {}", missing.join("; and "));
        if env::var_os("CI").is_some_and(|value| value == "true") {
            return Err(format!("CI=true allows no skipping, and this test {reason}").into());
        }
        Ok(Completion::ignored_with(reason))
    })
}

pub fn run(mut trials: Vec<Trial>) -> ExitCode {
    // Cargo passes the same filters to every test binary. Rust's own harness accepts several
    // filters, but libtest-mimic accepts only one.
    let (options, filters) = options_and_filters();
    let mut arguments = Arguments::from_iter(options);
    if filters.len() > 1 {
        let matches = |name: &str, filter: &str| {
            if arguments.exact { name == filter } else { name.contains(filter) }
        };
        trials.retain(|trial| filters.iter().any(|filter| matches(trial.name(), filter)));
    } else {
        arguments.filter = filters.into_iter().next();
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

/// Splits the command line. The options start with the program's name.
fn options_and_filters() -> (Vec<String>, Vec<String>) {
    const TAKE_A_VALUE: [&str; 6] =
        ["--skip", "--test-threads", "--logfile", "--color", "--format", "-Z"];
    let mut is_value = true;
    env::args().partition(|word| {
        let is_option = is_value || word.starts_with('-');
        is_value = TAKE_A_VALUE.contains(&word.as_str());
        is_option
    })
}
