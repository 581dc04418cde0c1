//! Copies, with or without a signal.

use npud_proto::v1 as pb;

use super::place::{Scope, place};
use super::words::{self, WORD_BYTES};
use crate::broker::lease::fingerprint;
use crate::device::{Buffer, Command, Place, Put, Transfer, Update};
use crate::error::{Because, Error, Reason, Result};
use crate::limits;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Source(usize),
    Destination(usize),
    Word,
}

/// A buffer and an offset in it. Points sort by buffer first.
type Point = (*const Buffer, u64);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Span {
    start: Point,
    end: Point,
    role: Role,
}

impl Span {
    fn of(place: &Place, size: u64, role: Role) -> Option<Self> {
        let buffer = &raw const *place.buffer;
        (size > 0).then_some(Self {
            start: (buffer, place.offset),
            end: (buffer, place.offset + size),
            role,
        })
    }
}

pub fn put(call: Scope<'_>, transfers: Vec<pb::Transfer>, signal: Option<Update>) -> Result<Put> {
    limits::TRANSFERS.check(transfers.len())?;
    let mut spans = Vec::with_capacity(2 * transfers.len() + 1);
    spans.extend(signal.as_ref().and_then(|update| Span::of(&update.word, WORD_BYTES, Role::Word)));
    let mut put = Put { signal, ..Put::default() };
    for (index, transfer) in transfers.into_iter().enumerate() {
        add_transfer(call, &mut put, &mut spans, index, transfer)
            .map_err(|error| error.during(format_args!("transfer {index}")))?;
    }
    check_no_overlap(spans)?;
    Ok(put)
}

pub fn with_signal(
    call: Scope<'_>,
    transfers: Vec<pb::Transfer>,
    update: Option<pb::SignalUpdate>,
    request_id: String,
) -> Result<Command> {
    limits::REQUEST_ID_BYTES.check(request_id.len())?;
    let fingerprint = (!request_id.is_empty()).then(|| fingerprint(&transfers, update.as_ref()));
    // A retry of a request that succeeded also succeeds, even if its buffers have been freed since.
    if let Some(outcome) =
        fingerprint.and_then(|it| call.lease.request_ids.lock().outcome(&request_id, it))
    {
        return outcome.map(|()| Command::Synchronize);
    }
    let mut put = put(call, transfers, Some(words::update(call, update)?))?;
    // This comes last, so that a refused request does not use up its id.
    put.dedup =
        fingerprint.map(|it| call.lease.request_ids.lock().slot(request_id, it)).transpose()?;
    Ok(Command::Put(put))
}

fn add_transfer(
    call: Scope<'_>,
    put: &mut Put,
    spans: &mut Vec<Span>,
    index: usize,
    transfer: pb::Transfer,
) -> Result<()> {
    let pb::Transfer { dst, src, size_bytes: size, data } = transfer;
    if data.is_empty() {
        let (dst, src) = (place(call, dst, size, "dst")?, place(call, src, size, "src")?);
        spans.extend(Span::of(&dst, size, Role::Destination(index)));
        spans.extend(Span::of(&src, size, Role::Source(index)));
        put.transfers.push(Transfer { dst, src, size });
        return Ok(());
    }
    let length = limits::INLINE_BYTES.check(data.len())? as u64;
    if src.is_some() {
        return Err(Error::invalid("data", "and `src` are both set; a transfer has one source"));
    }
    if size != 0 && size != length {
        return Err(Error::invalid(
            "size_bytes",
            format_args!("is {size}, but `data` has {length} bytes"),
        ));
    }
    let dst = place(call, dst, length, "dst")?;
    spans.extend(Span::of(&dst, length, Role::Destination(index)));
    put.writes.push((dst, data));
    Ok(())
}

/// Sources may overlap each other. Nothing may overlap what is written.
fn check_no_overlap(mut spans: Vec<Span>) -> Result<()> {
    let describe = |role| match role {
        Role::Source(index) => format!("the source of transfer {index}"),
        Role::Destination(index) => format!("the destination of transfer {index}"),
        Role::Word => "the signal word".to_owned(),
    };
    spans.sort_unstable();
    // These are the furthest ends so far, of any span and of a written span.
    let (mut furthest, mut furthest_written) = (None, None);
    for Span { start, end, role } in spans {
        let written = !matches!(role, Role::Source(_));
        if let Some((earlier_end, earlier)) = if written { furthest } else { furthest_written }
            && start < earlier_end
        {
            let message = format!("{} overlaps {}", describe(role), describe(earlier));
            return Err(Reason::Overlap.because(message));
        }
        furthest = furthest.max(Some((end, role)));
        if written {
            furthest_written = Some((end, role));
        }
    }
    Ok(())
}
