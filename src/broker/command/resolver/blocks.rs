//! Copies of many blocks between a buffer and a shared host buffer.

use npud_proto::v1 as pb;

use super::place::place;
use crate::broker::fields::check_bounds;
use crate::broker::lease::Call;
use crate::device::{BlockCopy, HostBuffer};
use crate::error::{Error, Result};
use crate::limits;

pub fn blocks(call: &Call, request: pb::CopyBlocksRequest) -> Result<BlockCopy> {
    let pb::CopyBlocksRequest { block_bytes, device_offsets, host_offsets, to_host, .. } = request;
    let count = limits::TRANSFERS.check(device_offsets.len())?;
    if host_offsets.len() != count {
        let problem =
            format!("has {} entries, but `device_offsets` has {count}", host_offsets.len());
        return Err(Error::invalid("host_offsets", problem));
    }
    let (device, host) =
        (place(call, request.device, 0, "device")?, call.get::<HostBuffer>(request.host_buffer)?);
    let furthest = |offsets: &[u64]| offsets.iter().copied().max().unwrap_or(0);
    let last = device.offset.saturating_add(furthest(&device_offsets));
    check_bounds("device_offsets", last, block_bytes, device.buffer.size)?;
    check_bounds("host_offsets", furthest(&host_offsets), block_bytes, host.size() as u64)?;
    let block_bytes = usize::try_from(block_bytes).map_err(Error::internal)?;
    // Blocks of no bytes need no steps.
    let blocks = device_offsets.into_iter().zip(host_offsets).filter(|_| block_bytes > 0);
    let blocks = blocks.map(|(device, host)| (device, host.try_into().unwrap_or(usize::MAX)));
    Ok(BlockCopy { device, host, block_bytes, blocks: blocks.collect(), to_host })
}
