//! Streams and events, with no kernel.

use anyhow::{Context as _, Result, ensure};
use npud_acl::{Event, EventKind, StreamConfig};

use super::host_memory::{self, staging};
use super::{Check, Need, check};
use crate::rig::*;

pub const CHECKS: &[Check] = &[
    check("stream-order", order)
        .claims("A stream works in order, on memory that another context allocated."),
    check("stream-options", options)
        .claims("A stream takes a priority and flags, and has an id of its own."),
    check("pinned-copies", host_memory::pinned)
        .claims("A copy with pinned memory returns without waiting for its stream."),
    check("registered-copies", host_memory::registered)
        .claims("So does one with a shared mapping that another context registered, and so does a batch of them."),
    check("progress-events", progress)
        .claims("A synchronous copy sees all that came before a completed event."),
    check("timestamps", timestamps)
        .claims("Another context's events keep their times after their streams have gone."),
    check("reduce", reduce)
        .claims("An int32 reduce adds in place, wraps, and leaves its neighbours alone."),
    check("atomic-reduce", atomic_reduce)
        .claims("Reduces of one word from two streams lose no update.")
        .disputed(),
    check("unaligned-copy", unaligned_copy)
        .claims("An asynchronous copy within a chip needs no 64-byte alignment.")
        .needs(&[Need::Disruptive])
        .disputed(),
];

const SIZE: usize = 4096;

fn order(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    let [first, second] = [(); 2].map(|()| memory_with(&root, &[0; SIZE]));
    let (first, second, data) = (first?, second?, pattern(1, 1001));
    let mut stream = stream(&root)?;
    staging(&mut stream)?.write(0, &data)?;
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
    same("the download", &staging(&mut stream)?.read(SIZE..SIZE + 1001)?, &expected)?;
    expect_bytes("the last fill", &first, &[[0x3C; 2048], [0; 2048]].concat())
        .map(|()| String::new())
}

fn options(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    let memory = memory_with(&root, &[0; 64])?;
    let config =
        StreamConfig { priority: 7, fast_launch: true, fast_sync: true, ..Default::default() };
    let (plain, mut configured) = (stream(&root)?, plain_stream(&root, config)?);
    configured.fill(memory.range(0, 64)?, 7)?;
    drain(&mut configured)?;
    expect_bytes("its fill", &memory, &[7; 64])?;
    let id = plain.id().optional()?;
    ensure!(id != configured.id()?, "two streams have the id {id}");
    Ok(String::new())
}

fn progress(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    let (memory, backlog) = (memory_with(&root, &[0; 64])?, Backlog::new(&root)?);
    let mut stream = stream(&root)?;
    let marker = Event::new(stream.context(), EventKind::Progress).optional()?;
    // The daemon reuses its markers.
    for round in 1..=3 {
        backlog.queue(&mut stream, 4)?;
        stream.fill(memory.range(0, 64)?, round)?;
        stream.record(&marker)?;
        until(|| marker.poll())?;
        let seen = expect_bytes(&format!("after recording {round}"), &memory, &[round; 64]);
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
    let memory = memory_with(&root, &words(&[7, i32::MAX, 9, 5]))?;
    let addend = memory_with(&root, &words(&[2]))?;
    let mut stream = stream(&root)?;
    for (offset, value) in [(4, 2), (12, -8)] {
        addend.write(0, &words(&[value]))?;
        stream.add_i32(memory.range(offset, 4)?, addend.range(0, 4)?).optional()?;
        drain(&mut stream)?;
    }
    expect_bytes("the sums", &memory, &words(&[7, i32::MIN + 1, 9, -3])).map(|()| String::new())
}

fn atomic_reduce(rig: &Rig) -> Result<String> {
    const ROUNDS: i32 = 500;
    let root = rig.open()?;
    let word = memory_with(&root, &words(&[0]))?;
    let one = memory_with(&root, &words(&[1]))?;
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
    let (src, dst) = (memory_with(&root, &data)?, memory_with(&root, &[0; SIZE])?);
    let mut stream = plain_stream(&root, StreamConfig::default())?;
    let copied = stream.copy(dst.range(1, 1000)?, src.range(6, 1000)?);
    copied.and_then(|()| drain(&mut stream)).or_else(unsupported)?;
    let expected = [&[0], &data[6..1006], &[0; 64]].concat();
    expect_bytes("the copy", &dst, &expected).or_else(unsupported).map(|()| String::new())
}
