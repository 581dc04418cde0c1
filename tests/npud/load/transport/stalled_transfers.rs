//! A transfer whose client has stalled does not keep its buffer.

use futures_util::{StreamExt, stream};

use super::*;
use crate::support::wait_until_memory_is_freed;

/// Stalls an upload and a download, and returns the reasons that `end` ends them with.
async fn reasons_after(end: impl AsyncFnOnce(&Daemon, &Tenant)) -> [String; 2] {
    let daemon = Setup::default().expecting_warnings().start().await;
    let (tenant, size_bytes) = (Tenant::new(daemon.channel().await, 64 * MIB).await, 64 * MIB);
    let first = pb::UploadRequest { dst: tenant.at(0), size_bytes, data: vec![1; 64].into() };
    let request = under(tenant.lease, stream::iter([first]).chain(stream::pending()));
    let mut memory = MemoryServiceClient::new(tenant.channel.clone());
    let upload = tokio::spawn(async move { memory.upload(request).await });
    let request = under(tenant.lease, pb::DownloadRequest { src: tenant.at(0), size_bytes });
    let mut memory = MemoryServiceClient::new(daemon.channel().await);
    let mut download = memory.download(request).await.unwrap().into_inner();
    let mut reader = MemoryServiceClient::new(tenant.channel.clone());
    within(TIMEOUT, "the first chunk", async || {
        reader.read(under(tenant.lease, tenant.read(1))).await.unwrap().into_inner().data[0] == 1
    })
    .await;

    end(&daemon, &tenant).await;
    wait_until_memory_is_freed(&daemon.client().await.physical_device(0)).await;
    let upload = tokio::time::timeout(TIMEOUT, upload).await.unwrap().unwrap().unwrap_err();
    let download = loop {
        if let Err(status) = download.next().await.unwrap() {
            break status;
        }
    };
    daemon.stop().await;
    [upload, download].map(|status| npud_client::Error::from(status).reason().to_owned())
}

#[tokio::test]
async fn a_forced_reset_or_the_leases_end_ends_stalled_transfers() {
    let reset = async |daemon: &Daemon, _: &Tenant| {
        daemon.output(&["reset", "--force", "0"]).await;
    };
    assert_eq!(reasons_after(reset).await, ["DEVICE_RESET"; 2]);
    let release = async |_: &Daemon, tenant: &Tenant| {
        let mut leases = pb::lease_service_client::LeaseServiceClient::new(tenant.channel.clone());
        leases.release(under(tenant.lease, pb::ReleaseRequest {})).await.unwrap();
    };
    assert_eq!(reasons_after(release).await, ["LEASE_ENDED"; 2]);
}
