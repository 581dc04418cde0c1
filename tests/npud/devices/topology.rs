//! Device ids and identity.

use crate::support::*;

#[tokio::test]
async fn devices_report_their_ids_cores_memory_and_peers() {
    for cann in ["9.1", "8.1"] {
        let setup =
            Setup::default().env("NPUD_SIM_CANN", cann).env("ASCEND_RT_VISIBLE_DEVICES", "4,5,9");
        let daemon = setup.args(&["--sim-devices", "10"]).start().await;
        let client = daemon.client().await;
        let _buffer = client.physical_device(5).allocate(MIB).await.unwrap();
        let devices = client.devices().await.unwrap();
        let ids: Vec<_> =
            devices.iter().map(|it| (it.user_id, it.logical_id, it.id, it.peers.clone())).collect();
        assert_eq!(
            ids,
            [(0, Some(4), 4, vec![5]), (1, Some(5), 5, vec![4]), (2, Some(9), 9, vec![])]
        );
        let (closed, open) = (&devices[0], &devices[1]);
        assert!(
            closed.simulated
                && closed.soc_name.starts_with("Ascend910B")
                && closed.memory.is_none()
        );
        assert!(closed.ai_cores > Some(0) && closed.vector_cores > Some(0));
        assert_eq!((closed.server_id, closed.super_pod_id), (None, None));
        assert_eq!(open.memory.unwrap().total_bytes, 64 << 30);

        let identity = client.identity();
        assert_eq!(
            (identity.bare_tgid, identity.daemon_bare_tgid),
            (Some(std::process::id()), Some(daemon.pid()))
        );
        assert_eq!([identity.uid, Some(identity.daemon_uid)], [Some(own_uid()); 2]);
        daemon.stop().await;
    }
}

#[tokio::test]
async fn a_client_numbers_chips_by_its_own_visible_list() {
    on_both_back_ends(async |daemon| {
        let mut actor = Actor::start_with(daemon, &[], &[("ASCEND_RT_VISIBLE_DEVICES", "1")]).await;
        assert_eq!(
            [actor.ask("device 0").await, actor.ask("device 1").await],
            ["1", "UNKNOWN_DEVICE"]
        );
    })
    .await;
    let daemon = Setup::default().args(&["--sim-devices", "8"]).start().await;
    let mut actor = Actor::start_with(&daemon, &[], &[("ASCEND_RT_VISIBLE_DEVICES", "4,5")]).await;
    assert_eq!([actor.ask("device 0").await, actor.ask("device 1").await], ["4", "5"]);
    let client = daemon.client().await;
    for (chip, outcome) in [(5, "ok"), (0, "LOCAL_CANN")] {
        let buffer = client.physical_device(chip).allocate_shareable(1).await.unwrap();
        buffer.grant(npud_client::Grant::attach_by_lease(actor.lease)).await.unwrap();
        assert_eq!(actor.ask(format!("attach {}", buffer.handle())).await, outcome);
    }
    daemon.stop().await;
}
