//! A thin async client for npud.
//!
//! A [`Client`] holds a lease, and everything made through it goes when the lease does. Handles
//! such as [`Buffer`] release their object when the last clone is dropped, on any thread.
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
//! The feature `attach` maps shared memory into this process, and publishes its own, through its
//! own CANN. The feature `sim` does the same through the simulator.

mod admin;
mod binding;
mod buffer;
mod bulk;
mod client;
mod command;
mod device;
mod error;
mod event;
mod handle;
mod hold;
mod host_buffer;
mod host_copy;
mod launch;
mod link;
#[cfg(feature = "attach")]
mod local;
mod module;
mod notice;
mod remote;
mod set;
mod share;
mod staging;
mod stream;
mod submission;
mod symmetric;
mod team;
mod tls;
mod trace;
mod unary;

pub use buffer::{Address, Buffer};
pub use client::Client;
pub use command::{Signal, Transfer, Wait};
pub use device::{Device, VISIBLE_DEVICES};
pub use error::{Error, ErrorKind, FailedCommands, Result};
pub use event::Event;
pub use host_buffer::HostBuffer;
pub use launch::{Argument, Launch, TritonLayout};
#[cfg(feature = "attach")]
pub use local::{AttachedSet, LocalMemory, Mapping, Publication};
pub use module::{Function, Module};
pub use notice::Notice;
pub use npud_proto::v1::grantee::Who as Grantee;
pub use npud_proto::v1::{
    Access, Comparison, ComputeGroup, Device as DeviceInfo, DeviceMemory, DeviceRights,
    DeviceState, Finding, Grant, Holder, HolderKind, LaunchAttributes, LocalProcess, MarkKind,
    MemoryKind, Name, Quorum, Quota, RecordKind, Satisfied, SetSummary, SharedUser,
    StartProfilerRequest as ProfilerOptions, SubscribeRequest as TraceFilter,
    SubscribeResponse as TraceBatch, Tensor, TraceRecord, Usage, Verdict,
    WhoAmIResponse as Identity,
};
pub use set::{DraftSet, Eviction, ResidentSet};
pub use share::{Attachment, Importer};
pub use stream::{Pending, Stream, StreamOptions};
pub use symmetric::{Bits, Element, Source, Symmetric};
pub use team::{Team, TeamShape};
pub use tls::Tls;
pub use trace::Profiler;
