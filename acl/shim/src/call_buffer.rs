//! The launch that `rtConfigureCall` and `rtSetupArgument` build up, one per thread.

use std::cell::RefCell;
use std::mem::take;

use crate::Handle;
use crate::{Result, ensure};

const MAX_BYTES: usize = 2624;
const MAX_ARGUMENTS: usize = MAX_BYTES / 4;

thread_local! {
    static CALL: RefCell<CallBuffer> = const {
        RefCell::new(CallBuffer { blocks: 0, stream: 0, bytes: [0; MAX_BYTES], len: 0, count: 0 })
    };
}

pub struct CallBuffer {
    blocks: u32,
    stream: Handle,
    /// Never cleared, so a gap between arguments keeps an earlier launch's bytes.
    bytes: [u8; MAX_BYTES],
    len: usize,
    count: usize,
}

impl CallBuffer {
    pub fn configure(blocks: u32, stream: Handle) {
        CALL.with_borrow_mut(|call| (call.blocks, call.stream) = (blocks, stream));
    }

    pub fn set_argument(value: &[u8], offset: usize) -> Result {
        let end = offset + value.len();
        ensure!(end <= MAX_BYTES, RT_PARAM_INVALID, "the arguments exceed {MAX_BYTES} bytes");
        CALL.with_borrow_mut(|call| {
            let fits = call.count < MAX_ARGUMENTS;
            ensure!(fits, RT_PARAM_INVALID, "more than {MAX_ARGUMENTS} arguments");
            call.bytes[offset..end].copy_from_slice(value);
            call.len = call.len.max(end);
            call.count += 1;
            Ok(())
        })
    }

    /// Gives `launch` the count of blocks, the arguments and the stream. The configured call is
    /// cleared, even if the launch fails.
    pub fn launch(stub: usize, launch: impl FnOnce(u32, &[u8], Handle) -> Result) -> Result {
        CALL.with_borrow_mut(|call| {
            let (blocks, len) = (take(&mut call.blocks), take(&mut call.len));
            call.count = 0;
            ensure!(stub != 0, RT_PARAM_INVALID, "the stub is null");
            launch(blocks, &call.bytes[..len], call.stream)
        })
    }
}
