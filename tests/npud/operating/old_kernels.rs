//! With every system call and socket option refused that Linux 4.19 lacks.

use crate::support::{Actor, Kernels, Setup, act_as_linux_4_19, npud, says};

/// The demo starts a daemon and its clients, which all inherit the filter.
#[tokio::test]
async fn the_demo_passes() {
    let mut demo = npud();
    act_as_linux_4_19(&mut demo);
    let output = demo.arg("demo").output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[tokio::test]
async fn callers_are_known_and_get_shared_memory() {
    let daemon = Setup::default().without_pidfds().start().await;
    let client = daemon.client().await;
    let identity = client.identity();
    assert!(identity.admin && identity.bare_tgid == Some(std::process::id()));
    assert_ne!(Actor::start(&daemon).await.bare_tgid, std::process::id());
    let device = client.physical_device(0);
    let stream = device.create_stream().await.unwrap();
    let kernels = Kernels::load(&device).await;
    stream.launch(kernels.plain("nop")).await.unwrap();
    assert!(stream.uses_ring() && device.allocate_host(1).await.unwrap().is_shared());
    stream.synchronize().await.unwrap();
    for file in std::fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap() {
        let target = file.unwrap().path().read_link().unwrap_or_default();
        assert!(!target.to_string_lossy().contains("pidfd"), "the filter let one through");
    }
    daemon.stop().await;
}

/// It asks with `faccessat2` first, which came with Linux 5.8.
#[tokio::test]
async fn the_doctor_can_tell_what_may_be_written() {
    let (folder, mut doctor) = (tempfile::tempdir().unwrap(), npud());
    act_as_linux_4_19(&mut doctor);
    doctor.args(["doctor", "--socket"]).arg(folder.path().join("absent.sock"));
    doctor.arg("--cann-dir").arg(folder.path()).env("ASCEND_PROCESS_LOG_PATH", folder.path());
    let report = String::from_utf8(doctor.output().await.unwrap().stdout).unwrap();
    says(&report, &[&format!("go to {}", folder.path().display())]);
}
