//! A driver call that is slow, hangs or fails once.

use npud_client::DeviceState;

use crate::support::*;

#[tokio::test]
async fn a_hang_on_an_abort_thread_marks_the_chip_as_stuck() {
    for function in ["aclrtStreamAbort", "aclrtDestroyContext"] {
        let mut daemon = Setup::default().args(&["--chip-stuck-time", "1s"]).start().await;
        let client = daemon.client().await;
        let device = client.physical_device(0);
        let hang = Kernels::load(&device).await.plain("hang").timeout(millis(50));
        daemon.inject(&format!("{function}:1+:hang"));
        assert_eq!(client.launch(hang).await.unwrap_err().reason(), "KERNEL_TIMEOUT");
        within(TIMEOUT / 2, function, async || {
            device.info().await.unwrap().state() == DeviceState::Stuck
        })
        .await;
        within(TIMEOUT, "the log line", async || daemon.log().contains("abort thread")).await;
        assert_serves(&client.physical_device(1)).await;
        daemon.kill().await;
    }
}

#[tokio::test]
async fn a_chip_that_opens_at_the_third_attempt_fails_no_call() {
    let daemon = Daemon::start().await;
    daemon.inject(&failed_opens(&[507_033; 2]));
    assert_serves(&daemon.client().await.physical_device(0)).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_slow_launch_call_does_not_count_against_the_kernels_timeout() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let kernels = Kernels::load(&client.physical_device(0)).await;
    daemon.inject("aclrtLaunchKernelWithHostArgs:1:delay=1400ms");
    client.launch(kernels.sleep_ms(50).timeout(millis(1000))).await.unwrap();
    assert_eq!(daemon.disarm()["aclrtLaunchKernelWithHostArgs"], 1);
    daemon.stop().await;
}

#[tokio::test]
async fn a_failure_to_pin_memory_names_the_locked_memory_limit() {
    let daemon = Setup::default().expecting_warnings().start().await;
    let buffer = daemon.client().await.physical_device(0).allocate(MIB).await.unwrap();
    daemon.inject("aclrtMallocHost:1+:fail=207001,aclrtHostRegister:1+:fail=207001");
    let error = buffer.write(0, pattern(1, MIB)).await.unwrap_err();
    says(&error.to_string(), &["locked-memory limit", "LimitMEMLOCK", "207001"]);
    daemon.disarm();
    buffer.write(0, pattern(1, MIB)).await.unwrap();
    daemon.stop().await;
}
