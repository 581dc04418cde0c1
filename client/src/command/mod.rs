//! Commands, built once for both ways of sending them: as a call, or on a stream.

pub(crate) mod launch;
pub(crate) mod module;
pub(crate) mod recording;
mod unary;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use npud_proto::v1::{self as pb, command::Kind, command_result::Value};
use npud_ring::calls::{Action, Reply};

use crate::connection::handle::Handle;
use crate::connection::room::{Class, Permit};
use crate::rings::calls::{Sent, reply_to};
use crate::{Address, Client, Comparison, Error, Quorum, Result, Satisfied};

/// One piece of a copy.
#[derive(Clone)]
pub struct Transfer<'a> {
    pub(crate) dst: Address<'a>,
    src: Option<Address<'a>>,
    pub(crate) data: Bytes,
    pub(crate) size: u64,
}

impl<'a> Transfer<'a> {
    pub fn new(dst: impl Into<Address<'a>>, src: impl Into<Address<'a>>, size: u64) -> Self {
        Self { dst: dst.into(), src: Some(src.into()), data: Bytes::new(), size }
    }

    /// Up to 2 MiB of host memory. All pieces of a command must fit in one 4 MiB request.
    pub fn from_host(dst: impl Into<Address<'a>>, data: impl Into<Bytes>) -> Self {
        let (dst, data) = (dst.into(), data.into());
        // On the wire, no data means that there is a device source.
        Self { dst, src: data.is_empty().then_some(dst), size: data.len() as u64, data }
    }
}

/// An update of a signal word: a 4-byte-aligned `i32` in device memory.
#[derive(Clone, Copy)]
pub struct Signal<'a> {
    pub(crate) word: Address<'a>,
    op: pb::SignalOp,
    value: i32,
    pub(crate) request_id: &'a str,
    parameter: Option<u32>,
}

impl<'a> Signal<'a> {
    pub fn set(word: impl Into<Address<'a>>, value: i32) -> Self {
        Self { word: word.into(), op: pb::SignalOp::Set, value, request_id: "", parameter: None }
    }

    /// Wraps on overflow.
    pub fn add(word: impl Into<Address<'a>>, value: i32) -> Self {
        Self { op: pb::SignalOp::Add, ..Self::set(word, value) }
    }

    /// Makes the signal, and its put if it has one, safe to send again. The daemon applies only one
    /// of this client's requests that have the same id.
    pub fn request_id(self, request_id: &'a str) -> Self {
        Self { request_id, ..self }
    }

    /// In a [`Recorder`](crate::Recorder), makes the value a parameter, which is an `i32`.
    pub fn marked(self, parameter: u32) -> Self {
        Self { parameter: Some(parameter), ..self }
    }

    fn encode(self) -> Option<pb::SignalUpdate> {
        Some(pb::SignalUpdate { word: self.word.encode(), op: self.op.into(), value: self.value })
    }
}

/// A condition on a signal word, to wait for or to test.
#[derive(Clone, Copy)]
pub struct Wait<'a> {
    word: Address<'a>,
    comparison: Comparison,
    value: i32,
    pub(crate) timeout: Option<Duration>,
    parameter: Option<u32>,
}

impl<'a> Wait<'a> {
    pub fn until(word: impl Into<Address<'a>>, comparison: Comparison, value: i32) -> Self {
        Self { word: word.into(), comparison, value, timeout: None, parameter: None }
    }

    /// In a [`Recorder`](crate::Recorder), makes the value a parameter, which is an `i32`.
    pub fn marked(self, parameter: u32) -> Self {
        Self { parameter: Some(parameter), ..self }
    }

    /// Zero tests once. A wait for several conditions takes the shortest of their timeouts.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

pub(crate) struct Command {
    pub kind: Kind,
    /// These handles are held until the command ends, so that no release reaches the daemon first.
    pub uses: Vec<Arc<Handle>>,
}

/// What a completed command returns, if anything.
pub(crate) type Output = Option<Value>;

impl Command {
    fn at(address: Address<'_>, kind: Kind) -> Self {
        Self { kind, uses: vec![address.handle.clone()] }
    }

    pub fn write(dst: Address<'_>, data: Bytes) -> Self {
        Self::at(dst, Kind::Write(pb::WriteRequest { dst: dst.encode(), data, stream: 0 }))
    }

    pub fn read(src: Address<'_>, size_bytes: u64) -> Self {
        Self::at(src, Kind::Read(pb::ReadRequest { src: src.encode(), size_bytes, stream: 0 }))
    }

    pub fn fill(dst: Address<'_>, size_bytes: u64, value: u8) -> Self {
        let request =
            pb::FillRequest { dst: dst.encode(), size_bytes, value: value.into(), stream: 0 };
        Self::at(dst, Kind::Fill(request))
    }

