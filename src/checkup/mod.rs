//! What `npud doctor` checks. Each check looks at the process that runs it: the daemon, if there is
//! one, since a service's user, limits and libraries are not those of an operator's shell.

mod device_files;
mod process;
mod symbols;

use std::path::Path;

use npud_proto::v1::{Finding, Verdict};

pub use symbols::symbols;

/// What CANN has told, if it could be started.
#[derive(Clone, Copy, Default)]
pub struct Runtime {
    pub simulated: bool,
    pub bare_tgid: Option<u32>,
}

/// `folder` is where CANN was loaded from, unless the linked-in simulator stands for it.
pub fn libraries(folder: Option<&Path>) -> Finding {
    Check("libraries").ok(match folder {
        Some(folder) => format!("loaded from {}", folder.display()),
        None => "none are needed: the chips are simulated".to_owned(),
    })
}

pub fn surroundings(runtime: Runtime) -> Vec<Finding> {
    let mut findings = Vec::new();
    if !runtime.simulated {
        findings.extend([
            device_files::check(Path::new("/dev")),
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

/// What is being looked at.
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
