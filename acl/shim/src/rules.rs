//! What CANN's flags and kinds mean, for copies, streams, events and waits.

use std::time::{Duration, Instant};

use crate::{Result, ensure, failure};

pub const LEAST_PRIORITY: u32 = 7;

/// Whether (destination, source) are on the host. `None` means that the pointers decide.
pub fn direction_of(kind: u32) -> Result<Option<(bool, bool)>> {
    ensure!(kind <= 7, INVALID_PARAM, "{kind} is not a kind of copy");
    Ok(match kind {
        0 => Some((true, true)),
        1 | 5 => Some((false, true)),
        2 => Some((true, false)),
        4 => None,
        _ => Some((false, false)),
    })
}

pub fn check_room(len: usize, room: usize) -> Result {
    ensure!(len <= room, RT_PARAM_INVALID, "{len} bytes do not fit in {room}");
    Ok(())
}

/// The end of a wait of this many milliseconds. A wait of -1 has no end.
pub fn deadline(millis: i32) -> Result<Option<Instant>> {
    ensure!(millis == -1 || millis > 0, RT_PARAM_INVALID, "{millis} ms is not a timeout");
    Ok(u64::try_from(millis).ok().map(|millis| Instant::now() + Duration::from_millis(millis)))
}

/// Takes only the bits that the release of CANN knows.
pub fn check_stream_flags(flags: u32) -> Result {
    const PERSISTENT: u32 = 4;
    const CPU_SCHEDULE: u32 = 16;
    const DEVICE_USE_ONLY: u32 = 32;

    let alone = flags & DEVICE_USE_ONLY == 0 || flags == DEVICE_USE_ONLY;
    ensure!(alone, RT_PARAM_INVALID, "DEVICE_USE_ONLY goes with no other flag");
    let ordinary = flags & (PERSISTENT | CPU_SCHEDULE | DEVICE_USE_ONLY) == 0;
    ensure!(ordinary, RT_FEATURE_NOT_SUPPORT, "npud has no model streams or device-side streams");
    Ok(())
}

pub mod event_flag {
    pub const SYNC: u32 = 0x1;
    /// Lets streams wait for the event, once it has been recorded. `aclrtCreateEvent` sets it.
    pub const SYNC_AFTER_RECORD: u32 = 0x4;
    pub const TIME_LINE: u32 = 0x8;
    pub const DEFAULT: u32 = 0xE;
    pub const ORDINARY: u32 = 0xF;
    pub const DEVICE_USE_ONLY: u32 = 0x10;
    pub const EXTERNAL: u32 = 0x20;
    pub const IPC: u32 = 0x40;
    /// Streams can wait for an event that has one of these.
    pub const AWAITABLE: u32 = SYNC | SYNC_AFTER_RECORD | IPC;
}

/// CANN's two kinds of event.
#[derive(Clone, Copy, PartialEq)]
pub enum EventKind {
    /// From `aclrtCreateEvent` or `aclrtCreateEventWithFlag`. It can be reset.
    Classic,
    /// From `aclrtCreateEventExWithFlag`. It counts as complete until it is recorded.
    Ex,
}

impl EventKind {
    pub fn check_flags(self, flags: u32) -> Result {
        use event_flag::*;
        let is_classic = self == Self::Classic;
        let special = is_classic && matches!(flags, DEVICE_USE_ONLY | EXTERNAL);
        ensure!(!special, RT_FEATURE_NOT_SUPPORT, "npud has no model events or device-side events");
        let known = (flags == IPC && !is_classic) || (1..=ORDINARY).contains(&flags);
        ensure!(known, RT_PARAM_INVALID, "{flags:#x} are not event flags");
        Ok(())
    }

    /// Such an event has one flag for all its records, so a wait may precede its record.
    pub fn shares_flag(self, flags: u32) -> bool {
        self == Self::Classic && flags & event_flag::SYNC != 0
    }
}

/// Whether a word in memory, which is the first argument, satisfies a wait for a value.
pub type Comparison = fn(u64, u64) -> bool;

/// The comparison for a flag of `aclrtValueWait`.
pub fn comparison(kind: u32) -> Result<Comparison> {
    Ok(match kind {
        0 => |word, value| word.wrapping_sub(value).cast_signed() >= 0,
        1 => |word, value| word == value,
        2 => |word, value| word & value != 0,
        3 => |word, value| !(word | value) != 0,
        _ => return Err(failure!(RT_PARAM_INVALID, "{kind} is not a kind of wait")),
    })
}
