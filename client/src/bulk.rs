//! A second connection to a remote daemon, for large transfers. On the first one, a small command
//! would wait behind the megabytes that the sockets hold.

use std::sync::Arc;

use npud_proto::v1::lease_service_client::LeaseServiceClient;
use npud_proto::v1::{self as pb, memory_service_client::MemoryServiceClient};
use tokio::sync::Mutex;
use tonic::service::interceptor::InterceptedService;

use crate::Client;
use crate::client::{NameLease, Transport};
use crate::remote::Remote;

/// A smaller transfer holds others up no longer than one inline command does.
const LEAST_BYTES: u64 = npud_proto::MAX_INLINE_BYTES as u64 + 1;

pub(crate) struct BulkConnection {
    remote: Arc<Remote>,
    lease: NameLease,
    /// Made when it is first needed.
    transport: Mutex<Option<Transport>>,
}

impl BulkConnection {
    pub fn beside(remote: &Remote, lease: NameLease) -> Self {
        Self { remote: remote.without_grace(), lease, transport: Mutex::default() }
    }

    /// Gives nothing if the daemon takes no further connection, or cannot be reached just now.
    async fn transport(&self) -> Option<Transport> {
        let mut kept = self.transport.lock().await;
        let transport = match kept.take() {
            Some(transport) => transport,
            None => InterceptedService::new(self.remote.channel().await.ok()?, self.lease.clone()),
        };
        // A transfer cannot be sent twice, so a refusal has to show before it starts.
        LeaseServiceClient::new(transport.clone()).who_am_i(pb::WhoAmIRequest {}).await.ok()?;
        Some(kept.insert(transport).clone())
    }
}

impl Client {
    /// For an upload or a download of `size` bytes.
    pub(crate) async fn bulk_service(&self, size: u64) -> MemoryServiceClient<Transport> {
        let transport = match &self.0.bulk {
            Some(bulk) if size >= LEAST_BYTES => bulk.transport().await,
            _ => None,
        };
        transport.map_or_else(|| self.memory_service(), MemoryServiceClient::new)
    }
}
