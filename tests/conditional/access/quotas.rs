//! Quotas of local users.

use npud_client::{Client, Importer};

use crate::support::*;
use crate::users::{BOB, as_user};

pub async fn rings_and_host_buffers_count_as_pinned_memory_and_not_as_connections() {
    let quotas = "[[quotas]]\nothers = true\npinned-memory = '9300 KiB'\nconnections = 1";
    let server = TlsServer::start(quotas).await;
    let alice = async {
        let client = server.daemon.client().await;
        over_quota(Client::connect_unix(server.daemon.socket()).await, "connections");
        let device = client.physical_device(0);
        let (ringed, host) =
            (device.create_stream().await, device.allocate_host(MIB / 2 - 1).await);
        assert!(ringed.as_ref().unwrap().uses_ring() && host.as_ref().unwrap().is_shared());
        let ring = npud_ring::segment::RING_BYTES as u64;
        assert_eq!(used(&client, "pinned-memory").await, 4 * MIB + ring + MIB / 2);

        // There is room for its staging memory, and none for a ring.
        let plain = device.create_stream().await.unwrap();
        assert!(!plain.uses_ring());
        plain.synchronize().await.unwrap();
        over_quota(device.allocate_host(MIB / 2).await, "pinned-memory");
        let buffer = device.allocate_shareable(17 * MIB).await.unwrap();
        buffer.write(0, pattern(1, 17 * MIB)).await.unwrap();
        buffer.whitelist(Importer::ThisProcess).await.unwrap();

        // The ring outlasts the second that a connection over quota is given.
        tokio::time::sleep(millis(1100)).await;
        ringed.as_ref().unwrap().synchronize().await.unwrap();
        drop((ringed, host, plain));
        within(TIMEOUT, "its return", async || used(&client, "pinned-memory").await == 0).await;
    };
    as_user(ALICE, alice).await;
    let bob =
        async { server.daemon.client().await.physical_device(0).allocate_host(9 * MIB).await };
    assert!(as_user(BOB, bob).await.unwrap().is_shared());
    server.daemon.stop().await;
}

pub async fn by_default_a_user_who_leaks_connections_leaves_room_for_an_admin() {
    // That leaves 32 slots.
    let daemon = Setup::default().with_open_files(128).expecting_warnings().start().await;
    let alice = async {
        let mut leaked = Vec::new();
        for _ in 0..16 {
            leaked.push(daemon.client().await);
        }
        over_quota(Client::connect_unix(daemon.socket()).await, "connections");
        leaked
    };
    let leaked = as_user(ALICE, alice).await;
    let quotas = leaked[0].who_am_i().await.unwrap().quotas;
    assert_eq!(quotas.iter().find(|it| it.resource == "leases").unwrap().limit, Some(4096));
    daemon.output(&["ps"]).await;

    let connect = |_| std::os::unix::net::UnixStream::connect(daemon.socket()).unwrap();
    let rest: Vec<_> = (0..16).map(connect).collect();
    within(TIMEOUT, "the warning", async || daemon.log().contains("limit on connections")).await;
    drop((leaked, rest));
    daemon.stop().await;
}
