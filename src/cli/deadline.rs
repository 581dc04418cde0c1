//! Forces the daemon to exit after a stop signal, even if the driver is stuck.

use std::time::Duration;
use std::{io, thread};

use npud_process::StopSignals;

/// Longer than all the timeouts of a clean shutdown together, and within the promised 5 s.
const EXIT_DEADLINE: Duration = Duration::from_millis(4500);

/// A clean shutdown cannot begin while CANN is starting, and cannot finish while a destructor in
/// CANN waits for a stuck thread. So a separate thread runs a timer, which starts at the signal.
pub fn enforce_on_signal() -> io::Result<()> {
    let mut stop = StopSignals::catch()?;
    let (sender, receiver) = std::sync::mpsc::channel();
    tokio::spawn(async move {
        stop.received().await;
        let _ = sender.send(());
    });
    let timer = move || {
        let _ = receiver.recv();
        thread::sleep(EXIT_DEADLINE);
        exit_at_once();
    };
    thread::Builder::new().name("deadline".to_owned()).spawn(timer).map(drop)
}

/// This logs nothing, because a blocked stderr may be the cause of the delay.
#[allow(unsafe_code)]
fn exit_at_once() -> ! {
    // SAFETY: `_exit` runs no more code of this process, and the driver frees its resources.
    unsafe { libc::_exit(1) }
}
