//! The library, and what it reports about its chips.

use std::collections::HashSet;
use std::ffi::CString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use npud_acl::{Context, DeviceAttribute, Profiler};
use npud_client::Verdict;
use npud_text::table;

use super::{Check, Need, START, check};
use crate::rig::*;
use crate::second::{Request, Second};

pub const CHECKS: &[Check] = &[
    check(START, start)
        .claims("The library starts, has the functions that npud needs, and lists chips."),
    check("ids", ids)
        .claims("A physical id names the same chip in a process that sees only that chip."),
    check("bare-tgid", bare_tgid)
        .claims("In the host's pid namespace, a process's bare TGID is its pid."),
    check("reopen", reopen)
        .claims("A chip that a process has reset works when it is opened again."),
    check("peer-copy", peer_copy)
        .claims("With peer access on, any stream copies to and from the other chip.")
        .needs(&[Need::Peer]),
    check("compute-group", compute_group)
        .claims("One context can select a group, and later streams of the others work."),
    check("profiler", profiler)
        .claims("The profiler starts on an open chip, and writes its files when it stops.")
        .needs(&[Need::Disruptive]),
];

fn start(rig: &Rig) -> Result<String> {
    let acl = rig.acl()?;
    if !rig.args.sim {
        let folder = rig.load_cann()?.1.canonicalize()?;
        let places = ["../share/info/runtime", "../runtime", ".."];
        let version = places.into_iter().find_map(|place| version_in(&folder.join(place)));
        rig.note("library", folder.display());
        rig.note("cann_version", table::or_dash(version));
        let driver = version_in(Path::new("/usr/local/Ascend/driver"));
        rig.note("driver_version", table::or_dash(driver));
    }
    rig.note("simulated", acl.is_simulated());
    let missing = acl.functions().missing();
    rig.note("missing_functions", if missing.is_empty() { "-".into() } else { missing.join(", ") });
    let symbols = (rig.program.check_symbols)(acl.functions());
    ensure!(symbols.verdict() != Verdict::Failure, "{}", symbols.detail);

    let (chip, count) = (rig.chip()?, acl.devices()?.len());
    let (id, Some(soc)) = (acl.physical_id(chip)?, acl.soc_name()) else {
        bail!("aclrtGetSocName names no product while no chip is open");
    };
    rig.note("soc", &soc);
    rig.note("chips", count);
    rig.note("chip", id);
    for (name, attribute) in [
        ("ai_cores", DeviceAttribute::AiCores),
        ("vector_cores", DeviceAttribute::VectorCores),
        ("super_pod_id", DeviceAttribute::SuperPodId),
    ] {
        rig.note(name, table::or_dash(acl.attribute(chip, attribute).ok()));
    }
    if let Some(peer) = rig.args.peer {
        ensure!(rig.find(Some(peer))? != chip, "--peer names chip {id}, which is the chip to try");
    }
    let kind = if acl.is_simulated() { "simulated " } else { "" };
    Ok(format!("chip {id}, {kind}{soc}; {}", symbols.detail))
}

fn version_in(folder: &Path) -> Option<String> {
    let text = fs::read_to_string(folder.join("version.info")).ok()?;
    text.lines().find_map(|line| line.strip_prefix("Version=")).map(str::to_owned)
}

fn ids(rig: &Rig) -> Result<String> {
    let acl = rig.acl()?;
    let (devices, mut seen) = (acl.devices()?, HashSet::new());
    for &device in &devices {
        let id = acl.physical_id(device)?;
        ensure!(seen.insert(id), "two chips have the physical id {id}");
    }
    // The last chip's logical and physical ids differ most. The chip is not opened.
    let Some(&last) = devices.last() else { bail!("CANN sees no NPU") };
    let (logical, physical) = (acl.logical_id(last).optional()?, acl.physical_id(last)?);
    let only = [(npud_client::VISIBLE_DEVICES, &*logical.to_string())];
    let theirs: Vec<u32> = Second::start_with(rig, &only)?.ask(Request::PhysicalIds)?;
    ensure!(
        theirs == [physical],
        "with logical id {logical} alone, a process sees the chips {theirs:?}, not {physical}"
    );
    Ok(String::new())
}

