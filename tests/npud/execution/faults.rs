//! Hangs, faults and refusals: who is told, and what must not run.

use std::time::Instant;

use npud_client::{Comparison, ErrorKind, Importer, Launch, Signal, Transfer, Wait};

use crate::support::*;

#[tokio::test]
async fn a_hung_kernel_ends_at_its_timeout_and_holds_up_nobody_else() {
    on_both_back_ends(async |daemon| {
        let (client, other) = (daemon.client().await, daemon.client().await);
        let device = client.physical_device(0);
        let (kernels, stream) = (Kernels::load(&device).await, device.create_stream().await.unwrap());
        let word = device.allocate(4).await.unwrap();
        let started = Instant::now();
        stream.launch(kernels.plain("hang").timeout(millis(1500))).await.unwrap();
        stream.signal(Signal::set(&word, 1)).await.unwrap();
        let unary = client.launch(kernels.plain("hang").timeout(millis(1500)));

        let others = async {
            for chip in [1, 0] {
                let device = other.physical_device(chip);
                let buffer = device.allocate(MIB).await.unwrap();
                buffer.write(0, floats(&[2.0; 1 << 18])).await.unwrap();
                other.launch(Kernels::load(&device).await.add().arg(&buffer).arg(&buffer).arg(&buffer).arg(1_u64)).await.unwrap();
                assert_eq!(buffer.read(0, 8).await.unwrap(), floats(&[4.0, 2.0]));
            }
        };
        let mut hung = Box::pin(async { tokio::join!(stream.synchronize(), unary) });
        tokio::select! { () = others => {}, _ = &mut hung => panic!("the others had to wait for the timeout") }
        let (streamed, unary) = hung.await;
        assert!(started.elapsed() >= millis(1500));
        refusal(unary, ErrorKind::DeadlineExceeded, "KERNEL_TIMEOUT");
        assert_eq!(refusal(streamed, ErrorKind::DeadlineExceeded, "KERNEL_TIMEOUT").commands().unwrap().command, Some(1));

        stream.acknowledge();
        stream.launch(kernels.plain("nop")).await.unwrap();
        stream.synchronize().await.unwrap();
        assert_eq!(word.read(0, 4).await.unwrap(), [0; 4].as_slice(), "the signal behind it fired");
    })
    .await;
}

#[tokio::test]
async fn a_timeout_counts_from_the_head_of_the_stream_and_has_a_default() {
    let daemon = Setup::default().args(&["--launch-timeout", "700ms"]).start().await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let (kernels, stream) = (Kernels::load(&device).await, device.create_stream().await.unwrap());
    for _ in 0..10 {
        stream.launch(kernels.sleep_ms(100)).await.unwrap();
    }
    stream.launch(kernels.plain("nop").timeout(millis(500))).await.unwrap();
    stream.synchronize().await.unwrap();
    refusal(
        client.launch(kernels.plain("hang")).await,
        ErrorKind::DeadlineExceeded,
        "KERNEL_TIMEOUT",
    );
    daemon.stop().await;
}

#[tokio::test]
async fn nothing_runs_behind_a_refusal_or_a_fault_in_a_batch() {
    on_both_back_ends(async |daemon| {
        let device = daemon.client().await.physical_device(0);
        let kernels = Kernels::load(&device).await;
        let cases = [
            (Launch::new(&kernels.function("nop"), 0), ErrorKind::InvalidArgument, "INVALID_FIELD"),
            (kernels.plain("fault"), ErrorKind::Aborted, "DEVICE_FAULT"),
        ];
        for (culprit, kind, reason) in cases {
            let (stream, marks) =
                (device.create_stream().await.unwrap(), device.allocate(8).await.unwrap());
            stream.launch(kernels.sleep_ms(20)).await.unwrap();
            stream.fill(marks.at(0), 1, 1).await.unwrap();
            stream.launch(culprit).await.unwrap();
            stream.fill(marks.at(1), 1, 1).await.unwrap();
            stream.write(marks.at(2), vec![1]).await.unwrap();
            stream.signal(Signal::set(marks.at(4), 1)).await.unwrap();
            let failed = refusal(stream.synchronize().await, kind, reason).commands().unwrap();
            assert!(
                failed.completed_through < 3 && (3..6).contains(&failed.submitted_through),
                "{failed:?}"
            );
            assert!(failed.command == Some(3) || kind == ErrorKind::Aborted, "{failed:?}");
            refusal(stream.fill(marks.at(3), 1, 1).await, kind, reason);

            stream.acknowledge();
            stream.launch(kernels.plain("nop")).await.unwrap();
            assert_eq!(
                stream.read(&marks, 8).await.unwrap().await.unwrap(),
                [1, 0, 0, 0, 0, 0, 0, 0].as_slice()
            );
        }
    })
    .await;
}

