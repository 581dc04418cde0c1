//! Numbers each task, and tells the program's callback which task has faulted.

use std::cell::Cell;

use npud_shim::Failure;

use crate::sim::Sim;

thread_local! {
    static LAST_TASK: Cell<u32> = const { Cell::new(0) };
}

/// `aclrtExceptionInfoCallback`
pub(crate) type Callback = extern "C" fn(info: &ExceptionInfo);

/// Programs read this only through functions.
#[repr(C)]
pub(crate) struct ExceptionInfo {
    pub task: u32,
    pub stream: u32,
    /// The visible id.
    pub device: u32,
    pub code: u32,
}

/// As on a 910B, each stream counts its own tasks, so a task's number alone is not unique.
#[derive(Clone, Copy)]
pub(crate) struct TaskId {
    pub stream: u32,
    pub number: u32,
}

pub(crate) fn last_task() -> u32 {
    LAST_TASK.get()
}

pub(crate) fn note_submitted(task: TaskId) {
    LAST_TASK.set(task.number);
}

impl Sim {
    pub fn report_exception(&self, chip: u32, task: TaskId, fault: &Failure) {
        let Some(callback) = *self.exception_callback.lock() else { return };
        let (device, code) = (self.devices.visible_id(chip), fault.code);
        callback(&ExceptionInfo {
            task: task.number,
            stream: task.stream,
            device: device.cast_unsigned(),
            code: code.cast_unsigned(),
        });
    }
}
