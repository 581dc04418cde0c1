//! A launch, independent of its launch path.

use std::ops::Range;
use std::sync::Arc;

use npud_shim::{Failure, Handle, MAX_BLOCKS, Placeholder, Result, ensure};

use super::running::Running;
use super::{Attribute, Function, Twin};
use crate::engine::{Step, Work};
use crate::memory::Reserved;
use crate::sim::Sim;

#[derive(Clone)]
pub(crate) enum Arguments {
    Copied(Arc<[u8]>),
    /// The caller's memory, which is read when the kernel runs.
    Device(Range<usize>),
}

/// Assumes that a kernel uses every address among its aligned argument words.
fn names(args: &[u8], memory: &Range<usize>) -> bool {
    args.as_chunks().0.iter().any(|&word| memory.contains(&usize::from_le_bytes(word)))
}

impl Arguments {
    pub fn uses(&self, memory: &Range<usize>) -> bool {
        match self {
            Self::Copied(args) => names(args, memory),
            Self::Device(block) => block.start < memory.end && memory.start < block.end,
        }
    }

    fn is_empty(&self) -> bool {
        match self {
            Self::Copied(args) => args.is_empty(),
            Self::Device(block) => block.is_empty(),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Launch {
    pub function: Arc<Function>,
    pub blocks: u32,
    pub args: Arguments,
    pub attributes: Option<Arc<[Attribute]>>,
}

impl Launch {
    pub fn run(&self, sim: &Sim, chip: u32, position: usize) -> Result<Step> {
        self.run_twin(sim, chip, position).map_err(|Failure { code, message }| {
            Failure::new(code, format_args!("kernel {}: {message}", self.function.name))
        })
    }

    fn run_twin(&self, sim: &Sim, chip: u32, position: usize) -> Result<Step> {
        let attributes = self.attributes.as_deref().unwrap_or_default();
        let mut running =
            Running { sim, chip, blocks: self.blocks, args: &[], attributes, position };
        let fetched;
        running.args = match &self.args {
            Arguments::Copied(args) => args,
            Arguments::Device(block) => {
                fetched = running.memory(block.start, block.len())?.to_vec();
                &fetched
            }
        };
        match self.function.twin()? {
            Twin::BuiltIn(twin) => twin(&running),
            Twin::User(twin) => twin.run(&self.function.name, &running).map(|()| Step::Done),
        }
    }
}

impl Sim {
    pub fn launch(&self, launch: Launch, stream: Handle) -> Result {
        let Launch { function, blocks, args, .. } = &launch;
        ensure!(*blocks > 0, RT_PARAM_INVALID, "a launch needs a block");
        ensure!(!args.is_empty(), RT_PARAM_INVALID, "a launch needs arguments");
        let stream = self.own_stream(stream)?;
        ensure!(
            function.module.chip.is_none_or(|id| id == stream.chip.id),
            RT_PARAM_INVALID,
            "the kernel was loaded on another device"
        );
        function.twin()?;
        if *blocks > MAX_BLOCKS {
            let detail = format_args!("{blocks} blocks do not fit the task's 16 bits");
            self.violation("block-count", detail);
        }
        self.submit(&stream, Work::Launch(launch))
    }

    /// The `rt` paths, which check the block count.
    pub fn launch_stub(&self, stub: usize, blocks: u32, args: &[u8], stream: Handle) -> Result {
        let fits = blocks <= MAX_BLOCKS;
        ensure!(fits, RT_PARAM_INVALID, "{blocks} blocks exceed {MAX_BLOCKS}");
        let (function, args) = (self.kernels.stub(stub)?, Arguments::Copied(args.into()));
        self.launch(Launch { function, blocks, args, attributes: None }, stream)
    }

    /// Copies arguments, and sets each placeholder to the device address of its data.
    pub fn copy_arguments(&self, args: &[u8], placeholders: &[Placeholder]) -> Result<Arguments> {
        if placeholders.is_empty() {
            return Ok(Arguments::Copied(args.into()));
        }
        let base = Reserved::Arguments.on(self.current_context()?.chip.id);
        let (mut args, len) = (args.to_vec(), args.len());
        for placeholder in placeholders {
            let (at, data) = placeholder.offsets_within(len)?;
            let room = (len - at).min(8);
            if room < 8 {
                let detail = format_args!("an address at offset {at} does not fit in {len} bytes");
                self.violation("placeholder-overrun", detail);
            }
            args[at..at + room].copy_from_slice(&(base + data).to_le_bytes()[..room]);
        }
        Ok(Arguments::Copied(args.into()))
    }

    /// Whether a queued launch has an address in the range among its device-side arguments.
    pub fn device_arguments_name(&self, memory: &Range<usize>) -> bool {
        let blocks = self.devices.open_chips().flat_map(|chip| chip.engine.device_arguments());
        let mut regions = blocks.filter_map(|block| self.locate(block.start, block.len()).ok());
        regions.any(|region| names(&region.to_vec(), memory))
    }

    /// The chip's FFTS address.
    pub fn sync_address(&self, chip: u32) -> Result<usize> {
        let soc = self.machine.soc;
        ensure!(soc.has_ffts(), RT_FEATURE_NOT_SUPPORT, "a {} has no sync address", soc.label());
        Ok(Reserved::Sync.on(chip))
    }
}
