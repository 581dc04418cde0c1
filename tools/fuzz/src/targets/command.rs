//! Compares the resolver with a simpler model of the bytes that a command may access.

use npud::for_fuzzing::Code;
use npud::for_fuzzing::{Command, Launch, Place};
use npud_proto::v1::{self as pb, argument::Value, command::Kind};

use crate::check_refusal;
use crate::draw::Draw;
use crate::world::{HOST_BUFFER_BYTES, KnownBuffer, WORLD};

/// Bytes that a command touches.
#[derive(Debug, PartialEq)]
struct Access {
    buffer: KnownBuffer,
    offset: u64,
    size: u64,
    writes: bool,
}

const READ: bool = false;
const WRITTEN: bool = true;

pub fn check(input: &[u8]) -> bool {
    let mut draw = Draw(input);
    let stream_chip = draw.maybe(|it| it.one_of(&WORLD.chips));
    let request = draw.command();
    let allowed = allowed_accesses(&request);
    let mut command = match WORLD.resolve(request.clone(), stream_chip.as_deref()) {
        Ok(command) => command,
        Err(error) => {
            check_refusal(&error);
            let blames_a_range =
                error.code() == Code::OutOfRange || error.reason() == npud_proto::Reason::Overlap;
            assert!(!blames_a_range || allowed.is_none(), "{error}: {request:?}");
            return false;
        }
    };
    let Some(mut allowed) = allowed else { panic!("accepted {request:?}") };
    match (&request, &mut command) {
        (Kind::Launch(request), Command::Launch(launch)) => {
            assert!(stream_chip.is_none_or(|chip| chip.id == launch.function.chip().id));
            check_launch(request, launch);
        }
        // This is a retry of a request that the `execution` target has run.
        (
            Kind::Signal(pb::SignalRequest { request_id, .. })
            | Kind::PutSignal(pb::PutSignalRequest { request_id, .. }),
            Command::Synchronize,
        ) => assert_ne!(request_id, ""),
        _ => {
            let mut actual = actual_accesses(&command);
            for access in [&mut allowed, &mut actual] {
                access.sort_by_key(|it| (it.buffer.size, it.offset, it.size, it.writes));
            }
            assert_eq!(actual, allowed, "{request:?}");
        }
    }
    true
}

fn at(address: Option<pb::Address>, size: u64, writes: bool) -> Option<Access> {
    WORLD.locate(address, size).map(|(buffer, offset)| Access { buffer, offset, size, writes })
}

fn word(address: Option<pb::Address>, writes: bool) -> Option<Access> {
    at(address, 4, writes).filter(|word| word.offset % 4 == 0)
}

fn copies(transfers: &[pb::Transfer]) -> impl Iterator<Item = Option<Access>> {
    transfers.iter().flat_map(|it| match it.data.len() as u64 {
        0 => vec![at(it.dst, it.size_bytes, WRITTEN), at(it.src, it.size_bytes, READ)],
        length => vec![at(it.dst, length, WRITTEN)],
    })
}

/// Returns `None` if the client may not access some range, or if a range overlaps a written range.
fn allowed_accesses(request: &Kind) -> Option<Vec<Access>> {
    let signal = |update: Option<pb::SignalUpdate>| word(update?.word, WRITTEN);
    let access = match request {
        Kind::Write(it) => vec![at(it.dst, it.data.len() as u64, WRITTEN)],
        Kind::Read(it) => vec![at(it.src, it.size_bytes, READ)],
        Kind::Fill(it) => vec![at(it.dst, it.size_bytes, WRITTEN)],
        Kind::CopyHost(it) => {
            let fits = it.host_offset_bytes.saturating_add(it.size_bytes) <= HOST_BUFFER_BYTES;
            let is_known = it.host_buffer == WORLD.host_buffer;
            vec![at(it.device, it.size_bytes, !it.to_host).filter(|_| is_known && fits)]
        }
        Kind::CopyBlocks(it) => {
            let end =
                |offsets: &[u64]| offsets.iter().max().unwrap_or(&0).saturating_add(it.block_bytes);
            let fits = end(&it.host_offsets) <= HOST_BUFFER_BYTES;
            let is_known = it.host_buffer == WORLD.host_buffer;
            let whole =
                at(it.device, end(&it.device_offsets), !it.to_host).filter(|_| is_known && fits)?;
            let block =
                |offset| Access { offset: whole.offset + offset, size: it.block_bytes, ..whole };
            // Blocks may overlap.
            return Some(
                it.device_offsets.iter().filter(|_| it.block_bytes > 0).map(block).collect(),
            );
        }
        Kind::Copy(it) => copies(&it.transfers).collect(),
        Kind::Signal(it) => vec![signal(it.update)],
        Kind::PutSignal(it) => copies(&it.transfers).chain([signal(it.update)]).collect(),
        Kind::Wait(pb::WaitRequest { word: address, .. })
        | Kind::Fetch(pb::FetchRequest { word: address, .. }) => vec![word(*address, READ)],
        Kind::WaitMany(pb::WaitManyRequest { conditions, .. })
        | Kind::Test(pb::TestRequest { conditions, .. }) => {
            conditions.iter().map(|it| word(it.word, READ)).collect()
        }
        Kind::Launch(it) => {
            let pointer = |argument: &pb::Argument| match argument.value {
                Some(Value::Address(address)) => Some(at(Some(address), 0, WRITTEN)),
                _ => None,
            };
            it.arguments.iter().filter_map(pointer).collect()
        }
        Kind::RecordEvent(_) | Kind::WaitEvent(_) | Kind::Mark(_) | Kind::Synchronize(_) => vec![],
        Kind::Fence(_) | Kind::Quiet(_) | Kind::Barrier(_) => vec![],
        // Only the target `recording` makes recordings.
        Kind::Replay(_) => return None,
    };
    let access: Vec<_> = access.into_iter().collect::<Option<_>>()?;
    let conflict = |one: &Access, other: &Access| {
        let end = (one.offset + one.size).min(other.offset + other.size);
        let shares_bytes = one.buffer == other.buffer && one.offset.max(other.offset) < end;
        shares_bytes && (one.writes || other.writes)
    };
    let conflicts = |(index, one)| access[..index].iter().any(|other| conflict(one, other));
    (!access.iter().enumerate().any(conflicts)).then_some(access)
}

