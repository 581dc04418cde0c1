//! IPC names, with a second process.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use npud_acl::code::RT_DRV_INTERNAL_ERROR;
use npud_acl::{Context, DeviceAttribute, DeviceMemory, Export, IpcName, Pages};

use super::host_memory::staging;
use super::{Check, Need, check, chips};
use crate::rig::*;
use crate::second::{Refusal, Request, Second};

pub const CHECKS: &[Check] = &[
    check("ipc-whitelist", whitelist)
        .claims("A name opens only for a listed process, and both see the same bytes."),
    check("ipc-streams", streams).claims("Any stream of the importer can use an import."),
    check("ipc-reduce", reduce).claims("An importer's int32 reduce adds to the exporter's memory."),
    check("ipc-size", size).claims("The library tells how many bytes an import maps."),
    check("ipc-new-name", new_name)
        .claims("A destroyed name stays shut, and the next has an empty whitelist."),
    check("ipc-unmap", unmap)
        .claims("On a 910, 910B or 910_93, destroying a name unmaps its importers."),
    check("ipc-importer-death", importer_death)
        .claims("An importer's death leaves the memory as it was, and free to go."),
    check("ipc-exporter-death", exporter_death)
        .claims("After an exporter's death, its memory is intact or fails with 507899."),
    check("ipc-super-pod", super_pod)
        .claims("An entry by SDID admits a process of the same server."),
    check("ipc-two-names", two_names)
        .claims("One range can have two names at once.")
        .needs(&[Need::Disruptive])
        .disputed(),
];

pub const SIZE: usize = 4096;
/// The driver may clean up after a process has been reaped.
pub const CLEANING_TIME: Duration = Duration::from_secs(3);

/// An exported page of this process, and a second process. The fields drop in the driver's order.
struct Exported {
    second: Second,
    their_tgid: u32,
    export: Export,
    memory: Arc<DeviceMemory>,
    root: Arc<Context>,
}

impl Exported {
    fn new(rig: &Rig) -> Result<Self> {
        let root = rig.open()?;
        let memory = Arc::new(pages_with(&root, &pattern(1, SIZE), Pages::Whole)?);
        let export = Export::new(&memory).optional()?;
        let mut second = Second::start(rig)?;
        Ok(Self { their_tgid: second.ask(Request::BareTgid)?, second, export, memory, root })
    }

    fn accepted(rig: &Rig) -> Result<Self> {
        let mut exported = Self::new(rig)?;
        exported.export.allow(exported.their_tgid)?;
        exported.import_and_compare()?;
        Ok(exported)
    }

    fn import_and_compare(&mut self) -> Result<()> {
        self.second.ask::<()>(import(self.export.name()))?;
        let seen: Vec<u8> = self.second.ask(Request::Read { size: SIZE })?;
        same("the importer's view", &seen, &read(&self.memory, 0, SIZE)?)
    }

    /// Returns the error code. The daemon accepts any code, because the vendor's sources disagree.
    fn expect_refusal(&mut self, name: &IpcName, of_what: &str) -> Result<i32> {
        match self.second.try_ask(import(name))? {
            Ok(()) => bail!("the second process opened {of_what}"),
            Err(Refusal { code: Some(code), .. }) => Ok(code),
            Err(Refusal { text, .. }) => bail!("in the second process: {text}"),
        }
    }
}

pub fn import(name: &IpcName) -> Request {
    Request::Import { name: name.as_bytes().to_vec(), size: SIZE as u64 }
}

fn whitelist(rig: &Rig) -> Result<String> {
    let mut exported = Exported::new(rig)?;
    let code =
        exported.expect_refusal(&exported.export.name().clone(), "a name that does not list it")?;
    exported.export.allow(exported.their_tgid)?;
    exported.import_and_compare()?;
    exported.second.ask::<()>(Request::Write { data: pattern(2, SIZE) })?;
    expect_bytes("the importer's write", &exported.memory, &pattern(2, SIZE))?;
    // Each attachment whitelists its process again, possibly after a close.
    exported.second.ask::<()>(Request::Close)?;
    exported.export.allow(exported.their_tgid)?;
    exported.import_and_compare()?;
    Ok(format!("an unlisted process gets {code}"))
}

/// A page of the second process, imported here. The fields drop in the driver's order.
pub struct Imported {
    pub memory: DeviceMemory,
    pub name: IpcName,
    pub second: Second,
    pub root: Arc<Context>,
}

impl Imported {
    pub fn new(rig: &Rig) -> Result<Self> {
        Self::on(rig, rig.open()?, SIZE as u64)
    }

    /// The memory is on `root`'s chip, and its first [`SIZE`] bytes are pattern 1.
    pub fn on(rig: &Rig, root: Arc<Context>, size: u64) -> Result<Self> {
        let own = Arc::new(DeviceMemory::allocate(&root, 1, Pages::Whole)?);
        // Only this process can distinguish a missing feature from a failure.
        Export::new(&own).optional()?;
        let (acl, mut second) = (rig.acl()?, Second::start(rig)?);
        let (chip, data) = (acl.physical_id(own.visible_id())?, pattern(1, SIZE));
        let name = IpcName::new(&second.ask::<Vec<u8>>(Request::Export { chip, size, data })?)?;
        second.ask::<()>(Request::Allow { tgid: acl.bare_tgid()? })?;
        let memory = DeviceMemory::import(&root, &name, size)?;
        expect_bytes("the import", &memory, &pattern(1, SIZE))?;
        Ok(Self { memory, name, second, root })
    }
}

