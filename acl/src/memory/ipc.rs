//! Naming device memory for other processes, and opening such names.
//!
//! The current `aclrtIpcMem*` calls and CANN 8.1's `rtIpc*` calls work on the same driver objects.

use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, ptr};

use crate::error::{OrIfMissing, report_release};
use crate::functions::{Raw, ServerPid};
use crate::memory::device::Origin;
use crate::{Acl, Context, DeviceMemory, Error, Result, code};

/// The smallest name buffer that the driver accepts, including the closing NUL.
const NAME_BUFFER: usize = 65;
/// No flag: an export keeps its whitelist, and an import stays on its own device.
const NO_FLAGS: u64 = 0;

/// CANN 8.5 and 9.0 keep one map of names for the whole process, and `aclrtIpcMemClose` walks it
/// without a lock. So each call that opens, closes or destroys a name holds this lock.
fn lock_names() -> MutexGuard<'static, ()> {
    static NAMES: Mutex<()> = Mutex::new(());
    NAMES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The driver's name for exported memory. It need not be text, and it stays out of `Debug`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct IpcName(CString);

impl IpcName {
    /// Takes a name without its closing NUL.
    pub fn new(bytes: &[u8]) -> Result<Self> {
        CString::new(bytes)
            .ok()
            .filter(|_| (1..NAME_BUFFER).contains(&bytes.len()))
            .map(Self)
            .ok_or(Error::Unusable("an IPC name has 1 to 64 bytes, none of them zero"))
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// Returns a name that is equal for all the spellings that open the same memory. `own_server` is
    /// this host's id in its super pod.
    ///
    /// A 950's driver decodes a key from the name, and ignores the other bytes. The others compare all bytes.
    pub fn identity(&self, soc_name: &str, own_server: Option<u32>) -> Self {
        const INFO_BYTES: usize = 40;
        let (bytes, is_950) = (
            self.as_bytes(),
            ["Ascend950", "Ascend910_95"].iter().any(|it| soc_name.starts_with(it)),
        );
        let Some(zeros) = bytes.get(INFO_BYTES..INFO_BYTES + 6).filter(|_| is_950) else {
            return self.clone();
        };
        // A name cannot hold a zero, so a bitmap with seven bits in each byte marks the zeros.
        let byte = |at: usize| if zeros[at / 7] & (1 << (at % 7)) == 0 { bytes[at] } else { 0 };
        let key = u64::from_le_bytes(std::array::from_fn(|index| byte(32 + index)));
        let server = Some(u32::from(u16::from_le_bytes([byte(4), byte(5)])));
        let other_server =
            server.filter(|_| byte(1) != 0 && own_server.is_some() && own_server != server);
        Self(CString::new(format!("{key} {other_server:?}")).unwrap_or_default())
    }

    /// The driver copies a whole buffer's length, however short the name.
    fn padded(&self) -> [u8; NAME_BUFFER] {
        let mut buffer = [0; NAME_BUFFER];
        buffer[..self.as_bytes().len()].copy_from_slice(self.as_bytes());
        buffer
    }

    /// CANN's messages may quote the name.
    fn redact(&self, mut error: Error) -> Error {
        if let Error::Call { message, .. } = &mut error {
            let quoted = self.0.to_string_lossy().split_whitespace().collect::<Vec<_>>().join(" ");
            *message = message.replace(&quoted, "<name>");
        }
        error
    }

    pub(crate) fn close(&self, acl: &Acl, mapping: Raw) -> Result<()> {
        let name = self.padded();
        let _names = lock_names();
        // SAFETY: the name is a C string, and `mapping` came from opening it.
        unsafe {
            call!(acl, aclrtIpcMemClose(name.as_ptr().cast()))
                .or_if_missing(|| call!(acl, rtIpcCloseMemory(mapping.0)))
        }
        .map_err(|error| self.redact(error))
    }
}

impl fmt::Debug for IpcName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("IpcName(..)")
    }
}

/// A name for memory of this process. Dropping it destroys the name, and on most chips unmaps
/// every importer. It keeps the memory allocated, because memory must outlive its name.
pub struct Export {
    memory: Arc<DeviceMemory>,
    name: IpcName,
    destroyed: bool,
}

impl Export {
    /// Names all of `memory`, which must start on a page. Name a range only once at a time.
    pub fn new(memory: &Arc<DeviceMemory>) -> Result<Self> {
        let acl = memory.context.enter()?;
        let range = memory.range(0, memory.size)?;
        let mut buffer = [0_u8; NAME_BUFFER];
        let output = buffer.as_mut_ptr().cast();
        // SAFETY: the output has the stated length.
        unsafe {
            call!(
                acl,
                aclrtIpcMemGetExportKey(range.address, range.size, output, NAME_BUFFER, NO_FLAGS)
            )
            .or_if_missing(|| {
                call!(acl, rtIpcSetMemoryName(range.address, memory.size, output, 65))
            })
        }?;
        let name = CStr::from_bytes_until_nul(&buffer).map_or(&buffer[..], CStr::to_bytes);
        Ok(Self { memory: memory.clone(), name: IpcName::new(name)?, destroyed: false })
    }

