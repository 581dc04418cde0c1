//! The threads that call CANN for a chip, and the monitor that watches them.

mod monitor;
mod side;

use std::cell::Cell;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{io, panic, process, thread};

use parking_lot::Mutex;

pub use monitor::Failure;
pub use side::SideThread;

/// Starts a thread of chip `device`. A panic on that thread aborts the process before it unwinds.
/// Unwinding would free memory that the device may be using, and leave the chip with no thread.
pub fn spawn(device: u32, role: &str, run: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread_local!(static CHIP: Cell<Option<u32>> = const { Cell::new(None) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            report(panic);
            if let Some(device) = CHIP.get() {
                tracing::error!(device, %panic, "internal error on a chip's thread; aborting");
                crate::logging::flush();
                process::abort();
            }
        }));
    });
    let run = move || {
        CHIP.set(Some(device));
        run();
    };
    thread::Builder::new().name(format!("npu{device}-{role}")).spawn(run).map(drop)
}

/// Lets the chip's monitor see whether a thread is stuck in the driver.
#[derive(Default)]
pub struct Heartbeat {
    /// This counts the start and the end of each watched call, so it is odd during one.
    steps: AtomicU64,
    /// The count that the monitor saw last, and for how long it has seen that count.
    seen: Mutex<(u64, Duration)>,
}

impl Heartbeat {
    pub fn watch<T>(&self, call: impl FnOnce() -> T) -> T {
        self.steps.fetch_add(1, Ordering::Relaxed);
        (call(), self.steps.fetch_add(1, Ordering::Relaxed)).0
    }

    /// The monitor calls this once every `tick`. It returns how long the present call has taken.
    fn silent_for(&self, tick: Duration) -> Duration {
        let (steps, mut seen) = (self.steps.load(Ordering::Relaxed), self.seen.lock());
        let is_same_call = steps % 2 == 1 && steps == seen.0;
        *seen = (steps, if is_same_call { seen.1 + tick } else { Duration::ZERO });
        seen.1
    }
}
