//! A local connection that asks for shared memory: a ring, or a host buffer.

use std::io;
use std::sync::Arc;

use npud_proto::v1 as pb;
use npud_ring::handshake::{self, Resource, Response};
use npud_ring::{Channel, Doorbell, Wakeup, segment};
use tokio::net::UnixStream;

use super::{Offer, resource_of, spare_descriptor};
use crate::error::Error;
use crate::rpc::caller::{Api, Caller};
use crate::rpc::sockets::ConnectionPermit;

/// `permit` counts the connection until its ring begins. It is served even if it is over its user's
/// quota of connections, as long as it is quick.
pub async fn serve(
    api: Arc<Api>,
    mut socket: UnixStream,
    permit: ConnectionPermit,
) -> io::Result<()> {
    let request = permit.in_time(handshake::read_request(&mut socket)).await?;
    let bell = Doorbell::new(socket);
    // This pays for a ring's socket, or for a host buffer's file until it has been sent.
    let _descriptor = match spare_descriptor() {
        Ok(descriptor) => descriptor,
        Err(error) => return refuse(&bell, &error),
    };
    if let Ok(Resource::HostBuffer(wanted)) = resource_of(&request) {
        let caller = api.caller(permit.peer.clone(), Some(request.lease), 0);
        return share_host_buffer(caller, *wanted, &bell).await;
    }
    let offered = Offer::make(&api, &permit.peer, &request).and_then(|offer| {
        let file = segment::create("npud-ring", segment::RING_BYTES);
        let file = file.map_err(Error::no_shared_memory)?;
        let channel = Channel::for_daemon(&file, bell.clone()).map_err(Error::no_shared_memory)?;
        Ok((offer, channel, file))
    });
    let (offer, channel, file) = match offered {
        Ok(offered) => offered,
        Err(error) => return refuse(&bell, &error),
    };
    bell.answer(&Response::default(), Some(file))?;
    let first_bell = offer.call.while_leased(async { Ok(bell.wait().await) });
    match permit.in_time(async { Ok(first_bell.await) }).await? {
        Ok(Wakeup::Rang) => {
            drop(permit);
            offer.serve(api, channel, std::future::pending()).await;
        }
        Ok(Wakeup::Closed(_)) => {}
        Err(error) => bell.send_close_reason(&(&error).into()),
    }
    Ok(())
}

fn refuse(bell: &Doorbell, error: &Error) -> io::Result<()> {
    bell.answer(&Response::refusal(error.into()), None)
}

async fn share_host_buffer(
    caller: Caller<'_>,
    request: pb::AllocateRequest,
    bell: &Doorbell,
) -> io::Result<()> {
    let (memory, exit) = (&caller.broker.memory, caller.enter("allocate_host"));
    let made = async {
        let call = caller.call()?;
        Ok((memory.allocate_host(&call, request).await?, call))
    };
    let made = made.await;
    exit.end(made.as_ref().err());
    match made {
        Ok(((host_buffer, file), call)) => bell
            .answer(&Response { host_buffer, ..Response::default() }, Some(file))
            .inspect_err(|_| drop(memory.free(&call, host_buffer))),
        Err(error) => refuse(bell, &error),
    }
}