    pub fn copy(transfers: &[Transfer<'_>]) -> Self {
        let (transfers, uses) = encode_transfers(transfers);
        Self { kind: Kind::Copy(pb::CopyRequest { transfers, ..Default::default() }), uses }
    }

    pub fn put_signal(transfers: &[Transfer<'_>], signal: Signal<'_>) -> Self {
        let (transfers, mut uses) = encode_transfers(transfers);
        uses.push(signal.word.handle.clone());
        let (update, request_id) = (signal.encode(), signal.request_id.to_owned());
        let request = pb::PutSignalRequest { transfers, update, request_id, ..Default::default() };
        Self { kind: Kind::PutSignal(request), uses }
    }

    pub fn wait_many(waits: &[Wait<'_>], quorum: Quorum) -> Self {
        let (conditions, uses) = encode_conditions(waits);
        let timeout = encode_duration(waits.iter().filter_map(|wait| wait.timeout).min());
        let request = pb::WaitManyRequest { conditions, quorum: quorum.into(), timeout, stream: 0 };
        Self { kind: Kind::WaitMany(request), uses }
    }

    pub fn test(waits: &[Wait<'_>]) -> Self {
        let (conditions, uses) = encode_conditions(waits);
        Self { kind: Kind::Test(pb::TestRequest { conditions, stream: 0 }), uses }
    }

    pub fn fetch(word: Address<'_>) -> Self {
        Self::at(word, Kind::Fetch(pb::FetchRequest { word: word.encode(), stream: 0 }))
    }

    /// Sends the command as a call of its own: through a ring if it can, and else as a unary call.
    pub async fn call(self, client: &Client) -> Result<Output> {
        if let Some(outcome) = Box::pin(self.call_on_ring(client)).await {
            return outcome;
        }
        let class = self.class();
        let call = async |client, permit| self.call_with(&client, permit).await;
        Box::pin(client.in_turn(class, call)).await
    }

    /// Returns `None` if the call must use gRPC.
    async fn call_on_ring(&self, client: &Client) -> Option<Result<Output>> {
        // A team's command has its place in the team's stream.
        let device =
            self.uses.iter().try_fold(None, |first, it| Some(first.or(Some(it.device?))))??;
        npud_ring::calls::method_of(&self.kind)?;
        client.0.dropped.finished().await;
        let command = || Action::Run(pb::Command { kind: Some(self.kind.clone()), external_id: 0 });
        let leave = |mut sent: Sent| {
            sent.cancel();
            let uses = self.uses.clone();
            client.0.dropped.spawn(async move { (sent.reply().await, uses) });
        };
        match reply_to(client.send_on_ring(device, command)?, leave).await {
            Ok(Reply { error: Some(error), .. }) => Some(Err(error.into())),
            Ok(Reply { result, .. }) => Some(Ok(result.and_then(|result| result.value))),
            // The ring has ended. Repeating a read does no harm.
            Err(_) if matches!(self.kind, Kind::Read(_) | Kind::Fetch(_)) => None,
            Err(error) => Some(Err(error)),
        }
    }

    async fn call_with(self, client: &Client, permit: Permit) -> Result<Output> {
        let mut sent = client.sent((permit, self.uses));
        sent.word = match &self.kind {
            Kind::Wait(wait) => wait.word,
            Kind::WaitMany(waits) => waits.conditions.first().and_then(|first| first.word),
            _ => None,
        };
        let outcome = Self::send(self.kind, client).await;
        sent.end();
        outcome
    }

    fn class(&self) -> Class {
        let bytes = self.kind.encoded_len();
        match &self.kind {
            Kind::Wait(_) | Kind::WaitMany(_) | Kind::WaitEvent(_) | Kind::Barrier(_) => {
                Class::Wait
            }
            Kind::Signal(_) | Kind::Fetch(_) | Kind::Test(_) => Class::Signal(bytes),
            Kind::Replay(_) => Class::Wait,
            Kind::Launch(_) => Class::Launch(bytes),
            Kind::Read(read) => Class::Data(usize::try_from(read.size_bytes).unwrap_or(usize::MAX)),
            _ => Class::Data(bytes),
        }
    }

    async fn send(kind: Kind, client: &Client) -> Result<Output> {
        Ok(match kind {
            Kind::Read(request) => {
                Some(Value::Data(client.memory_service().read(request).await?.into_inner().data))
            }
            Kind::Wait(request) => {
                Some(Value::Word(client.signal_service().wait(request).await?.into_inner().value))
            }
            Kind::Fetch(request) => {
                Some(Value::Word(client.signal_service().fetch(request).await?.into_inner().value))
            }
            Kind::Test(request) => {
                Some(Value::Words(client.signal_service().test(request).await?.into_inner()))
            }
            Kind::WaitMany(request) => {
                let satisfied =
                    client.signal_service().wait_many(request).await?.into_inner().satisfied;
                Some(Value::Words(pb::TestResponse { satisfied }))
            }
            Kind::Fence(request) => client.team_service().fence(request).await.map(|_| None)?,
            Kind::Quiet(request) => client.team_service().quiet(request).await.map(|_| None)?,
            Kind::Barrier(request) => client.team_service().barrier(request).await.map(|_| None)?,
            Kind::Write(request) => client.memory_service().write(request).await.map(|_| None)?,
            Kind::Copy(request) => client.memory_service().copy(request).await.map(|_| None)?,
            Kind::CopyHost(request) => {
                client.memory_service().copy_host(request).await.map(|_| None)?
            }
            Kind::CopyBlocks(request) => {
                client.memory_service().copy_blocks(request).await.map(|_| None)?
            }
            Kind::Fill(request) => client.memory_service().fill(request).await.map(|_| None)?,
            Kind::Launch(request) => {
                Some(Value::Timings(client.kernel_service().launch(request).await?.into_inner()))
            }
            Kind::Replay(request) => {
                client.recording_service().replay(request).await.map(|_| None)?
            }
            Kind::Mark(request) => client.trace_service().mark(request).await.map(|_| None)?,
            Kind::Signal(request) => client.signal_service().signal(request).await.map(|_| None)?,
            Kind::PutSignal(request) => {
                client.signal_service().put_signal(request).await.map(|_| None)?
            }
            Kind::RecordEvent(request) => {
                client.event_service().record_event(request).await.map(|_| None)?
            }
            Kind::WaitEvent(request) => {
                client.event_service().wait_event(request).await.map(|_| None)?
            }
            Kind::Synchronize(request) => {
                client.stream_service().synchronize(request).await.map(|_| None)?
            }
        })
    }
}

impl From<Signal<'_>> for Command {
    fn from(signal: Signal<'_>) -> Self {
        let (update, request_id) = (signal.encode(), signal.request_id.to_owned());
        let request = pb::SignalRequest { update, request_id, ..Default::default() };
        Self::at(signal.word, Kind::Signal(request))
    }
}

impl From<Wait<'_>> for Command {
    fn from(Wait { word, comparison, value, timeout, .. }: Wait<'_>) -> Self {
        let (comparison, timeout) = (comparison.into(), encode_duration(timeout));
        let request =
            pb::WaitRequest { word: word.encode(), comparison, value, timeout, stream: 0 };
        Self::at(word, Kind::Wait(request))
    }
}

fn encode_transfers(transfers: &[Transfer<'_>]) -> (Vec<pb::Transfer>, Vec<Arc<Handle>>) {
    let encode = |Transfer { dst, src, data, size }: &Transfer<'_>| pb::Transfer {
        dst: dst.encode(),
        src: src.and_then(Address::encode),
        size_bytes: *size,
        data: data.clone(),
    };
    let addresses =
        transfers.iter().flat_map(|transfer| [Some(transfer.dst), transfer.src]).flatten();
    let uses = addresses.map(|address| address.handle.clone()).collect();
    (transfers.iter().map(encode).collect(), uses)
}

fn encode_conditions(waits: &[Wait<'_>]) -> (Vec<pb::Condition>, Vec<Arc<Handle>>) {
    let encode = |&Wait { word, comparison, value, .. }: &Wait<'_>| {
        let condition = pb::Condition { word: word.encode(), comparison: comparison.into(), value };
        (condition, word.handle.clone())
    };
    waits.iter().map(encode).unzip()
}

pub(crate) fn encode_duration(duration: Option<Duration>) -> Option<prost_types::Duration> {
    duration.map(|duration| {
        duration.try_into().unwrap_or(prost_types::Duration { seconds: i64::MAX, nanos: 0 })
    })
}

pub(crate) fn into_data(output: Output) -> Result<Bytes> {
    match output {
        Some(Value::Data(data)) => Ok(data),
        _ => Err(Error::unexpected("no data for a read")),
    }
}

pub(crate) fn into_word(output: Output) -> Result<i32> {
    match output {
        Some(Value::Word(word)) => Ok(word),
        _ => Err(Error::unexpected("no value for a wait")),
    }
}

pub(crate) fn into_words(output: Output) -> Result<Vec<Satisfied>> {
    match output {
        Some(Value::Words(words)) => Ok(words.satisfied),
        _ => Err(Error::unexpected("no values for a test")),
    }
}

pub(crate) fn into_durations(output: Output) -> Result<Vec<Duration>> {
    match output {
        Some(Value::Timings(timings)) => {
            Ok(timings.durations.into_iter().map(|it| it.try_into().unwrap_or_default()).collect())
        }
        _ => Err(Error::unexpected("no times for a timed launch")),
    }
}
