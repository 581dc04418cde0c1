//! Tasks with which streams wait for each other: flags, notifies, and words of device memory.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use npud_shim::{Comparison, Handle, Result, code, comparison, ensure};

use crate::Soc;
use crate::engine::{Step, Work};
use crate::memory::{Home, Region};
use crate::runtime::stream::Stream;
use crate::sim::Sim;
use crate::sys::mapping::Bytes;

pub(crate) struct Notify {
    pub chip: u32,
    flag: Arc<AtomicBool>,
}

pub(crate) enum Signal {
    Set(Arc<AtomicBool>, bool),
    Wait {
        flag: Arc<AtomicBool>,
        resets: bool,
        timeout: Option<Duration>,
        /// When the stream reached the task.
        since: OnceLock<Instant>,
    },
    WriteValue(usize, u64),
    WaitValue(usize, u64, Comparison),
}

impl Signal {
    pub fn wait(flag: Arc<AtomicBool>, resets: bool, timeout: Option<Duration>) -> Self {
        Self::Wait { flag, resets, timeout, since: OnceLock::new() }
    }

    /// The address of the device memory that the task uses.
    pub fn word(&self) -> Option<usize> {
        match *self {
            Self::WriteValue(address, _) | Self::WaitValue(address, ..) => Some(address),
            Self::Set(..) | Self::Wait { .. } => None,
        }
    }

    pub fn fault_code(&self) -> i32 {
        match self {
            Self::Set(..) => code::RT_INTERNAL_ERROR,
            Self::Wait { .. } => code::RT_WAIT_TIMEOUT,
            Self::WriteValue(..) | Self::WaitValue(..) => code::RT_SYS_DMA,
        }
    }

    pub fn run(&self, sim: &Sim, chip: u32) -> Result<Step> {
        match self {
            Self::Set(flag, value) => flag.store(*value, SeqCst),
            Self::Wait { flag, resets, timeout, since } => {
                if flag.compare_exchange(true, !resets, SeqCst, SeqCst).is_err() {
                    let waited = since.get_or_init(Instant::now).elapsed();
                    let in_time = timeout.is_none_or(|timeout| waited < timeout);
                    ensure!(in_time, RT_WAIT_TIMEOUT, "the notify was not recorded in time");
                    return Ok(Step::Retry);
                }
            }
            &Self::WriteValue(address, value) => {
                let mut bytes = value.to_le_bytes();
                sim.reach(chip, address, 8)?.copy_from(&Region::pageable(Bytes::of(&mut bytes)));
            }
            &Self::WaitValue(address, value, satisfies) => {
                let mut bytes = [0; 8];
                Region::pageable(Bytes::of(&mut bytes)).copy_from(&sim.reach(chip, address, 8)?);
                if !satisfies(u64::from_le_bytes(bytes), value) {
                    return Ok(Step::Retry);
                }
            }
        }
        Ok(Step::Done)
    }
}

impl Sim {
    pub fn submit_signal(&self, stream: &Stream, signal: Signal) -> Result {
        self.submit(stream, Work::Signal(Arc::new(signal)))
    }

    pub fn create_notify(&self, flags: u64) -> Result<Handle> {
        ensure!(flags <= 1, RT_PARAM_INVALID, "{flags:#x} are not notify flags");
        ensure!(flags == 0, RT_FEATURE_NOT_SUPPORT, "device-side notifies are not simulated");
        let (chip, limit) = (self.working_context()?.chip.id, self.machine.soc.notifies_per_chip());
        let fits = self.notifies.count(|notify| notify.chip == chip) < limit;
        ensure!(fits, RT_NO_NOTIFY_RESOURCE, "all {limit} notifies of the device are in use");
        Ok(self.notifies.add(Arc::new(Notify { chip, flag: Arc::default() })))
    }

    pub fn record_notify(&self, handle: Handle, stream: Handle) -> Result {
        let (notify, stream) = (self.notifies.get(handle)?, self.own_stream(stream)?);
        self.devices.check_link(stream.chip.id, notify.chip)?;
        self.submit_signal(&stream, Signal::Set(notify.flag.clone(), true))
    }

    /// A timeout of 0 seconds never ends.
    pub fn wait_for_notify(&self, handle: Handle, stream: Handle, seconds: u32) -> Result {
        let (notify, stream) = (self.notifies.get(handle)?, self.own_stream(stream)?);
        ensure!(notify.chip == stream.chip.id, RT_PARAM_INVALID, "the notify is another device's");
        let timeout = (seconds > 0).then(|| Duration::from_secs(seconds.into()));
        self.submit_signal(&stream, Signal::wait(notify.flag.clone(), true, timeout))
    }

    /// The stream for a task on a word of device memory.
    fn stream_for_word(&self, address: usize, stream: Handle) -> Result<Arc<Stream>> {
        let possible = self.machine.soc != Soc::Ascend310P;
        ensure!(possible, RT_FEATURE_NOT_SUPPORT, "a 310P cannot write or wait for a value");
        let (stream, word) = (self.own_stream(stream)?, self.locate(address, 8)?);
        ensure!(word.home() != Home::Host, RT_PARAM_INVALID, "{address:#x} is host memory");
        ensure!(address.is_multiple_of(8), RT_PARAM_INVALID, "a value needs 8-byte alignment");
        word.check_path(self, stream.chip.id)?;
        Ok(stream)
    }

    pub fn write_value(&self, address: usize, value: u64, stream: Handle) -> Result {
        let stream = self.stream_for_word(address, stream)?;
        self.submit_signal(&stream, Signal::WriteValue(address, value))
    }

    pub fn wait_for_value(&self, address: usize, value: u64, kind: u32, stream: Handle) -> Result {
        let satisfies = comparison(kind)?;
        let stream = self.stream_for_word(address, stream)?;
        self.submit_signal(&stream, Signal::WaitValue(address, value, satisfies))
    }
}
