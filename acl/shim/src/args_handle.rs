//! The one object per thread in which `aclrtKernelArgs*` assembles arguments.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Handle, JUNK, Placeholder, Result, ensure, failure};

const MAX_PARAMETERS: usize = 128;
const MAX_BYTES: usize = 64 << 10;
/// A parameter's handle is its object's plus a multiple of this.
const STEP: usize = 16;

thread_local! {
    /// This has no destructor, so that it still works in a program's exit handlers.
    static OBJECT: RefCell<ManuallyDrop<Option<ArgsHandle>>> = const { RefCell::new(ManuallyDrop::new(None)) };
    static CLEANER: Cleaner = const { Cleaner };
}

/// Frees the object of a thread that ends.
struct Cleaner;

impl Drop for Cleaner {
    fn drop(&mut self) {
        OBJECT.with_borrow_mut(|object| **object = None);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Parameters,
    PlaceholderData,
    Finalized,
}

pub struct ArgsHandle {
    handle: Handle,
    /// Never cleared or moved. The caller writes placeholder data straight into it.
    buffer: Vec<Cell<u8>>,
    len: usize,
    /// `None` for an ordinary parameter.
    parameters: Vec<Option<Placeholder>>,
    has_sync_slot: bool,
    phase: Phase,
}

fn offset(at: usize) -> u32 {
    at.try_into().unwrap_or(u32::MAX)
}

impl ArgsHandle {
    fn new() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0x12F << 44);
        Self {
            handle: NEXT.fetch_add((1 + MAX_PARAMETERS) * STEP, Ordering::Relaxed),
            buffer: vec![Cell::new(JUNK); MAX_BYTES],
            len: 0,
            parameters: Vec::new(),
            has_sync_slot: false,
            phase: Phase::Parameters,
        }
    }

    /// Resets the thread's object for a function, which may take the sync address first.
    pub fn init(has_sync_slot: bool) -> Handle {
        let _ = CLEANER.try_with(|_| ());
        OBJECT.with_borrow_mut(|object| {
            let object = object.get_or_insert_with(Self::new);
            object.has_sync_slot = has_sync_slot;
            object.len = if object.has_sync_slot { 8 } else { 0 };
            object.parameters.clear();
            object.phase = Phase::Parameters;
            object.handle
        })
    }

    pub fn with<T>(handle: Handle, body: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        OBJECT.with_borrow_mut(|object| match &mut **object {
            Some(object) if object.handle == handle => body(object),
            _ => {
                Err(failure!(RT_INVALID_HANDLE, "{handle:#x} is not this thread's argument handle"))
            }
        })
    }

    /// Reserves `len` bytes at the next multiple of 8, and returns their offset.
    fn take(&mut self, len: usize) -> Result<usize> {
        let at = self.len.next_multiple_of(8);
        ensure!(len <= MAX_BYTES - at, RT_PARAM_INVALID, "the arguments exceed {MAX_BYTES} bytes");
        self.len = at + len;
        Ok(at)
    }

    fn store(&self, at: usize, bytes: &[u8]) {
        self.buffer[at..].iter().zip(bytes).for_each(|(cell, &byte)| cell.set(byte));
    }

    fn take_parameter(&mut self, len: usize) -> Result<usize> {
        let open = self.phase == Phase::Parameters;
        ensure!(
            open,
            RT_FEATURE_NOT_SUPPORT,
            "no parameter can follow a placeholder's buffer or finalizing"
        );
        let fits = self.parameters.len() < MAX_PARAMETERS;
        ensure!(fits, RT_PARAM_INVALID, "more than {MAX_PARAMETERS} parameters");
        self.take(len)
    }

    fn push(&mut self, parameter: Option<Placeholder>) -> Handle {
        self.parameters.push(parameter);
        self.handle + self.parameters.len() * STEP
    }

    pub fn append(&mut self, value: &[u8]) -> Result<Handle> {
        let at = self.take_parameter(value.len())?;
        self.store(at, value);
        Ok(self.push(None))
    }

    pub fn append_placeholder(&mut self) -> Result<Handle> {
        let address_at = offset(self.take_parameter(8)?);
        Ok(self.push(Some(Placeholder { address_at, data_at: 0 })))
    }

    /// The runtime appends the overflow address to the parameters of every kernel.
    fn end_parameters(&mut self, overflow_address: usize) -> Result {
        if self.phase == Phase::Parameters {
            let at = self.take(8)?;
            self.store(at, &overflow_address.to_le_bytes());
            self.phase = Phase::PlaceholderData;
        }
        Ok(())
    }

    pub fn placeholder_buffer(
        &mut self,
        parameter: Handle,
        len: usize,
        overflow_address: impl FnOnce() -> Result<usize>,
    ) -> Result<*mut u8> {
        let index = (0..self.parameters.len()).find(|i| self.handle + (i + 1) * STEP == parameter);
        let index = index
            .ok_or_else(|| failure!(RT_INVALID_HANDLE, "{parameter:#x} is not a parameter"))?;
        let placeholder = self.parameters[index]
            .ok_or_else(|| failure!(RT_PARAM_INVALID, "the parameter is not a placeholder"))?;
        let open = self.phase != Phase::Finalized;
        ensure!(open, RT_FEATURE_NOT_SUPPORT, "the arguments are finalized");
        self.end_parameters(overflow_address()?)?;
        let at = self.take(len)?;
        self.parameters[index] = Some(Placeholder { data_at: offset(at), ..placeholder });
        Ok(self.buffer[at..].as_ptr().cast_mut().cast())
    }

    pub fn finalize(
        &mut self,
        overflow_address: usize,
        sync_address: impl FnOnce() -> Result<usize>,
    ) -> Result {
        self.end_parameters(overflow_address)?;
        if self.has_sync_slot {
            self.store(0, &sync_address()?.to_le_bytes());
        }
        self.phase = Phase::Finalized;
        Ok(())
    }

    pub fn arguments(&self) -> Result<(Vec<u8>, Vec<Placeholder>)> {
        let finalized = self.phase == Phase::Finalized;
        ensure!(finalized, RT_PARAM_INVALID, "the arguments are not finalized");
        let bytes: Vec<u8> = self.buffer[..self.len].iter().map(Cell::get).collect();
        let placeholders: Vec<_> = self.parameters.iter().flatten().copied().collect();
        Ok((bytes, placeholders))
    }
}
