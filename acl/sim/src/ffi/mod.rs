//! CANN's C ABI. Each function checks its pointers, converts them to safe values, and calls `Sim`.
//!
//! Handles and device addresses are pointers in C and `usize` here, since they are never
//! dereferenced. The caller of each function must follow the rules in CANN's headers.

#![allow(non_snake_case)]

/// Exports functions that return a CANN code. Each runs through [`call`], and C does not see its
/// first parameter. The macro also defines `find`, which looks the functions up by name.
macro_rules! exports {
    ($(
        $(#[$doc:meta])*
        fn $name:ident($sim:tt: &Sim $(, $argument:ident: $type:ty)* $(,)?) -> Result $body:block
    )*) => {
        $(
            $(#[$doc])*
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
                crate::ffi::call(stringify!($name), |$sim| $body)
            }
        )*

        pub(in crate::ffi) fn find(name: &str) -> Option<*const std::ffi::c_void> {
            match name {
                $(stringify!($name) => Some($name as _),)*
                _ => None,
            }
        }
    };
}

mod operator;
mod profiler;
mod symbols;
mod unmodelled;

mod kernel {
    pub(super) mod args;
    pub(super) mod binary;
    pub(super) mod launch;
}

mod memory {
    pub(super) mod basic;
    pub(super) mod bulk;
    pub(super) mod ipc;
    pub(super) mod shareable;
    pub(super) mod virtual_memory;
}

mod runtime {
    pub(super) mod device;
    pub(super) mod event;
    pub(super) mod exception;
    pub(super) mod group;
    pub(super) mod numbers {
        npud_shim::export_numbers!();
    }
    pub(super) mod options;
    pub(super) mod properties;
    pub(super) mod signal;
    pub(super) mod stream;
}

use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub(crate) use symbols::takes_faults;
pub use symbols::{functions, symbol};

use npud_shim::{
    ACL, Failure, Out, RT, Result, c_bytes, c_slice, code, failure, nonzero, output, report,
    required,
};

use crate::sim::Sim;

/// Runs the body of an exported function, and turns its outcome into a return code.
fn call(function: &str, body: impl FnOnce(&'static Sim) -> Result) -> i32 {
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let sim = Sim::get().map_err(|error| Failure::new(code::INVALID_PARAM, error))?;
        symbols::check_released(function, sim.machine.cann)?;
        // A program that learns of a loss from a failed call must not find its views still mapped.
        sim.with_faults(function, || body(sim)).inspect_err(|_| sim.end_lost_views())
    }));
    match outcome {
        Ok(Ok(())) => 0,
        Ok(Err(failure)) => report(function, failure),
        Err(_) => report(function, failure!(RT_INTERNAL_ERROR, "the simulator panicked")),
    }
}

/// As [`call`], for a function that returns a handle, or null on failure.
fn call_for_handle(function: &str, body: impl FnOnce(&'static Sim) -> Result<usize>) -> usize {
    let mut handle = 0;
    call(function, |sim| body(sim).map(|made| handle = made));
    handle
}

#[unsafe(no_mangle)]
extern "C" fn aclGetRecentErrMsg() -> *const c_char {
    npud_shim::recent_message()
}

#[unsafe(no_mangle)]
extern "C" fn aclrtGetLastError(level: u32) -> i32 {
    npud_shim::last_error("aclrtGetLastError", level, true)
}

#[unsafe(no_mangle)]
extern "C" fn aclrtPeekAtLastError(level: u32) -> i32 {
    npud_shim::last_error("aclrtPeekAtLastError", level, false)
}

/// Writes to CANN's log, which the simulator does not keep.
#[unsafe(no_mangle)]
extern "C" fn aclAppLog() {}

/// Marks the library as the simulator.
#[unsafe(no_mangle)]
extern "C" fn npudSimulated() -> i32 {
    1
}
