//! A TCP connection that asks to become a ring, or to carry a transfer.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::select;
use npud_ring::{Channel, Connected, handshake};

use super::transfer::Transfer;
use super::{Offer, spare_descriptor};
use crate::descriptors::Descriptors;
use crate::error::{Because, Reason, Result};
use crate::rpc::caller::Api;
use crate::rpc::sockets::ConnectionPermit;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);

enum Granted {
    /// One descriptor is for the socket, and one for its epoll instance.
    Ring(Offer, [Descriptors; 2]),
    Transfer(Transfer),
}

fn grant(api: &Api, permit: &ConnectionPermit, request: &handshake::Request) -> Result<Granted> {
    if let Some(transfer) = Transfer::offer(api, &permit.peer, request)? {
        return Ok(Granted::Transfer(transfer));
    }
    let descriptors = [spare_descriptor()?, spare_descriptor()?];
    Ok(Granted::Ring(Offer::make(api, &permit.peer, request)?, descriptors))
}

/// `permit` counts the connection until its ring begins, or until its transfer ends. Both end when
/// `invalidated` does.
pub async fn serve(
    api: Arc<Api>,
    mut connection: impl Connected,
    permit: ConnectionPermit,
    invalidated: impl Future<Output = ()>,
) -> io::Result<()> {
    let handshake = async {
        let request = handshake::read_request(&mut connection).await?;
        match grant(&api, &permit, &request) {
            Ok(granted) => {
                handshake::accept_remote(&mut connection).await?;
                Ok(Some((granted, connection)))
            }
            Err(error) => {
                handshake::refuse_remote(connection, (&error).into()).await.map(|()| None)
            }
        }
    };
    let cause = "the connection was closed, because its certificate is no longer accepted";
    let mut cut = pin!(invalidated.map(|()| Reason::Disconnected.because(cause)));
    let accepted = tokio::select! {
        biased;
        _ = &mut cut => None,
        accepted = tokio::time::timeout(HANDSHAKE_TIME, permit.in_time(handshake)) => accepted??,
    };
    match accepted {
        Some((Granted::Ring(offer, _descriptors), connection)) => {
            drop(permit);
            let outdated = pin!(offer.call.lease.outdates(&offer.call.peer));
            let cut = select(cut, outdated).map(|either| either.factor_first().0);
            offer.serve(api, Channel::over(connection)?, cut).await;
        }
        Some((Granted::Transfer(transfer), connection)) => {
            transfer.serve(&api, connection, cut).await;
        }
        None => {}
    }
    Ok(())
}
