//! The started runtime, and the queries that need no open device.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::{Arc, OnceLock};

use crate::error::OrIfMissing;
use crate::{Error, Functions, Result, code};

/// A device as this process numbers it, from 0. `ASCEND_RT_VISIBLE_DEVICES` changes the numbering.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VisibleDeviceId(pub(crate) i32);

impl VisibleDeviceId {
    pub fn index(self) -> u32 {
        self.0.cast_unsigned()
    }
}

/// A number that `rtGetDeviceInfo` reports.
#[derive(Clone, Copy, Debug)]
pub enum DeviceAttribute {
    AiCores,
    VectorCores,
    Sdid,
    ServerId,
    SuperPodId,
}

/// A chip's memory, over all processes.
#[derive(Clone, Copy, Debug)]
pub struct MemoryInfo {
    pub free_bytes: u64,
    pub total_bytes: u64,
}

/// How many hardware streams a chip has for all processes, and how many events for each process.
pub struct Capacity {
    pub streams: usize,
    pub events: usize,
}

impl Capacity {
    pub fn of(soc_name: &str) -> Self {
        let (streams, events) = match soc_name.strip_prefix("Ascend310") {
            Some(rest) if rest.starts_with('B') => (512, 1023),
            Some(_) => (1024, 1023),
            None => (1984, 65_535),
        };
        Self { streams, events }
    }
}

/// A started CANN runtime.
pub struct Acl {
    pub(crate) functions: Functions,
    soc_name: OnceLock<String>,
}

impl Acl {
    /// Starts the runtime, unless something else in this process already has.
    pub fn init(functions: Functions) -> Result<Arc<Self>> {
        Self::init_with(functions, None)
    }

    /// Like [`init`](Self::init), with the path of a configuration file. CANN reads only the file
    /// of a process's first call.
    pub fn init_with(functions: Functions, config: Option<&CStr>) -> Result<Arc<Self>> {
        let acl = Self { functions, soc_name: OnceLock::new() };
        // SAFETY: the path is null or a C string.
        match unsafe { call!(acl, aclInit(config.map_or(ptr::null(), CStr::as_ptr))) } {
            Err(error) if error.code() != Some(code::REPEAT_INITIALIZE) => Err(error),
            _ => Ok(Arc::new(acl)),
        }
    }

    /// Stops the runtime for the whole process.
    pub fn finalize(&self) -> Result<()> {
        // SAFETY: it takes no arguments, and later calls fail rather than misbehave.
        unsafe { call!(self, aclFinalize()) }
    }

    pub fn functions(&self) -> &Functions {
        &self.functions
    }

    /// Whether the table was filled from npud's simulator, linked in or loaded.
    pub fn is_simulated(&self) -> bool {
        self.functions.npudSimulated.is_some()
    }

    /// The chips' product name, such as `Ascend910B1`.
    pub fn soc_name(&self) -> Option<String> {
        // The name is cached, because each allocation chooses its policy by it.
        self.soc_name.get().cloned().or_else(|| {
            // SAFETY: it returns null or a C string.
            let name = unsafe { text(self.functions.aclrtGetSocName) }?;
            Some(self.soc_name.get_or_init(|| name).clone())
        })
    }

    pub fn devices(&self) -> Result<Vec<VisibleDeviceId>> {
        let mut count = 0;
        // SAFETY: the output is a live local.
        unsafe { call!(self, aclrtGetDeviceCount(&mut count)) }?;
        Ok((0..count.cast_signed()).map(VisibleDeviceId).collect())
    }

    /// The id that `ASCEND_RT_VISIBLE_DEVICES` lists.
    pub fn logical_id(&self, device: VisibleDeviceId) -> Result<u32> {
        let mut id = 0;
        // SAFETY: the output is a live local.
        unsafe {
            call!(self, aclrtGetLogicDevIdByUserDevId(device.0, &mut id))
                .or_if_missing(|| call!(self, rtGetLogicDevIdByUserDevId(device.0, &mut id)))
        }?;
        Ok(id.cast_unsigned())
    }

    /// The only id that means the same chip to every process of the host.
    pub fn physical_id(&self, device: VisibleDeviceId) -> Result<u32> {
        let mut id = 0;
        let output = &raw mut id;
        // SAFETY: the output is a live local. Despite their names, all three take a visible id.
        unsafe {
            let by_older_name = || call!(self, aclrtGetPhyDevIdByLogicDevId(device.0, output));
            call!(self, aclrtGetPhyDevIdByUserDevId(device.0, output))
                .or_else(|error| if error.is_unsupported() { by_older_name() } else { Err(error) })
                .or_if_missing(|| {
                    call!(self, rtGetDevicePhyIdByIndex(device.index(), output.cast()))
                })
        }?;
        Ok(id.cast_unsigned())
    }

    pub fn attribute(&self, device: VisibleDeviceId, attribute: DeviceAttribute) -> Result<i64> {
        let (module, info) = match attribute {
            DeviceAttribute::AiCores => (4, 3),
            DeviceAttribute::VectorCores => (7, 3),
            DeviceAttribute::Sdid => (0, 26),
            DeviceAttribute::ServerId => (0, 27),
            DeviceAttribute::SuperPodId => (0, 29),
        };
        self.driver_info(device, module, info)
    }

    pub fn can_access_peer(&self, device: VisibleDeviceId, peer: VisibleDeviceId) -> Result<bool> {
        let mut can = 0;
        // SAFETY: the output is a live local.
        match unsafe { call!(self, aclrtDeviceCanAccessPeer(&mut can, device.0, peer.0)) } {
            Err(error) if error.is_unsupported() => Ok(false),
            outcome => outcome.map(|()| can != 0),
        }
    }

    /// This process's id in the host's initial pid namespace.
    pub fn bare_tgid(&self) -> Result<u32> {
        let mut tgid = 0_i32;
        let output = &raw mut tgid;
        // SAFETY: the output is a live local.
        unsafe {
            call!(self, aclrtDeviceGetBareTgid(output))
                .or_if_missing(|| call!(self, rtDeviceGetBareTgid(output.cast())))
        }?;
        // When its ioctl fails, the driver reports success and stores -1.
        if tgid <= 0 {
            return Err(Error::Unusable("the driver could not tell this process's bare TGID"));
        }
        Ok(tgid.cast_unsigned())
    }

    #[inline]
    pub(crate) fn check(&self, function: &'static str, code: i32) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.explain(function, code)) }
    }

    #[cold]
    fn explain(&self, function: &'static str, code: i32) -> Error {
        // SAFETY: it returns null or a C string, valid until this thread's next call.
        let message = unsafe { text(self.functions.aclGetRecentErrMsg) }.unwrap_or_default();
        let message = message.split_whitespace().collect::<Vec<_>>().join(" ");
        Error::Call { function, code, message }
    }
}

/// # Safety
///
/// `function` must return null or a C string.
unsafe fn text(function: Option<unsafe extern "C" fn() -> *const c_char>) -> Option<String> {
    // SAFETY: the caller's promise.
    unsafe {
        let text = function?();
        (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
    }
}
