//! Contexts, and each thread's current context.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use npud_shim::{Failure, Handle, Result, code, ensure, failure};
use parking_lot::Mutex;

use crate::Cann;
use crate::runtime::device::Chip;
use crate::runtime::options::SystemParameters;
use crate::runtime::stream::{Stream, StreamConfig};
use crate::sim::Sim;

thread_local! {
    static CURRENT: Cell<Handle> = const { Cell::new(0) };
    /// The chip that this thread set. The thread follows that chip's default context over a reset.
    static SET_CHIP: Cell<Option<u32>> = const { Cell::new(None) };
    /// The chip of this thread's current context, if the program created it. The chip stays open.
    static HELD_CHIP: Cell<Option<u32>> = const { Cell::new(None) };
}

pub(crate) struct Context {
    pub handle: Handle,
    pub chip: Arc<Chip>,
    /// Made by `aclrtSetDevice` rather than by the program.
    pub is_primary: bool,
    pub health: Arc<Health>,
    pub default_stream: Arc<Stream>,
    pub parameters: Mutex<SystemParameters>,
}

/// The status that a context shares with its streams and events.
#[derive(Default)]
pub(crate) struct Health {
    stops_on_failure: AtomicBool,
    poison: OnceLock<Failure>,
    destroyed: AtomicBool,
}

impl Health {
    pub fn stop_on_failure(&self) {
        self.stops_on_failure.store(true, SeqCst);
    }

    pub fn note_fault(&self, fault: &Failure) {
        if self.stops_on_failure.load(SeqCst) {
            self.poison.get_or_init(|| fault.clone());
        }
    }

    pub fn check(&self) -> Result {
        match self.poison.get() {
            Some(fault) if !self.destroyed.load(SeqCst) => Err(fault.clone()),
            _ => Ok(()),
        }
    }
}

impl Sim {
    /// The current context, without opening the default device.
    pub fn existing_context(&self) -> Result<Arc<Context>> {
        let reopened = || self.primary_context(SET_CHIP.get()?);
        let context = self.contexts.find(CURRENT.get()).or_else(reopened);
        context.ok_or_else(|| failure!(RT_CONTEXT_NULL, "this thread has no current context"))
    }

    pub fn primary_context(&self, chip: u32) -> Option<Arc<Context>> {
        self.contexts.all_where(|context| context.is_primary && context.chip.id == chip).pop()
    }

    /// A thread that has no context sets the default device, if there is one.
    pub fn current_context(&self) -> Result<Arc<Context>> {
        if CURRENT.get() == 0 {
            let default_device = self.startup.lock().default_device;
            if let (Some(id), Ok(sim)) = (default_device, Self::get()) {
                sim.set_device(id)?;
            }
        }
        self.existing_context()
    }

    /// The visible id of the current context's device, or else of the default device.
    pub fn current_device(&self) -> Result<i32> {
        let current = self.existing_context().map(|it| self.devices.visible_id(it.chip.id));
        current.or_else(|failure| self.startup.lock().default_device.ok_or(failure))
    }

    /// The current context, for a call that fails if the device is lost or has failed.
    pub fn working_context(&self) -> Result<Arc<Context>> {
        let context = self.current_context()?;
        self.devices.check_working(context.chip.id)?;
        Ok(context)
    }

    pub fn set_current_context(&self, handle: Handle) -> Result {
        let context = match (self.context(handle), self.machine.cann) {
            (Ok(context), _) => Some(context),
            (Err(failure), Cann::V8_1) => return Err(failure),
            // This release does not check the context. The thread's later calls fail.
            (Err(_), Cann::V8_5) => None,
            (Err(failure), Cann::V9_1) => return Err(failure.with_code(code::RT_PARAM_INVALID)),
        };
        CURRENT.set(handle);
        SET_CHIP.set(None);
        self.hold_chip(context.filter(|it| !it.is_primary).map(|it| it.chip.id));
        Ok(())
    }

    pub fn enter_primary_context(&self, chip: u32, handle: Handle) {
        CURRENT.set(handle);
        SET_CHIP.set(Some(chip));
        self.hold_chip(None);
    }

