//! Making a resident set.

use std::collections::{BTreeMap, HashSet};
use std::ffi::{c_char, c_void};
use std::sync::Arc;

use ::npud_client::{Buffer, Device, DraftOptions, DraftSet, Mapping, Reason, SetLayout, Tensor};
use futures_util::future::try_join_all;
use tokio::sync::Mutex;

use super::tensor::{Entry, npud_new_tensor, npud_tensor, read_new_tensor};
use crate::boundary::arguments::{Output, check_flags, check_range, item, optional_text, text};
use crate::boundary::error::npud_status::{NPUD_ALREADY_EXISTS, NPUD_FAILED_PRECONDITION};
use crate::boundary::error::{Error, Result, npud_status, report};
use crate::boundary::handles::{self, Object, call};
use crate::boundary::structs::{Growing, StructOutput, read_options};
use crate::boundary::time;
use crate::client::{Session, npud_client};
use crate::memory::transfer::CallersMemory;
use crate::names::{npud_grant, npud_name, read_grants, read_name};

/// For `npud_draft_begin`: the commit may take the name from a committed set.
pub const NPUD_REPLACE: u64 = 32;

/// A set that is being made. No other client can see it before its commit.
pub struct npud_draft {
    session: Session,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// It is `None` after the commit, and after the daemon has refused a part of the draft.
    draft: Option<DraftSet>,
    is_committed: bool,
    names: HashSet<String>,
    /// The tensors that have memory. Those in `unplaced` are numbered after them.
    placed: Vec<Entry>,
    unplaced: Vec<Tensor>,
    buffers: Vec<Buffer>,
    mappings: Vec<Mapping>,
    metadata: BTreeMap<String, String>,
}

fn wrong_state(reason: Reason, message: impl AsRef<str>) -> Error {
    Error::new(NPUD_FAILED_PRECONDITION, reason, message)
}

impl State {
    fn ended(&self) -> Error {
        if self.is_committed {
            return wrong_state(Reason::Committed, "the draft has been committed");
        }
        wrong_state(Reason::Closed, "the draft was discarded when an earlier call failed")
    }

    fn check_open(&self) -> Result<()> {
        self.draft.as_ref().map(drop).ok_or_else(|| self.ended())
    }

    fn take_draft(&mut self) -> Result<DraftSet> {
        self.draft.take().ok_or_else(|| self.ended())
    }

    fn check_placed(&self, index: usize) -> Result<()> {
        let Some(tensor) =
            index.checked_sub(self.placed.len()).and_then(|it| self.unplaced.get(it))
        else {
            return Ok(());
        };
        let message = format!("tensor {:?} has no memory; call `npud_draft_allocate`", tensor.name);
        Err(wrong_state(Reason::EmptySet, message))
    }

    fn entry(&self, index: usize) -> Result<&Entry> {
        self.check_placed(index)?;
        item(&self.placed, index, "tensor")
    }

    async fn allocate(&mut self, device: Device) -> Result<()> {
        self.check_open()?;
        if self.unplaced.is_empty() {
            return Err(wrong_state(Reason::EmptySet, "no added tensor is waiting for memory"));
        }
        let sizes = self.unplaced.iter().map(|tensor| tensor.size_bytes);
        let layout = SetLayout::pack(sizes, SetLayout::BUFFER_BYTES);
        let mut buffers = Vec::new();
        for &size in &layout.buffer_sizes {
            buffers.push(device.allocate_shareable(size).await?);
        }

        // The daemon cannot undo the next steps, so an error drops the whole draft.
        let (mut draft, mut indexes) = (self.take_draft()?, Vec::new());
        for buffer in &buffers {
            indexes.push(draft.add_buffer(buffer).await?);
        }
        let mut tensors = self.unplaced.clone();
        for (tensor, (buffer, offset)) in tensors.iter_mut().zip(layout.places) {
            (tensor.buffer_index, tensor.offset_bytes) = (indexes[buffer as usize], offset);
        }
        draft.add_tensors(tensors.clone()).await?;
        self.draft = Some(draft);
        self.unplaced.clear();
        self.buffers.extend(buffers);
        self.placed.extend(tensors.into_iter().map(Entry::new));
        Ok(())
    }

    async fn release(self) -> ::npud_client::Result<()> {
        try_join_all(self.mappings.into_iter().map(Mapping::detach)).await?;
        if let Some(draft) = self.draft {
            draft.discard().await?;
        }
        // A committed set owns its buffers, so this then frees nothing.
        try_join_all(self.buffers.into_iter().map(Buffer::free)).await.map(drop)
    }
}

impl Object for npud_draft {
    const KIND: &str = "draft";

    async fn release(self) -> Result<()> {
        let state = std::mem::take(&mut *self.state.lock().await);
        self.session.leave(state.release().await).await
    }
}

#[repr(C)]
pub struct npud_draft_options {
    pub struct_size: usize,
    /// Any text that says what the set is made from, or NULL.
    pub fingerprint: *const c_char,
    /// How long to wait while another creator's draft has the name.
    pub wait_ms: i64,
    /// 0 or `NPUD_REPLACE`.
    pub flags: u64,
}

// SAFETY: each field is an integer or a pointer of 8 bytes.
unsafe impl Growing for npud_draft_options {
    const FIRST_SIZE: usize = 32;
}

