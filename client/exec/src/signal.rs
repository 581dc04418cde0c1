//! Notifies, and the words of device memory that streams write and wait for.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use npud_shim::{Handle, Handles, Result, ensure};

use crate::chip::Chip;
use crate::context;
use crate::memory::device::{self, DeviceSpan};
use crate::stream::{self, Flag, Step};

pub static NOTIFIES: LazyLock<Handles<Notify>> = LazyLock::new(|| Handles::new("notify"));

pub struct Notify {
    chip: &'static Chip,
    flag: Flag,
}

pub fn create_notify(flags: u64) -> Result<Handle> {
    ensure!(flags <= 1, RT_PARAM_INVALID, "{flags:#x} are not notify flags");
    ensure!(flags == 0, RT_FEATURE_NOT_SUPPORT, "npud has no device-side notifies");
    Ok(NOTIFIES.add(Arc::new(Notify { chip: context::current()?.chip, flag: Flag::default() })))
}

pub fn close_chip(chip: &Chip) {
    NOTIFIES.remove_where(|notify| notify.chip.id == chip.id);
}

impl Notify {
    pub fn record(&self, stream: Handle) -> Result {
        let stream = stream::own(stream)?;
        stream.chip.check_reaches(self.chip)?;
        stream.submit(Step::SetFlag(self.flag.clone(), true))
    }

    /// A timeout of 0 seconds never ends.
    pub fn wait_and_reset(&self, stream: Handle, seconds: u32) -> Result {
        let stream = stream::own(stream)?;
        ensure!(self.chip.id == stream.chip.id, RT_PARAM_INVALID, "the notify is another device's");
        let timeout = (seconds > 0).then(|| Duration::from_secs(seconds.into()));
        stream.submit(Step::WaitFlag { flag: self.flag.clone(), resets: true, timeout })
    }
}

/// Queues a step on the 64-bit word at `address`.
pub fn on_word(address: usize, stream: Handle, step: impl FnOnce(DeviceSpan) -> Step) -> Result {
    let (stream, word) = (stream::own(stream)?, device::locate(address, 8)?);
    ensure!(address.is_multiple_of(8), RT_PARAM_INVALID, "a value needs 8-byte alignment");
    stream.chip.check_reaches(word.chip)?;
    stream.submit(step(word))
}
