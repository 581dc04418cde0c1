//! Streams and events, with no kernel.

use anyhow::{Context as _, Result, ensure};
use memmap2::MmapRaw;
use npud_acl::{Event, EventKind, Pages, SharedMemory, StreamConfig};

use super::{Check, Need, check};
use crate::cli::selftest::rig::*;

pub const CHECKS: &[Check] = &[
    check(
        "stream-order",
        "A stream works in order, on memory that another context allocated.",
        order,
    ),
    check(
        "stream-options",
        "A stream takes a priority and flags, and has an id of its own.",
        options,
    ),
    check(
        "pinned-copies",
        "A copy with pinned memory returns without waiting for its stream.",
        pinned,
    ),
    check(
        "registered-copies",
        "So does one with a shared mapping that another context registered.",
        registered,
    ),
    check(
        "progress-events",
        "A synchronous copy sees all that came before a completed event.",
        progress,
    ),
    check(
        "timestamps",
        "Another context's events keep their times after their streams have gone.",
        timestamps,
    ),
    check(
        "reduce",
        "An int32 reduce adds in place, wraps, and leaves its neighbours alone.",
        reduce,
    ),
    check("atomic-reduce", "Reduces of one word from two streams lose no update.", atomic_reduce)
        .disputed(),
    check(
        "unaligned-copy",
        "An asynchronous copy within a chip needs no 64-byte alignment.",
        unaligned_copy,
    )
    .needing(&[Need::Consent])
    .disputed(),
];

const SIZE: usize = 4096;

fn order(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    let [first, second] = [(); 2].map(|()| holding(&root, &[0; SIZE], Pages::Any));
    let (first, second, data) = (first?, second?, pattern(1, 1001));
    let mut stream = stream(&root)?;
    unsafe { stream.staging() }?.write(0, &data)?;
    stream.upload(first.range(3, 1001)?, 0)?;
    stream.fill(first.range(501, 7)?, 0xC3)?;
    stream.copy(second.range(64, 1027)?, first.range(0, 1027)?)?;
    stream.fill(first.range(0, 2048)?, 0x3C)?;
    match stream.mark(1, npud_acl::Marker::Instant) {
        Err(error) if error.is_unsupported() => {}
        marked => marked?,
    }
    stream.download(SIZE, second.range(67, 1001)?)?;
    drain(&mut stream)?;
    let expected = [&data[..498], &[0xC3; 7], &data[505..]].concat();
    same("the download", &unsafe { stream.staging() }?.read(SIZE..SIZE + 1001)?, &expected)?;
    holds("the last fill", &first, &[[0x3C; 2048], [0; 2048]].concat()).map(|()| String::new())
}

fn options(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    let memory = holding(&root, &[0; 64], Pages::Any)?;
    let config = StreamConfig { priority: 7, fast_launch: true, fast_sync: true };
    let (plain, mut configured) = (stream(&root)?, plain_stream(&root, config)?);
    configured.fill(memory.range(0, 64)?, 7)?;
    drain(&mut configured)?;
    holds("its fill", &memory, &[7; 64])?;
    let id = plain.id().optional()?;
    ensure!(id != configured.id()?, "two streams have the id {id}");
    Ok(String::new())
}

fn pinned(rig: &Rig) -> Result<String> {
    let (root, data) = (rig.open()?, pattern(1, SIZE));
    let (memory, backlog) = (holding(&root, &[0; SIZE], Pages::Any)?, Backlog::new(&root)?);
    let (mut stream, whole) = (stream(&root)?, memory.range(0, SIZE as u64)?);
    unsafe { stream.staging() }?.write(0, &data)?;
    backlog.outrun("the copies", &mut stream, |stream| {
        stream.upload(whole, 0)?;
        Ok(stream.download(SIZE, whole)?)
    })?;
    same("up and down", &unsafe { stream.staging() }?.read(SIZE..2 * SIZE)?, &data)
        .map(|()| String::new())
}

