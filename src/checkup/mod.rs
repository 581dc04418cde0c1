//! The checks of `npud doctor`. Each check inspects the process that runs it. That is the daemon if
//! possible, because a service has another user, other limits and other libraries than a shell.

mod device_files;
mod process;
mod symbols;

use std::path::Path;

use npud_proto::v1::{Finding, Verdict};
pub use symbols::symbols;

/// What CANN reported, if it could be started.
#[derive(Default)]
pub struct Runtime {
    pub simulated: bool,
    pub bare_tgid: Option<u32>,
    /// The physical ids of the chips to serve. It is empty if they are not known.
    pub chips: Vec<u32>,
}

/// `folder` is where CANN was loaded from. It is `None` for the built-in simulator.
pub fn libraries(folder: Option<&Path>) -> Finding {
    Check("libraries").ok(match folder {
        Some(folder) => format!("loaded from {}", folder.display()),
        None => "none are needed: the chips are simulated".to_owned(),
    })
}

pub fn environment(runtime: Runtime) -> Vec<Finding> {
    let mut findings = Vec::new();
    if !runtime.simulated {
        findings.extend([
            device_files::check(Path::new("/dev"), &runtime.chips),
            process::log_folder(),
            process::mount_namespace(),
        ]);
    }
    findings.extend([
        process::pid_namespace(runtime.bare_tgid),
        process::locked_memory(),
        process::address_space(),
        process::open_files(),
    ]);
    findings
}

/// The name of a check.
#[derive(Clone, Copy)]
pub struct Check<'a>(pub &'a str);

impl Check<'_> {
    pub fn ok(self, detail: impl Into<String>) -> Finding {
        self.found(Verdict::Ok, detail.into(), String::new())
    }

    pub fn warning(self, detail: impl Into<String>, remedy: impl Into<String>) -> Finding {
        self.found(Verdict::Warning, detail.into(), remedy.into())
    }

    pub fn failure(self, detail: impl Into<String>, remedy: impl Into<String>) -> Finding {
        self.found(Verdict::Failure, detail.into(), remedy.into())
    }

    fn found(self, verdict: Verdict, detail: String, remedy: String) -> Finding {
        Finding { check: self.0.to_owned(), verdict: verdict.into(), detail, remedy }
    }
}
