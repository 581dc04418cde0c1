//! Only a name's exporter can add to its whitelist. So for a publication, the daemon relays each
//! importer's TGID to the owner, through the owner's `Hold` call.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use dashmap::DashMap;
use npud_acl::IpcName;
use npud_proto::v1::{self as pb, hold_response::Event};
use tokio::sync::oneshot;

use super::names::Listing;
use crate::broker::access::ProcessKey;
use crate::broker::fields::quoted;
use crate::broker::lease::Lease;
use crate::device::Importer;
use crate::error::{Because, Error, Reason, Result};

pub const OWNER_TIMEOUT: Duration = Duration::from_secs(3);

/// The whitelist orders that wait for an answer, each with the lease that must give it.
pub type Relay = DashMap<u64, (u64, oneshot::Sender<String>)>;

pub struct Publication {
    pub owner: ProcessKey,
    pub lease: Arc<Lease>,
    pub ipc_name: IpcName,
    /// Where the buffer starts in the memory that the name covers.
    pub offset: u64,
    pub listing: Option<Listing>,
    pub relay: Arc<Relay>,
}

impl Publication {
    /// Sends the order now. The future returns the name after the owner has whitelisted `importer`.
    pub fn whitelist(&self, importer: Importer) -> impl Future<Output = Result<IpcName>> + use<> {
        let (lease, name) = (self.lease.clone(), self.ipc_name.clone());
        let (order, (reply, answer)) = (lease.handles.next_handle(), oneshot::channel());
        self.relay.insert(order, (lease.id, reply));
        let pending =
            scopeguard::guard(self.relay.clone(), move |relay| drop(relay.remove(&order)));
        let (Importer { bare_tgid, sdid }, ipc_name) =
            (importer, Bytes::copy_from_slice(name.as_bytes()));
        let event = Some(Event::Whitelist(pb::WhitelistOrder { order, ipc_name, bare_tgid, sdid }));
        if let Some(events) = lease.events.as_ref().and_then(|events| events.upgrade()) {
            // An owner whose backlog is full has stopped reading, so the order times out.
            let _ = events.try_send(Ok(pb::HoldResponse { event, grace: None }));
        }
        async move {
            let _pending = pending;
            tokio::select! {
                Ok(error) = answer => if error.is_empty() {
                    Ok(name)
                } else {
                    let message = format!("the buffer's owner could not whitelist the process: {}", quoted(&error));
                    Err(Reason::OwnerRefused.because(message))
                },
                _ = lease.ended.wait() => Err(owner_gone()),
                () = tokio::time::sleep(OWNER_TIMEOUT) => {
                    let message = format!("the buffer's owner did not answer within {OWNER_TIMEOUT:?}; it may be stopped");
                    Err(Reason::OwnerSilent.because(message))
                }
            }
        }
    }

    pub fn release_name(&self) {
        self.listing.iter().for_each(Listing::release);
    }
}

pub fn owner_gone() -> Error {
    Reason::OwnerGone.because("the process that published the buffer has ended, or lost its lease")
}