fn registered(rig: &Rig) -> Result<String> {
    if !*npud_acl::KERNEL_CAN_REGISTER {
        return unsupported(
            "CANN's manual forbids it on Linux 5.10 and older, so copies are staged",
        );
    }
    let (root, data) = (rig.open()?, pattern(1, SIZE));
    let file = rustix::fs::memfd_create("npud-selftest", rustix::fs::MemfdFlags::CLOEXEC)?;
    rustix::fs::ftruncate(&file, STAGING_BYTES as u64)?;
    let mut host = unsafe { SharedMemory::new(MmapRaw::map_raw(&file)?) };
    // The daemon stages its copies after any refusal.
    host.register(&root).or_else(unsupported)?;
    let (memory, backlog) = (holding(&root, &[0; SIZE], Pages::Any)?, Backlog::new(&root)?);
    let (mut stream, whole) = (stream(&root)?, memory.range(0, SIZE as u64)?);
    host.write(1, &data)?;
    backlog.outrun("the copies", &mut stream, |stream| {
        unsafe { stream.upload_shared(whole, &host, 1) }?;
        Ok(unsafe { stream.download_shared(&host, 2 * SIZE + 3, whole) }?)
    })?;
    same("up and down", &host.read(2 * SIZE + 3..3 * SIZE + 3)?, &data).map(|()| String::new())
}

fn progress(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    let (memory, backlog) = (holding(&root, &[0; 64], Pages::Any)?, Backlog::new(&root)?);
    let mut stream = stream(&root)?;
    let marker = Event::new(stream.context(), EventKind::Progress).optional()?;
    // The daemon records its markers again and again.
    for round in 1..=3 {
        backlog.queue(&mut stream, 4)?;
        stream.fill(memory.range(0, 64)?, round)?;
        stream.record(&marker)?;
        until(|| marker.poll())?;
        let seen = holds(&format!("after recording {round}"), &memory, &[round; 64]);
        drain(&mut stream)?;
        seen?;
    }
    Ok(String::new())
}

fn timestamps(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    let backlog = Backlog::new(&root)?;
    let stamp = || {
        let (event, mut stream) = (Event::new(&root, EventKind::Timestamp)?, stream(&root)?);
        backlog.queue(&mut stream, 1)?;
        stream.record(&event)?;
        drain(&mut stream)?;
        until(|| event.poll())?;
        anyhow::Ok(event)
    };
    let clock = std::time::Instant::now();
    let (start, end, on_the_host) = (stamp()?, stamp()?, clock.elapsed());
    let between = end.since(&start).optional()?.context("the later event has the earlier time")?;
    ensure!(
        !between.is_zero() && between <= on_the_host,
        "the chip counted {between:?} between two events, within {on_the_host:?} on the host"
    );
    ensure!(start.since(&end)?.is_none(), "the events in reverse give a time that is not negative");
    Ok(String::new())
}

fn words(values: &[i32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn reduce(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    let memory = holding(&root, &words(&[7, i32::MAX, 9, 5]), Pages::Any)?;
    let addend = holding(&root, &words(&[2]), Pages::Any)?;
    let mut stream = stream(&root)?;
    for (offset, value) in [(4, 2), (12, -8)] {
        addend.write(0, &words(&[value]))?;
        stream.add_i32(memory.range(offset, 4)?, addend.range(0, 4)?).optional()?;
        drain(&mut stream)?;
    }
    holds("the sums", &memory, &words(&[7, i32::MIN + 1, 9, -3])).map(|()| String::new())
}

fn atomic_reduce(rig: &Rig) -> Result<String> {
    const ROUNDS: i32 = 500;
    let root = rig.open()?;
    let word = holding(&root, &words(&[0]), Pages::Any)?;
    let one = holding(&root, &words(&[1]), Pages::Any)?;
    let mut streams = [stream(&root)?, stream(&root)?];
    for _ in 0..ROUNDS {
        for stream in &mut streams {
            stream.add_i32(word.range(0, 4)?, one.range(0, 4)?).optional()?;
        }
    }
    streams.iter_mut().try_for_each(drain)?;
    let mut sum = [0; 4];
    word.read(0, &mut sum)?;
    match i32::from_le_bytes(sum) {
        sum if sum == 2 * ROUNDS => Ok(String::new()),
        sum => unsupported(format!("{} adds of 1 gave {sum}", 2 * ROUNDS)),
    }
}

fn unaligned_copy(rig: &Rig) -> Result<String> {
    let (root, data) = (rig.open()?, pattern(1, SIZE));
    let (src, dst) = (holding(&root, &data, Pages::Any)?, holding(&root, &[0; SIZE], Pages::Any)?);
    let mut stream = plain_stream(&root, StreamConfig::default())?;
    let copied = stream.copy(dst.range(1, 1000)?, src.range(6, 1000)?);
    copied.and_then(|()| drain(&mut stream)).or_else(unsupported)?;
    let expected = [&[0], &data[6..1006], &[0; 64]].concat();
    holds("the copy", &dst, &expected).or_else(unsupported).map(|()| String::new())
}
