//! One direction of a ring: a queue of bytes with one writer and one reader.
//!
//! Positions count up and wrap. Before an end sleeps, it sets its flag, fences, and checks the
//! position again. The other end moves its position, fences, and checks that flag. So at least one
//! end sees the other end's write.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use bytes::BytesMut;

use crate::Corrupt;

#[derive(Clone, Copy)]
pub enum Word {
    Written,
    Read,
    ReaderSleeps,
    WriterSleeps,
    /// One more than the number of the core on which the reader polls, or 0. It is only a hint.
    ReaderCore,
}

/// The memory that the two ends share. The tests use loom's model of it.
pub trait Memory {
    /// A power of two.
    const CAPACITY: u32;

    fn load(&self, word: Word, order: Ordering) -> u32;
    fn store(&self, word: Word, value: u32, order: Ordering);
    /// Sequentially consistent.
    fn fence(&self);
    fn put(&self, offset: usize, bytes: &[u8]);
    fn append_to(&self, output: &mut BytesMut, offset: usize, length: usize);
}

/// The result of a read or a write.
#[derive(Default)]
pub struct Moved {
    pub bytes: usize,
    /// The other end is asleep and needs the doorbell.
    pub must_ring: bool,
}

fn advance(memory: &impl Memory, position: Word, to: u32, bytes: u32, sleeper: Word) -> Moved {
    memory.store(position, to, Release);
    memory.fence();
    let must_ring = memory.load(sleeper, Relaxed) != 0;
    if must_ring {
        memory.store(sleeper, 0, Relaxed);
    }
    Moved { bytes: bytes as usize, must_ring }
}

fn distance<M: Memory>(read: u32, written: u32) -> Result<u32, Corrupt> {
    let distance = written.wrapping_sub(read);
    if distance <= M::CAPACITY { Ok(distance) } else { Err(Corrupt::Position(distance)) }
}

/// Where `position` is in the memory, and how many of `length` bytes fit before its end.
fn locate<M: Memory>(position: u32, length: u32) -> (usize, usize) {
    let offset = position % M::CAPACITY;
    (offset as usize, length.min(M::CAPACITY - offset) as usize)
}

pub struct Writer<M> {
    memory: M,
    written: u32,
    /// At least this much is free. It is cached, because a load takes a cache line from the reader.
    room: u32,
}

impl<M: Memory> Writer<M> {
    pub fn new(memory: M) -> Self {
        Self { memory, written: 0, room: M::CAPACITY }
    }

    /// Writes as much as fits.
    pub fn write(&mut self, bytes: &[u8]) -> Result<Moved, Corrupt> {
        let wanted = u32::try_from(bytes.len()).unwrap_or(u32::MAX);
        if self.room < wanted {
            let read = self.memory.load(Word::Read, Acquire);
            self.room = M::CAPACITY - distance::<M>(read, self.written)?;
        }
        let length = wanted.min(self.room);
        if length == 0 {
            return Ok(Moved::default());
        }
        let (offset, before_end) = locate::<M>(self.written, length);
        self.memory.put(offset, &bytes[..before_end]);
        self.memory.put(0, &bytes[before_end..length as usize]);
        (self.written, self.room) = (self.written.wrapping_add(length), self.room - length);
        Ok(advance(&self.memory, Word::Written, self.written, length, Word::ReaderSleeps))
    }

    /// Requests a doorbell for when there is free space. Returns false if there is some already.
    pub fn may_sleep(&self) -> bool {
        self.memory.store(Word::WriterSleeps, 1, Relaxed);
        self.memory.fence();
        self.written.wrapping_sub(self.memory.load(Word::Read, Relaxed)) == M::CAPACITY
    }

    pub fn reader_core(&self) -> Option<u32> {
        self.memory.load(Word::ReaderCore, Relaxed).checked_sub(1)
    }
}

pub struct Reader<M> {
    memory: M,
    read: u32,
}

impl<M: Memory> Reader<M> {
    pub fn new(memory: M) -> Self {
        Self { memory, read: 0 }
    }

    pub fn position(&self) -> u32 {
        self.read
    }