/// Reserves a name for a new set. `options` may be NULL.
///
/// With `NPUD_REPLACE`, this succeeds and gives a NULL draft if the committed set is intact and has
/// this fingerprint. So all replicas can run the same code, and only one of them loads the data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_draft_begin(
    client: *mut npud_client,
    name: *const npud_name,
    options: *const npud_draft_options,
    draft: *mut *mut npud_draft,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let (output, name, options) = unsafe {
            (Output::for_handle(draft, "draft")?, read_name(name)?, read_options(options)?)
        };
        // SAFETY: the header's rules for pointers.
        let fingerprint = unsafe { optional_text(options.fingerprint, "options->fingerprint") }?;
        check_flags(options.flags, NPUD_REPLACE, "options->flags")?;
        let options = DraftOptions {
            fingerprint: fingerprint.unwrap_or_default(),
            replace: options.flags != 0,
            wait: time::wait(options.wait_ms)?,
        };
        let draft = call(client, async |client| {
            Ok(client.session.begin_set(name, options).await?.map(|draft| npud_draft {
                session: client.session.clone(),
                state: Arc::new(Mutex::new(State { draft: Some(draft), ..State::default() })),
            }))
        })?;
        draft.map_or(Ok(()), |draft| output.write_handle(draft))
    })
}

/// Adds a tensor, which has no memory yet. Tensors are numbered from 0, in the order of these
/// calls. `index` gets that number, and may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_draft_add_tensor(
    draft: *mut npud_draft,
    tensor: *const npud_new_tensor,
    index: *mut usize,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let (output, tensor) =
            unsafe { (Output::optional(index, "index")?, read_new_tensor(tensor)?) };
        output.write(call(draft, async |draft| {
            let mut state = draft.state.lock().await;
            state.check_open()?;
            if !state.names.insert(tensor.name.clone()) {
                let message = format!("the draft already has a tensor {:?}", tensor.name);
                return Err(Error::new(NPUD_ALREADY_EXISTS, Reason::NameTaken, message));
            }
            state.unplaced.push(tensor);
            Ok(state.names.len() - 1)
        })?);
        Ok(())
    })
}

/// Gives zeroed memory on `device` to the tensors that have none yet. For a set on several chips,
/// add each chip's tensors and then call this.
///
/// If there is not enough memory, the call can be repeated. If the daemon refuses a tensor, the
/// draft is discarded.
#[unsafe(no_mangle)]
pub extern "C" fn npud_draft_allocate(draft: *mut npud_draft, device: i32) -> npud_status {
    report(|| {
        call(draft, async move |draft| {
            let device = draft.session.device(device).await?;
            draft.state.lock().await.allocate(device).await
        })
    })
}

/// Copies host memory into a tensor, from the tensor's byte `offset` on. Several threads may write
/// at the same time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_draft_write(
    draft: *mut npud_draft,
    index: usize,
    offset: u64,
    data: *const c_void,
    size: usize,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers. `call` returns only when the copy has stopped.
        let data = unsafe { CallersMemory::new(data, size) }?;
        call(draft, async move |draft| {
            let state = draft.state.lock().await;
            state.check_open()?;
            let Tensor { buffer_index, offset_bytes, size_bytes, .. } = state.entry(index)?.tensor;
            check_range(offset, data.size, size_bytes, "tensor")?;
            let buffer = state.buffers[buffer_index as usize].clone();
            drop(state);
            data.write_to(&buffer, offset_bytes + offset).await
        })
    })
}

/// Maps the tensors that have memory into this process, so that the program's own CANN calls can
/// fill them. They stay mapped until the draft is closed.
#[unsafe(no_mangle)]
pub extern "C" fn npud_draft_attach(draft: *mut npud_draft) -> npud_status {
    report(|| {
        call(draft, async |draft| {
            let mut state = draft.state.lock().await;
            state.check_open()?;
            let unmapped = &state.buffers[state.mappings.len()..];
            let mappings = try_join_all(unmapped.iter().map(Buffer::attach)).await?;
            state.mappings.extend(mappings);
            Ok(())
        })
    })
}

/// Describes a tensor that has memory. It has an address after `npud_draft_attach`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_draft_get_tensor(
    draft: *mut npud_draft,
    index: usize,
    tensor: *mut npud_tensor,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let output = unsafe { StructOutput::new(tensor, "tensor") }?;
        let state = call(draft, async |draft| Ok(draft.state.clone().lock_owned().await))?;
        output.write(state.entry(index)?.describe(&state.buffers, &state.mappings));
        Ok(())
    })
}

/// Sets an entry of the metadata that the commit stores.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_draft_put_metadata(
    draft: *mut npud_draft,
    key: *const c_char,
    value: *const c_char,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let (key, value) = unsafe { (text(key, "key")?, text(value, "value")?) };
        call(draft, async |draft| {
            let mut state = draft.state.lock().await;
            state.check_open().map(|()| _ = state.metadata.insert(key, value))
        })
    })
}

/// Makes the whole set visible at once. Finish all writes first, also those on the program's own
/// streams, because the daemon now hashes each tensor. If the daemon refuses, the draft is
/// discarded. `grants` may be NULL if `grant_count` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_draft_commit(
    draft: *mut npud_draft,
    grants: *const npud_grant,
    grant_count: usize,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let grants = unsafe { read_grants(grants, grant_count) }?;
        call(draft, async |draft| {
            let mut state = draft.state.lock().await;
            state.check_open()?;
            state.check_placed(state.placed.len())?;
            let metadata = std::mem::take(&mut state.metadata);
            state.take_draft()?.commit(metadata, grants).await?;
            state.is_committed = true;
            Ok(())
        })
    })
}

/// Closes the handle, and unmaps what `npud_draft_attach` has mapped. A draft that was not
/// committed is discarded, which frees its name and its memory.
#[unsafe(no_mangle)]
pub extern "C" fn npud_draft_close(draft: *mut npud_draft) -> npud_status {
    handles::close(draft)
}
