//! libnpud: npud's C library, for programs that have their own CANN.
//!
//! `write-header` makes `include/npud.h` from the public items and their comments, so those items
//! have their C names. The top of that header has the rules for pointers that each `unsafe` block
//! relies on.

#![allow(unsafe_code, non_camel_case_types)]

mod boundary;
mod cann;
mod client;
mod loss;
mod memory;
mod names;
mod sets;

/// The library's release, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn npud_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
