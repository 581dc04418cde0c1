//! A launch, whichever of CANN's six paths the program has used.

use bytes::{Buf, Bytes};
use npud_client::{Argument, Launch, LaunchAttributes};
use npud_shim::{Attribute, Handle, MAX_BLOCKS, Placeholder, Result, attribute, code, ensure};

use super::module::Function;
use crate::memory::copy::Span;
use crate::stream::{self, Step};

const POINTER_BYTES: usize = 8;

pub enum Arguments<'a> {
    /// These are copied during the call.
    OnHost(&'a [u8], &'a [Placeholder]),
    /// An address and a size. These are read when the kernel's turn comes.
    OnDevice(usize, usize),
}

/// Everything of a launch but its arguments.
pub struct Call {
    function: npud_client::Function,
    blocks: u32,
    attributes: Option<LaunchAttributes>,
    /// This is present if the kernel takes the address first.
    sync_address: Option<usize>,
}

fn convert(attributes: &[Attribute]) -> Result<Option<LaunchAttributes>> {
    use attribute::*;
    if attributes.is_empty() {
        return Ok(None);
    }
    npud_shim::check_attributes(attributes, ENABLE_PROFILING)?;
    let word = |id| find(attributes, id).map(|entry| entry[1]);
    let byte = |id| word(id).map(|value| value & 0xFF);
    let flag = |id| byte(id).map(|value| value != 0);
    Ok(Some(LaunchAttributes {
        schedule_mode: byte(SCHEM_MODE),
        dynamic_ubuf_bytes: word(DYN_UBUF_SIZE),
        engine_type: word(ENGINE_TYPE),
        block_dim_offset: word(BLOCKDIM_OFFSET),
        block_task_prefetch: flag(BLOCK_TASK_PREFETCH),
        data_dump: flag(DATA_DUMP),
        timeout_seconds: word(TIMEOUT).map(|value| value & 0xFFFF),
        timeout_microseconds: find(attributes, TIMEOUT_US)
            .map(|entry| u64::from(entry[2]) << 32 | u64::from(entry[1])),
        profiling: flag(ENABLE_PROFILING),
    }))
}

/// The offsets of each placeholder's address and data, sorted by the first.
fn checked_offsets(len: usize, placeholders: &[Placeholder]) -> Result<Vec<(usize, usize)>> {
    let mut offsets =
        placeholders.iter().map(|it| it.offsets_within(len)).collect::<Result<Vec<_>>>()?;
    offsets.sort_unstable();
    Ok(offsets)
}

impl Call {
    /// The daemon fills in the placeholders. It puts their data behind the other arguments, in order.
    pub fn with(self, block: &[u8], offsets: &[(usize, usize)]) -> Result<Launch> {
        let starts = || offsets.iter().map(|&(_, data)| data);
        let end = starts().min().unwrap_or(block.len());
        let mut block = Bytes::copy_from_slice(block);
        let (mut launch, mut done) = (Launch::new(&self.function, self.blocks), 0);
        // One of the daemon's launch paths inserts this address itself, and so must know of it.
        if self.sync_address.is_some_and(|address| block.starts_with(&address.to_le_bytes())) {
            (launch, done) = (launch.arg(Argument::sync_address()), POINTER_BYTES);
        }
        for &(at, data) in offsets {
            ensure!(
                at >= done && at.is_multiple_of(POINTER_BYTES) && at + POINTER_BYTES <= end,
                RT_FEATURE_NOT_SUPPORT,
                "npud needs each placeholder's address aligned to 8 bytes, and before all their data"
            );
            let data_end = starts().filter(|&other| other > data).min().unwrap_or(block.len());
            launch = launch.arg(Argument::raw(block.slice(done..at), 1));
            launch = launch.arg(Argument::tiling(block.slice(data..data_end)));
            done = at + POINTER_BYTES;
        }
        // Unlike a slice, this allocates nothing if the launch has no placeholder.
        block.truncate(end.max(done));
        block.advance(done);
        let launch = launch.arg(Argument::raw(block, 1));
        Ok(self.attributes.into_iter().fold(launch, Launch::attributes))
    }
}

pub fn launch(
    function: &Function,
    blocks: u32,
    arguments: Arguments<'_>,
    attributes: &[Attribute],
    stream: Handle,
) -> Result {
    let (len, offsets) = match arguments {
        Arguments::OnHost(block, list) => (block.len(), checked_offsets(block.len(), list)?),
        Arguments::OnDevice(_, len) => (len, Vec::new()),
    };
    let attributes = convert(attributes)?;
    ensure!(
        (1..=MAX_BLOCKS).contains(&blocks),
        RT_PARAM_INVALID,
        "{blocks} blocks are not 1 to {MAX_BLOCKS}"
    );
    ensure!(len > 0, RT_PARAM_INVALID, "a launch needs arguments");
    let stream = stream::own(stream)?;
    let function = function.on(stream.chip)?;
    let sync_address =
        function.takes_sync_address().then(|| stream.chip.sync_address()).transpose()?;
    let call = Call { function, blocks, attributes, sync_address };
    stream.submit(match arguments {
        Arguments::OnHost(block, _) => Step::Launch(call.with(block, &offsets)?),
        Arguments::OnDevice(address, _) => match Span::required(address, len) {
            Ok(span) => Step::LaunchFrom(Box::new(call), span),
            // CANN does not look at the address. The kernel would fault on it.
            Err(failure) => Step::Fault(failure.with_code(code::RT_AICORE_EXCEPTION)),
        },
    })
}