#[tokio::test]
async fn nothing_runs_behind_a_fault_on_a_chip_with_no_stop_mode() {
    let daemon = Setup::default()
        .env("NPUD_SIM_FAULTS", "aclrtSetStreamFailureMode:1+:fail=207000")
        .start()
        .await;
    let device = daemon.client().await.physical_device(0);
    let (stream, mark) = (device.create_stream().await.unwrap(), device.allocate(1).await.unwrap());
    stream.launch(Kernels::load(&device).await.plain("fault")).await.unwrap();
    stream.fill(&mark, 1, 1).await.unwrap();
    refusal(stream.synchronize().await, ErrorKind::Aborted, "DEVICE_FAULT");
    assert_eq!(mark.read(0, 1).await.unwrap(), [0].as_slice());
    daemon.stop().await;
}

#[tokio::test]
async fn a_chip_that_cannot_abort_replies_at_the_deadline_and_keeps_the_memory() {
    let daemon = Setup::default()
        .env("NPUD_SIM_FAULTS", "aclrtStreamAbort:1+:fail=207000")
        .expecting_warnings()
        .start()
        .await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let buffer = device.allocate(64).await.unwrap();
    let slow = Kernels::load(&device).await.sleep_ms(1000).arg(&buffer).timeout(millis(20));
    refusal(client.launch(slow).await, ErrorKind::DeadlineExceeded, "KERNEL_TIMEOUT");
    buffer.free().await.unwrap();
    assert_eq!(allocated(&device).await, 64);
    wait_until_memory_is_freed(&device).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_put_that_fails_raises_no_signal() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let source = client.physical_device(0).allocate(64).await.unwrap();
    let target = client.physical_device(1).allocate(128).await.unwrap();
    let put = async || {
        client
            .put_signal(&[Transfer::new(&target, &source, 64)], Signal::add(target.at(64), 1))
            .await
    };
    for fault in ["fault", "fail=507013"] {
        daemon.inject(&format!("aclrtMemcpyAsync:1:{fault}"));
        let error = refusal(put().await, ErrorKind::Aborted, "DEVICE_FAULT");
        assert_eq!(error.metadata()["cann_code_name"], "ACL_ERROR_RT_SYS_DMA");
    }
    put().await.unwrap();
    assert_eq!(client.wait(Wait::until(target.at(64), Comparison::Ne, 0)).await.unwrap(), 1);
    daemon.stop().await;
}

#[tokio::test]
async fn a_kernel_with_no_twin_fails_and_says_so() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let module = client
        .physical_device(0)
        .load_module(npud_sim::kernel_object_naming(&["softmax"]), None)
        .await
        .unwrap();
    let launched = client.launch(Launch::new(&module.function("softmax").unwrap(), 1)).await;
    assert!(
        refusal(launched, ErrorKind::Unimplemented, "UNSUPPORTED").to_string().contains("twin")
    );
    daemon.stop().await;
}

