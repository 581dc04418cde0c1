//! Device memory, and the copies that need no stream.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anyhow::{Result, bail, ensure};
use npud_acl::{DeviceMemory, Pages};
use npud_text::table;

use super::host_memory::staging;
use super::{Check, Need, check, chips};
use crate::rig::*;

pub const CHECKS: &[Check] = &[
    check("copies", copies)
        .claims("Synchronous copies and fills work at any offset, from any thread."),
    check("whole-pages", whole_pages)
        .claims("Memory for sharing can be had in whole 4 KiB and 2 MiB pages."),
    check("memory-figures", figures).claims("The chip tells its free and its total memory."),
    check("untorn-word", untorn_word)
        .claims("A synchronous 4-byte read never sees half of a write."),
    check("out-of-memory", out_of_memory)
        .claims("Too large an allocation is refused as such, and does no harm.")
        .needs(&[Need::Disruptive]),
];

fn copies(rig: &Rig) -> Result<String> {
    let mut expected = pattern(1, 3 << 20);
    let memory = memory_with(&rig.open()?, &expected)?;
    let mut change = || {
        for (offset, size) in [(1, 1), (4093, 7), ((2 << 20) - 5, 70_001)] {
            expected[offset..][..size].copy_from_slice(&pattern(2, size));
            memory.write(offset as u64, &pattern(2, size))?;
            expected[offset + size + 2..][..size].fill(0xC3);
            memory.fill((offset + size + 2) as u64, size as u64, 0xC3)?;
        }
        same("a read at an odd offset", &read(&memory, 4091, 19)?, &expected[4091..][..19])
    };
    thread::scope(|scope| join(spawn(scope, &mut change)))?;
    expect_bytes("after writes and fills", &memory, &expected).map(|()| String::new())
}

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> thread::ScopedJoinHandle<'scope, T> {
    scope.spawn(|| {
        let outcome = work();
        npud_acl::leave_context();
        outcome
    })
}

fn join<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn whole_pages(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    // Allocate a small block first, so that the next block is not page-aligned by chance.
    let _neighbour = DeviceMemory::allocate(&root, 100, Pages::Any)?;
    for (size, page) in [(1, 4 << 10), (5000, 4 << 10), ((2 << 20) + 1, 2 << 20)] {
        let memory = DeviceMemory::allocate(&root, size, Pages::Whole)?;
        if !memory.size().is_multiple_of(page) {
            return unsupported("the chip has no free 2 MiB pages, so 4 KiB ones stand in");
        }
        memory.fill(0, memory.size(), 0x5A)?;
        same("the last page's end", &read(&memory, memory.size() - 8, 8)?, &[0x5A; 8])?;
        // The driver refuses to export memory that is not page-aligned.
        npud_acl::Export::new(&memory.into()).optional()?;
    }
    Ok(String::new())
}

fn figures(rig: &Rig) -> Result<String> {
    let info = rig.open()?.memory_info().optional()?;
    let figures =
        format!("{} of {} free", table::size(info.free_bytes), table::size(info.total_bytes));
    ensure!(info.total_bytes > 0 && info.free_bytes <= info.total_bytes, "it reports {figures}");
    Ok(figures)
}

fn untorn_word(rig: &Rig) -> Result<String> {
    const ROUNDS: usize = 500;
    const VALUES: [[u8; 4]; 2] = [[0; 4], [0xFF; 4]];
    let root = rig.open()?;
    let word = memory_with(&root, &VALUES[0])?;
    let mut stream = stream(&root)?;
    staging(&mut stream)?.write(0, VALUES.as_flattened())?;
    let is_over = AtomicBool::new(false);
    let watch = || {
        let (mut reads, mut changes, mut last) = (0_u64, 0_u64, VALUES[0].to_vec());
        while !is_over.load(Ordering::Relaxed) {
            let seen = read(&word, 0, 4)?;
            ensure!(VALUES.iter().any(|value| seen == value), "a read gave {seen:02x?}");
            (reads, changes) = (reads + 1, changes + u64::from(seen != last));
            last = seen;
        }
        Ok(format!("{reads} reads saw {changes} changes"))
    };
    let mut write = || {
        for _ in 0..ROUNDS {
            word.write(0, &VALUES[1])?;
            stream.upload(word.range(0, 4)?, 0)?;
            drain(&mut stream)?;
        }
        expect_bytes("the word after a stream's write", &word, &VALUES[0])
    };
    thread::scope(|scope| {
        let (watcher, written) = (spawn(scope, watch), write());
        is_over.store(true, Ordering::Relaxed);
        written.and(join(watcher))
    })
}

fn out_of_memory(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    let size = root.memory_info().optional()?.total_bytes + (1 << 30);
    for pages in [Pages::Any, Pages::Whole] {
        let Err(error) = DeviceMemory::allocate(&root, size, pages) else {
            bail!("it allocated {}, which is more than the chip has", table::size(size));
        };
        ensure!(error.is_out_of_resources(), "the refusal has another code: {error}");
    }
    chips::works(&root).map(|()| String::new())
}
