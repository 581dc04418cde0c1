//! Kernel objects, loaded through the current calls or CANN 8.1's.

use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use crate::error::report_release;
use crate::functions::{DevBinary, Raw, Setting, Settings};
use crate::{Context, LaunchPath, Result};

const OPTION_MAGIC: u32 = 2;

/// Which cores an object's code is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Magic {
    AiCore = 0x4355_4245,
    Vector = 0x4141_5246,
    Cube = 0x4149_4343,
}

/// A loaded kernel object. It serves every context of the device that loaded it.
pub struct Module {
    context: Arc<Context>,
    handle: Raw,
    path: LaunchPath,
    /// This is present on the `rt*` paths, where CANN may keep pointers to what it was given.
    registration: Option<Registration>,
}

struct Registration {
    _object: Box<[u8]>,
    names: Mutex<Vec<CString>>,
}

impl Module {
    /// Loads an ELF object, to be launched by `path`.
    ///
    /// # Safety
    ///
    /// CANN parses the object in this process and checks little, so the object must be well formed.
    pub unsafe fn load(
        context: &Arc<Context>,
        object: &[u8],
        magic: Magic,
        path: LaunchPath,
    ) -> Result<Arc<Self>> {
        let acl = context.enter()?;
        let mut handle = ptr::null_mut();
        let registration = if !path.takes_stubs() {
            let mut option = Setting { kind: OPTION_MAGIC, value: [magic as u32, 0, 0, 0] };
            let options = Settings { options: &mut option, count: 1 };
            let data = object.as_ptr().cast();
            // SAFETY: all pointers are live for the call, which copies the object.
            unsafe {
                call!(acl, aclrtBinaryLoadFromData(data, object.len(), &options, &mut handle))
            }?;
            None
        } else {
            let object = Box::<[u8]>::from(object);
            let (data, length) = (object.as_ptr().cast(), object.len() as u64);
            let descriptor = DevBinary { magic: magic as u32, version: 0, data, length };
            // SAFETY: all pointers are live, and the object is kept until it is unregistered.
            unsafe { call!(acl, rtDevBinaryRegister(&descriptor, &mut handle)) }?;
            Some(Registration { _object: object, names: Mutex::default() })
        };
        Ok(Arc::new(Self { context: context.clone(), handle: Raw(handle), path, registration }))
    }

    /// Finds a function by its symbol, without any `_mix_aic` or `_mix_aiv` ending.
    pub fn kernel(self: &Arc<Self>, symbol: &CStr) -> Result<Kernel> {
        let acl = self.context.enter()?;
        let Some(registration) = &self.registration else {
            let mut handle = ptr::null_mut();
            // SAFETY: all pointers are live for the call.
            unsafe {
                call!(acl, aclrtBinaryGetFunction(self.handle.0, symbol.as_ptr(), &mut handle))
            }?;
            return Ok(Kernel { module: self.clone(), handle: Raw(handle) });
        };
        // The stub and its name must both be unique in the process. The stub is the address of
        // a string that lives as long as the module, and the name is made from that address.
        let symbol = symbol.to_owned();
        let stub = symbol.as_ptr().cast();
        let stub_name = CString::new(format!("npud_{stub:p}")).unwrap_or_default();
        // SAFETY: both strings are kept until the module is unregistered.
        unsafe {
            call!(acl, rtFunctionRegister(self.handle.0, stub, stub_name.as_ptr(), stub, 0))
        }?;
        registration
            .names
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .extend([symbol, stub_name]);
        Ok(Kernel { module: self.clone(), handle: Raw(stub.cast_mut()) })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // Unlike the other objects, a module may be released only in its own context.
        // SAFETY: the handle is released once, by the counterpart of the call that made it.
        let outcome = self.context.enter().and_then(|acl| unsafe {
            match self.registration {
                Some(_) => call!(acl, rtDevBinaryUnRegister(self.handle.0)),
                None => call!(acl, aclrtBinaryUnLoad(self.handle.0)),
            }
        });
        if outcome.is_err() {
            // CANN may still have pointers into the registration.
            std::mem::forget(self.registration.take());
        }
        report_release(outcome);
    }
}

/// A function of a [`Module`], which it keeps loaded.
pub struct Kernel {
    module: Arc<Module>,
    pub(crate) handle: Raw,
}

impl Kernel {
    pub fn path(&self) -> LaunchPath {
        self.module.path
    }
}
