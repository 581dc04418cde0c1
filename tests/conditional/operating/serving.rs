//! Starting in a container.

pub async fn the_demo_passes_in_a_container() {
    let mut unshare = tokio::process::Command::new("unshare");
    let output = unshare
        .args(["-pf", "--mount-proc", env!("CARGO_BIN_EXE_npud"), "demo"])
        .output()
        .await
        .unwrap();
    assert!(output.status.success() && output.stdout.ends_with(b"ok\n"), "{output:?}");
}
