//! Streams.

use std::ffi::c_char;
use std::sync::Arc;

use npud_shim::{
    ACL, Handle, LEAST_PRIORITY, Out, RT, c_bytes, c_slice, deadline, ensure, nonzero, output,
    required,
};

use crate::context;
use crate::stream::{self, OBSERVERS, Step};

const MAX_TRACE_BYTES: usize = 18;
/// `aclrtStreamState`, before a destruction and after a creation.
const STREAM_STATES: [u32; 2] = [2, 1];

exports!(
    fn aclrtCreateStream(handle: Out<'_, Handle>) -> Result {
        output(handle, ACL, || stream::create(0, 0))
    }

    fn aclrtCreateStreamWithConfig(handle: Out<'_, Handle>, priority: u32, flags: u32) -> Result {
        output(handle, ACL, || stream::create(priority, flags))
    }

    fn aclrtDestroyStream(handle: Handle) -> Result {
        stream::destroy(nonzero(handle, ACL)?, false)
    }

    fn aclrtDestroyStreamForce(handle: Handle) -> Result {
        stream::destroy(nonzero(handle, ACL)?, true)
    }

    fn aclrtSynchronizeStream(handle: Handle) -> Result {
        stream::any(handle)?.queue.synchronize(None)
    }

    fn aclrtSynchronizeStreamWithTimeout(handle: Handle, millis: i32) -> Result {
        deadline(millis).and_then(|deadline| stream::any(handle)?.queue.synchronize(deadline))
    }

    /// Status 0 means complete.
    fn aclrtStreamQuery(handle: Handle, status: Out<'_, u32>) -> Result {
        output(status, ACL, || Ok((!stream::any(handle)?.queue.query()?).into()))
    }

    fn aclrtStreamAbort(handle: Handle) -> Result {
        stream::own(handle)?.queue.abort_and_forget()
    }

    fn aclrtSetStreamFailureMode(handle: Handle, mode: u64) -> Result {
        ensure!(mode <= 1, RT_PARAM_INVALID, "{mode} is not a failure mode");
        stream::own(handle)?.set_failure_mode(mode == 1)
    }

    fn aclrtCtxGetCurrentDefaultStream(handle: Out<'_, Handle>) -> Result {
        output(handle, ACL, || Ok(context::current()?.default_stream))
    }

    fn aclrtStreamGetId(handle: Handle, id: Out<'_, i32>) -> Result {
        output(id, ACL, || Ok(stream::named(handle)?.id))
    }

    fn aclrtStreamGetFlags(handle: Handle, flags: Out<'_, u32>) -> Result {
        output(flags, ACL, || Ok(stream::any(handle)?.flags))
    }

    fn aclrtStreamGetPriority(handle: Handle, priority: Out<'_, u32>) -> Result {
        output(priority, ACL, || Ok(stream::any(handle)?.priority))
    }

    /// Either output may be null.
    fn aclrtDeviceGetStreamPriorityRange(least: Out<'_, u32>, greatest: Out<'_, u32>) -> Result {
        let _ = (least.map(|it| it.write(LEAST_PRIORITY)), greatest.map(|it| it.write(0)));
        Ok(())
    }

    /// A null callback removes the one that has this name.
    fn aclrtRegStreamStateCallback(
        name: *const c_char,
        callback: Option<extern "C" fn(Handle, u32, usize)>,
        argument: usize,
    ) -> Result {
        // SAFETY: `name` is null or a C string.
        let name = required(unsafe { c_bytes(name) }, RT)?;
        match callback {
            None => OBSERVERS.lock().remove(name),
            Some(callback) => {
                let tell =
                    move |it, is_new| callback(it, STREAM_STATES[usize::from(is_new)], argument);
                OBSERVERS.lock().insert(name.to_vec(), Arc::new(tell))
            }
        };
        Ok(())
    }

    fn aclrtProfTrace(data: *const u8, len: i32, handle: Handle) -> Result {
        nonzero(data.addr(), ACL)?;
        let len = usize::try_from(len).unwrap_or(0);
        let fits = (1..=MAX_TRACE_BYTES).contains(&len);
        ensure!(fits, RT_PARAM_INVALID, "a marker has 1 to {MAX_TRACE_BYTES} bytes");
        // SAFETY: `data` holds `len` bytes.
        let data = required(unsafe { c_slice(data, len) }, ACL)?;
        stream::own(handle)?.submit(Step::Trace(data.to_vec()))
    }
);
