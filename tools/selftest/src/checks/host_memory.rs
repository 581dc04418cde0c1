//! Copies between the device and pinned or shared host memory.

use anyhow::Result;
use memmap2::MmapRaw;
use npud_acl::{HostBytes, SharedMemory, Stream};

use crate::rig::*;

const SIZE: usize = 4096;

/// Waits until the stream is idle, and returns its staging memory.
pub fn staging(stream: &mut Stream) -> Result<&HostBytes> {
    drain(stream)?;
    // SAFETY: the stream is idle, and stays so while it is borrowed. No check shares the result.
    Ok(unsafe { stream.staging() }?)
}

pub fn pinned(rig: &Rig) -> Result<String> {
    let (root, data) = (rig.open()?, pattern(1, SIZE));
    let (memory, backlog) = (memory_with(&root, &[0; SIZE])?, Backlog::new(&root)?);
    let (mut stream, whole) = (stream(&root)?, memory.range(0, SIZE as u64)?);
    staging(&mut stream)?.write(0, &data)?;
    backlog.check_asynchronous("the copies", &mut stream, |stream| {
        stream.upload(whole, 0)?;
        Ok(stream.download(SIZE, whole)?)
    })?;
    same("up and down", &staging(&mut stream)?.read(SIZE..2 * SIZE)?, &data).map(|()| String::new())
}

pub fn registered(rig: &Rig) -> Result<String> {
    if !*npud_acl::KERNEL_CAN_REGISTER {
        return unsupported(
            "CANN's manual forbids it on Linux 5.10 and older, so copies are staged",
        );
    }
    let (root, data) = (rig.open()?, pattern(1, SIZE));
    let file = rustix::fs::memfd_create("npud-selftest", rustix::fs::MemfdFlags::CLOEXEC)?;
    rustix::fs::ftruncate(&file, STAGING_BYTES as u64)?;
    // SAFETY: the mapping is readable and writable, and no other code can resize this new file.
    let mut host = unsafe { SharedMemory::new(MmapRaw::map_raw(&file)?) };
    // The daemon stages its copies after any refusal.
    host.register(&root).or_else(unsupported)?;
    let (memory, backlog) = (memory_with(&root, &[0; SIZE])?, Backlog::new(&root)?);
    let (mut stream, whole) = (stream(&root)?, memory.range(0, SIZE as u64)?);
    host.write(1, &data)?;
    backlog.check_asynchronous("the copies", &mut stream, |stream| {
        // SAFETY: `host` is declared before `stream`, so it outlives the stream and its copies.
        unsafe { stream.upload_shared(whole, &host, 1) }?;
        // SAFETY: as above.
        Ok(unsafe { stream.download_shared(&host, 2 * SIZE + 3, whole) }?)
    })?;
    same("up and down", &host.read(2 * SIZE + 3..3 * SIZE + 3)?, &data)?;
    let (first, second) = (memory.range(0, 64)?, memory.range(64, 64)?);
    backlog.check_asynchronous("a batch", &mut stream, |stream| {
        // SAFETY: as above.
        Ok(unsafe { stream.copy_shared_blocks(&host, &[(first, 64), (second, 0)], true) }?)
    })?;
    same("a batch", &host.read(0..128)?, &[&data[64..128], &data[..64]].concat())
        .map(|()| String::new())
}
