//! CANN's functions that only report something. The daemon passes their answers on to programs.

use std::ffi::CStr;
use std::{ptr, slice};

use crate::{Acl, Error, Result, VisibleDeviceId};

/// `ACL_PKG_VERSION_MAX_SIZE`
const VERSION_BYTES: usize = 128;

/// `aclrtUtilizationInfo`
#[derive(Default)]
#[repr(C)]
struct Utilization {
    percentages: [i32; 4],
    extension: usize,
}

/// Calls a function whose last parameter is its one output.
macro_rules! ask {
    ($acl:expr, $name:ident($($argument:expr),*)) => {{
        let mut answer = 0;
        // SAFETY: the output is a live local, and each other pointer is a C string.
        unsafe { call!($acl, $name($($argument,)* &mut answer)) }.map(|()| answer)
    }};
}

impl Acl {
    /// The major, minor and patch version of the ACL interface.
    pub fn interface_version(&self) -> Result<[i32; 3]> {
        let (mut major, mut minor) = (0, 0);
        let patch = ask!(self, aclrtGetVersion(&mut major, &mut minor))?;
        Ok([major, minor, patch])
    }

    pub fn package_number(&self, package: &CStr) -> Result<i32> {
        ask!(self, aclsysGetVersionNum(package.as_ptr()))
    }

    pub fn package_text(&self, package: &CStr) -> Result<String> {
        let mut text = [0_u8; VERSION_BYTES];
        // SAFETY: the output has the size that the header demands.
        unsafe { call!(self, aclsysGetVersionStr(package.as_ptr(), text.as_mut_ptr().cast())) }?;
        let text = CStr::from_bytes_until_nul(&text);
        Ok(text.map_err(|_| Error::Unusable("the version has no end"))?.to_string_lossy().into())
    }

    pub fn cann_attributes(&self) -> Result<Vec<i32>> {
        let mut list = ptr::null();
        let count = ask!(self, aclGetCannAttributeList(&mut list))?;
        if list.is_null() {
            return Ok(Vec::new());
        }
        // SAFETY: CANN has returned a static array of this length.
        Ok(unsafe { slice::from_raw_parts(list, count) }.to_vec())
    }

    pub fn cann_attribute(&self, attribute: i32) -> Result<i32> {
        ask!(self, aclGetCannAttribute(attribute))
    }

    pub fn compatibility(&self, product: &CStr) -> Result<i32> {
        ask!(self, aclrtCheckArchCompatibility(product.as_ptr()))
    }

    pub fn device_attribute(&self, device: VisibleDeviceId, attribute: u32) -> Result<i64> {
        ask!(self, aclrtGetDeviceInfo(device.index(), attribute))
    }

    pub fn device_feature(&self, device: VisibleDeviceId, feature: u32) -> Result<i32> {
        ask!(self, aclrtGetDeviceCapability(device.0, feature))
    }

    pub fn device_capability(&self, device: VisibleDeviceId, kind: u32) -> Result<i64> {
        ask!(self, aclGetDeviceCapability(device.index(), kind))
    }

    pub fn driver_info(&self, device: VisibleDeviceId, module: i32, info: i32) -> Result<i64> {
        ask!(self, rtGetDeviceInfo(device.index(), module, info))
    }

    /// Whether a repair may help, and the type of the chip's latest error.
    pub fn last_error(&self, device: VisibleDeviceId) -> Result<[u32; 2]> {
        // `aclrtErrorInfo` ends in details, which take less than 1 KiB so far.
        let mut info = [0_u64; 512];
        // SAFETY: the output is a live local that is larger than the structure.
        unsafe { call!(self, aclrtGetErrorVerbose(device.0, info.as_mut_ptr().cast())) }?;
        let [try_repair, _, _, _, kind @ ..] = info[0].to_ne_bytes();
        Ok([try_repair.into(), u32::from_ne_bytes(kind)])
    }

    /// The percentages of the cube cores, the vector cores, the AI CPUs and the memory.
    pub fn utilization(&self, device: VisibleDeviceId) -> Result<[i32; 4]> {
        let mut answer = Utilization::default();
        // SAFETY: the output is a live local of CANN's layout, with no extension.
        unsafe { call!(self, aclrtGetDeviceUtilizationRate(device.0, (&raw mut answer).cast())) }?;
        Ok(answer.percentages)
    }
}
