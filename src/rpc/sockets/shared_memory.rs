//! A local connection that asks for shared memory: a ring, or a host buffer.

use std::io;

use npud_ring::handshake::{self, Request, Response};
use npud_ring::{Doorbell, segment};
use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;

use super::connection::ConnectionPermit;
use crate::error::{Because, Error, Reason};
use crate::quota::{Payer, Resource};
use crate::rpc::caller::Api;

/// `permit` counts the connection, until a ring's stream counts for it. It is served even if it is
/// over its user's quota of connections, as long as it is quick.
pub async fn serve(api: &Api, mut socket: UnixStream, permit: ConnectionPermit) -> io::Result<()> {
    let Request { version, lease, resource } =
        permit.in_time(handshake::read_request(&mut socket)).await?;
    let peer = permit.peer.clone();
    let (bell, caller) = (Doorbell::new(socket), api.caller(peer.clone(), Some(lease), 0));
    let refuse =
        |error: &Error| bell.answer(&Response { error: Some(error.into()), host_buffer: 0 }, None);
    // This pays for a ring's socket, or for a host buffer's file until it has been sent.
    let Some(_descriptor) = crate::descriptors::spare() else {
        let problem = "the daemon has no file descriptor to spare; raise its limit on open files";
        return refuse(&Error::no_shared_memory(io::Error::other(problem)));
    };
    match resource.filter(|_| version == handshake::VERSION) {
        Some(handshake::Resource::Ring(stream)) => {
            let exit = caller.enter("submit");
            let offer = caller.call().and_then(|call| {
                let offer = api.0.commands.offer_ring(call, stream, bell.clone())?;
                Ok((offer, peer.charge(Resource::PinnedMemory, segment::RING_BYTES as u64)?))
            });
            exit.end(offer.as_ref().err());
            let ((offer, file), _charge) = match offer {
                Ok(offer) => offer,
                Err(error) => return refuse(&error),
            };
            bell.answer(&Response::default(), Some(file))?;
            let (deadline, bound) = (permit.deadline(), CancellationToken::new());
            let too_slow = async {
                let timer = tokio::time::sleep_until(deadline?);
                bound.run_until_cancelled(timer).await
            };
            tokio::select! {
                outcome = offer.serve((permit, bound.clone().drop_guard())) => {
                    outcome.unwrap_or_else(|error| bell.send_close_reason(&(&error).into()));
                }
                Some(()) = too_slow => {}
            }
            Ok(())
        }
        Some(handshake::Resource::HostBuffer(request)) => {
            let exit = caller.enter("allocate_host");
            let made = async {
                let call = caller.call()?;
                Ok((api.0.memory.allocate_host(&call, request).await?, call))
            };
            let made = made.await;
            exit.end(made.as_ref().err());
            match made {
                Ok(((host_buffer, file), call)) => bell
                    .answer(&Response { error: None, host_buffer }, Some(file))
                    .inspect_err(|_| drop(api.0.memory.free(&call, host_buffer))),
                Err(error) => refuse(&error),
            }
        }
        None => refuse(&Reason::NoSharedMemory.because(format!(
            "the client's shared memory is version {version}, not {}",
            handshake::VERSION
        ))),
    }
}
