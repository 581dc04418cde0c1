//! A keeper that a daemon starts. It must share nothing with that daemon, because it outlives it.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::{env, fs, io};

use crate::device::Starter;
use crate::{config, systemd};

/// Returns `None` under systemd and Kubernetes, which end every process of a unit or pod together.
pub fn detached_starter(
    folder: &Path,
    cann: Option<&Path>,
    simulator: Option<&Path>,
) -> Option<Starter> {
    if systemd::is_a_service()
        || env::var_os("KUBERNETES_SERVICE_HOST").is_some_and(|it| !it.is_empty())
    {
        return None;
    }
    let absolute = |path: &Path| std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let (folder, cann, simulator) =
        (folder.to_owned(), cann.map(absolute), simulator.map(absolute));
    Some(Arc::new(move |device| {
        let mut command = own_program();
        // The keeper gets what it needs as flags, so a later change of the file cannot stop it.
        config::variables().iter().for_each(|variable| _ = command.env_remove(variable));
        command.env_remove("NPUD_PARENT_PID").env_remove("NPUD_SIM_FAULTS");
        command
            .args(["keeper", "--detach", "--device", &device.to_string(), "--keeper-dir"])
            .arg(&folder);
        match &cann {
            Some(cann) => command.arg("--cann-dir").arg(cann),
            None => command.arg("--sim").envs(simulator.iter().map(|dir| ("NPUD_SIM_DIR", dir))),
        };
        command
    }))
}

/// The path of the executable stops working when an upgrade replaces its file.
pub fn own_program() -> Command {
    match env::current_exe().ok().filter(|path| path.exists()) {
        Some(path) => Command::new(path),
        None => {
            let mut command = Command::new("/proc/self/exe");
            command.arg0("npud");
            command
        }
    }
}

/// Call this first. CANN opens device files without `O_CLOEXEC`, and a keeper that inherited them
/// would keep a dead daemon's hold on the chips.
#[allow(unsafe_code)]
pub fn leave_parent() -> io::Result<()> {
    rustix::process::setsid()?;
    let names = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let open: Vec<i32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|&descriptor| descriptor > 2) {
        // SAFETY: this process has not opened any file yet, so nothing in it owns the descriptor.
        unsafe { libc::close(descriptor) };
    }
    Ok(())
}