#[tokio::test]
async fn a_chip_that_is_lost_or_will_not_open_leaves_the_others_serving() {
    let daemon = Setup::default().expecting_warnings().start().await;
    daemon.inject(&failed_opens(&[507_033; 3]));
    let client = daemon.client().await;
    refusal(
        client.physical_device(0).allocate(4).await,
        ErrorKind::Unavailable,
        "DEVICE_UNAVAILABLE",
    );
    let (doomed, safe) = (
        client.physical_device(0).allocate(4).await.unwrap(),
        client.physical_device(1).allocate(4).await.unwrap(),
    );
    let mut wait = Box::pin(client.wait(Wait::until(&doomed, Comparison::Eq, 1)));
    stays_pending(&mut wait).await;
    daemon.inject("lose=0");
    refusal(wait.await, ErrorKind::Unavailable, "DEVICE_UNAVAILABLE");
    refusal(doomed.fill(0, 4, 1).await, ErrorKind::Unavailable, "DEVICE_UNAVAILABLE");
    safe.fill(0, 4, 1).await.unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn a_failure_is_reported_only_when_its_work_has_stopped() {
    let daemon =
        Setup::default().env("NPUD_SIM_FAULTS", "aclrtStreamAbort:1:delay=100ms").start().await;
    let device = daemon.client().await.physical_device(0);
    let (stream, mark) = (device.create_stream().await.unwrap(), device.allocate(1).await.unwrap());
    // The kernel ends, and the fill runs, while the abort is under way.
    stream.launch(Kernels::load(&device).await.sleep_ms(60).timeout(millis(10))).await.unwrap();
    stream.fill(&mark, 1, 1).await.unwrap();
    let error = refusal(stream.synchronize().await, ErrorKind::DeadlineExceeded, "KERNEL_TIMEOUT");
    mark.write(0, vec![2]).await.unwrap();
    tokio::time::sleep(millis(150)).await;
    assert!(
        mark.read(0, 1).await.unwrap() == [2].as_slice()
            || error.metadata().contains_key("still_running")
    );
    daemon.stop().await;
}

#[tokio::test]
async fn a_leases_hung_kernels_do_not_hold_up_its_copies() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let (kernels, buffer) = (
        Kernels::load(&client.physical_device(0)).await,
        client.physical_device(0).allocate(MIB).await.unwrap(),
    );
    stays_pending(futures_util::future::join_all(
        (0..20).map(|_| client.launch(kernels.plain("hang"))),
    ))
    .await;
    let elsewhere = client.physical_device(1).create_stream().await.unwrap();
    elsewhere.write(&buffer, pattern(1, MIB)).await.unwrap();
    tokio::time::timeout(TIMEOUT, elsewhere.synchronize()).await.unwrap().unwrap();
    assert_same(&buffer.read(0, MIB).await.unwrap(), &pattern(1, MIB), "the write");
    daemon.stop().await;
}

#[tokio::test]
async fn memory_is_never_freed_under_a_stream_that_would_not_stop() {
    let faults = "aclrtStreamAbort:1:fail=507000,aclrtSynchronizeStream:1:fail=107023";
    let mut daemon = Setup::default().env("NPUD_SIM_FAULTS", faults).start().await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let buffer = device.allocate(64).await.unwrap();
    let hung = client
        .launch(Kernels::load(&device).await.plain("hang").arg(&buffer).timeout(millis(10)))
        .await;
    assert_eq!(
        refusal(hung, ErrorKind::DeadlineExceeded, "KERNEL_TIMEOUT").metadata()["still_running"],
        "true"
    );
    buffer.free().await.unwrap();
    assert_eq!(allocated(&device).await, 64);
    daemon.kill().await;
}

#[tokio::test]
async fn chips_whose_peer_access_fails_copy_through_the_host() {
    let setup =
        Setup::default().env("NPUD_SIM_FAULTS", "aclrtDeviceEnablePeerAccess:2:fail=207000");
    let daemon = setup.expecting_warnings().start().await;
    let client = daemon.client().await;
    let (src, dst) = (
        client.physical_device(0).allocate(4).await.unwrap(),
        client.physical_device(1).allocate(4).await.unwrap(),
    );
    src.fill(0, 4, 7).await.unwrap();
    client.copy(&[Transfer::new(&dst, &src, 4)]).await.unwrap();
    assert_eq!(dst.read(0, 4).await.unwrap(), [7; 4].as_slice());
    daemon.stop().await;
}

