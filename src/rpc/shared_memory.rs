//! A local connection that asks for shared memory: a ring, or a host buffer.

use std::io;

use npud_ring::handshake::{self, Request, Response};
use npud_ring::{Doorbell, segment};
use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;

use super::caller::Api;
use super::connection::Ticket;
use crate::error::{Code, Error};
use crate::quota::{Payer, Resource};

/// `ticket` counts the connection, until a ring's stream counts for it. It is served even if it is
/// over its user's quota of connections, as long as it is quick.
pub async fn serve(api: &Api, mut socket: UnixStream, ticket: Ticket) -> io::Result<()> {
    let Request { version, lease, resource } =
        ticket.in_time(handshake::read_request(&mut socket)).await?;
    let peer = ticket.peer.clone();
    let (bell, caller) = (Doorbell::new(socket), api.caller(peer.clone(), Some(lease), 0));
    let refuse =
        |error: &Error| bell.answer(&Response { error: Some(error.into()), host_buffer: 0 }, None);
    match resource.filter(|_| version == handshake::VERSION) {
        Some(handshake::Resource::Ring(stream)) => {
            let exit = caller.enter("submit");
            let offer = caller.call().and_then(|call| {
                let offer = call.offer_ring(stream, bell.clone())?;
                Ok((offer, peer.charge(Resource::PinnedMemory, segment::RING_BYTES as u64)?))
            });
            exit.end(offer.as_ref().err());
            let ((offer, file), _charge) = match offer {
                Ok(offer) => offer,
                Err(error) => return refuse(&error),
            };
            bell.answer(&Response::default(), Some(file))?;
            let (deadline, bound) = (ticket.deadline(), CancellationToken::new());
            let too_slow = async {
                let timer = tokio::time::sleep_until(deadline?);
                bound.run_until_cancelled(timer).await
            };
            tokio::select! {
                outcome = offer.serve((ticket, bound.clone().drop_guard())) => {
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
                Ok((call.allocate_host(request).await?, call))
            };
            let made = made.await;
            exit.end(made.as_ref().err());
            match made {
                Ok(((host_buffer, file), call)) => bell
                    .answer(&Response { error: None, host_buffer }, Some(file))
                    .inspect_err(|_| drop(call.free(host_buffer))),
                Err(error) => refuse(&error),
            }
        }
        None => refuse(&Code::Unimplemented.because(
            "NO_SHARED_MEMORY",
            format!("the client's shared memory is version {version}, not {}", handshake::VERSION),
        )),
    }
}
