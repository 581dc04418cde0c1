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
    pub(super) mod numbers;
    pub(super) mod options;
    pub(super) mod properties;
    pub(super) mod signal;
    pub(super) mod stream;
}

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ptr, slice};

pub(crate) use symbols::takes_faults;
pub use symbols::{functions, symbol};

use crate::error::{Failure, Result, code, failure};
use crate::sim::Sim;

/// An output parameter, which may be null.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// The two layers of CANN report a null argument with different codes.
const ACL: i32 = code::INVALID_PARAM;
const RT: i32 = code::RT_PARAM_INVALID;

thread_local! {
    static UNREAD_MESSAGE: Cell<Option<CString>> = const { Cell::new(None) };
    /// Keeps the text that `aclGetRecentErrMsg` last returned.
    static READ_MESSAGE: Cell<Option<CString>> = const { Cell::new(None) };
    /// The code of the runtime layer's latest error, until `aclrtGetLastError` takes it.
    static LAST_ERROR: Cell<i32> = const { Cell::new(0) };
}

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

#[cold]
fn report(function: &str, failure: Failure) -> i32 {
    let message = CString::new(format!("{function}: {}", failure.message)).ok();
    // The slot is gone if the call comes from a thread-local's destructor.
    let _ = UNREAD_MESSAGE.try_with(|unread| unread.set(message));
    // The runtime layer's codes are 107xxx, 207xxx and 507xxx.
    if failure.code / 1000 % 100 == 7 {
        LAST_ERROR.set(failure.code);
    }
    failure.code
}

fn required<T>(argument: Option<T>, layer: i32) -> Result<T> {
    argument.ok_or_else(|| Failure::new(layer, "a required argument is null or zero"))
}

fn nonzero(argument: usize, layer: i32) -> Result<usize> {
    required((argument != 0).then_some(argument), layer)
}

/// Checks the output parameter, and only then produces its value.
fn output<T>(out: Out<'_, T>, layer: i32, value: impl FnOnce() -> Result<T>) -> Result {
    required(out, layer)?.write(value()?);
    Ok(())
}

/// # Safety
/// `text` is null, or a C string that lives for `'a`.
unsafe fn c_bytes<'a>(text: *const c_char) -> Option<&'a [u8]> {
    // SAFETY: the caller guarantees that `text` is a live C string.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes())
}

/// # Safety
/// `first` is null, or points to `len` values that live for `'a`.
unsafe fn c_slice<'a, T>(first: *const T, len: usize) -> Option<&'a [T]> {
    let possible = !first.is_null() && std::alloc::Layout::array::<T>(len).is_ok();
    // SAFETY: the caller guarantees that `first` points to `len` live values.
    possible.then(|| unsafe { slice::from_raw_parts(first, len) })
}

#[unsafe(no_mangle)]
extern "C" fn aclGetRecentErrMsg() -> *const c_char {
    let message = UNREAD_MESSAGE.try_with(Cell::take).ok().flatten();
    let text = message.as_deref().map_or(ptr::null(), CStr::as_ptr);
    let kept = READ_MESSAGE.try_with(|read| read.set(message));
    kept.map_or(ptr::null(), |()| text)
}

/// Only the level of the thread exists.
fn last_error(function: &str, level: u32, read: fn() -> i32) -> i32 {
    match level {
        0 => read(),
        _ => report(function, failure!(INVALID_PARAM, "no error level {level}")),
    }
}

#[unsafe(no_mangle)]
extern "C" fn aclrtGetLastError(level: u32) -> i32 {
    last_error("aclrtGetLastError", level, || LAST_ERROR.take())
}

#[unsafe(no_mangle)]
extern "C" fn aclrtPeekAtLastError(level: u32) -> i32 {
    last_error("aclrtPeekAtLastError", level, || LAST_ERROR.get())
}

/// Writes to CANN's log, which the simulator does not keep.
#[unsafe(no_mangle)]
extern "C" fn aclAppLog() {}

/// Marks the library as the simulator.
#[unsafe(no_mangle)]
extern "C" fn npudSimulated() -> i32 {
    1
}
