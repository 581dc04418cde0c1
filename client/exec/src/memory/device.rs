//! Device memory. The program gets the daemon's real addresses, and this finds their buffers again.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use npud_client::{Address, Buffer};
use npud_shim::{Result, code, ensure, failure};
use parking_lot::RwLock;
use tokio::sync::watch;

use crate::chip::Chip;
use crate::codes::OrCode;
use crate::session::{call, wait_until};
use crate::{context, stream};

/// How long an allocation that finds no room waits for the next delayed free. The streams that delay
/// it may be waiting for the caller itself.
const PATIENCE: Duration = Duration::from_secs(30);

static ALLOCATIONS: RwLock<BTreeMap<usize, DeviceSpan>> = RwLock::new(BTreeMap::new());
/// The number of freed buffers that still wait for earlier work.
static DELAYED_FREES: LazyLock<watch::Sender<usize>> = LazyLock::new(watch::Sender::default);

/// A range of one allocation, which it keeps allocated.
#[derive(Clone)]
pub struct DeviceSpan {
    pub chip: &'static Chip,
    pub buffer: Buffer,
    pub offset: usize,
    pub len: usize,
}

impl DeviceSpan {
    pub fn at(&self, offset: usize) -> Address<'_> {
        self.buffer.at(self.offset_of(offset))
    }

    /// The offset in the buffer.
    pub fn offset_of(&self, offset: usize) -> u64 {
        (self.offset + offset) as u64
    }

    pub fn check_apart(&self, other: &Self) -> Result {
        let is_same = self.buffer.handle() == other.buffer.handle();
        let overlaps = is_same && self.offset.abs_diff(other.offset) < self.len;
        ensure!(!overlaps, RT_PARAM_INVALID, "the source overlaps the destination");
        Ok(())
    }
}

/// Returns a buffer and its address.
pub fn allocate_on(chip: &Chip, size: usize) -> Result<(usize, Buffer)> {
    let mut delayed = DELAYED_FREES.subscribe();
    loop {
        let may_find_room = *delayed.borrow_and_update() > 0;
        let outcome = call(async {
            let buffer = chip.device.allocate(size as u64).await;
            let buffer = buffer.or_exhausted(code::RT_MEMORY_ALLOCATION)?;
            let address = usize::try_from(buffer.reveal_address().await.or_code()?);
            Ok((address.map_err(|error| failure!(RT_INTERNAL_ERROR, "{error}"))?, buffer))
        });
        let is_full = outcome.as_ref().is_err_and(|it| it.code == code::RT_MEMORY_ALLOCATION);
        let next_free = async { Ok(delayed.changed().await) };
        if !(is_full && may_find_room)
            || wait_until(Some(Instant::now() + PATIENCE), next_free)?.is_none()
        {
            return outcome;
        }
    }
}

pub fn allocate(len: usize) -> Result<usize> {
    ensure!(
        len.checked_add(64).is_some(),
        INVALID_PARAM,
        "{len} bytes overflow when they are aligned"
    );
    let chip = context::current()?.chip;
    let (address, buffer) = allocate_on(chip, len)?;
    ALLOCATIONS.write().insert(address, DeviceSpan { chip, buffer, offset: 0, len });
    Ok(address)
}

/// Any queued kernel may use the memory. This does not wait for them, because a stream may be waiting
/// for the caller. It delays the free instead.
pub fn free(address: usize) -> Result {
    let unknown = || failure!(RT_PARAM_INVALID, "{address:#x} does not start an allocation");
    let buffer = ALLOCATIONS.write().remove(&address).ok_or_else(unknown)?.buffer;
    let busy = stream::all_where(|stream| !stream.queue.is_idle());
    if busy.is_empty() {
        return call(async { buffer.free().await.or_code() });
    }
    DELAYED_FREES.send_if_modified(|count| {
        *count += 1;
        false
    });
    // After a failure, the daemon itself holds the memory until the dropped work has stopped.
    let delayed = Arc::new(DelayedFree(Some(buffer)));
    busy.iter().for_each(|stream| stream.queue.keep_until_done(delayed.clone()));
    Ok(())
}

struct DelayedFree(Option<Buffer>);

impl Drop for DelayedFree {
    /// The client's later calls wait for the release that dropping the buffer begins.
    fn drop(&mut self) {
        self.0 = None;
        DELAYED_FREES.send_modify(|count| *count -= 1);
    }
}

pub fn close_chip(chip: &Chip) {
    let on_chip =
        |(&address, span): (&usize, &DeviceSpan)| (span.chip.id == chip.id).then_some(address);
    let addresses: Vec<_> = ALLOCATIONS.read().iter().filter_map(on_chip).collect();
    // A peer's kernels may use the memory too. If a free fails, the lease has ended.
    addresses.into_iter().for_each(|address| _ = free(address));
}

/// The allocation that holds an address, and where it starts.
pub fn allocation_at(address: usize) -> Option<(usize, DeviceSpan)> {
    let allocations = ALLOCATIONS.read();
    let (&start, whole) = allocations.range(..=address).next_back()?;
    (address - start < whole.len).then(|| (start, whole.clone()))
}

pub fn locate(address: usize, len: usize) -> Result<DeviceSpan> {
    let (start, whole) = allocation_at(address)
        .ok_or_else(|| failure!(RT_PARAM_INVALID, "{address:#x} is not allocated device memory"))?;
    super::copy::check_within(address, len, start + whole.len)?;
    Ok(DeviceSpan { offset: address - start, len, ..whole })
}
