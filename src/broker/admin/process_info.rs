//! The details from `/proc` by which an operator can recognize a process.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::time::Duration;

use npud_proto::v1::LocalProcess;
use tokio::sync::Semaphore;

use crate::broker::access::ProcessKey;
use crate::procfs::first_mount;

const COMMAND_BYTES: u64 = 256;
const CGROUPS_BYTES: u64 = 16 << 10;
const CGROUP_BYTES: usize = 512;
/// Reading a command line takes the process's memory lock, and a process that is stuck in the
/// driver may never release that lock. After this long, a listing uses the short names instead.
const COMMAND_LINE_TIMEOUT: Duration = Duration::from_millis(250);

pub async fn of(processes: HashSet<ProcessKey>) -> HashMap<ProcessKey, LocalProcess> {
    /// This ensures that at most one thread is ever blocked on such a lock.
    static READER: Semaphore = Semaphore::const_new(1);
    let read = |file, permit| {
        let processes = processes.clone();
        tokio::task::spawn_blocking(move || {
            let _held_until_done = permit;
            processes.into_iter().map(|process| (process, describe(process, file))).collect()
        })
    };
    let in_full = async { read("cmdline", READER.acquire().await.ok()).await };
    match tokio::time::timeout(COMMAND_LINE_TIMEOUT, in_full).await {
        Ok(described) => described,
        Err(_) => read("comm", None).await,
    }
    .unwrap_or_default()
}

fn describe(process: ProcessKey, command_file: &str) -> LocalProcess {
    let pid = process.pid;
    let read = |file: &str, most| {
        let mut bytes = Vec::new();
        let _ = File::open(format!("/proc/{pid}/{file}"))
            .and_then(|file| file.take(most).read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    };
    let command = read(command_file, COMMAND_BYTES).replace('\0', " ").trim_end().to_owned();
    let cgroups = read("cgroup", CGROUPS_BYTES);
    let cgroup = cgroup_path(&cgroups);
    let container = match container_id(cgroup) {
        Some(id) => id,
        None if first_mount(pid) == first_mount(1).or_else(|| first_mount("self")) => "",
        None => "unknown",
    };
    // If the process has ended, those files may have belonged to a later process with its pid.
    if !process.is_alive() {
        return LocalProcess { pid, ..Default::default() };
    }
    let cgroup = cgroup[..cgroup.floor_char_boundary(CGROUP_BYTES)].to_owned();
    LocalProcess { pid, command, container: container.to_owned(), cgroup }
}

/// Returns the path in the unified hierarchy or, if that is unused, in systemd's hierarchy.
fn cgroup_path(cgroups: &str) -> &str {
    let path_in = |hierarchy| {
        let line = cgroups.lines().find_map(|line| line.split_once(':')?.1.strip_prefix(hierarchy));
        line.filter(|&path| path != "/")
    };
    path_in(":").or_else(|| path_in("name=systemd:")).unwrap_or("/")
}

/// Docker, containerd, CRI-O and Podman all put the id's 64 hex digits in the path. With nested
/// containers, the first id is the host's.
fn container_id(cgroup: &str) -> Option<&str> {
    cgroup.split(|character: char| !character.is_ascii_hexdigit()).find(|word| word.len() == 64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_runtimes_id_is_found_in_either_hierarchy() {
        let id = "3fa9".repeat(16);
        for cgroups in [
            format!("0::/system.slice/docker-{id}.scope\n"),
            format!("0::/../../kubepods-pod12_34.slice/cri-containerd-{id}.scope\n"),
            format!("2:cpu:/\n1:name=systemd:/kubepods/burstable/pod12-34/{id}\n0::/\n"),
            format!("0::/machine.slice/libpod-{id}.scope/container\n"),
        ] {
            assert_eq!(container_id(cgroup_path(&cgroups)), Some(&*id), "{cgroups}");
        }
        assert_eq!(container_id(cgroup_path("0::/user.slice/session-4.scope\n")), None);
    }
}
