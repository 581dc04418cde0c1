//! What keepers rest on. The check's process imports as the daemon does, a second process exports
//! as a keeper does, and further processes read as tenants do.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use npud_acl::{Context, DeviceMemory, HUGE_PAGE, IpcName};

use super::host_memory::staging;
use super::sharing::{CLEANING_TIME, Imported, SIZE, import};
use super::{COPY, Check, Need, check, chips, faults};
use crate::objects::Loaded;
use crate::rig::*;
use crate::second::{Request, Second};

pub const CHECKS: &[Check] = &[
    check("keeper-importers", importers)
        .claims("An importer's death leaves other importers mapped, and a new one can be listed."),
    check("keeper-reimport", reimport)
        .claims("A process can close an import, and open it again on the same whitelist entry."),
    check("keeper-spellings", spellings)
        .claims("A changed name does not open the memory, unless npud takes it for the same name."),
    check("keeper-streams", streams)
        .claims("Fills, downloads and copies between imports work, on small and huge pages."),
    check("keeper-kernel", kernel)
        .claims("A kernel reads and writes an import.")
        .needs(&[Need::Function(COPY)]),
    check("keeper-death", death)
        .claims("On a 910, 910B or 910_93, a read of an import fails once its exporter has died."),
    check("keeper-peer-copy", peer_copy)
        .claims("A copy between chips works when one or both of its ends are imports.")
        .needs(&[Need::Disruptive, Need::Peer])
        .disputed(),
    check("keeper-unmapped", unmapped)
        .claims("A kernel faults at a closed import's address, and leaves the memory unchanged.")
        .needs(&[Need::Disruptive, Need::Function(COPY)]),
    check("keeper-reset", |rig| reset(rig, chips::works))
        .claims("An importer's reset by force harms no other process, and the chip opens again.")
        .needs(&[Need::Disruptive]),
    check("keeper-fault-reset", |rig| reset(rig, |root| faults::cause_fault(rig, root)))
        .claims("The same holds after one of that importer's kernels has faulted.")
        .needs(&[Need::Disruptive, Need::Function(COPY)]),
];

const BYTES: u64 = SIZE as u64;

/// Compares the start of the memory that another process has imported or exported.
fn expect_view(what: &str, process: &mut Second, expected: &[u8]) -> Result<()> {
    let seen = process.ask::<Vec<u8>>(Request::ReadByTask { size: expected.len() });
    same(what, &seen.context(what.to_owned())?, expected)
}

/// Compares the start of this process's import.
fn expect_import(what: &str, kept: &Imported, expected: &[u8]) -> Result<()> {
    let seen = read_by_task(&kept.root, &kept.memory, expected.len());
    same(what, &seen.context(what.to_owned())?, expected)
}

/// Starts a process, and has it import the keeper's memory.
fn new_importer(rig: &Rig, keeper: &mut Second, name: &IpcName) -> Result<Second> {
    let mut importer = Second::start(rig)?;
    keeper.ask::<()>(Request::Allow { tgid: importer.ask(Request::BareTgid)? })?;
    importer.ask(import(name)).map(|()| importer)
}

fn importers(rig: &Rig) -> Result<String> {
    let mut kept = Imported::new(rig)?;
    new_importer(rig, &mut kept.second, &kept.name)?.kill()?;
    expect_import("the import, after another importer's death", &kept, &pattern(1, SIZE))?;
    let mut successor = new_importer(rig, &mut kept.second, &kept.name)?;
    expect_view("the new importer's view", &mut successor, &pattern(1, SIZE))?;
    successor.ask::<()>(Request::Write { data: pattern(2, SIZE) })?;
    expect_import("the new importer's write", &kept, &pattern(2, SIZE)).map(|()| String::new())
}

