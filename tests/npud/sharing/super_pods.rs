//! Memory of another server of a super pod.

use npud_client::{Client, Comparison, ErrorKind, Importer, Signal, Transfer, Wait};

use crate::support::*;

/// Runs `test` with a client of each of two servers, and how the first names the second's daemon.
async fn in_a_super_pod(test: impl AsyncFn(&Client, &Client, &dyn Fn(u64) -> Importer)) {
    for cann in ["9.1", "8.1"] {
        let pod = tempfile::tempdir().unwrap();
        let setup = Setup::default()
            .env("NPUD_SIM_SOC", "910_93")
            .env("NPUD_SIM_CANN", cann)
            .env("NPUD_SIM_POD_DIR", pod.path().display());
        let servers = [
            setup.clone().env("NPUD_SIM_SERVER_ID", 1).start().await,
            setup.env("NPUD_SIM_SERVER_ID", 2).start().await,
        ];
        let (near, far) = (servers[0].client().await, servers[1].client().await);
        let (here, there) = (
            near.physical_device(0).info().await.unwrap(),
            far.physical_device(1).info().await.unwrap(),
        );
        assert_eq!((here.server_id, there.server_id), (Some(1), Some(2)));
        assert!(here.super_pod_id.is_some() && here.super_pod_id == there.super_pod_id);
        let (sdid, bare_tgid) = (there.sdid.unwrap(), far.identity().daemon_bare_tgid.unwrap());
        test(&near, &far, &|milliseconds| Importer::SuperPod {
            sdid,
            bare_tgid,
            time_limit: millis(milliseconds),
        })
        .await;
        for server in servers.into_iter().rev() {
            server.stop().await;
        }
    }
}

#[tokio::test]
async fn another_servers_memory_is_an_ordinary_buffer() {
    in_a_super_pod(async |near, far, far_daemon| {
        const SIZE: u64 = 3 * MIB;
        let owned = near.physical_device(0).allocate_shareable(SIZE + 4).await.unwrap();
        owned.write(0, pattern(1, SIZE)).await.unwrap();
        let local_only = owned.whitelist(Importer::ThisProcess).await.unwrap();
        let early = far.physical_device(1).import(local_only.ipc_name(), owned.size()).await;
        refusal(early, ErrorKind::FailedPrecondition, "IMPORT_REFUSED");

        let attachment = owned.whitelist(far_daemon(60_000)).await.unwrap();
        let imported =
            far.physical_device(1).import(attachment.ipc_name(), attachment.size()).await.unwrap();
        let again = far.physical_device(1).import(attachment.ipc_name(), attachment.size()).await;
        refusal(again, ErrorKind::AlreadyExists, "IPC_NAME_IN_USE");
        assert_same(&imported.read(0, SIZE).await.unwrap(), &pattern(1, SIZE), "a read");
        imported.write(1, pattern(2, SIZE - 1)).await.unwrap();
        imported.fill(0, 1, 9).await.unwrap();
        assert_same(
            &owned.read(0, SIZE).await.unwrap(),
            &[vec![9], pattern(2, SIZE - 1)].concat(),
            "a write",
        );

        for (chip, value) in [(1, 3), (0, 4)] {
            let source = far.physical_device(chip).allocate(SIZE).await.unwrap();
            source.write(0, pattern(value.into(), SIZE)).await.unwrap();
            far.put_signal(
                &[Transfer::new(&imported, &source, SIZE)],
                Signal::set(imported.at(SIZE), value.into()),
            )
            .await
            .unwrap();
            near.wait(Wait::until(owned.at(SIZE), Comparison::Eq, u8::into(value))).await.unwrap();
            assert_same(&owned.read(0, SIZE).await.unwrap(), &pattern(value.into(), SIZE), "a put");
        }
        refusal(
            far.signal(Signal::add(imported.at(SIZE), 1)).await,
            ErrorKind::FailedPrecondition,
            "REMOTE_WORD",
        );
    })
    .await;
}

#[tokio::test]
async fn an_attachment_for_another_server_lasts_while_it_is_renewed() {
    in_a_super_pod(async |near, far, far_daemon| {
        let device = near.physical_device(0);
        let owned = device.allocate_shareable(64).await.unwrap();
        let attachment = owned.whitelist(far_daemon(1000)).await.unwrap();
        attachment.renew(millis(60_000)).await.unwrap();
        let imported = far.physical_device(1).import(attachment.ipc_name(), 64).await.unwrap();
        owned.free().await.unwrap();
        tokio::time::sleep(millis(1100)).await;
        imported.read(0, 64).await.unwrap();

        attachment.renew(millis(10)).await.unwrap();
        wait_until_memory_is_freed(&device).await;
        refusal(attachment.renew(millis(1000)).await, ErrorKind::NotFound, "UNKNOWN_HANDLE");
        within(TIMEOUT, "the import's end", async || imported.read(0, 64).await.is_err()).await;
    })
    .await;
}
