//! A TCP connection that asks to become a ring.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use npud_ring::{Connected, handshake};

use super::{Offer, spare_descriptor};
use crate::error::{Because, Reason};
use crate::rpc::caller::Api;
use crate::rpc::sockets::ConnectionPermit;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);

/// `permit` counts the connection until its ring begins. The ring ends when `invalidated` does.
pub async fn serve(
    api: Arc<Api>,
    mut connection: impl Connected,
    permit: ConnectionPermit,
    invalidated: impl Future<Output = ()>,
) -> io::Result<()> {
    let handshake = async {
        let request = handshake::read_request(&mut connection).await?;
        // One is for the socket, and one for its epoll instance.
        let offered = spare_descriptor().and_then(|first| {
            Ok(((first, spare_descriptor()?), Offer::make(&api, &permit.peer, &request)?))
        });
        match offered {
            Ok(offered) => Ok(Some((offered, handshake::accept_remote(connection).await?))),
            Err(error) => {
                handshake::refuse_remote(connection, (&error).into()).await.map(|()| None)
            }
        }
    };
    let mut invalidated = pin!(invalidated);
    let accepted = tokio::select! {
        biased;
        () = &mut invalidated => None,
        accepted = tokio::time::timeout(HANDSHAKE_TIME, permit.in_time(handshake)) => accepted??,
    };
    let Some(((_descriptors, offer), channel)) = accepted else { return Ok(()) };
    drop(permit);
    let cause = "the connection was closed, because its certificate is no longer accepted";
    offer.serve(api, channel, invalidated.map(|()| Reason::Disconnected.because(cause))).await;
    Ok(())
}
