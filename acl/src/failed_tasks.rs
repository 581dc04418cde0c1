//! Which task of a stream has failed. CANN tells this only to one callback for the whole process.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use crate::functions::Handle;
use crate::{Acl, Result};

type Getter = unsafe extern "C" fn(info: *const c_void) -> u32;

/// These read the device's, the stream's and the task's id.
static GETTERS: OnceLock<[Getter; 3]> = OnceLock::new();
/// The first failed task of each device and stream. An entry ends with its stream.
static FAILED: Mutex<BTreeMap<(u32, u32), u32>> = Mutex::new(BTreeMap::new());

fn failed() -> MutexGuard<'static, BTreeMap<(u32, u32), u32>> {
    FAILED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// CANN calls this on any thread, and allows it no call but these.
extern "C" fn note_failure(info: Handle) {
    // SAFETY: `info` is valid during the callback.
    if let Some([device, stream, task]) = GETTERS.get().map(|it| it.map(|get| unsafe { get(info) }))
    {
        failed().entry((device, stream)).or_insert(task);
    }
}

pub(crate) fn take(device: u32, stream: u32) -> Option<u32> {
    failed().remove(&(device, stream))
}

pub(crate) fn has_any() -> bool {
    !failed().is_empty()
}

impl Acl {
    /// Makes [`Stream::failed_task`](crate::Stream::failed_task) work. This replaces the callback of
    /// any framework in the process.
    pub fn watch_failed_tasks(&self) -> Result<()> {
        let getters = [
            function!(self, aclrtGetDeviceIdFromExceptionInfo)?,
            function!(self, aclrtGetStreamIdFromExceptionInfo)?,
            function!(self, aclrtGetTaskIdFromExceptionInfo)?,
        ];
        GETTERS.get_or_init(|| getters);
        // SAFETY: the callback has CANN's signature, and exists for as long as the process.
        unsafe { call!(self, aclrtSetExceptionInfoCallback(note_failure as *const c_void)) }
    }
}
