//! Forces the daemon to exit after a stop signal, even if the driver is stuck.

use std::time::Duration;
use std::{io, thread};

use npud_process::StopSignals;
use tokio::sync::oneshot;

use crate::logging;

/// Longer than all the timeouts of a clean shutdown together. The log then gets a little more
/// time, within the promised 5 s.
const EXIT_DEADLINE: Duration = Duration::from_millis(4400);

/// A clean shutdown cannot begin while CANN is starting, and cannot finish while a destructor in
/// CANN waits for a stuck thread. So a separate thread runs a timer, which starts at the signal, or
/// when the result is dropped. The thread has its own runtime, because the main one may be stuck.
pub fn enforce_on_signal() -> io::Result<impl Sized> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let mut stop = {
        let _entered = runtime.enter();
        StopSignals::catch()?
    };
    let (serving, has_ended) = oneshot::channel::<()>();
    let timer = move || {
        runtime.block_on(async {
            tokio::select! { () = stop.received() => {}, _ = has_ended => {} }
        });
        thread::sleep(EXIT_DEADLINE);
        tracing::error!("the stop did not finish in time; exiting");
        thread::sleep(logging::FLUSH_TIME);
        exit_at_once();
    };
    thread::Builder::new().name("deadline".to_owned()).spawn(timer).map(|_| serving)
}

#[allow(unsafe_code)]
fn exit_at_once() -> ! {
    // SAFETY: `_exit` runs no more code of this process, and the driver frees its resources.
    unsafe { libc::_exit(1) }
}
