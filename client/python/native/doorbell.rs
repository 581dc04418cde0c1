//! Wakes an asyncio loop from any thread, without the GIL.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::{Wake, Waker};

use parking_lot::Mutex;
use pyo3::prelude::*;

/// Its descriptor is readable while some call can make progress.
#[pyclass(frozen, module = "npud._native")]
pub struct Doorbell(Arc<Bell>);

struct Bell {
    reader: UnixStream,
    writer: UnixStream,
    /// The socket holds one byte exactly while this is not empty.
    rung: Mutex<Vec<u64>>,
}

struct Button {
    bell: Arc<Bell>,
    token: u64,
}

impl Wake for Button {
    fn wake(self: Arc<Self>) {
        let mut rung = self.bell.rung.lock();
        if rung.is_empty() {
            // The socket is empty, and its other end is open.
            let _ = (&self.bell.writer).write_all(&[0]);
        }
        rung.push(self.token);
    }
}

impl Doorbell {
    pub fn waker(&self, token: u64) -> Waker {
        Arc::new(Button { bell: self.0.clone(), token }).into()
    }
}

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        Ok(Self(Arc::new(Bell { reader, writer, rung: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.reader.as_raw_fd()
    }

    /// The tokens that have rung since the last call.
    fn take(&self) -> PyResult<Vec<u64>> {
        let mut rung = self.0.rung.lock();
        if !rung.is_empty() {
            (&self.0.reader).read_exact(&mut [0])?;
        }
        Ok(std::mem::take(&mut rung))
    }
}
