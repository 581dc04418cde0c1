//! What a framework in this process, such as torch_npu, needs from the CANN that both share.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use npud_acl::Functions;
use parking_lot::Mutex;

static FRAMEWORK: Mutex<Option<Framework>> = Mutex::new(None);

/// CANN reads only the configuration file of a process's first `aclInit`. If this crate starts
/// CANN, it must therefore pass the file that the framework would have passed.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Framework {
    /// The framework's file for `aclInit`, on CANN 8.3 and later.
    pub config: Option<PathBuf>,
    /// Its file on an older CANN.
    pub older_config: Option<PathBuf>,
    /// The `lib64` of `npud sim cann`, if the framework loads its CANN from there. This crate then
    /// uses that library too, and not the simulator that it links.
    pub simulator: Option<PathBuf>,
    /// Gives the functions of the CANN that the process has loaded, if there is one. This crate
    /// then uses that CANN, and searches no folder.
    pub find_loaded: Option<fn() -> Option<Functions>>,
}

impl Framework {
    /// Call this before the process first maps, allocates or borrows memory, or calls
    /// [`Client::device`](crate::Client::device). It starts nothing.
    pub fn register(self) {
        *FRAMEWORK.lock() = Some(self);
    }

    pub(super) fn registered() -> Self {
        FRAMEWORK.lock().clone().unwrap_or_default()
    }

    pub(super) fn config_for(&self, cann: &Functions) -> Option<CString> {
        // torch_npu needs CANN 8.3 for this call too.
        let is_current = !cann.missing().contains(&"aclrtIpcMemGetExportKey");
        let path = if is_current { &self.config } else { &self.older_config };
        CString::new(path.as_ref()?.as_os_str().as_bytes()).ok()
    }
}