#[tokio::test]
async fn a_name_that_will_not_go_keeps_its_memory_and_its_chip_until_it_does() {
    let daemon = Setup::default().expecting_warnings().start().await;
    let device = daemon.client().await.physical_device(0);
    let buffer = device.allocate_shareable(64).await.unwrap();
    buffer.whitelist(Importer::ThisProcess).await.unwrap().detach().await.unwrap();
    daemon.inject("aclrtIpcMemClose:1+:fail=507899");
    buffer.free().await.unwrap();
    refusal(device.drain(Some(millis(100))).await, ErrorKind::DeadlineExceeded, "STILL_IN_USE");
    assert_eq!([daemon.live("ipc_name"), daemon.live("memory")], [1, 1]);

    daemon.disarm();
    device.drain(Some(TIMEOUT)).await.unwrap();
    assert_eq!(daemon.live_objects(), [].into());
    daemon.stop().await;
}

#[tokio::test]
async fn a_module_is_not_unloaded_outside_its_context() {
    let daemon = Setup::default().expecting_warnings().start().await;
    let device = daemon.client().await.physical_device(0);
    // Making a stream leaves the side thread in that stream's context.
    let (kernels, _stream) = (Kernels::load(&device).await, device.create_stream().await.unwrap());
    daemon.inject("aclrtSetCurrentContext:1+:fail=507000");
    drop(kernels);
    let was_tried = async || daemon.live("module") == 0 || daemon.log().contains("not release");
    within(TIMEOUT, "the unload", was_tried).await;
    assert_eq!(daemon.violations(), [""; 0]);
    daemon.discard().await;
}

#[tokio::test]
async fn a_310p_gets_memory_that_peers_reach_even_if_cann_stops_naming_the_chip() {
    let daemon = Setup::default().env("NPUD_SIM_SOC", "310P").start().await;
    daemon.inject("aclrtGetSocName:1+:fail=507000");
    let client = daemon.client().await;
    let src = client.physical_device(0).allocate(4).await.unwrap();
    let dst = client.physical_device(1).allocate(4).await.unwrap();
    src.fill(0, 4, 7).await.unwrap();
    client.copy(&[Transfer::new(&dst, &src, 4)]).await.unwrap();
    assert_eq!(dst.read(0, 4).await.unwrap(), [7; 4].as_slice());
    daemon.stop().await;
}

#[tokio::test]
async fn a_stream_whose_context_cannot_be_entered_keeps_its_memory_until_it_can() {
    let daemon = Setup::default().expecting_warnings().start().await;
    let device = daemon.client().await.physical_device(0);
    let (buffer, stream) =
        (device.allocate(64).await.unwrap(), device.create_stream().await.unwrap());
    let hang = Kernels::load(&device).await.plain("hang").arg(&buffer);
    daemon.inject("");
    stream.launch(hang).await.unwrap();
    within(TIMEOUT, "the launch", async || {
        let calls = daemon.disarm();
        daemon.inject("");
        calls.contains_key("aclrtStreamQuery")
    })
    .await;
    daemon.inject("aclrtSetCurrentContext:1+:fail=507000");
    says(&stream.synchronize().await.unwrap_err().to_string(), &["aclrtSetCurrentContext"]);
    buffer.free().await.unwrap();
    assert_eq!(allocated(&device).await, 64);
    daemon.disarm();
    wait_until_memory_is_freed(&device).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_fault_on_a_chip_that_cannot_abort_logs_no_warning() {
    let daemon = Setup::default().env("NPUD_SIM_SOC", "310P").start().await;
    let client = daemon.client().await;
    let fault = Kernels::load(&client.physical_device(0)).await.plain("fault");
    refusal(client.launch(fault).await, ErrorKind::Aborted, "DEVICE_FAULT");
    daemon.stop().await;
}

#[tokio::test]
async fn an_add_that_was_queued_is_not_done_again_whatever_code_its_poll_gives() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    // No memory, and not supported.
    for code in [207_001, 207_000] {
        let word = client.physical_device(0).allocate(4).await.unwrap();
        daemon.inject(&format!("aclrtSynchronizeStream:1:fail={code}"));
        let outcome = client.signal(Signal::add(&word, 5)).await;
        assert_eq!(client.fetch(&word).await.unwrap(), 5);
        refusal(outcome, ErrorKind::Aborted, "DEVICE_FAULT");
    }
    daemon.stop().await;
}
