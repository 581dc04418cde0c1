//! What an operator sees and does.

use std::time::Duration;

use npud_proto::v1 as pb;

use crate::command::encode_duration;
use crate::{Client, Device, Finding, Holder, Result};

/// With every lease in use, a listing is larger than a message may be by default.
const LISTING_BYTES: usize = 64 << 20;

impl Client {
    /// Who holds device memory, the largest first. Only an admin sees other users.
    pub async fn holders(&self) -> Result<Vec<Holder>> {
        let mut service = self.admin_service().max_decoding_message_size(LISTING_BYTES);
        Ok(service.list_holders(pb::ListHoldersRequest {}).await?.into_inner().holders)
    }

    /// Aborts a lease's work and frees its memory. Another user's takes an admin.
    pub async fn end_lease(&self, lease: u64) -> Result<()> {
        Ok(self.admin_service().end_lease(pb::EndLeaseRequest { lease }).await.map(drop)?)
    }

    /// Has the daemon check its libraries, device files, namespaces and limits. For an admin.
    pub async fn diagnose(&self) -> Result<Vec<Finding>> {
        Ok(self.admin_service().diagnose(pb::DiagnoseRequest {}).await?.into_inner().findings)
    }

    /// In Prometheus's text format. For an admin.
    pub async fn metrics(&self) -> Result<String> {
        let mut service = self.admin_service().max_decoding_message_size(LISTING_BYTES);
        Ok(service.get_metrics(pb::GetMetricsRequest {}).await?.into_inner().text)
    }
}

/// These are for an admin of the chip.
impl Device {
    /// Has the chip take nothing new, and close once it is empty. With `wait`, it fails unless
    /// that happens in time; the drain stays either way.
    pub async fn drain(&self, wait: Option<Duration>) -> Result<()> {
        let request = pb::DrainRequest { device: Some(self.id()), wait: encode_duration(wait) };
        Ok(self.client.admin_service().drain(request).await.map(drop)?)
    }

    pub async fn undrain(&self) -> Result<()> {
        let request = pb::UndrainRequest { device: Some(self.id()) };
        Ok(self.client.admin_service().undrain(request).await.map(drop)?)
    }

    /// Closes the daemon's contexts on the chip, and opens it again. It is refused while anything
    /// is on the chip; with `force`, that is destroyed.
    pub async fn reset(&self, force: bool) -> Result<()> {
        let request = pb::ResetRequest { device: Some(self.id()), force };
        Ok(self.client.admin_service().reset(request).await.map(drop)?)
    }
}
