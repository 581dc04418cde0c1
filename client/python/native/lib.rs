//! `npud._native`: the client crate's interface for the package's Python code.
//!
//! A method that may wait returns a [`runtime::call::Call`]. The Python code finishes the call by
//! blocking, or on an event loop. No thread of this module ever takes the GIL.

mod convert;
mod error;
mod objects;
mod runtime;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    const SET_BUFFER_BYTES: u64 = npud_client::SetLayout::BUFFER_BYTES;

    #[pymodule_export]
    use crate::{
        convert::span::Span,
        objects::admin::{Admin, Profiler, Subscription},
        objects::buffer::{Attachment, Buffer},
        objects::client::{Client, connect_plain_tcp, connect_tls, connect_unix},
        objects::host::{HostBuffer, allocate_host, copy_blocks},
        objects::launch::{Function, Module},
        objects::local::{Memory, Publication, local_releases_finished, register_framework},
        objects::prepared::Prepared,
        objects::recording::Recording,
        objects::set::{Draft, ResidentSet, check_grants, lay_out_set},
        objects::stream::{Event, Pending, Stream},
        objects::team::{Block, Team},
        runtime::call::Call,
        runtime::doorbell::Doorbell,
        runtime::region::Returned,
    };
}
