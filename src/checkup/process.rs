//! This process's namespaces and limits, and where CANN will write its logs.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::{env, fs};

use bytesize::ByteSize;
use npud_proto::v1::Finding;
use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::Check;
use crate::limits;
use crate::procfs::{Status, first_mount};

/// The kernel gives its first pid namespace this inode.
const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

fn in_initial_pid_namespace() -> bool {
    fs::metadata("/proc/self/ns/pid").is_ok_and(|file| file.ino() == INITIAL_PID_NAMESPACE)
}

/// Uses the bare TGID from the driver if there is one, and otherwise `/proc`.
pub fn pid_namespace(bare_tgid: Option<u32>) -> Finding {
    let check = Check("pid namespace");
    if bare_tgid.map_or_else(in_initial_pid_namespace, |bare| bare == std::process::id()) {
        return check.ok("the host's, so memory can be shared");
    }
    check.warning(
        "not the host's, so npud cannot tell other processes' bare TGIDs, and sharing is off",
        "Run it on the host with no PrivatePIDs=, or in a container with the host's pids \
         (hostPID: true, or --pid=host).",
    )
}

pub fn mount_namespace() -> Finding {
    let check = Check("mount namespace");
    let problem = match first_mount(1).filter(|_| in_initial_pid_namespace()) {
        None => "cannot be compared with the host's from here",
        hosts if hosts == first_mount("self") => {
            return check.ok("the host's, so containers can use the same chips");
        }
        Some(_) => "not the host's",
    };
    if has_every_capability() == Some(true) {
        return check.ok(format!("{problem}, but the driver exempts a fully privileged process"));
    }
    check.warning(
        format!("{problem}. The driver gives a chip to one such namespace, and locks others out"),
        "Drop PrivateTmp=, ProtectSystem=, ProtectHome= and the like from the unit, or make the \
         container privileged.",
    )
}

fn has_every_capability() -> Option<bool> {
    let last: u32 =
        fs::read_to_string("/proc/sys/kernel/cap_last_cap").ok()?.trim().parse().ok()?;
    Some(u64::from_str_radix(Status::of("self")?.field("CapEff")?, 16).ok()?.trailing_ones() > last)
}

/// Linux honours this capability only in the host's user namespace, which maps every uid.
fn may_lock_any_memory() -> bool {
    let is_host = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
        && fs::read_to_string("/proc/self/uid_map").map_or(true, is_host)
}

pub fn locked_memory() -> Finding {
    judge_locked_memory(getrlimit(Resource::Memlock).current, may_lock_any_memory())
}

fn judge_locked_memory(limit: Option<u64>, is_exempt: bool) -> Finding {
    let check = Check("memlock");
    match limit {
        None => check.ok("unlimited"),
        // A privileged pod has a small limit, which its manifest cannot raise.
        Some(_) if is_exempt => check.ok("unlimited, because the process has CAP_IPC_LOCK"),
        Some(limit) => check.warning(
            format!("limited to {}, so pinning host memory may fail", ByteSize(limit)),
            "Set LimitMEMLOCK=infinity in the unit, or `ulimit -l unlimited` in the shell.",
        ),
    }
}

pub fn address_space() -> Finding {
    let check = Check("address space");
    match getrlimit(Resource::As).current {
        None => check.ok("unlimited"),
        Some(limit) => check.failure(
            format!("limited to {}, and the driver maps about 8 TiB", ByteSize(limit)),
            "Drop LimitAS= from the unit, or `ulimit -v unlimited` in the shell.",
        ),
    }
}

pub fn open_files() -> Finding {
    let check = Check("open files");
    // `serve` raises its soft limit to this.
    let files = getrlimit(Resource::Nofile).maximum;
    let connections = limits::connections_within(files);
    let detail = format!("room for {connections} connections");
    if connections == limits::CONNECTIONS.most {
        return check.ok(detail);
    }
    check.warning(
        format!("limited to {}, which leaves {detail}", files.unwrap_or_default()),
        "Set LimitNOFILE=65536 in the unit, or raise `ulimit -Hn`.",
    )
}

pub fn log_folder() -> Finding {
    let check = Check("CANN's logs");
    let named = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    let folder = named("ASCEND_PROCESS_LOG_PATH")
        .or_else(|| named("ASCEND_WORK_PATH"))
        .unwrap_or_else(|| named("HOME").unwrap_or_else(|| "/".into()).join("ascend/log"));
    let folder = std::path::absolute(&folder).unwrap_or(folder);
    // CANN makes the folders that are missing.
    let writable = folder.ancestors().find(|path| path.exists()).is_some_and(|path| {
        path.is_dir() && accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS).is_ok()
    });
    if writable {
        return check.ok(format!("go to {}", folder.display()));
    }
    check.warning(
        format!("cannot be written to {}", folder.display()),
        "Set ASCEND_PROCESS_LOG_PATH to a folder that the daemon's user can write to.",
    )
}

#[test]
fn a_limit_on_locked_memory_is_a_warning_unless_the_process_is_exempt() {
    use npud_proto::v1::Verdict;

    let verdict = |limit, is_exempt| judge_locked_memory(limit, is_exempt).verdict();
    assert_eq!(verdict(Some(8 << 20), false), Verdict::Warning);
    assert_eq!([verdict(Some(8 << 20), true), verdict(None, false)], [Verdict::Ok; 2]);
}
