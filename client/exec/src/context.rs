//! Contexts, each thread's current context, and when a chip opens and closes.
//!
//! The daemon has no contexts for its clients. Here a context is a default stream, the streams that
//! were created in it, and their common health.

use std::cell::Cell;
use std::sync::{Arc, LazyLock};

use npud_shim::{Handle, Handles, Result, Startup, code, ensure, failure};
use parking_lot::Mutex;

use crate::chip::Chip;
use crate::session::Session;
use crate::stream::{self, Health, Stream};
use crate::{event, kernel, memory, signal};

static CONTEXTS: LazyLock<Handles<Context>> = LazyLock::new(|| Handles::new("context"));
pub static STARTUP: LazyLock<Mutex<Startup>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy)]
enum Current {
    None,
    /// The default context of a device, even if another thread resets the device and sets it again.
    DefaultOf(i32, Handle),
    Chosen(Handle),
}

thread_local! {
    static CURRENT: Cell<Current> = const { Cell::new(Current::None) };
}

pub struct Context {
    pub handle: Handle,
    pub chip: &'static Chip,
    pub health: Arc<Health>,
    pub default_stream: Handle,
    /// `aclrtSetDevice` has made it, and not the program.
    is_default: bool,
}

/// What keeps a chip open.
#[derive(Default)]
pub struct Users {
    sets: usize,
    default_context: Handle,
    created_contexts: usize,
}

impl Users {
    pub fn is_open(&self) -> bool {
        self.sets + self.created_contexts > 0
    }
}

/// The current context, without setting the default device.
pub fn existing() -> Result<Arc<Context>> {
    let found = match CURRENT.get() {
        Current::None => None,
        Current::Chosen(handle) => CONTEXTS.find(handle),
        Current::DefaultOf(id, handle) => CONTEXTS
            .find(handle)
            .or_else(|| CONTEXTS.all_where(|it| it.is_default && it.chip.id == id).pop()),
    };
    found.ok_or_else(|| failure!(RT_CONTEXT_NULL, "this thread has no current context"))
}

/// A thread that has no context sets the default device, if `aclInit` has named one.
pub fn current() -> Result<Arc<Context>> {
    if matches!(CURRENT.get(), Current::None) {
        let default_device = STARTUP.lock().default_device;
        default_device.map_or(Ok(()), set_device)?;
    }
    existing()
}

/// The chip for a question that any chip can answer.
pub fn any_chip() -> Result<&'static Chip> {
    existing().map_or_else(|_| Session::chip(0), |context| Ok(context.chip))
}

fn find(handle: Handle) -> Result<Arc<Context>> {
    CONTEXTS.get(handle).map_err(|unknown| match CONTEXTS.was_issued(handle) {
        true => unknown.with_code(code::RT_CONTEXT_NULL),
        false => unknown.with_code(code::RT_PARAM_INVALID),
    })
}

pub fn set_current(handle: Handle) -> Result {
    find(handle).map_err(|unknown| unknown.with_code(code::RT_PARAM_INVALID))?;
    CURRENT.set(Current::Chosen(handle));
    Ok(())
}

/// The default stream holds the chip open in the daemon.
fn add(chip: &'static Chip, users: &Users, is_default: bool) -> Result<Handle> {
    let (handle, health) = (CONTEXTS.reserve(), Arc::default());
    let default_stream = Stream::create_default(chip, handle, &health)?;
    if !users.is_open() {
        chip.note_opened().inspect_err(|_| stream::remove_where(|it| it.context == handle))?;
    }
    CONTEXTS.insert(handle, Arc::new(Context { handle, chip, health, default_stream, is_default }));
    Ok(handle)
}

/// Drops the work of the context's streams.
fn remove(context: &Context) {
    CONTEXTS.remove_where(|other| other.handle == context.handle);
    stream::remove_where(|stream| stream.context == context.handle);
    context.health.forget();
}

fn close_if_unused(chip: &Chip, users: &Users) {
    if !users.is_open() {
        CONTEXTS.all_where(|context| context.chip.id == chip.id).iter().for_each(|it| remove(it));
        event::close_chip(chip);
        signal::close_chip(chip);
        kernel::module::close_chip(chip);
        memory::device::close_chip(chip);
        memory::host::close_chip(chip);
        chip.note_closed();
    }
}

pub fn create(id: i32) -> Result<Handle> {
    let chip = Session::chip(id)?;
    let mut users = chip.users.lock();
    let handle = add(chip, &users, false)?;
    users.created_contexts += 1;
    CURRENT.set(Current::Chosen(handle));
    Ok(handle)
}

/// Waits for the context's streams, and destroys them too. Its memory and events stay.
pub fn destroy(handle: Handle) -> Result {
    let context = find(handle)?;
    ensure!(!context.is_default, RT_CONTEXT_NULL, "the default context is not yours");
    stream::all_where(|stream| stream.context == handle).iter().for_each(|it| it.queue.finish());
    let mut users = context.chip.users.lock();
    // Another thread may have removed the context during the wait.
    find(handle)?;
    remove(&context);
    if matches!(CURRENT.get(), Current::Chosen(current) if current == handle) {
        CURRENT.set(Current::None);
    }
    users.created_contexts -= 1;
    close_if_unused(context.chip, &users);
    Ok(())
}

pub fn set_device(id: i32) -> Result {
    let chip = Session::chip(id)?;
    let mut users = chip.users.lock();
    if users.sets == 0 {
        users.default_context = add(chip, &users, true)?;
    }
    users.sets += 1;
    CURRENT.set(Current::DefaultOf(id, users.default_context));
    Ok(())
}

/// The last plain reset destroys every context of the device. A reset by force destroys only the
/// default context, however often the device was set.
pub fn reset_device(id: i32, by_force: bool) -> Result {
    let chip = Session::chip(id)?;
    let mut users = chip.users.lock();
    ensure!(users.sets > 0, RT_CONTEXT_RELEASE_ERROR, "device {id} is not set");
    users.sets = if by_force { 0 } else { users.sets - 1 };
    if users.sets > 0 {
        return Ok(());
    }
    match CURRENT.get() {
        Current::DefaultOf(set, _) if set == id => CURRENT.set(Current::None),
        Current::Chosen(handle) if handle == users.default_context => CURRENT.set(Current::None),
        _ => {}
    }
    CONTEXTS.find(users.default_context).inspect(|context| remove(context));
    if !by_force {
        users.created_contexts = 0;
    }
    close_if_unused(chip, &users);
    Ok(())
}
