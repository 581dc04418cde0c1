//! Ends a daemon that has been told to stop, whatever the driver is doing.

use std::time::Duration;
use std::{io, thread};

use super::stop::StopSignals;

/// Longer than an orderly stop's own bounds together, and within the 5 s that are promised.
const LAST_MOMENT: Duration = Duration::from_millis(4500);

/// An orderly stop cannot begin while CANN is starting, and cannot end while a destructor of its
/// libraries waits for a stuck thread. So a thread of its own keeps the time, from the signal.
pub fn enforce_on_signal() -> io::Result<()> {
    let mut stop = StopSignals::catch()?;
    let (signalled, told) = std::sync::mpsc::channel();
    tokio::spawn(async move {
        stop.received().await;
        let _ = signalled.send(());
    });
    let keep_time = move || {
        let _ = told.recv();
        thread::sleep(LAST_MOMENT);
        exit_at_once();
    };
    thread::Builder::new().name("deadline".to_owned()).spawn(keep_time).map(drop)
}

/// It logs nothing, since a blocked stderr may be what is wrong.
#[allow(unsafe_code)]
fn exit_at_once() -> ! {
    // SAFETY: it runs no code of this process, and the driver reclaims what that held.
    unsafe { libc::_exit(1) }
}
