//! A user's own twins, in a shared library written to `include/npud_twin.h`.

use std::cell::OnceCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{ptr, slice};

use npud_shim::{Failure, Result, ensure};

use super::Attribute;
use super::running::Running;
use crate::ConfigError;
use crate::config::{TWINS, invalid};

/// `npud_launch`, followed by what its accessors need.
#[repr(C)]
struct Call<'a> {
    name: *const c_char,
    args: *const u8,
    args_size: usize,
    attributes: *const Attribute,
    attribute_count: usize,
    blocks: u32,
    read: unsafe extern "C" fn(&Call<'_>, usize, *mut u8, usize) -> c_int,
    write: unsafe extern "C" fn(&Call<'_>, usize, *const u8, usize) -> c_int,
    running: &'a Running<'a>,
    /// The first refused access, which faults the launch whatever the twin returns.
    fault: OnceCell<Failure>,
}

impl Call<'_> {
    fn access(&self, len: usize, access: impl FnOnce() -> Result) -> c_int {
        if len > 0
            && self.fault.get().is_none()
            && let Err(fault) = access()
        {
            self.fault.get_or_init(|| fault);
        }
        self.fault.get().is_some().into()
    }
}

unsafe extern "C" fn read(call: &Call<'_>, address: usize, to: *mut u8, len: usize) -> c_int {
    call.access(len, || {
        let bytes = call.running.read(address, len)?;
        // SAFETY: the header demands room for `len` bytes at `to`.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, len) };
        Ok(())
    })
}

unsafe extern "C" fn write(call: &Call<'_>, address: usize, from: *const u8, len: usize) -> c_int {
    call.access(len, || {
        // Check the range first, so that an invalid length is a fault and not an invalid read.
        call.running.memory(address, len)?;
        // SAFETY: the header demands `len` bytes at `from`.
        call.running.write(address, unsafe { slice::from_raw_parts(from, len) }.to_vec())
    })
}

type Entry = unsafe extern "C" fn(&Call<'_>) -> c_int;

#[derive(Clone, Copy)]
pub(super) struct UserTwin(Entry);

impl UserTwin {
    pub fn run(self, name: &str, running: &Running<'_>) -> Result {
        let name = CString::new(name).unwrap_or_default();
        let mut call = Call {
            name: name.as_ptr(),
            args: running.args.as_ptr(),
            args_size: running.args.len(),
            attributes: running.attributes.as_ptr(),
            attribute_count: running.attributes.len(),
            blocks: running.blocks,
            read,
            write,
            running,
            fault: OnceCell::new(),
        };
        // SAFETY: the library is never unloaded, and all that `call` points to outlives the twin.
        let status = unsafe { self.0(&call) };
        call.fault.take().map_or(Ok(()), Err)?;
        ensure!(status == 0, RT_AICORE_EXCEPTION, "its twin returned {status}");
        Ok(())
    }
}

/// A library that is never unloaded.
pub(crate) struct TwinLibrary(*mut c_void);

// SAFETY: the handle only goes to dlsym, which any thread may call.
unsafe impl Send for TwinLibrary {}
// SAFETY: as above.
unsafe impl Sync for TwinLibrary {}

impl TwinLibrary {
    pub fn open(path: &Path) -> std::result::Result<Self, ConfigError> {
        let cannot = |why: &str| invalid(TWINS, format!("cannot load {}: {why}", path.display()));
        // A name with no slash would be looked for on the library path.
        let file = CString::new(Path::new(".").join(path).as_os_str().as_bytes());
        let file = file.map_err(|_| cannot("the path has a zero byte"))?;
        // SAFETY: `file` is a C string, and the user who names a library trusts its initializers.
        let handle = unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        if handle.is_null() {
            // SAFETY: after a failed dlopen, dlerror gives this thread a C string.
            return Err(cannot(&unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy()));
        }
        Ok(Self(handle))
    }

    /// Looks for `Op_<hash>_<key>`, then `Op_<key>`, then `Op`.
    pub(super) fn find(&self, function: &str) -> Option<UserTwin> {
        let is_hash = |part: &str| part.len() == 32 && part.bytes().all(|b| b.is_ascii_hexdigit());
        let parts: Vec<_> = function.split('_').filter(|part| !is_hash(part)).collect();
        let keyed = parts.join("_");
        let plain = keyed.rsplit_once('_').filter(|(_, key)| key.parse::<u64>().is_ok());
        let mut names = [function, &keyed].into_iter().chain(plain.map(|(op, _)| op));
        names.find_map(|name| self.export(name))
    }

    fn export(&self, name: &str) -> Option<UserTwin> {
        let symbol = CString::new(format!("npud_twin_{name}")).ok()?;
        // SAFETY: the handle is open, and `symbol` is a C string.
        let address = unsafe { libc::dlsym(self.0, symbol.as_ptr()) };
        // SAFETY: the header reserves the prefix for functions of this type, and null is `None`.
        unsafe { std::mem::transmute::<*mut c_void, Option<Entry>>(address) }.map(UserTwin)
    }
}
