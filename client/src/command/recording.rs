//! A sequence of commands that the daemon checks once, and that one command then runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use npud_proto::MAX_MESSAGE_BYTES;
use npud_proto::v1::{self as pb, Operand, command::Kind};
use prost::Message;

use crate::command::Command;
use crate::connection::handle::{self, Handle};
use crate::connection::room::Class;
use crate::{
    Address, Argument, Client, Device, Error, Launch, Reason, Result, Signal, Stream, Transfer,
    Wait,
};

/// Collects the steps of a [`Recording`]. Its methods are those of a [`Stream`], and send nothing.
///
/// An [`Argument`], an [`Address`], or the value of a [`Signal`] or a [`Wait`] can be `marked` with
/// the number of a parameter. Each replay then gives a new value for it.
///
/// ```no_run
/// use npud_client::{Argument, Launch, Recorder};
///
/// # async fn example(device: npud_client::Device, decode: npud_client::Function) -> npud_client::Result<()> {
/// let (cache, stream) = (device.allocate(4096).await?, device.create_stream().await?);
/// let mut steps = Recorder::default();
/// steps.launch(Launch::new(&decode, 1).arg(&cache).arg(Argument::from(0_u32).marked(0)));
/// let recording = device.record(steps).await?;
/// for position in 0..100_u32 {
///     stream.replay(&recording, [position.into()]).await?;
/// }
/// stream.synchronize().await
/// # }
/// ```
#[derive(Clone, Default)]
pub struct Recorder {
    commands: Vec<pb::Command>,
    slots: Vec<pb::Slot>,
    uses: BTreeMap<u64, Arc<Handle>>,
}

/// Steps that the daemon has checked. It keeps their buffers and modules until it is dropped.
#[derive(Clone)]
pub struct Recording {
    handle: Arc<Handle>,
}

fn index(position: usize) -> u32 {
    u32::try_from(position).unwrap_or(u32::MAX)
}

impl Recorder {
    /// Writes up to 2 MiB. The data is part of the recording.
    pub fn write<'a>(&mut self, dst: impl Into<Address<'a>>, data: impl Into<Bytes>) -> &mut Self {
        let dst = dst.into();
        self.mark(Operand::Destination, 0, dst.parameter);
        self.add(Command::write(dst, data.into()))
    }

    pub fn fill<'a>(&mut self, dst: impl Into<Address<'a>>, size: u64, value: u8) -> &mut Self {
        let dst = dst.into();
        self.mark(Operand::Destination, 0, dst.parameter);
        self.add(Command::fill(dst, size, value))
    }

    pub fn copy(&mut self, transfers: &[Transfer<'_>]) -> &mut Self {
        self.mark_transfers(transfers);
        self.add(Command::copy(transfers))
    }

    pub fn launch(&mut self, launch: Launch) -> &mut Self {
        for &(argument, parameter) in &launch.marks {
            self.mark(Operand::Argument, argument, Some(parameter));
        }
        self.add(launch.into())
    }

    pub fn signal(&mut self, signal: Signal<'_>) -> &mut Self {
        self.mark_word(signal.word, signal.parameter);
        self.add(signal.into())
    }

    pub fn put_signal(&mut self, transfers: &[Transfer<'_>], signal: Signal<'_>) -> &mut Self {
        self.mark_transfers(transfers);
        self.mark_word(signal.word, signal.parameter);
        self.add(Command::put_signal(transfers, signal))
    }

    /// Blocks the later steps until the wait is satisfied.
    pub fn wait(&mut self, wait: Wait<'_>) -> &mut Self {
        self.mark_word(wait.word, wait.parameter);
        self.add(wait.into())
    }

    fn mark_transfers(&mut self, transfers: &[Transfer<'_>]) {
        for (position, Transfer { dst, src, .. }) in transfers.iter().enumerate() {
            self.mark(Operand::Destination, position, dst.parameter);
            self.mark(Operand::Source, position, src.and_then(|src| src.parameter));
        }
    }

    fn mark_word(&mut self, word: Address<'_>, value: Option<u32>) {
        self.mark(Operand::Word, 0, word.parameter);
        self.mark(Operand::Value, 0, value);
    }

    /// Marks an operand of the step that is added next.
    fn mark(&mut self, operand: Operand, position: usize, parameter: Option<u32>) {
        let (step, operand, index) = (index(self.commands.len()), operand.into(), index(position));
        self.slots.extend(parameter.map(|parameter| pb::Slot { parameter, step, operand, index }));
    }

    fn add(&mut self, Command { kind, uses }: Command) -> &mut Self {
        self.commands.push(pb::Command { kind: Some(kind), external_id: 0 });
        self.uses.extend(uses.into_iter().map(|handle| (handle.id, handle)));
        self
    }
}

impl Device {
    /// Has the daemon check the steps, and runs none of them. Their kernels must be on this chip.
    pub async fn record(&self, Recorder { commands, slots, uses }: Recorder) -> Result<Recording> {
        let device = self.id();
        let request = pb::CreateRecordingRequest { device: Some(device), slots, commands };
        let bytes = request.encoded_len();
        if bytes > MAX_MESSAGE_BYTES {
            let message =
                format!("the recording's {bytes} bytes are over the limit of {MAX_MESSAGE_BYTES}");
            return Err(Error::new(Reason::OverLimit, message));
        }
        let create = async move |client: Client| {
            let created = client.recording_service().create_recording(request).await?;
            let (kind, id) = (handle::Kind::Recording, created.into_inner().recording);
            let handle = Handle::holding(client, kind, id, device, uses.into_values().collect());
            Ok(Recording { handle })
        };
        self.client.create(Class::Data(bytes), create).await
    }
}

impl Recording {
    pub fn handle(&self) -> u64 {
        self.handle.id
    }

    fn command(&self, values: impl IntoIterator<Item = Argument>) -> Command {
        let mut uses = vec![self.handle.clone()];
        let values = values.into_iter().map(|value| value.encode(&mut uses)).collect();
        let request = pb::ReplayRequest { recording: self.handle.id, values, stream: 0 };
        Command { kind: Kind::Replay(request), uses }
    }
}

impl Stream {
    /// Queues all the recording's steps as one command. `values` has one entry for each parameter.
    pub async fn replay(
        &self,
        recording: &Recording,
        values: impl IntoIterator<Item = Argument>,
    ) -> Result<()> {
        self.queue(recording.command(values)).await
    }
}

impl Client {
    /// Runs a recording to its end. `values` has one entry for each parameter.
    pub async fn replay(
        &self,
        recording: &Recording,
        values: impl IntoIterator<Item = Argument>,
    ) -> Result<()> {
        recording.command(values).call(self).await.map(drop)
    }
}
