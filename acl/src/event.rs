//! Events: points in a stream whose passing can be polled or timed.

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use crate::functions::Raw;
use crate::{Context, Result};

/// `aclrtQueryEventStatus` uses the opposite values to `aclrtStreamQuery`.
const EVENT_COMPLETE: u32 = 1;

/// What an event is for. Neither kind uses up one of the chip's hardware event ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    Progress = 0x2,
    Timestamp = 0x8,
}

/// An event, which can be recorded many times.
pub struct Event {
    context: Arc<Context>,
    pub(crate) handle: Raw,
}

impl Event {
    pub fn new(context: &Arc<Context>, kind: EventKind) -> Result<Self> {
        let acl = context.enter()?;
        let mut handle = ptr::null_mut();
        // SAFETY: the output is a live local.
        unsafe { call!(acl, aclrtCreateEventExWithFlag(&mut handle, kind as u32)) }?;
        Ok(Self { context: context.clone(), handle: Raw(handle) })
    }

    /// Returns whether the stream has passed the event. It never blocks.
    pub fn poll(&self) -> Result<bool> {
        let acl = self.context.enter()?;
        let mut status = 0;
        // SAFETY: the handle lives as long as `self`, and the output is a live local.
        unsafe { call!(acl, aclrtQueryEventStatus(self.handle.0, &mut status)) }?;
        Ok(status == EVENT_COMPLETE)
    }

    /// The device's time from `start` to this event, or `None` if this one came first. Both must
    /// be completed [`EventKind::Timestamp`] events of one device.
    pub fn since(&self, start: &Event) -> Result<Option<Duration>> {
        let acl = self.context.enter()?;
        let mut milliseconds = 0.0;
        // SAFETY: both handles live as long as their owners, and the output is a live local.
        unsafe {
            call!(acl, aclrtEventElapsedTime(&mut milliseconds, start.handle.0, self.handle.0))
        }?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).ok())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is destroyed once.
        self.context.release(|acl| unsafe { call!(acl, aclrtDestroyEvent(self.handle.0)) });
    }
}
