//! libnpud: npud's C library, for programs that have their own CANN.

#![allow(unsafe_code)]

/// The library's release, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn npud_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