    pub fn name(&self) -> &IpcName {
        &self.name
    }

    /// The address and the size of the named memory, unless the name has been destroyed.
    pub fn extent(&self) -> Option<(u64, u64)> {
        (!self.destroyed).then(|| (self.memory.address(), self.memory.size))
    }

    /// Lets a process of this host open the name. Only destroying the name undoes this.
    pub fn allow(&self, bare_tgid: u32) -> Result<()> {
        let (acl, name) = (self.memory.context.enter()?, self.name.padded());
        let mut tgid = real_tgid(bare_tgid)?;
        let (name, tgids) = (name.as_ptr().cast(), &raw mut tgid);
        // SAFETY: the name is a C string, and the list has one entry.
        unsafe {
            call!(acl, aclrtIpcMemSetImportPid(name, tgids, 1))
                .or_if_missing(|| call!(acl, rtSetIpcMemPid(name, tgids, 1)))
        }
        .map_err(|error| self.name.redact(error))
    }

    /// Lets a process of the super pod's server that holds device `sdid` open the name. The
    /// driver waits for that server's answer.
    pub fn allow_in_super_pod(&self, sdid: u32, bare_tgid: u32) -> Result<()> {
        let (acl, name) = (self.memory.context.enter()?, self.name.padded());
        let mut tgid = real_tgid(bare_tgid)?;
        let (name, tgids) = (name.as_ptr().cast(), &raw mut tgid);
        let mut server = ServerPid { sdid, tgids, count: 1 };
        // SAFETY: the name is a C string, and both lists have one entry.
        unsafe {
            call!(acl, aclrtIpcMemImportPidInterServer(name, &mut server, 1))
                .or_if_missing(|| call!(acl, rtSetIpcMemorySuperPodPid(name, sdid, tgids, 1)))
        }
        .map_err(|error| self.name.redact(error))
    }

    /// Destroys the name. After a failure the name still exists, and the call can be repeated.
    pub fn destroy(&mut self) -> Result<()> {
        if self.destroyed {
            return Ok(());
        }
        let (acl, name) = (self.memory.context.enter()?, self.name.padded());
        let name = name.as_ptr().cast();
        let _names = lock_names();
        // SAFETY: the name is a C string.
        unsafe {
            call!(acl, aclrtIpcMemClose(name))
                .or_if_missing(|| call!(acl, rtIpcDestroyMemoryName(name)))
        }
        .map_err(|error| self.name.redact(error))?;
        self.destroyed = true;
        Ok(())
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        let outcome = self.destroy();
        if outcome.as_ref().is_err_and(|error| error.code() != Some(code::RT_LOST_HEARTBEAT)) {
            // Importers would see whatever was allocated there next, so it is never freed.
            std::mem::forget(self.memory.clone());
        }
        report_release(outcome);
    }
}

/// Whether destroying an IPC name is known to unmap its importers. A 950 keeps their mappings.
pub fn unmaps_importers(soc_name: &str) -> bool {
    soc_name.starts_with("Ascend910")
}

/// 0 is "not visible from here", and 0xFFFFFFFF is the driver's "unknown".
fn real_tgid(bare_tgid: u32) -> Result<i32> {
    i32::try_from(bare_tgid)
        .ok()
        .filter(|&tgid| tgid > 0)
        .ok_or(Error::Unusable("that TGID names no process"))
}

impl DeviceMemory {
    /// Opens another process's name on the context's device. The driver reports no size, so `size`
    /// is what the exporter states. [`mapped_size`](Self::mapped_size) may be able to check it.
    ///
    /// A `size` that is too large lets copies reach the device memory behind the import.
    pub fn import(context: &Arc<Context>, name: &IpcName, size: u64) -> Result<Self> {
        let (acl, padded) = (context.enter()?, name.padded());
        let mut address = ptr::null_mut();
        let (output, key) = (&raw mut address, padded.as_ptr().cast());
        let _names = lock_names();
        // SAFETY: the name is a C string, and the output is a live local.
        unsafe {
            call!(acl, aclrtIpcMemImportByKey(output, key, NO_FLAGS))
                .or_if_missing(|| call!(acl, rtIpcOpenMemory(output, key)))
        }
        .map_err(|error| name.redact(error))?;
        Ok(Self {
            context: context.clone(),
            address: Raw(address),
            size,
            origin: Origin::Imported(name.clone()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tgids_that_name_no_process_are_refused() {
        assert!(real_tgid(0).is_err());
        assert!(real_tgid(u32::MAX).is_err());
        assert_eq!(real_tgid(1).unwrap(), 1);
    }

    #[test]
    fn a_name_stays_out_of_errors() {
        let name = IpcName::new(b"0123\xfe\xff").unwrap();
        let message = format!("open {} refused", String::from_utf8_lossy(name.as_bytes()));
        let error =
            name.redact(Error::Call { function: "rtIpcOpenMemory", code: 507_899, message });
        assert_eq!(
            error.to_string(),
            "rtIpcOpenMemory failed with 507899 (ACL_ERROR_RT_DRV_INTERNAL_ERROR): open <name> refused"
        );
    }
}