fn streams(rig: &Rig) -> Result<String> {
    let imported = Imported::new(rig)?;
    let Imported { memory, root, .. } = &imported;
    let (own, mut stream) = (memory_with(root, &[0; SIZE])?, stream(root)?);
    staging(&mut stream)?.write(0, &[0xC3; 64])?;
    stream.upload(memory.range(0, 64)?, 0)?;
    stream.copy(own.range(0, SIZE as u64)?, memory.range(0, SIZE as u64)?)?;
    drain(&mut stream)?;
    let expected = [&[0xC3; 64], &pattern(1, SIZE)[64..]].concat();
    expect_bytes("the copy from the import", &own, &expected).map(|()| String::new())
}

fn reduce(rig: &Rig) -> Result<String> {
    let imported = Imported::new(rig)?;
    let Imported { memory, root, .. } = &imported;
    let (addend, mut stream) = (memory_with(root, &2_i32.to_le_bytes())?, stream(root)?);
    memory.write(0, &40_i32.to_le_bytes())?;
    stream.add_i32(memory.range(0, 4)?, addend.range(0, 4)?).optional()?;
    drain(&mut stream)?;
    let expected = [&42_i32.to_le_bytes(), &pattern(1, SIZE)[4..]].concat();
    expect_bytes("the sum", memory, &expected).map(|()| String::new())
}

fn size(rig: &Rig) -> Result<String> {
    // The daemon works without this size, but trusts it if CANN reports it.
    let mapped = Imported::new(rig)?.memory.mapped_size().or_else(unsupported)?;
    ensure!(mapped >= SIZE as u64, "it tells {mapped} bytes for a name of {SIZE}");
    Ok(format!("{mapped} bytes for a name of {SIZE}"))
}

fn new_name(rig: &Rig) -> Result<String> {
    let mut exported = Exported::accepted(rig)?;
    exported.second.ask::<()>(Request::Close)?;
    let old = exported.export.name().clone();
    exported.export.destroy()?;
    let code = exported.expect_refusal(&old, "a destroyed name")?;
    exported.export = Export::new(&exported.memory)?;
    exported.expect_refusal(&old, "a destroyed name, once the memory had a new one")?;
    exported
        .expect_refusal(&exported.export.name().clone(), "a new name, on the old one's entry")?;
    exported.export.allow(exported.their_tgid)?;
    exported.import_and_compare()?;
    Ok(format!("a destroyed name gives {code}"))
}

fn unmap(rig: &Rig) -> Result<String> {
    let mut exported = Exported::accepted(rig)?;
    exported.export.destroy()?;
    let is_relied_on = npud_acl::unmaps_importers(&rig.acl()?.soc_name().unwrap_or_default());
    match exported.second.try_ask::<Vec<u8>>(Request::Read { size: SIZE })? {
        Ok(_) if is_relied_on => bail!("the importer can still read the memory"),
        Ok(_) => unsupported("the importer keeps its mapping, as npud expects of this chip"),
        Err(Refusal { code: Some(RT_DRV_INTERNAL_ERROR), .. }) => Ok(String::new()),
        Err(Refusal { text, .. }) => bail!("the importer's read has an unexpected code: {text}"),
    }
}

fn importer_death(rig: &Rig) -> Result<String> {
    let Exported { second, mut export, memory, root, .. } = Exported::accepted(rig)?;
    second.kill()?;
    expect_bytes("the memory", &memory, &pattern(1, SIZE))?;
    export.destroy()?;
    drop((export, memory));
    chips::works(&root).map(|()| String::new())
}

fn exporter_death(rig: &Rig) -> Result<String> {
    let Imported { memory, second, root, .. } = Imported::new(rig)?;
    second.kill()?;
    let death = Instant::now();
    let seen = loop {
        match read(&memory, 0, SIZE) {
            Ok(seen) => same("the dead process's memory", &seen, &pattern(1, SIZE))?,
            Err(error) if error.code() == Some(RT_DRV_INTERNAL_ERROR) => break "it was unmapped",
            Err(error) => bail!("a read has an unexpected code: {error}"),
        }
        if death.elapsed() > CLEANING_TIME {
            break "it stayed mapped";
        }
        std::thread::sleep(Duration::from_millis(10));
    };
    drop(memory);
    chips::works(&root).map(|()| seen.to_owned())
}

fn super_pod(rig: &Rig) -> Result<String> {
    let (acl, chip) = (rig.acl()?, rig.chip()?);
    let attribute = |attribute| {
        let value = acl.attribute(chip, attribute).ok();
        value.and_then(|value| u32::try_from(value).ok()).filter(|&value| value != u32::MAX)
    };
    let Some(sdid) = attribute(DeviceAttribute::SuperPodId).and(attribute(DeviceAttribute::Sdid))
    else {
        return unsupported("this chip is in no super pod");
    };
    let mut exported = Exported::new(rig)?;
    exported.export.allow_in_super_pod(sdid, exported.their_tgid).optional()?;
    exported.import_and_compare().map(|()| String::new())
}

fn two_names(rig: &Rig) -> Result<String> {
    let mut exported = Exported::new(rig)?;
    let other = Export::new(&exported.memory).or_else(unsupported)?;
    let _first = std::mem::replace(&mut exported.export, other);
    exported.export.allow(exported.their_tgid).or_else(unsupported)?;
    exported.import_and_compare().or_else(unsupported)?;
    exported.second.ask(Request::Close).map(|()| String::new())
}