fn reimport(rig: &Rig) -> Result<String> {
    let mut kept = Imported::new(rig)?;
    for seed in 2..5 {
        drop(kept.memory);
        kept.second.ask::<()>(Request::Write { data: pattern(seed, SIZE) })?;
        kept.memory = DeviceMemory::import(&kept.root, &kept.name, BYTES)?;
        expect_import("the import that was opened again", &kept, &pattern(seed, SIZE))?;
    }
    Ok(String::new())
}

fn spellings(rig: &Rig) -> Result<String> {
    let (Imported { memory, name, second: _keeper, root }, acl) = (Imported::new(rig)?, rig.acl()?);
    drop(memory);
    let soc_name = acl.soc_name().unwrap_or_default();
    let identity = |name: &IpcName| name.identity(&soc_name, None);
    let mut refused = 0;
    for (at, bit) in (0..name.as_bytes().len()).flat_map(|at| [0x01, 0x20, 0x80].map(|it| (at, it)))
    {
        let mut bytes = name.as_bytes().to_vec();
        bytes[at] ^= bit;
        let other = IpcName::new(&bytes).ok().filter(|other| identity(other) != identity(&name));
        let Some(other) = other else { continue };
        let is_refused = DeviceMemory::import(&root, &other, BYTES).is_err();
        ensure!(is_refused, "the name opens with another value in byte {at}");
        refused += 1;
    }
    Ok(format!("{refused} changed names were refused"))
}

fn streams(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    let mut small = Imported::on(rig, root.clone(), BYTES)?;
    let mut huge = Imported::on(rig, root.clone(), HUGE_PAGE)?;
    let (mut stream, mut expected) = (stream(&root)?, pattern(1, SIZE));
    // Each fill is copied to the other import, so both end with the same bytes.
    for (at, value, from, to) in [(3, 0x3C, &small, &huge), (2051, 0xC3, &huge, &small)] {
        from.memory.fill(at as u64, 100, !value)?;
        stream.fill(from.memory.range(at as u64 + 100, 1001)?, value)?;
        stream.copy(to.memory.range(0, BYTES)?, from.memory.range(0, BYTES)?)?;
        drain(&mut stream)?;
        expected[at..][..100].fill(!value);
        expected[at + 100..][..1001].fill(value);
    }
    expect_view("the exporter's small page", &mut small.second, &expected)?;
    expect_view("the exporter's huge page", &mut huge.second, &expected)?;
    for (what, kept) in
        [("the download of a small page", &small), ("the download of a huge page", &huge)]
    {
        staging(&mut stream)?.write(0, &[0; SIZE])?;
        stream.download(0, kept.memory.range(0, BYTES)?)?;
        same(what, &staging(&mut stream)?.read(0..SIZE)?, &expected)?;
    }
    Ok(String::new())
}

/// The import's bytes, after a kernel has copied the second 256 bytes over the first 256.
fn after_kernel() -> Vec<u8> {
    [&pattern(1, SIZE)[256..512], &pattern(1, SIZE)[256..]].concat()
}

fn kernel(rig: &Rig) -> Result<String> {
    let mut kept = Imported::new(rig)?;
    let (copy, address) = (Loaded::by_best_path(rig, &kept.root, COPY)?, kept.memory.address());
    let mut stream = stream(&kept.root)?;
    copy.launch(&mut stream, &copy.call(&[address, address + 256, 256])?, 0)?;
    drain(&mut stream)?;
    expect_view("the kernel's output", &mut kept.second, &after_kernel()).map(|()| String::new())
}