fn bare_tgid(rig: &Rig) -> Result<String> {
    /// Linux gives the initial pid namespace this inode.
    const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
    let (bare, pid) = (rig.acl()?.bare_tgid().optional()?, std::process::id());
    if bare != pid && fs::metadata("/proc/self/ns/pid")?.ino() != INITIAL_PID_NAMESPACE {
        return unsupported("this is not the host's pid namespace, so a daemon here cannot share");
    }
    ensure!(bare == pid, "the bare TGID of process {pid} is {bare}");
    Ok(String::new())
}

/// Checks that a new stream on `root`'s chip works.
pub fn works(root: &std::sync::Arc<Context>) -> Result<()> {
    let data = pattern(1, 256);
    let (src, dst) = (memory_with(root, &data)?, memory_with(root, &[0; 256])?);
    let mut stream = stream(root)?;
    stream.copy(dst.range(0, 256)?, src.range(0, 256)?)?;
    drain(&mut stream)?;
    expect_bytes("a copy on a new stream", &dst, &data)
}

fn reopen(rig: &Rig) -> Result<String> {
    works(&rig.open()?)?;
    works(&rig.open()?).map(|()| String::new())
}

fn peer_copy(rig: &Rig) -> Result<String> {
    const SIZE: usize = 4096;
    let (acl, chips) = (rig.acl()?, [rig.chip()?, rig.find(rig.args.peer)?]);
    let while_closed = acl.can_access_peer(chips[0], chips[1])?;
    let (near, far) = (rig.open_chip(chips[0])?, rig.open_chip(chips[1])?);
    let while_open = near.can_access_peer(&far)?;
    ensure!(while_open == while_closed, "whether the chips are peers depends on their being open");
    if !(while_open && far.can_access_peer(&near)?) {
        return unsupported("the chips are not peers, so their copies go through the host");
    }
    // In the daemon, memory and streams may exist before peer access is enabled.
    let (ours, theirs) = (pattern(1, SIZE), pattern(2, SIZE));
    let (here, there) = (memory_with(&near, &ours)?, memory_with(&far, &theirs)?);
    let mut stream = stream(&near)?;
    near.enable_peer_access(&far).optional()?;
    far.enable_peer_access(&near).optional()?;
    // Only copies within a chip have to be aligned.
    stream.copy(there.range(1, 1000)?, here.range(3, 1000)?)?;
    stream.copy(here.range(2048, 2048)?, there.range(2048, 2048)?)?;
    drain(&mut stream)?;
    expect_bytes(
        "the copy to the peer",
        &there,
        &[&theirs[..1], &ours[3..1003], &theirs[1001..]].concat(),
    )?;
    expect_bytes("the copy from the peer", &here, &[&ours[..2048], &theirs[2048..]].concat())?;
    near.disable_peer_access(&far)?;
    far.disable_peer_access(&near)?;
    Ok(String::new())
}

fn compute_group(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    let groups = root.compute_groups().optional()?;
    let Some(last) = groups.last() else { return unsupported("this chip has no groups") };
    root.select_compute_group(last.id)?;
    works(&root)?;
    Ok(format!("group {} of {}; no call tells on which cores the work ran", last.id, groups.len()))
}

fn profiler(rig: &Rig) -> Result<String> {
    const NO_METRICS: u32 = 255;
    const TASK_TIME: u64 = 2;
    let (root, folder) = (rig.open()?, rig.folder.join("profile"));
    fs::create_dir(&folder)?;
    let path = CString::new(folder.as_os_str().as_bytes())?;
    let mut profiler = Profiler::start(
        &root,
        &path,
        &[rig.chip()?],
        npud_acl::ProfilerConfig { metrics: NO_METRICS, data: TASK_TIME },
    )
    .optional()?;
    works(&root)?;
    profiler.stop()?;
    ensure!(fs::read_dir(&folder)?.next().is_some(), "it wrote no file");
    Ok(String::new())
}