    /// Appends up to `most` bytes to `output`.
    pub fn read(&mut self, output: &mut BytesMut, most: u32) -> Result<Moved, Corrupt> {
        let length = distance::<M>(self.read, self.memory.load(Word::Written, Acquire))?.min(most);
        if length == 0 {
            return Ok(Moved::default());
        }
        let (offset, before_end) = locate::<M>(self.read, length);
        self.memory.append_to(output, offset, before_end);
        self.memory.append_to(output, 0, length as usize - before_end);
        self.read = self.read.wrapping_add(length);
        Ok(advance(&self.memory, Word::Read, self.read, length, Word::WriterSleeps))
    }

    /// Requests a doorbell for when bytes arrive. Returns false if there are some already.
    pub fn may_sleep(&self) -> bool {
        self.memory.store(Word::ReaderSleeps, 1, Relaxed);
        self.memory.fence();
        self.memory.load(Word::Written, Relaxed) == self.read
    }

    /// Tells the writer not to ring the doorbell while this end polls.
    pub fn stay_awake(&self) {
        self.memory.store(Word::ReaderSleeps, 0, Relaxed);
    }

    pub fn announce_core(&self, core: Option<u32>) {
        self.memory.store(Word::ReaderCore, core.map_or(0, |core| core.wrapping_add(1)), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use loom::cell::UnsafeCell;
    use loom::sync::Notify;
    use loom::sync::atomic::{AtomicU32, fence};

    use super::*;

    /// loom fails a run in which two threads touch a byte with no ordering between them.
    #[derive(Default)]
    struct Checked {
        words: [AtomicU32; 5],
        bytes: [UnsafeCell<u8>; 2],
    }

    #[allow(unsafe_code)]
    impl Memory for Arc<Checked> {
        const CAPACITY: u32 = 2;

        fn load(&self, word: Word, order: Ordering) -> u32 {
            self.words[word as usize].load(order)
        }

        fn store(&self, word: Word, value: u32, order: Ordering) {
            self.words[word as usize].store(value, order);
        }

        fn fence(&self) {
            fence(Ordering::SeqCst);
        }

        fn put(&self, offset: usize, bytes: &[u8]) {
            for (cell, &byte) in self.bytes[offset..].iter().zip(bytes) {
                // SAFETY: loom runs one thread at a time.
                cell.with_mut(|place| unsafe { *place = byte });
            }
        }

        fn append_to(&self, output: &mut BytesMut, offset: usize, length: usize) {
            // SAFETY: as in `put`.
            let read = |cell: &UnsafeCell<u8>| cell.with(|place| unsafe { *place });
            output.extend(self.bytes[offset..offset + length].iter().map(read));
        }
    }

    /// A lost wake-up shows as a deadlock. The positions wrap during the test.
    #[test]
    #[allow(clippy::arc_with_non_send_sync)]
    fn no_interleaving_tears_a_byte_or_loses_a_bell() {
        const SENT: &[u8] = &[1, 2, 3];
        let mut model = loom::model::Builder::new();
        model.preemption_bound = model.preemption_bound.or(Some(3));
        model.check(|| {
            let (memory, start) = (Arc::<Checked>::default(), u32::MAX);
            memory.store(Word::Written, start, Relaxed);
            memory.store(Word::Read, start, Relaxed);
            let bells = Arc::new((Notify::new(), Notify::new()));
            let mut writer = Writer { written: start, ..Writer::new(memory.clone()) };
            let mut reader = Reader { read: start, memory };
            let writers_bells = bells.clone();
            let writing = loom::thread::spawn(move || {
                let mut rest = SENT;
                while !rest.is_empty() {
                    let moved = writer.write(rest).unwrap();
                    rest = &rest[moved.bytes..];
                    if moved.must_ring {
                        writers_bells.0.notify();
                    }
                    if moved.bytes == 0 && writer.may_sleep() {
                        writers_bells.1.wait();
                    }
                }
            });
            let mut received = BytesMut::new();
            while received.len() < SENT.len() {
                let moved = reader.read(&mut received, 2).unwrap();
                if moved.must_ring {
                    bells.1.notify();
                }
                if moved.bytes == 0 && reader.may_sleep() {
                    bells.0.wait();
                    reader.stay_awake();
                }
            }
            writing.join().unwrap();
            assert_eq!(received, SENT);
        });
    }
}
