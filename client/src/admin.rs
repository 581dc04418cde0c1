//! The operator's calls: listings, diagnosis, drain and reset.

use std::time::Duration;

use npud_proto::v1 as pb;

use crate::command::encode_duration;
use crate::connection::calls::rpc;
use crate::connection::room::Class;
use crate::{Client, Device, Finding, Holder, Result, UserUsage};

/// When all leases are in use, a listing exceeds the default limit on a message's size.
const LISTING_BYTES: usize = 64 << 20;

impl Client {
    /// Lists the holders of device memory, the largest first. Only an admin sees other users.
    pub async fn holders(&self) -> Result<Vec<Holder>> {
        let service = self.admin_service().max_decoding_message_size(LISTING_BYTES);
        Ok(self
            .call(Class::Control, rpc!(service, list_holders(pb::ListHoldersRequest {})))
            .await?
            .holders)
    }

    /// Lists each user's quotas, use and busy time. Only an admin sees other users.
    pub async fn users(&self) -> Result<Vec<UserUsage>> {
        let service = self.admin_service().max_decoding_message_size(LISTING_BYTES);
        Ok(self
            .call(Class::Control, rpc!(service, list_users(pb::ListUsersRequest {})))
            .await?
            .users)
    }

    /// Aborts a lease's work and frees its memory. Only an admin may end another user's lease.
    pub async fn end_lease(&self, lease: u64) -> Result<()> {
        let request = pb::EndLeaseRequest { lease };
        self.call(Class::Control, rpc!(self.admin_service(), end_lease(request))).await.map(drop)
    }

    /// Makes the daemon check its libraries, device files, namespaces and limits. Admins only.
    pub async fn diagnose(&self) -> Result<Vec<Finding>> {
        let request = pb::DiagnoseRequest {};
        Ok(self.call(Class::Control, rpc!(self.admin_service(), diagnose(request))).await?.findings)
    }

    /// Makes the daemon read its configuration again, and waits for the outcome. Admins only.
    pub async fn reload(&self) -> Result<pb::ReloadResponse> {
        self.call(Class::Control, rpc!(self.admin_service(), reload(pb::ReloadRequest {}))).await
    }

    /// The daemon's metrics, in Prometheus's text format. Admins only.
    pub async fn metrics(&self) -> Result<String> {
        let service = self.admin_service().max_decoding_message_size(LISTING_BYTES);
        Ok(self
            .call(Class::Control, rpc!(service, get_metrics(pb::GetMetricsRequest {})))
            .await?
            .text)
    }
}

/// Only an admin of the chip may call these methods.
impl Device {
    /// Makes the chip refuse new objects, and close once it is empty. With `wait`, the call fails
    /// unless the chip closes in time. The chip stays drained in both cases.
    pub async fn drain(&self, wait: Option<Duration>) -> Result<()> {
        self.drain_with(wait, pb::DrainRequest::default()).await.map(drop)
    }

    /// Like [`drain`](Self::drain), but also waits until processes outside npud hold no memory on
    /// the chip. Up to `allowed_bytes` count as none; the default is what the driver itself seems to
    /// take. Returns the memory that is still in use, if the chip and the daemon can tell.
    pub async fn drain_until_free(
        &self,
        wait: Duration,
        allowed_bytes: Option<u64>,
    ) -> Result<Option<u64>> {
        let request = pb::DrainRequest {
            wait_for_outside: true,
            allowed_outside_bytes: allowed_bytes,
            ..Default::default()
        };
        Ok(self.drain_with(Some(wait), request).await?.outside_bytes)
    }

    async fn drain_with(
        &self,
        wait: Option<Duration>,
        rest: pb::DrainRequest,
    ) -> Result<pb::DrainResponse> {
        let request =
            pb::DrainRequest { device: Some(self.id()), wait: encode_duration(wait), ..rest };
        self.client.call(Class::Wait, rpc!(self.client.admin_service(), drain(request))).await
    }

    pub async fn undrain(&self) -> Result<()> {
        let request = pb::UndrainRequest { device: Some(self.id()) };
        self.client
            .call(Class::Control, rpc!(self.client.admin_service(), undrain(request)))
            .await
            .map(drop)
    }

    /// Closes the daemon's contexts on the chip, and opens the chip again. The call is refused
    /// while the chip has any objects, unless `force` is set to destroy them.
    pub async fn reset(&self, force: bool) -> Result<()> {
        let request = pb::ResetRequest { device: Some(self.id()), force };
        self.client
            .call(Class::Wait, rpc!(self.client.admin_service(), reset(request)))
            .await
            .map(drop)
    }
}
