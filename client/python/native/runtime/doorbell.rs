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
pub struct Doorbell(Arc<Shared>);

struct Shared {
    reader: UnixStream,
    writer: UnixStream,
    /// The socket holds one byte if this list is not empty, and no byte otherwise.
    tokens: Mutex<Vec<u64>>,
}

struct TokenWaker {
    shared: Arc<Shared>,
    token: u64,
}

impl Wake for TokenWaker {
    fn wake(self: Arc<Self>) {
        let mut tokens = self.shared.tokens.lock();
        if tokens.is_empty() {
            // This cannot fail: the socket is empty, and its other end is open.
            let _ = (&self.shared.writer).write_all(&[0]);
        }
        tokens.push(self.token);
    }
}

impl Doorbell {
    pub fn waker(&self, token: u64) -> Waker {
        Arc::new(TokenWaker { shared: self.0.clone(), token }).into()
    }
}

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        Ok(Self(Arc::new(Shared { reader, writer, tokens: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.reader.as_raw_fd()
    }

    /// The tokens that have rung since the last call.
    fn take(&self) -> PyResult<Vec<u64>> {
        let mut tokens = self.0.tokens.lock();
        if !tokens.is_empty() {
            (&self.0.reader).read_exact(&mut [0])?;
        }
        Ok(std::mem::take(&mut tokens))
    }
}
