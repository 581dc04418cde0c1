//! Draws commands of every kind, whose handles are mostly the client's own.

use bytes::Bytes;
use npud_proto::v1::{self as pb, address::Base, argument::Value, command::Kind};

use crate::draw::Draw;
use crate::world::WORLD;

impl Draw<'_> {
    fn handle(&mut self, right: &[u64]) -> u64 {
        if self.rarely() { self.one_of(&WORLD.wrong_handles) } else { self.one_of(right) }
    }

    fn address(&mut self) -> Option<pb::Address> {
        let (handle, buffer) = self.one_of(&WORLD.buffers);
        let base = match self.byte() % 32 {
            31 => return None,
            30 => None,
            26.. => Some(Base::Heap(pb::Heap { team: self.team(), pe: self.rarely().into() })),
            _ => Some(Base::Buffer(self.handle(&[handle]))),
        };
        let from_end = self.byte() % 4 == 3;
        let offset_bytes = if from_end { buffer.size.wrapping_sub(self.u64()) } else { self.u64() };
        Some(pb::Address { base, offset_bytes })
    }

    fn team(&mut self) -> u64 {
        self.handle(&[WORLD.team])
    }

    /// The bytes are never zero, so that a stray write is detected.
    fn data(&mut self) -> Bytes {
        vec![self.byte() | 1; self.u32() as usize % 70_002].into()
    }

    fn timeout(&mut self) -> Option<prost_types::Duration> {
        self.maybe(|it| prost_types::Duration { seconds: it.u64().cast_signed(), nanos: it.i32() })
    }

    fn transfer(&mut self) -> pb::Transfer {
        let dst = self.address();
        match self.byte() % 8 {
            0..5 => pb::Transfer {
                dst,
                src: self.address(),
                size_bytes: self.u64(),
                data: Bytes::new(),
            },
            5 | 6 => pb::Transfer { dst, data: self.data(), ..Default::default() },
            _ => pb::Transfer {
                dst,
                src: self.maybe(Self::address).flatten(),
                size_bytes: self.u64(),
                data: self.data(),
            },
        }
    }

    fn update(&mut self) -> Option<pb::SignalUpdate> {
        self.unless_rare(|it| pb::SignalUpdate {
            word: it.address(),
            op: it.variant(2),
            value: it.i32(),
        })
    }

    fn condition(&mut self) -> pb::Condition {
        pb::Condition { word: self.address(), comparison: self.variant(6), value: self.i32() }
    }

    pub fn argument(&mut self) -> pb::Argument {
        let value = self.unless_rare(|it| match it.byte() % 15 {
            0 => Value::Address(it.address().unwrap_or_default()),
            1 => Value::U64(it.u64()),
            2 => Value::I64(it.u64().cast_signed()),
            3 => Value::F64(f64::from_bits(it.u64())),
            4 => Value::U32(it.u32()),
            5 => Value::I32(it.i32()),
            6 => Value::F32(f32::from_bits(it.u32())),
            7 => Value::U16(it.u32()),
            8 => Value::I16(it.i32()),
            9 => Value::U8(it.u32()),
            10 => Value::I8(it.i32()),
            11 => Value::Raw(pb::RawBytes { data: it.data(), alignment_bytes: it.u32() }),
            12 => Value::Tiling(it.data()),
            13 => Value::WorkspaceBytes(it.u64()),
            _ => Value::Special(it.variant(2)),
        });
        pb::Argument { value }
    }

    fn attributes(&mut self) -> pb::LaunchAttributes {
        pb::LaunchAttributes {
            schedule_mode: self.maybe(Self::u32),
            dynamic_ubuf_bytes: self.maybe(Self::u32),
            engine_type: self.maybe(Self::u32),
            block_dim_offset: self.maybe(Self::u32),
            block_task_prefetch: self.maybe(Self::flag),
            data_dump: self.maybe(Self::flag),
            timeout_seconds: self.maybe(Self::u32),
            timeout_microseconds: self.maybe(Self::u64),
            profiling: self.maybe(Self::flag),
        }
    }

    fn launch(&mut self, stream: u64) -> pb::LaunchRequest {
        let (function, _) = self.one_of(&WORLD.functions);
        pb::LaunchRequest {
            function: self.handle(&[function]),
            block_dim: self.u32().wrapping_add(1),
            arguments: self.list(Self::argument),
            timeout: self.timeout(),
            stream,
            attributes: self.rarely().then(|| self.attributes().into()),
            // Nothing cancels a launch that has no stream.
            repeat: if stream == 0 { self.u32() % 4 } else { self.u32() },
            timed: self.flag(),
        }
    }

    pub fn command(&mut self) -> Kind {
        let stream = self.maybe(|it| it.handle(&WORLD.streams)).unwrap_or(0);
        self.command_on(stream)
    }

    pub fn command_on(&mut self, stream: u64) -> Kind {
        match self.byte() % 22 {
            0 => Kind::Write(pb::WriteRequest { dst: self.address(), data: self.data(), stream }),
            1 => {
                Kind::Read(pb::ReadRequest { src: self.address(), size_bytes: self.u64(), stream })
            }
            2 => Kind::Fill(pb::FillRequest {
                dst: self.address(),
                size_bytes: self.u64(),
                value: self.u32(),
                stream,
            }),
            3 if self.flag() => Kind::CopyBlocks(pb::CopyBlocksRequest {
                device: self.address(),
                host_buffer: self.handle(&[WORLD.host_buffer]),
                block_bytes: self.u64(),
                device_offsets: self.list(Self::u64),
                host_offsets: self.list(Self::u64),
                to_host: self.flag(),
                stream,
            }),
            3 => Kind::CopyHost(pb::CopyHostRequest {
                device: self.address(),
                host_buffer: self.handle(&[WORLD.host_buffer]),
                host_offset_bytes: self.u64(),
                size_bytes: self.u64(),
                to_host: self.flag(),
                stream,
            }),
            4 | 5 => Kind::Copy(pb::CopyRequest {
                transfers: self.list(Self::transfer),
                stream,
                non_blocking: self.rarely(),
            }),
            6 => Kind::Signal(pb::SignalRequest {
                update: self.update(),
                stream,
                non_blocking: self.rarely(),
                request_id: self.maybe(Self::text).unwrap_or_default(),
            }),
            7 => Kind::PutSignal(pb::PutSignalRequest {
                transfers: self.list(Self::transfer),
                update: self.update(),
                stream,
                non_blocking: self.rarely(),
                request_id: self.maybe(Self::text).unwrap_or_default(),
            }),
            8 => {
                let pb::Condition { word, comparison, value } = self.condition();
                let timeout = self.timeout();
                Kind::Wait(pb::WaitRequest { word, comparison, value, timeout, stream })
            }
            9 => Kind::WaitMany(pb::WaitManyRequest {
                conditions: self.list(Self::condition),
                quorum: self.variant(2),
                timeout: self.timeout(),
                stream,
            }),
            10 => Kind::Test(pb::TestRequest { conditions: self.list(Self::condition), stream }),
            11 => Kind::Fetch(pb::FetchRequest { word: self.address(), stream }),
            12 => Kind::RecordEvent(pb::RecordEventRequest {
                event: self.handle(&WORLD.events),
                stream,
            }),
            13 => Kind::WaitEvent(pb::WaitEventRequest {
                event: self.handle(&WORLD.events),
                recording: self.u64(),
                timeout: self.timeout(),
                stream,
            }),
            14 => Kind::Synchronize(pb::SynchronizeRequest { stream }),
            15 => Kind::Fence(pb::FenceRequest { team: self.team(), stream }),
            16 => Kind::Quiet(pb::QuietRequest { team: self.team(), stream }),
            17 => Kind::Barrier(pb::BarrierRequest {
                team: self.team(),
                timeout: self.timeout(),
                stream,
            }),
            18 => Kind::Mark(pb::MarkRequest {
                stream,
                kind: self.variant(3),
                text: self.text(),
                id: self.u64(),
            }),
            _ => Kind::Launch(self.launch(stream)),
        }
    }
}
