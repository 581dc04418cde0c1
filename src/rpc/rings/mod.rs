//! Connections that carry no gRPC. Each asks for a ring, a shared host buffer, or one large transfer.

mod calls;
mod local;
mod remote;
mod transfer;

use std::io;
use std::sync::Arc;

use npud_ring::handshake::{self, Request};
use npud_ring::{Channel, segment};

pub use local::serve as serve_local;
pub use remote::serve as serve_remote;

use super::caller::Api;
use crate::bounds::{Held, Priority};
use crate::broker::{Call, Peer, command};
use crate::descriptors::{self, Descriptors};
use crate::device::Chip;
use crate::error::{Because, Error, Reason, Result};
use crate::quota::{Charge, Payer, Resource};

/// The buffers of a remote ring's TLS and of its small entries.
const REMOTE_RING_BYTES: usize = 128 << 10;

/// A ring that the daemon has agreed to, and that its client has not taken yet.
struct Offer {
    call: Call,
    purpose: Purpose,
    _memory: (Option<Charge>, Held),
}

enum Purpose {
    Stream(u64),
    Calls(Arc<Chip>),
}

impl Offer {
    fn make(api: &Api, peer: &Arc<Peer>, request: &Request) -> Result<Self> {
        let caller = api.caller(peer.clone(), Some(request.lease), 0);
        match resource_of(request)? {
            handshake::Resource::Ring(stream) => {
                let exit = caller.enter("submit");
                let offer = caller.call().and_then(|call| Self::for_stream(api, call, *stream));
                exit.end(offer.as_ref().err());
                offer
            }
            handshake::Resource::Calls(device) => Self::for_calls(api, caller.call()?, *device),
            handshake::Resource::HostBuffer(_) => {
                Err(Reason::NoSharedMemory.because("a remote client cannot share memory"))
            }
            handshake::Resource::Upload(_) | handshake::Resource::Download(_) => {
                Err(Reason::NoSharedMemory.because("a local client uses a host buffer instead"))
            }
        }
    }

    fn for_stream(api: &Api, call: Call, stream: u64) -> Result<Self> {
        api.0.memory.check_shared_memory()?;
        command::check_ring(&call, stream)?;
        let _memory = match call.peer.is_remote() {
            true => (None, charge_user(&call, REMOTE_RING_BYTES)?),
            false => {
                let charge =
                    call.peer.charge(Resource::PinnedMemory, segment::RING_BYTES as u64)?;
                (Some(charge), call.lease.budget.nothing())
            }
        };
        Ok(Self { call, purpose: Purpose::Stream(stream), _memory })
    }

    /// The client did not ask for this ring's memory, so it counts against no quota.
    fn for_calls(api: &Api, call: Call, device: u32) -> Result<Self> {
        api.0.memory.check_shared_memory()?;
        // Each of the ring's calls would be refused, as on any connection that is over its quota.
        if call.peer.is_over_quota() {
            return Err(Reason::NoSharedMemory.because("the user has no connection to spare"));
        }
        let chip = call.peer.chip(&api.0.host, Some(device))?.clone();
        let _memory = (None, charge_user(&call, segment::RING_BYTES)?);
        Ok(Self { call, purpose: Purpose::Calls(chip), _memory })
    }

    async fn serve(self, api: Arc<Api>, channel: Channel, cut: impl Future<Output = Error>) {
        match self.purpose {
            Purpose::Stream(stream) => command::serve_ring(self.call, stream, channel, cut).await,
            Purpose::Calls(chip) => calls::serve(api, self.call, &chip, channel, cut).await,
        }
    }
}

/// A ring's memory must not make its lease look heavy.
fn charge_user(call: &Call, bytes: usize) -> Result<Held> {
    let mut held = call.lease.budget.charge(bytes, Priority::Ordinary)?;
    held.give_to_user();
    Ok(held)
}

fn resource_of(request: &Request) -> Result<&handshake::Resource> {
    let (version, own) = (request.version, handshake::VERSION);
    request.resource.as_ref().filter(|_| version == own).ok_or_else(|| {
        let message = format!("the client's shared memory is version {version}, not {own}");
        Reason::NoSharedMemory.because(message)
    })
}

fn spare_descriptor() -> Result<Descriptors> {
    let problem = "the daemon has no file descriptor to spare; raise its limit on open files";
    descriptors::spare().ok_or_else(|| Error::no_shared_memory(io::Error::other(problem)))
}
