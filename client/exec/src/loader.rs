//! The dynamic linker's audit interface, which `npud exec` turns on with `LD_AUDIT`.
//!
//! The linker loads a second copy of this library for these calls alone. Unlike a search path, they
//! also catch a program that has an `RPATH`, or that gives `dlopen` an absolute path.

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicPtr, Ordering};

const CANN_LIBRARIES: [&[u8]; 3] = [b"libascendcl.so", b"libacl_rt.so", b"libruntime.so"];
/// `LA_SER_ORIG`: the name is the one that the program asked for.
const ORIGINAL_NAME: c_uint = 1;

static OWN_PATH: AtomicPtr<c_char> = AtomicPtr::new(std::ptr::null_mut());

/// Returning 0 makes the linker ignore this library.
#[unsafe(no_mangle)]
extern "C" fn la_version(version: c_uint) -> c_uint {
    let mut found = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: the output is a live local, which the call fills if it succeeds.
    let path = unsafe {
        if libc::dladdr((&raw const OWN_PATH).cast(), found.as_mut_ptr()) == 0 {
            return 0;
        }
        found.assume_init().dli_fname
    };
    OWN_PATH.store(path.cast_mut(), Ordering::Relaxed);
    version
}

#[unsafe(no_mangle)]
unsafe extern "C" fn la_objsearch(
    name: *const c_char,
    _: *mut c_void,
    flag: c_uint,
) -> *const c_char {
    // SAFETY: the linker passes a C string.
    let file = unsafe { CStr::from_ptr(name) }.to_bytes().rsplit(|&byte| byte == b'/').next();
    let is_cann = flag == ORIGINAL_NAME && file.is_some_and(|file| CANN_LIBRARIES.contains(&file));
    if is_cann { OWN_PATH.load(Ordering::Relaxed) } else { name }
}
