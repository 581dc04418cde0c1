//! Host buffers that CANN registers.

use crate::support::*;

pub async fn a_registered_buffer_is_copied_with_no_staging() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let (buffer, mut host) =
        (device.allocate(MIB).await.unwrap(), device.allocate_host(MIB).await.unwrap());
    assert_ne!(daemon.live("pinned_memory"), 0, "the host buffer was not registered");
    host.copy_from_slice(&pattern(1, MIB));
    buffer.write_from(0, &host).await.unwrap();
    host.fill(0);
    assert_same(&buffer.read_into(0, host).await.unwrap(), &pattern(1, MIB), "the bytes");
    // Staging memory would stay, with the pooled stream.
    within(TIMEOUT, "its release", async || daemon.live("pinned_memory") == 0).await;
    daemon.stop().await;
}
