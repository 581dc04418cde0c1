//! What a thread can still learn about its latest failure.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char};
use std::ptr;

use crate::{Failure, failure};

thread_local! {
    static UNREAD_MESSAGE: Cell<Option<CString>> = const { Cell::new(None) };
    /// Keeps the text that `aclGetRecentErrMsg` last returned.
    static READ_MESSAGE: Cell<Option<CString>> = const { Cell::new(None) };
    /// The code of the runtime layer's latest error, until `aclrtGetLastError` takes it.
    static LAST_ERROR: Cell<i32> = const { Cell::new(0) };
}

/// Notes the failure of an exported function, and returns its code.
#[cold]
pub fn report(function: &str, failure: Failure) -> i32 {
    let message = CString::new(format!("{function}: {}", failure.message)).ok();
    // The slot is gone if the call comes from a thread-local's destructor.
    let _ = UNREAD_MESSAGE.try_with(|unread| unread.set(message));
    // The runtime layer's codes are 107xxx, 207xxx and 507xxx.
    if failure.code / 1000 % 100 == 7 {
        LAST_ERROR.set(failure.code);
    }
    failure.code
}

/// `aclGetRecentErrMsg`
pub fn recent_message() -> *const c_char {
    let message = UNREAD_MESSAGE.try_with(Cell::take).ok().flatten();
    let text = message.as_deref().map_or(ptr::null(), CStr::as_ptr);
    let kept = READ_MESSAGE.try_with(|read| read.set(message));
    kept.map_or(ptr::null(), |()| text)
}

/// `aclrtGetLastError` and `aclrtPeekAtLastError`. Only the level of the thread exists.
pub fn last_error(function: &str, level: u32, clears: bool) -> i32 {
    match level {
        0 if clears => LAST_ERROR.take(),
        0 => LAST_ERROR.get(),
        _ => report(function, failure!(INVALID_PARAM, "no error level {level}")),
    }
}
