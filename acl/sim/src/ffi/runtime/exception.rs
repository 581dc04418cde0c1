//! The ids of tasks, and the callback that hears of a task's fault.

use crate::ffi::{ACL, Out, output};
use crate::runtime::exception::{Callback, ExceptionInfo, last_task};

exports!(
    fn aclrtGetThreadLastTaskId(_: &Sim, task: Out<'_, u32>) -> Result {
        output(task, ACL, || Ok(last_task()))
    }

    /// A null callback removes the present one.
    fn aclrtSetExceptionInfoCallback(sim: &Sim, callback: Option<Callback>) -> Result {
        *sim.exception_callback.lock() = callback;
        Ok(())
    }
);

macro_rules! getters {
    ($($name:ident: $field:ident),*) => {
        $(
            #[unsafe(no_mangle)]
            pub(in crate::ffi) extern "C" fn $name(info: Option<&ExceptionInfo>) -> u32 {
                info.map_or(u32::MAX, |info| info.$field)
            }
        )*
    };
}

getters!(
    aclrtGetDeviceIdFromExceptionInfo: device,
    aclrtGetStreamIdFromExceptionInfo: stream,
    aclrtGetTaskIdFromExceptionInfo: task,
    aclrtGetErrorCodeFromExceptionInfo: code
);
