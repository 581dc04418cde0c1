//! Copies and fills, and the rules on what each may touch.

use npud_client::Transfer;
use npud_shim::{Handle, Result, ensure, failure};

use super::device::{self, DeviceSpan};
use super::host::HostSpan;
use crate::codes::OrCode;
use crate::context;
use crate::session::{Session, call};
use crate::stream::{self, Step, Stream};

/// A large write is copied and sent in pieces of this size, which the client sends in its fastest way.
const WRITE_BYTES: usize = 32 << 20;

pub enum Span {
    Device(DeviceSpan),
    Host(HostSpan),
}

pub(super) fn check_within(address: usize, len: usize, end: usize) -> Result {
    let room = end - address;
    ensure!(
        len <= room,
        RT_PARAM_INVALID,
        "{len} bytes at {address:#x} pass the allocation's last {room}"
    );
    Ok(())
}

impl Span {
    /// Returns `None` unless the address is in device memory or in pinned memory.
    pub fn allocated(address: usize, len: usize) -> Option<Result<Self>> {
        match device::allocation_at(address) {
            Some(_) => Some(device::locate(address, len).map(Self::Device)),
            None => Some(HostSpan::pinned(address, len)?.map(Self::Host)),
        }
    }

    pub fn required(address: usize, len: usize) -> Result<Self> {
        let foreign =
            || Err(failure!(RT_PARAM_INVALID, "{address:#x} is not memory that ACL allocated"));
        Self::allocated(address, len).unwrap_or_else(foreign)
    }

    fn is_on_host(&self) -> bool {
        matches!(self, Self::Host(_))
    }

    fn check_reached_by(&self, stream: &Stream) -> Result {
        match self {
            Self::Device(span) => stream.chip.check_reaches(span.chip),
            Self::Host(_) => Ok(()),
        }
    }
}

pub fn copy_now(to: Span, from: Span) -> Result {
    match (to, from) {
        (Span::Host(to), Span::Host(from)) => {
            to.copy_from(&from);
            Ok(())
        }
        (Span::Device(to), Span::Host(from)) => call(write(to, from)),
        (Span::Host(to), Span::Device(from)) => call(read(to, from)),
        (Span::Device(to), Span::Device(from)) => {
            to.chip.check_reaches(from.chip).or_else(|_| from.chip.check_reaches(to.chip))?;
            to.check_apart(&from)?;
            let (client, transfer) =
                (&Session::get()?.client, Transfer::new(to.at(0), from.at(0), to.len as u64));
            call(async { client.copy(&[transfer]).await.or_code() })
        }
    }
}

async fn write(to: DeviceSpan, from: HostSpan) -> Result {
    if let Some(shared) = from.shared() {
        return to.buffer.write_from(to.offset_of(0), &shared).await.or_code();
    }
    for piece in from.pieces(WRITE_BYTES) {
        to.buffer.write(to.offset_of(piece.start), from.read(piece)).await.or_code()?;
    }
    Ok(())
}

async fn read(mut to: HostSpan, from: DeviceSpan) -> Result {
    match to.shared() {
        Some(shared) => from.buffer.read_into(from.offset_of(0), shared).await.map(drop).or_code(),
        None => from.buffer.read_to_slice(from.offset_of(0), to.as_output()).await.or_code(),
    }
}

/// `direction` says which ends the program has stated to be on the host.
pub fn copy_async(
    to: Span,
    from: Span,
    direction: Option<(bool, bool)>,
    stream: &Stream,
) -> Result {
    let on_host = (to.is_on_host(), from.is_on_host());
    ensure!(
        on_host != (true, true),
        RT_FEATURE_NOT_SUPPORT,
        "a copy within the host cannot be queued"
    );
    let is_as_stated = direction.is_none_or(|stated| stated == on_host);
    ensure!(is_as_stated, RT_PARAM_INVALID, "the kind of copy does not match its pointers");
    to.check_reached_by(stream).and_then(|()| from.check_reached_by(stream))?;
    match (to, from) {
        (Span::Device(to), Span::Device(from)) => {
            to.check_apart(&from).and_then(|()| stream.submit(Step::Copy { to, from }))
        }
        (Span::Device(to), Span::Host(from)) if from.is_pinned() => {
            stream.submit(Step::Upload { to, from })
        }
        (Span::Host(to), Span::Device(from)) if to.is_pinned() => {
            stream.submit(Step::Download { to, from })
        }
        // As in CANN, a copy with pageable memory waits for the stream, and has ended when it returns.
        (to, from) => stream.queue.synchronize(None).and_then(|()| copy_now(to, from)),
    }
}

pub fn fill_now(address: usize, value: u8, len: usize) -> Result {
    context::current()?;
    match Span::required(address, len)? {
        Span::Device(to) => {
            call(async { to.buffer.fill(to.offset_of(0), len as u64, value).await.or_code() })
        }
        Span::Host(to) => {
            to.fill(value);
            Ok(())
        }
    }
}

pub fn fill_async(address: usize, value: u8, len: usize, stream: Handle) -> Result {
    let (stream, to) = (stream::own(stream)?, Span::required(address, len)?);
    to.check_reached_by(&stream)?;
    stream.submit(Step::Fill(to, value))
}
