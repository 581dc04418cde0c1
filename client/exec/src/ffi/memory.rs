//! Memory, copies and fills.

use npud_client::MemoryKind;
use npud_shim::{
    ACL, Handle, Out, Result, check_room, direction_of, ensure, failure, nonzero, output, required,
};

use crate::codes::OrCode;
use crate::memory::copy::{self, Span};
use crate::memory::host::HostSpan;
use crate::memory::{device, host};
use crate::session::call;
use crate::{context, stream};

/// `aclrtPtrAttributes`: a location's id and kind, the size of a page, and reserved words.
type PointerAttributes = [u32; 7];

const ON_HOST: u32 = 0;
const ON_DEVICE: u32 = 1;
const UNREGISTERED: u32 = 2;
const SMALL_PAGE: u32 = 4 << 10;
const HUGE_PAGE: u32 = 2 << 20;

/// # Safety
/// The result is dropped before the program's call returns, unless it is device or pinned memory.
unsafe fn span(address: usize, len: usize) -> Result<Span> {
    // SAFETY: the program has passed the range for this copy.
    Span::allocated(address, len)
        .unwrap_or_else(|| unsafe { HostSpan::pageable(address, len) }.map(Span::Host))
}

/// Checks a copy in CANN's order, and returns the direction that its kind states.
fn check_copy(
    ends: [usize; 2],
    room: usize,
    len: usize,
    kind: u32,
) -> Result<Option<(bool, bool)>> {
    ends.into_iter().try_for_each(|end| nonzero(end, ACL).map(drop))?;
    direction_of(kind).and_then(|direction| check_room(len, room).map(|()| direction))
}

/// Checks a fill, and runs it with its byte unless it is empty.
fn fill(to: usize, room: usize, value: i32, len: usize, run: impl FnOnce(u8) -> Result) -> Result {
    match len {
        0 => Ok(()),
        _ => nonzero(to, ACL).and(check_room(len, room)).and_then(|()| run(value.to_le_bytes()[0])),
    }
}

exports!(
    /// The daemon chooses the pages.
    fn aclrtMalloc(address: Out<'_, usize>, size: usize, _policy: u32) -> Result {
        output(address, ACL, || device::allocate(nonzero(size, ACL)?))
    }

    fn aclrtMallocAlign32(address: Out<'_, usize>, size: usize, _policy: u32) -> Result {
        output(address, ACL, || device::allocate(nonzero(size, ACL)?))
    }

    fn aclrtFree(address: usize) -> Result {
        device::free(nonzero(address, ACL)?)
    }

    fn aclrtMallocHost(address: Out<'_, usize>, size: usize) -> Result {
        output(address, ACL, || host::allocate(nonzero(size, ACL)?))
    }

    fn aclrtFreeHost(address: usize) -> Result {
        host::free(nonzero(address, ACL)?)
    }

    fn aclrtGetMemInfo(attribute: i32, free: Out<'_, u64>, total: Out<'_, u64>) -> Result {
        let (free, total, chip) =
            (required(free, ACL)?, required(total, ACL)?, context::current()?.chip);
        let kind =
            MemoryKind::try_from(attribute.saturating_add(1)).ok().filter(|_| attribute >= 0);
        let kind = kind
            .ok_or_else(|| failure!(RT_INVALID_MEMORY_TYPE, "no memory attribute {attribute}"))?;
        let memory = call(async { chip.device.memory(kind).await.or_code() })?;
        free.write(memory.free_bytes);
        total.write(memory.total_bytes);
        Ok(())
    }

    /// Either output may be null.
    fn aclrtMemGetAddressRange(
        address: usize,
        base: Out<'_, usize>,
        size: Out<'_, usize>,
    ) -> Result {
        nonzero(address, ACL).and_then(|_| context::current())?;
        let (start, whole) = device::allocation_at(address)
            .ok_or_else(|| failure!(RT_PARAM_INVALID, "{address:#x} is not device memory"))?;
        base.map(|base| base.write(start));
        size.map(|size| size.write(whole.len));
        Ok(())
    }

    fn aclrtPointerGetAttributes(address: usize, attributes: Out<'_, PointerAttributes>) -> Result {
        output(attributes, ACL, || {
            let (id, kind, page) = match device::allocation_at(nonzero(address, ACL)?) {
                Some((_, whole)) if whole.len > 1 << 20 => (whole.chip.id, ON_DEVICE, HUGE_PAGE),
                Some((_, whole)) => (whole.chip.id, ON_DEVICE, SMALL_PAGE),
                None if host::is_pinned(address) => (0, ON_HOST, SMALL_PAGE),
                None => (0, UNREGISTERED, 0),
            };
            let exists = kind != UNREGISTERED || host::is_mapped(address, 1);
            ensure!(exists, RT_PARAM_INVALID, "{address:#x} is not allocated");
            Ok([id.cast_unsigned(), kind, page, 0, 0, 0, 0])
        })
    }

    /// The kind is checked, but the pointers decide the direction.
    fn aclrtMemcpy(to: usize, room: usize, from: usize, len: usize, kind: u32) -> Result {
        if len == 0 {
            return Ok(());
        }
        check_copy([to, from], room, len, kind).and_then(|_| context::current())?;
        // SAFETY: the copy drops both spans before it returns.
        unsafe { copy::copy_now(span(to, len)?, span(from, len)?) }
    }

    fn aclrtMemcpyAsync(
        to: usize,
        room: usize,
        from: usize,
        len: usize,
        kind: u32,
        stream: Handle,
    ) -> Result {
        if len == 0 {
            return Ok(());
        }
        let (direction, stream) = (check_copy([to, from], room, len, kind)?, stream::own(stream)?);
        // SAFETY: only a copy with no pageable span continues after the call.
        unsafe { copy::copy_async(span(to, len)?, span(from, len)?, direction, &stream) }
    }

    fn aclrtMemset(to: usize, room: usize, value: i32, len: usize) -> Result {
        fill(to, room, value, len, |byte| copy::fill_now(to, byte, len))
    }

    fn aclrtMemsetAsync(to: usize, room: usize, value: i32, len: usize, stream: Handle) -> Result {
        fill(to, room, value, len, |byte| copy::fill_async(to, byte, len, stream))
    }
);
