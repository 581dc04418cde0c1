//! A kernel launch and its arguments.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use npud_proto::v1::{self as pb, argument::Value, command::Kind};

use crate::command::{Command, encode_duration};
use crate::connection::handle::Handle;
use crate::{Address, Buffer, Function, LaunchAttributes};

/// A kernel's argument. `&Buffer`, an [`Address`], the integers and the floats convert to one;
/// pass an fp16 or a bf16 as its bits, in a `u16`.
#[derive(Clone)]
pub struct Argument {
    value: Value,
    buffer: Option<Arc<Handle>>,
    parameter: Option<u32>,
}

impl Argument {
    fn of(value: Value) -> Self {
        Self { value, buffer: None, parameter: None }
    }

    /// In a [`Recorder`](crate::Recorder), makes this a parameter. Each replay then gives an address
    /// in its place, or a value of the same size.
    pub fn marked(self, parameter: u32) -> Self {
        Self { parameter: Some(parameter), ..self }
    }

    pub(super) fn encode(self, uses: &mut Vec<Arc<Handle>>) -> pb::Argument {
        uses.extend(self.buffer);
        pb::Argument { value: Some(self.value) }
    }

    pub fn null() -> Self {
        Self::of(Value::Special(pb::SpecialAddress::Null.into()))
    }

    /// The hardware (FFTS) address through which cube and vector cores synchronize.
    pub fn sync_address() -> Self {
        Self::of(Value::Special(pb::SpecialAddress::Sync.into()))
    }

    /// A structure by value, at a power-of-two alignment of up to 64.
    pub fn raw(data: impl Into<Bytes>, alignment_bytes: u32) -> Self {
        Self::of(Value::Raw(pb::RawBytes { data: data.into(), alignment_bytes }))
    }

    /// A pointer to a copy of `data` on the device.
    pub fn tiling(data: impl Into<Bytes>) -> Self {
        Self::of(Value::Tiling(data.into()))
    }

    /// A pointer to scratch memory, whose contents are undefined. A size of 0 gives null.
    pub fn workspace(size: u64) -> Self {
        Self::of(Value::WorkspaceBytes(size))
    }
}

impl From<Address<'_>> for Argument {
    fn from(address: Address<'_>) -> Self {
        Self {
            value: Value::Address(address.encode().unwrap_or_default()),
            buffer: Some(address.handle.clone()),
            parameter: address.parameter,
        }
    }
}

impl From<&Buffer> for Argument {
    fn from(buffer: &Buffer) -> Self {
        buffer.at(0).into()
    }
}

macro_rules! scalar_arguments {
    ($($type:ty: $variant:ident),*) => {
        $(impl From<$type> for Argument {
            fn from(value: $type) -> Self {
                Self::of(Value::$variant(value.into()))
            }
        })*
    };
}

scalar_arguments!(u8: U8, i8: I8, u16: U16, i16: I16, u32: U32, i32: I32, u64: U64, i64: I64, f32: F32, f64: F64);

/// What triton-ascend's compiler reports about a kernel, and the grid to run it on.
#[derive(Clone, Default)]
pub struct TritonLayout<'a> {
    pub grid: [u16; 3],
    /// True, except on chips that have no sync address, and under `TRITON_DISABLE_FFTS`.
    pub sync_address: bool,
    /// `lock_num` cells of `i64`, which the caller has initialized.
    pub locks: Option<Address<'a>>,
    /// `workspace_size`, which is for one program of the grid.
    pub workspace_bytes: u64,
    /// A SIMT-only kernel takes neither locks nor a workspace.
    pub simt_only: bool,
}

/// A kernel launch. Arguments are packed in order, each at its natural alignment.
#[derive(Clone)]
pub struct Launch {
    request: pb::LaunchRequest,
    uses: Vec<Arc<Handle>>,
    /// The index of each marked argument, with its parameter.
    pub(super) marks: Vec<(usize, u32)>,
}

impl Launch {
    pub fn new(function: &Function, block_dim: u32) -> Self {
        let request =
            pb::LaunchRequest { function: function.handle(), block_dim, ..Default::default() };
        Self { request, uses: vec![function.module.clone()], marks: Vec::new() }
    }

    /// AKG's layout for a static shape: one 8-byte slot for each argument, and nothing else.
    pub fn akg(
        function: &Function,
        block_dim: u32,
        arguments: impl IntoIterator<Item = Argument>,
    ) -> Self {
        // An empty argument that is aligned to 8 pads the slot.
        let slot =
            |launch: Self, argument| launch.arg(argument).arg(Argument::raw(Bytes::new(), 8));
        arguments.into_iter().fold(Self::new(function, block_dim), slot)
    }

    /// Appends a tensor in the form for AKG's dynamic-shape kernels: its address twice, an offset
    /// of 0, its sizes, and its strides.
    pub fn akg_tensor<'a>(
        self,
        data: impl Into<Address<'a>>,
        sizes: &[i64],
        strides: &[i64],
    ) -> Self {
        let data = data.into();
        self.arg(data).arg(data).arg(0_i64).args(sizes.iter().chain(strides).copied())
    }

    /// triton-ascend's layout, with a block for each program of the grid. `arguments` are the
    /// kernel's own, without its compile-time constants. Each scalar is aligned to at least 4
    /// bytes. Pass a boolean as an `i32`, and an fp16 or a bf16 as an `f32`.
    pub fn triton(
        function: &Function,
        layout: TritonLayout<'_>,
        arguments: impl IntoIterator<Item = Argument>,
    ) -> Self {
        let programs: u64 = layout.grid.iter().copied().map(u64::from).product();
        let mut launch = Self::new(function, programs.try_into().unwrap_or(u32::MAX))
            .args(layout.sync_address.then(Argument::sync_address));
        if !layout.simt_only {
            launch = launch.arg(layout.locks.map_or_else(Argument::null, Argument::from));
            launch =
                launch.arg(Argument::workspace(layout.workspace_bytes.saturating_mul(programs)));
        }
        let aligned =
            |launch: Self, argument| launch.arg(Argument::raw(Bytes::new(), 4)).arg(argument);
        arguments.into_iter().fold(launch, aligned).args(layout.grid.map(i32::from))
    }

    pub fn arg(mut self, argument: impl Into<Argument>) -> Self {
        let (argument, arguments): (Argument, _) = (argument.into(), &mut self.request.arguments);
        self.marks.extend(argument.parameter.map(|parameter| (arguments.len(), parameter)));
        arguments.push(argument.encode(&mut self.uses));
        self
    }

    pub fn args(self, arguments: impl IntoIterator<Item = impl Into<Argument>>) -> Self {
        arguments.into_iter().fold(self, Self::arg)
    }

    /// Replaces the daemon's default. The time starts when the launch is first in its stream.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.request.timeout = encode_duration(Some(timeout));
        self
    }

    pub fn attributes(mut self, attributes: LaunchAttributes) -> Self {
        self.request.attributes = Some(Box::new(attributes));
        self
    }

    /// Runs the kernel this many times, as one command.
    pub fn repeat(mut self, times: u32) -> Self {
        self.request.repeat = times;
        self
    }

    pub(crate) fn timed(mut self) -> Self {
        self.request.timed = true;
        self
    }
}

impl From<Launch> for Command {
    fn from(Launch { request, uses, .. }: Launch) -> Self {
        Self { kind: Kind::Launch(request), uses }
    }
}
