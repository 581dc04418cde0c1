//! Handles. A handle has the type of a pointer, but is a number that is never used again. So a
//! handle that is closed, of another kind or from before a fork is refused, and is never followed.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use npud_client::{Reason, local_releases_finished};
use tokio::sync::{OwnedRwLockReadGuard, RwLock, SetOnce};

use super::arguments::{Output, null};
use super::error::npud_status::{
    self, NPUD_CANCELLED, NPUD_INVALID_ARGUMENT, NPUD_LOCAL_RUNTIME, NPUD_NOT_FOUND,
    NPUD_UNAVAILABLE,
};
use super::error::{Error, Result, report};
use super::process::Process;

/// No pointer and no small integer has such a value.
const FIRST_HANDLE: usize = 0x4e50 << 48;
/// C expects a pointer to a struct to be aligned.
const HANDLE_STEP: usize = 16;

/// A forked child continues this count, so it can recognize its parent's handles.
static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(FIRST_HANDLE);

pub(crate) trait Object: Send + Sync + Sized + 'static {
    /// The C type's name, without `npud_`.
    const KIND: &str;

    fn release(self) -> impl Future<Output = Result<()>> + Send;
}

pub(crate) struct Table {
    first_of_this_process: usize,
    entries: Mutex<BTreeMap<usize, Entry>>,
}

#[derive(Clone)]
struct Entry {
    kind: &'static str,
    /// This is an `RwLock<Option<T>>`. Each call reads it, and a close writes it.
    object: Arc<dyn Any + Send + Sync>,
    closed: Arc<SetOnce<()>>,
}

type Slot<T> = Arc<RwLock<Option<T>>>;

impl Table {
    pub fn new() -> Self {
        let first_of_this_process = NEXT_HANDLE.load(Ordering::Relaxed);
        Self { first_of_this_process, entries: Mutex::default() }
    }

    fn entries(&self) -> MutexGuard<'_, BTreeMap<usize, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_inherited<T>(&self, handle: *mut T) -> bool {
        (FIRST_HANDLE..self.first_of_this_process).contains(&handle.addr())
    }

    fn find<T: Object>(&self, handle: *mut T) -> Result<(Slot<T>, Arc<SetOnce<()>>)> {
        let kind = T::KIND;
        if handle.is_null() {
            return Err(null(kind));
        }
        if self.is_inherited(handle) {
            let message = format!("the {kind} belongs to the process that forked this one");
            return Err(Error::new(NPUD_LOCAL_RUNTIME, Reason::Forked, message));
        }
        let entry = self.entries().get(&handle.addr()).cloned();
        let Entry { kind: actual, object, closed } = entry.ok_or_else(not_open::<T>)?;
        let slot = object.downcast().map_err(|_| {
            let message = format!("the handle is an npud_{actual}, and not an npud_{kind}");
            Error::new(NPUD_INVALID_ARGUMENT, Reason::UnknownHandle, message)
        })?;
        Ok((slot, closed))
    }
}

fn not_open<T: Object>() -> Error {
    let message = format!("the npud_{} has been closed, or is no handle", T::KIND);
    Error::new(NPUD_INVALID_ARGUMENT, Reason::UnknownHandle, message)
}

impl<T: Object> Output<*mut T> {
    pub fn write_handle(&self, object: T) -> Result<()> {
        let table = &Process::current()?.handles;
        let handle = NEXT_HANDLE.fetch_add(HANDLE_STEP, Ordering::Relaxed);
        let object = Arc::new(RwLock::new(Some(object)));
        table.entries().insert(handle, Entry { kind: T::KIND, object, closed: Arc::default() });
        self.write(ptr::without_provenance_mut(handle));
        Ok(())
    }
}

/// An object that a call is using. A close waits until this has been dropped.
pub(crate) struct InUse<T> {
    object: OwnedRwLockReadGuard<Option<T>, T>,
    closed: Arc<SetOnce<()>>,
}

impl<T> Deref for InUse<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.object
    }
}

impl<T: Object> InUse<T> {
    /// Waits until the handle is being closed.
    pub fn closing(&self) -> impl Future<Output = Error> + Send + use<T> {
        let closed = self.closed.clone();
        async move {
            closed.wait().await;
            let message = format!("another thread closed the {} during the call", T::KIND);
            Error::new(NPUD_CANCELLED, Reason::Closed, message)
        }
    }
}

pub(crate) fn get<T: Object>(handle: *mut T) -> Result<InUse<T>> {
    let (slot, closed) = Process::current()?.handles.find(handle)?;
    let guard = slot.try_read_owned().map_err(|_| not_open::<T>())?;
    let object = OwnedRwLockReadGuard::try_map(guard, Option::as_ref);
    Ok(InUse { object: object.map_err(|_| not_open::<T>())?, closed })
}

/// Runs `work` on the library's threads, until it ends or `closing` does.
pub(crate) fn run_until<R: Send + 'static>(
    closing: impl Future<Output = Error> + Send + 'static,
    work: impl Future<Output = Result<R>> + Send + 'static,
) -> Result<R> {
    let work = Box::pin(work);
    Process::current()?.run(async move {
        tokio::select! {
            biased;
            outcome = work => outcome,
            error = closing => Err(error),
        }
    })
}

/// Runs `work` with the handle's object, until it ends or the handle is closed.
pub(crate) fn call<T: Object, R: Send + 'static, F>(
    handle: *mut T,
    work: impl FnOnce(InUse<T>) -> F,
) -> Result<R>
where
    F: Future<Output = Result<R>> + Send + 'static,
{
    let object = get(handle)?;
    run_until(object.closing(), work(object))
}

pub(crate) fn close<T: Object>(handle: *mut T) -> npud_status {
    report(|| {
        if handle.is_null() {
            return Ok(());
        }
        let process = Process::current()?;
        if process.handles.is_inherited(handle) {
            return Ok(());
        }
        let (slot, closed) = process.handles.find(handle)?;
        process.handles.entries().remove(&handle.addr()).ok_or_else(not_open::<T>)?;
        process.run(async move {
            let _ = closed.set(());
            let object = slot.write().await.take().ok_or_else(not_open::<T>)?;
            let outcome = object.release().await;
            // The program may call `aclFinalize` next. A cancelled attach needs the second round,
            // because its mapping is dropped only when CANN has made it.
            local_releases_finished().await;
            local_releases_finished().await;
            match outcome {
                // The daemon or the lease has ended, and the object has ended with it.
                Err(error) if matches!(error.status, NPUD_UNAVAILABLE | NPUD_NOT_FOUND) => Ok(()),
                outcome => outcome,
            }
        })
    })
}
