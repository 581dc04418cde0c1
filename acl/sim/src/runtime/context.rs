//! Contexts, and each thread's current context.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use crate::error::{Failure, Result, ensure, failure};
use crate::runtime::device::Chip;
use crate::runtime::handles::Handle;
use crate::runtime::stream::Stream;
use crate::sim::Sim;

thread_local! {
    static CURRENT: Cell<Handle> = const { Cell::new(0) };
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
    pub fn current_context(&self) -> Result<Arc<Context>> {
        let context = self.contexts.find(CURRENT.get());
        context.ok_or_else(|| failure!(RT_CONTEXT_NULL, "this thread has no current context"))
    }

    /// The current context, for a call that fails if the device is lost or has failed.
    pub fn working_context(&self) -> Result<Arc<Context>> {
        let context = self.current_context()?;
        self.devices.check_working(context.chip.id)?;
        Ok(context)
    }

    pub fn set_current_context(&self, handle: Handle) -> Result {
        let context = self.context(handle)?;
        CURRENT.set(handle);
        self.hold_chip((!context.is_primary).then_some(context.chip.id));
        Ok(())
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
        if others > 0 {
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
            default_stream: self.new_stream(chip, handle, &health, false)?,
            health,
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
            self.hold_chip(None);
        }
        users.created_contexts -= 1;
        self.close_if_unused(context.chip.id, &users);
        Ok(())
    }
}