fn death(rig: &Rig) -> Result<String> {
    let Imported { memory, second, .. } = Imported::new(rig)?;
    second.kill()?;
    let death = Instant::now();
    while death.elapsed() < CLEANING_TIME {
        if let Err(error) = read(&memory, 0, 1) {
            return Ok(error.to_string());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    let is_relied_on = npud_acl::unmaps_importers(&rig.acl()?.soc_name().unwrap_or_default());
    ensure!(!is_relied_on, "the importer can still read the memory");
    unsupported("the importer can still read the memory, so only a daemon tells of the death")
}

fn peer_copy(rig: &Rig) -> Result<String> {
    let (near, far) = (rig.open()?, rig.open_chip(rig.find(rig.args.peer)?)?);
    if !(near.can_access_peer(&far)? && far.can_access_peer(&near)?) {
        return unsupported("the chips are not peers");
    }
    let (here, there) = (memory_with(&near, &[0; SIZE])?, memory_with(&far, &[0; SIZE])?);
    let kept_here = Imported::on(rig, near.clone(), BYTES)?;
    let kept_there = Imported::on(rig, far.clone(), BYTES)?;
    near.enable_peer_access(&far).optional()?;
    far.enable_peer_access(&near).optional()?;
    let (import_here, import_there) = (&kept_here.memory, &kept_there.memory);
    let copies = [
        ("from an import to the peer", import_here, &there),
        ("from the peer to an import", &there, import_here),
        ("to the peer's import", &here, import_there),
        ("from the peer's import", import_there, &here),
        ("from an import to the peer's import", import_here, import_there),
        ("from the peer's import to an import", import_there, import_here),
    ];
    for (seed, (what, src, dst)) in (2..).zip(copies) {
        let (data, mut stream) = (pattern(seed, SIZE), stream(&near)?);
        src.write(0, &data)?;
        let queued = stream.copy(dst.range(0, BYTES)?, src.range(0, BYTES)?);
        let outcome = queued.and_then(|()| drain(&mut stream)).map_err(anyhow::Error::from);
        if let Err(error) = outcome.and_then(|()| expect_bytes("its target", dst, &data)) {
            // A stream that has stopped at a fault must be aborted before it is destroyed.
            let _ = stream.abort();
            return unsupported(format!("a copy {what}: {error:#}"));
        }
    }
    Ok(String::new())
}

fn unmapped(rig: &Rig) -> Result<String> {
    let mut kept = Imported::new(rig)?;
    let (root, address) = (kept.root.clone(), kept.memory.address());
    let (copy, junk) = (Loaded::by_best_path(rig, &root, COPY)?, memory_with(&root, &[0xEE; 256])?);
    let mut stream = stream(&root)?;
    // The first launch lets the chip cache the address's translation.
    copy.launch(&mut stream, &copy.call(&[address, address + 256, 256])?, 0)?;
    drain(&mut stream)?;
    drop(kept.memory);
    copy.launch(&mut stream, &copy.call(&[address, junk.address(), 256])?, 0)?;
    let outcome = drain(&mut stream);
    let _ = stream.abort();
    expect_view("the exporter's memory", &mut kept.second, &after_kernel())?;
    let Err(fault) = outcome else { bail!("the kernel's stream reports success") };
    ensure!(!fault.is_lost_device(), "npud takes it for DEVICE_UNAVAILABLE: {fault}");
    chips::works(&root).map(|()| fault.to_string())
}

/// Recovers as the daemon does: releases everything, resets by force, and imports again.
fn reset(rig: &Rig, beforehand: impl FnOnce(&Arc<Context>) -> Result<()>) -> Result<String> {
    if rig.acl()?.functions().missing().contains(&"aclrtResetDeviceForce") {
        return unsupported("this CANN has no aclrtResetDeviceForce");
    }
    let mut kept = Imported::new(rig)?;
    let mut tenant = new_importer(rig, &mut kept.second, &kept.name)?;
    beforehand(&kept.root)?;
    kept.root.device().reset_by_force_on_close();
    drop((kept.memory, kept.root));
    expect_view("the exporter's memory", &mut kept.second, &pattern(1, SIZE))?;
    expect_view("the other importer's view", &mut tenant, &pattern(1, SIZE))?;
    tenant.ask::<()>(Request::Write { data: pattern(2, SIZE) })?;
    kept.root = rig.open().context("could not open the chip again")?;
    kept.memory = DeviceMemory::import(&kept.root, &kept.name, BYTES)?;
    expect_import("the import after the reset", &kept, &pattern(2, SIZE)).map(|()| String::new())
}
