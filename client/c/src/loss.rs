//! Hearing that attached memory is no longer valid, by a call that waits or by a descriptor.

use std::ffi::c_int;
use std::io;
use std::os::fd::IntoRawFd;

use npud_client::Reason;
use rustix::event::{EventfdFlags, eventfd};

use crate::boundary::arguments::Output;
use crate::boundary::error::npud_status::NPUD_RESOURCE_EXHAUSTED;
use crate::boundary::error::{Error, Result, npud_status, report};
use crate::boundary::handles::{self, Object, call};
use crate::boundary::process::Process;
use crate::boundary::time::{self, within};

pub(crate) trait Attached: Object {
    /// The future gives the cause of the loss. It is an error if nothing is attached.
    fn loss(&self) -> Result<impl Future<Output = npud_client::Error> + Send>;
}

pub(crate) fn watch<T: Attached>(handle: *mut T, timeout_ms: i64) -> npud_status {
    report(|| {
        let timeout = time::timeout(timeout_ms, "timeout_ms")?;
        call(handle, async move |object| {
            let cause = within(timeout, object.loss()?).await;
            cause.map_or(Ok(()), |cause| Err(Error::of_loss(cause)))
        })
    })
}

/// # Safety
///
/// `fd` must follow the header's rules for pointers.
pub(crate) unsafe fn open_fd<T: Attached>(handle: *mut T, fd: *mut c_int) -> npud_status {
    report(|| {
        // SAFETY: the caller's promise.
        let output = unsafe { Output::new(fd, "fd") }?;
        output.write(-1);
        let object = handles::get(handle)?;
        drop(object.loss()?);
        // The library writes to its own copy, so the caller may close the descriptor at any time.
        let open_both = || -> io::Result<_> {
            let own = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            Ok((own.try_clone()?, own))
        };
        let (callers, own) = open_both().map_err(|error| {
            let message = format!("could not make a descriptor: {error}");
            Error::new(NPUD_RESOURCE_EXHAUSTED, Reason::OverLimit, message)
        })?;
        Process::current()?.runtime.spawn(async move {
            let Ok(loss) = object.loss() else { return };
            tokio::select! {
                _ = loss => { let _ = rustix::io::write(&own, &1_u64.to_ne_bytes()); }
                _ = object.closing() => {}
            }
        });
        output.write(callers.into_raw_fd());
        Ok(())
    })
}
