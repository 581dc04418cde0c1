//! A second connection to a remote daemon, for large transfers. On the first one, a small command
//! would wait behind the megabytes that the sockets hold.

use std::sync::Arc;
use std::time::{Duration, Instant};

use npud_proto::v1::lease_service_client::LeaseServiceClient;
use npud_proto::v1::{self as pb, memory_service_client::MemoryServiceClient};
use tokio::sync::Mutex;
use tonic::service::interceptor::InterceptedService;

use crate::Client;
use crate::client::{NameLease, Transport};
use crate::remote::Remote;

/// A smaller transfer holds others up no longer than one inline command does.
const LEAST_BYTES: u64 = npud_proto::MAX_INLINE_BYTES as u64 + 1;
const RETRY_PAUSE: Duration = Duration::from_secs(10);

pub(crate) struct BulkConnection {
    remote: Arc<Remote>,
    lease: NameLease,
    state: Mutex<State>,
}

enum State {
    Open(Transport),
    Closed { retry: Instant },
}

impl State {
    fn fail(&mut self) {
        *self = Self::Closed { retry: Instant::now() + RETRY_PAUSE };
    }
}

impl BulkConnection {
    pub fn beside(remote: &Remote, lease: NameLease) -> Self {
        let state = Mutex::new(State::Closed { retry: Instant::now() });
        Self { remote: remote.without_grace(), lease, state }
    }

    /// Gives nothing if the daemon takes no further connection, or cannot be reached just now.
    async fn transport(&self) -> Option<Transport> {
        let transport = {
            let mut state = self.state.lock().await;
            match &*state {
                State::Open(transport) => transport.clone(),
                State::Closed { retry } if Instant::now() < *retry => return None,
                State::Closed { .. } => {
                    let channel = self.remote.channel().await.inspect_err(|_| state.fail()).ok()?;
                    let transport = InterceptedService::new(channel, self.lease.clone());
                    *state = State::Open(transport.clone());
                    transport
                }
            }
        };
        // A transfer cannot be sent twice, so a refusal has to show before it starts.
        let mut leases = LeaseServiceClient::new(transport.clone());
        if leases.who_am_i(pb::WhoAmIRequest {}).await.is_err() {
            self.state.lock().await.fail();
            return None;
        }
        Some(transport)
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
