//! Makes the Rust client use the program's own CANN.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::Once;

use npud_acl::Functions;
use npud_client::Framework;

use crate::boundary::arguments::{null, optional_path};
use crate::boundary::error::{Error, npud_status, report};

/// The current runtime, the library that it replaces, and the library with the `rt*` calls.
const LIBRARIES: [&str; 3] = ["libacl_rt.so", "libascendcl.so", "libruntime.so"];

/// This starts nothing. The search for CANN happens at the first call that needs CANN.
pub(crate) fn prepare() {
    static PREPARED: Once = Once::new();
    PREPARED.call_once(|| {
        register(None);
        npud_client::use_simulator(|host| {
            Err(format!(
                "the daemon's chips are simulated, and this process has loaded no CANN; link it \
                 with the libraries that `npud sim cann` writes, and set NPUD_SIM_DIR to {}",
                host.display()
            ))
        });
    });
}

fn register(config: Option<PathBuf>) {
    let mut framework = Framework::default();
    framework.find_loaded = Some(find_loaded);
    (framework.config, framework.older_config) = (config.clone(), config);
    framework.register();
}

/// Finds CANN whether the program has linked it or has opened it with `dlopen`, from any folder.
fn find_loaded() -> Option<Functions> {
    let paths = loaded_paths();
    let open = |name: &str| {
        let is_named = |path: &&CString| {
            let file = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
            file.starts_with(name.as_bytes())
        };
        let path = paths.iter().find(is_named)?;
        // SAFETY: the path is a C string, and this flag loads nothing. The handle is never closed,
        // so the library stays loaded.
        let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        (!library.is_null()).then_some(library)
    };
    let libraries: Vec<_> = LIBRARIES.into_iter().filter_map(open).collect();
    let lookup = |name: &str| {
        let name = CString::new(name).ok()?;
        // SAFETY: each handle is open, and the name is a C string.
        let symbol = |&library| unsafe { libc::dlsym(library, name.as_ptr()) }.cast_const();
        libraries.iter().map(symbol).find(|address| !address.is_null())
    };
    // Other projects also have a libruntime.so.
    lookup("aclInit")?;
    // SAFETY: these are the libraries that the program uses as CANN, and they stay loaded.
    Some(unsafe { Functions::resolve(lookup) })
}

fn loaded_paths() -> Vec<CString> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, list: *mut c_void) -> c_int {
        // SAFETY: the loader gives a valid record, and `list` is the vector below.
        unsafe {
            if !(*info).dlpi_name.is_null() {
                (*list.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).to_owned());
            }
        }
        0
    }
    let mut paths = Vec::<CString>::new();
    // SAFETY: the vector outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut paths).cast()) };
    paths
}

/// Names the file that the program gives to `aclInit`. CANN reads only the file of a process's
/// first `aclInit`, so call this first if libnpud may need CANN before the program has started it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_use_acl_config(path: *const c_char) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let path = unsafe { optional_path(path) }.ok_or_else(|| null("path"))?;
        // CANN may start after the program has changed its working directory.
        let absolute = path.canonicalize().map_err(|error| {
            Error::invalid(format!("the file {} cannot be used: {error}", path.display()))
        })?;
        prepare();
        register(Some(absolute));
        Ok(())
    })
}
