//! A thin async client for npud.
//!
//! A [`Client`] holds a lease. Every object that the client creates is released when the lease
//! ends. Handles such as [`Buffer`] release their object when the last clone is dropped, on any
//! thread.
//!
//! ```no_run
//! use npud_client::{Client, Launch};
//!
//! # async fn example(object: Vec<u8>, input: Vec<u8>) -> npud_client::Result<()> {
//! let client = Client::connect().await?;
//! let device = client.device(0).await?;
//! let vector = device.allocate(4096).await?;
//! let add = device.load_module(object, None).await?.function("add_f32")?;
//!
//! // These return once the command is queued.
//! let stream = device.create_stream().await?;
//! stream.write(&vector, input).await?;
//! stream.launch(Launch::new(&add, 1).arg(&vector).arg(&vector).arg(&vector).arg(1024_u64)).await?;
//! let doubled = stream.read(&vector, 4096).await?;
//! println!("{:?}", doubled.await?);
//! # Ok(()) }
//! ```
//!
//! With the feature `attach`, this process can map shared memory and publish its own memory,
//! through its own CANN. The feature `sim` does the same through the simulator.

mod admin;
mod command;
mod connection;
mod device;
mod error;
#[cfg(feature = "attach")]
mod local;
mod memory;
mod program;
mod rings;
mod share;
mod stream;
mod team;
mod trace;

pub use command::launch::{Argument, Launch, TritonLayout};
pub use command::module::{Function, Module};
pub use command::recording::{Recorder, Recording};
pub use command::{Signal, Transfer, Wait};
pub use connection::Client;
pub use connection::notice::Notice;
pub use connection::tls::Tls;
pub use device::{Device, VISIBLE_DEVICES};
pub use error::{Error, ErrorKind, FailedCommands, Result};
#[cfg(feature = "attach")]
pub use local::{
    AttachOptions, AttachedSet, Framework, LocalMemory, Mapping, Publication,
    local_releases_finished, use_simulator,
};
pub use memory::blocks::Blocks;
pub use memory::buffer::{Address, Buffer};
pub use memory::host_buffer::HostBuffer;
pub use npud_proto::Reason;
pub use npud_proto::v1::grantee::Who as Grantee;
pub use npud_proto::v1::{
    Access, AskCannRequest, AskCannResponse, CannQuestion, Comparison, ComputeGroup,
    Device as DeviceInfo, DeviceMemory, DeviceRights, DeviceState, Finding, Grant, Holder,
    HolderKind, Keeper, LaunchAttributes, LocalProcess, MarkKind, MemoryKind, Name, Quorum, Quota,
    RecordKind, Satisfied, SetSummary, SharedUser, StartProfilerRequest as ProfilerOptions,
    SubscribeRequest as TraceFilter, SubscribeResponse as TraceBatch, Tensor, TraceRecord, Usage,
    UserUsage, Verdict, WhoAmIResponse as Identity,
};
pub use share::draft::{DraftOptions, DraftSet};
pub use share::layout::SetLayout;
pub use share::set::{Eviction, FindOptions, ResidentSet, Verification};
pub use share::{Attachment, Importer};
pub use stream::event::Event;
pub use stream::{Pending, Stream, StreamOptions};
pub use team::symmetric::{Bits, Element, Source, Symmetric};
pub use team::{Team, TeamShape};
pub use trace::Profiler;
