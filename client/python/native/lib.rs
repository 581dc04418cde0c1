//! `npud._native`: the client crate, as the package's Python half calls it.
//!
//! Whatever may wait gives a [`call::Call`], which the Python half finishes by blocking or on an
//! event loop. No thread of this module ever takes the GIL.

mod buffer;
mod call;
mod client;
mod command;
mod doorbell;
mod error;
mod launch;
mod local;
mod names;
mod output;
mod process;
mod session;
mod set;
#[allow(unsafe_code)]
mod span;
mod stream;
mod team;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        buffer::{Attachment, Buffer},
        call::Call,
        client::{Client, connect_plain_tcp, connect_tls, connect_unix},
        doorbell::Doorbell,
        launch::{Function, Module},
        local::{Memory, Publication},
        set::{Draft, ResidentSet},
        span::Span,
        stream::{Event, Pending, Stream},
        team::{Block, Team},
    };
}