fn actual_accesses(command: &Command) -> Vec<Access> {
    let access = |Place { buffer, offset }: &Place, size: u64, writes| Access {
        buffer: KnownBuffer { size: buffer.size, chip: buffer.chip().id },
        offset: *offset,
        size,
        writes,
    };
    match command {
        Command::Write { dst, data } => vec![access(dst, data.len() as u64, WRITTEN)],
        Command::Read { src, size } => vec![access(src, *size as u64, READ)],
        Command::Fill { dst, size, .. } => vec![access(dst, *size, WRITTEN)],
        Command::HostCopy(copy) => {
            assert!(copy.range.end <= copy.host.size());
            vec![access(&copy.device, copy.range.len() as u64, !copy.to_host)]
        }
        Command::BlockCopy(copy) => {
            assert!(
                copy.blocks.iter().all(|(_, start)| start + copy.block_bytes <= copy.host.size())
            );
            let block = |(offset, _): &_| {
                access(&copy.device.advanced(*offset), copy.block_bytes as u64, !copy.to_host)
            };
            copy.blocks.iter().map(block).collect()
        }
        Command::Put(put) => {
            let writes =
                put.writes.iter().map(|(dst, data)| access(dst, data.len() as u64, WRITTEN));
            let copies = put
                .transfers
                .iter()
                .flat_map(|it| [access(&it.dst, it.size, WRITTEN), access(&it.src, it.size, READ)]);
            let signal = put.signal.iter().map(|it| access(&it.word, 4, WRITTEN));
            writes.chain(copies).chain(signal).collect()
        }
        Command::Wait { conditions, .. } => {
            conditions.iter().map(|it| access(&it.word, 4, READ)).collect()
        }
        _ => vec![],
    }
}

/// Each argument must be where C would put it, and the launch must hold each pointer's buffer.
fn check_launch(request: &pb::LaunchRequest, launch: &Launch) {
    let (call, chip) = (&launch.call, launch.function.chip().id);
    assert!(WORLD.functions.contains(&(request.function, chip)));
    assert!(request.block_dim > 0 && request.block_dim == u32::from(call.blocks));
    let (mut held, mut tilings) = (launch.buffers.iter(), call.inline.iter());
    let (mut end, mut workspace_end, mut workspaces) = (0_usize, 0_u128, Vec::new());
    for argument in &request.arguments {
        let pointer_at = end.next_multiple_of(8);
        let mut alignment = None;
        let bytes: Vec<u8> = match argument.value.clone().unwrap() {
            Value::U64(it) => it.to_le_bytes().into(),
            Value::I64(it) => it.to_le_bytes().into(),
            Value::F64(it) => it.to_le_bytes().into(),
            Value::U32(it) => it.to_le_bytes().into(),
            Value::I32(it) => it.to_le_bytes().into(),
            Value::F32(it) => it.to_le_bytes().into(),
            Value::U16(it) => u16::try_from(it).unwrap().to_le_bytes().into(),
            Value::I16(it) => i16::try_from(it).unwrap().to_le_bytes().into(),
            Value::U8(it) => u8::try_from(it).unwrap().to_le_bytes().into(),
            Value::I8(it) => i8::try_from(it).unwrap().to_le_bytes().into(),
            Value::Raw(pb::RawBytes { data, alignment_bytes }) => {
                alignment = Some(if alignment_bytes == 0 { 8 } else { alignment_bytes as usize });
                data.into()
            }
            Value::Address(address) => {
                let (known, offset) = WORLD.locate(Some(address), 0).unwrap();
                let buffer = held.next().unwrap();
                assert_eq!((buffer.size, known.chip), (known.size, chip));
                (buffer.position() + offset).to_le_bytes().into()
            }
            Value::Special(it) if it == pb::SpecialAddress::Sync as i32 => {
                launch.function.sync_address.clone().unwrap().to_le_bytes().into()
            }
            Value::Special(_) | Value::WorkspaceBytes(0) => vec![0; 8],
            Value::Tiling(data) => {
                let inline = tilings.next().unwrap();
                assert!(inline.pointer_at == pointer_at && inline.data.start % 8 == 0);
                assert_eq!(call.block[inline.data.clone()], data);
                vec![0; 8]
            }
            Value::WorkspaceBytes(size) => {
                let offset = workspace_end.next_multiple_of(512);
                workspace_end = offset + u128::from(size);
                workspaces.push(pointer_at);
                u64::try_from(offset).unwrap_or(u64::MAX).to_le_bytes().into()
            }
        };
        let start = end.next_multiple_of(alignment.unwrap_or(bytes.len()));
        end = start + bytes.len();
        assert_eq!(call.block[start..end], bytes, "{request:?}");
    }
    assert!(end <= 4096 && call.inline.iter().all(|it| it.data.start >= end));
    assert!(u128::from(call.workspace_bytes) >= workspace_end.min(u64::MAX.into()));
    assert_eq!(call.workspace_pointers, workspaces);
}
