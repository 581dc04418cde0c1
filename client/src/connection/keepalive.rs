//! The lease keepalive: the `Hold` call, which keeps a client's lease and delivers its notices.

use std::sync::Weak;
use std::time::{Duration, Instant};

use npud_proto::v1::hold_response::Event as HoldEvent;
use npud_proto::v1::{self as pb, lease_service_client::LeaseServiceClient};
use tonic::Streaming;

use crate::connection::notice::Notice;
use crate::connection::remote::{RETRY_PAUSE, Remote};
use crate::connection::{Connection, Transport};
use crate::{Client, Error, Reason, Result};

/// Reads the first response of a `Hold` call: the lease and its grace time.
pub(crate) async fn read_lease(
    events: &mut Streaming<pb::HoldResponse>,
) -> Result<(u64, Duration)> {
    match events.message().await? {
        Some(pb::HoldResponse { event: Some(HoldEvent::Lease(lease)), grace }) => {
            Ok((lease, grace.and_then(|grace| grace.try_into().ok()).unwrap_or_default()))
        }
        _ => Err(Error::unexpected("no lease")),
    }
}

/// Resumes the lease on a new connection. It holds no `Client`, so the client can still be dropped.
async fn resume(
    transport: Transport,
    remote: &Remote,
    lease: u64,
) -> Result<Streaming<pb::HoldResponse>> {
    let (start, mut leases) = (Instant::now(), LeaseServiceClient::new(transport));
    loop {
        let attempt = async {
            let request = pb::HoldRequest { resumable: true, resume: lease };
            let mut events = leases.hold(request).await?.into_inner();
            read_lease(&mut events).await.map(|_| events)
        };
        match attempt.await {
            // The broken connection counts against a quota until the daemon has noticed.
            Err(error)
                if (error.is(Reason::Disconnected) || error.is(Reason::OverQuota))
                    && start.elapsed() < remote.grace() =>
            {
                tokio::time::sleep(RETRY_PAUSE).await
            }
            outcome => return outcome,
        }
    }
}

pub(crate) async fn keep_alive(
    connection: Weak<Connection>,
    mut events: Streaming<pb::HoldResponse>,
) {
    let cause = loop {
        let event = events.message().await;
        let Some(client) = connection.upgrade().map(Client) else { return };
        match event
            .map_err(Error::from)
            .and_then(|event| event.ok_or_else(|| Error::disconnected("its lease has ended")))
            .map(|response| response.event)
        {
            Ok(Some(HoldEvent::Notice(notice))) => client.0.notices.post(notice.into()),
            Ok(Some(HoldEvent::Superseded(it))) => client.0.notices.post_superseded(it.attachment),
            #[cfg(feature = "attach")]
            Ok(Some(HoldEvent::Whitelist(order))) => {
                tokio::spawn(crate::local::whitelist_importer(client, order));
            }
            Ok(_) => {}
            Err(cause) => {
                client.0.remote.iter().for_each(|remote| remote.note_break(&cause));
                let Some(remote) = client.0.remote.clone().filter(|_| client.may_survive(&cause))
                else {
                    break cause;
                };
                let (transport, lease) = (client.0.transport.clone(), client.identity().lease);
                drop(client);
                match resume(transport, &remote, lease).await {
                    Ok(resumed) => events = resumed,
                    Err(cause) => break cause,
                }
            }
        }
    };
    if let Some(connection) = connection.upgrade() {
        connection.remote.iter().for_each(|remote| remote.set_grace(Duration::ZERO));
        connection.kept.note_end_of_lease();
        connection.notices.post(Notice::Disconnected { cause });
    }
}
