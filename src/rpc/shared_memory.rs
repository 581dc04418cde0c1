//! A local connection that asks for shared memory: a ring, or a host buffer.

use std::io;
use std::sync::Arc;

use npud_ring::Bell;
use npud_ring::handshake::{self, Request, Response, Wish};
use tokio::net::UnixStream;

use super::caller::Api;
use crate::broker::Peer;
use crate::error::{Code, Error};

/// `slot` counts the connection, until a ring's stream counts for it.
pub async fn serve(
    api: &Api,
    mut socket: UnixStream,
    peer: Arc<Peer>,
    slot: impl Send,
) -> io::Result<()> {
    let Request { version, lease, wish } = handshake::read_request(&mut socket).await?;
    let (bell, caller) = (Bell::new(socket), api.caller(peer, Some(lease), 0));
    let refuse =
        |error: &Error| bell.answer(&Response { error: Some(error.into()), host_buffer: 0 }, None);
    match wish.filter(|_| version == handshake::VERSION) {
        Some(Wish::Ring(stream)) => {
            let exit = caller.enter("submit");
            let offer = caller.call().and_then(|call| call.offer_ring(stream, bell.clone()));
            exit.end(offer.as_ref().err());
            let (offer, file) = match offer {
                Ok(offer) => offer,
                Err(error) => return refuse(&error),
            };
            bell.answer(&Response::default(), Some(file))?;
            if let Err(error) = offer.serve(slot).await {
                bell.say_farewell(&(&error).into());
            }
            Ok(())
        }
        Some(Wish::HostBuffer(request)) => {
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
