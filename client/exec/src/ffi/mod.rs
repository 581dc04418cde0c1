//! CANN's C ABI. Each function checks its pointers, and converts them to safe values.
//!
//! Handles and addresses are pointers in C and `usize` here. The caller of each function must follow
//! the rules in CANN's headers.

#![allow(non_snake_case)]

/// Exports functions that return a CANN code. Each runs through [`call`].
macro_rules! exports {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> Result $body:block)*) => {
        $(
            $(#[$doc])*
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
                crate::ffi::call(stringify!($name), || $body)
            }
        )*
    };
}

mod binary;
mod device;
mod event;
mod group;
mod launch;
mod memory;
mod not_carried;
mod properties;
mod stream;

use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};

use npud_shim::{Result, ensure, failure, report};

use crate::threads;

npud_shim::export_numbers!();

/// Runs the body of an exported function, and turns its outcome into a return code.
fn call(function: &str, body: impl FnOnce() -> Result) -> i32 {
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        // The child has none of the library's threads, and they may have held its locks.
        ensure!(
            !threads::is_forked(),
            RT_INTERNAL_ERROR,
            "this process was forked after its parent had begun to use ACL; start a new program instead"
        );
        body()
    }));
    let outcome =
        outcome.unwrap_or_else(|_| Err(failure!(RT_INTERNAL_ERROR, "npud's library has a bug")));
    outcome.map_or_else(|failure| report(function, failure), |()| 0)
}

/// As [`call`], for a function that returns a pointer, or null on failure.
fn call_for_pointer(function: &str, body: impl FnOnce() -> Result<usize>) -> usize {
    let mut pointer = 0;
    call(function, || body().map(|made| pointer = made));
    pointer
}

#[unsafe(export_name = "aclGetRecentErrMsg")]
extern "C" fn recent_message() -> *const c_char {
    npud_shim::recent_message()
}

#[unsafe(export_name = "aclrtGetLastError")]
extern "C" fn take_last_error(level: u32) -> i32 {
    npud_shim::last_error("aclrtGetLastError", level, true)
}

#[unsafe(export_name = "aclrtPeekAtLastError")]
extern "C" fn peek_at_last_error(level: u32) -> i32 {
    npud_shim::last_error("aclrtPeekAtLastError", level, false)
}

/// Writes to CANN's log, which a program with no CANN does not have.
#[unsafe(no_mangle)]
extern "C" fn aclAppLog() {}