    /// The thread that resets a device no longer has that device's default context.
    pub fn leave_primary_context(&self, chip: u32, handle: Handle) {
        if SET_CHIP.get() == Some(chip) || CURRENT.get() == handle {
            CURRENT.set(0);
            SET_CHIP.set(None);
        }
    }

    fn hold_chip(&self, chip: Option<u32>) {
        let before = HELD_CHIP.replace(chip);
        if before != chip {
            before.map(|chip| self.devices.holders(chip).fetch_sub(1, SeqCst));
            chip.map(|chip| self.devices.holders(chip).fetch_add(1, SeqCst));
        }
    }

    /// CANN would keep the chip open until those threads switch to another context.
    pub fn report_held_contexts(&self, chip: u32) {
        let own = usize::from(HELD_CHIP.get() == Some(chip));
        let others = self.devices.holders(chip).load(SeqCst) - own;
        if others > 0 && !self.startup.lock().leaves_cleanup_to_runtime {
            let detail =
                format!("{others} threads still have a context of device {chip} as current");
            self.violation("context-held", detail);
        }
    }

    fn context(&self, handle: Handle) -> Result<Arc<Context>> {
        self.contexts.find(handle).ok_or_else(|| {
            if self.contexts.was_issued(handle) {
                failure!(RT_CONTEXT_NULL, "context {handle:#x} has been destroyed")
            } else {
                failure!(RT_PARAM_INVALID, "{handle:#x} is not a context")
            }
        })
    }

    pub fn new_context(&self, chip: &Arc<Chip>, is_primary: bool) -> Result<Handle> {
        let handle = self.contexts.reserve();
        let health = Arc::default();
        let context = Context {
            handle,
            chip: chip.clone(),
            is_primary,
            default_stream: self.new_stream(chip, handle, &health, StreamConfig::default())?,
            health,
            parameters: Mutex::default(),
        };
        self.contexts.insert(handle, Arc::new(context));
        Ok(handle)
    }

    pub fn create_context(&'static self, visible_id: i32) -> Result<Handle> {
        let id = self.devices.physical_id(visible_id)?;
        let mut users = self.devices.users(id).lock();
        let context = self.new_context(&self.open(id)?, false);
        let handle = context.inspect_err(|_| self.close_if_unused(id, &users))?;
        users.created_contexts += 1;
        CURRENT.set(handle);
        SET_CHIP.set(None);
        self.hold_chip(Some(id));
        Ok(handle)
    }

    /// Also destroys the context's streams, and drops their work. Its memory and events stay.
    pub fn destroy_primary_context(&self, handle: Handle) -> Result {
        let context = self.context(handle)?;
        self.contexts.remove(handle)?;
        let streams = self.streams.remove_where(|s| s.context == handle);
        for stream in streams.iter().chain([&context.default_stream]) {
            self.retire_stream(stream);
        }
        context.health.destroyed.store(true, SeqCst);
        Ok(())
    }

    /// Also destroys the context's streams, once their work is done. Its memory and events stay.
    pub fn destroy_context(&self, handle: Handle) -> Result {
        let context = self.context(handle)?;
        let created = !context.is_primary;
        ensure!(created, RT_CONTEXT_NULL, "the default context is not yours");
        let streams = self.streams.remove_where(|s| s.context == handle);
        for stream in streams.iter().chain([&context.default_stream]) {
            stream.chip.engine.drain(&stream.queue);
        }
        let mut users = self.devices.users(context.chip.id).lock();
        // A reset or another destroy may have removed the context during the wait.
        self.context(handle)?;
        self.contexts.remove(handle)?;
        for stream in streams.iter().chain([&context.default_stream]) {
            self.retire_stream(stream);
        }
        context.health.destroyed.store(true, SeqCst);
        if CURRENT.get() == handle {
            CURRENT.set(0);
            self.hold_chip(None);
        }
        users.created_contexts -= 1;
        self.close_if_unused(context.chip.id, &users);
        Ok(())
    }
}
