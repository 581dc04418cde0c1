//! The scenarios of `programs/scenarios.c`, each of which checks its own results.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};

use super::{LOCAL_AND_REMOTE, Program, Transport, succeed};
use crate::support::{Setup, TIMEOUT, TlsServer, within};

async fn passes(setup: Setup, scenarios: &[&str]) {
    let (program, server) =
        (Program::build("scenarios.c").await, TlsServer::on_all_transports(setup).await);
    for transport in LOCAL_AND_REMOTE {
        for scenario in scenarios {
            succeed(program.through(&server, transport).arg(scenario)).await;
        }
    }
    server.daemon.stop().await;
}

async fn start_until_ready(command: &mut Command) -> Child {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).await.unwrap();
    assert_eq!(line, "ready\n");
    child
}

#[tokio::test]
async fn eight_threads_on_four_chips_get_their_sums() {
    passes(Setup::default().env("NPUD_SIM_DEVICES", 4), &["threads"]).await;
}

#[tokio::test]
async fn a_queued_copy_uses_host_memory_at_its_turn() {
    passes(Setup::default(), &["copy_times", "timing"]).await;
    passes(Setup::default().args(&["--no-shared-memory"]), &["copy_times"]).await;
}

#[tokio::test]
async fn a_free_neither_overtakes_a_kernel_nor_waits_for_it() {
    let setup = Setup::default().env("NPUD_SIM_MEMORY", "64MiB").expecting_warnings();
    passes(setup, &["frees", "prompt_frees", "frees_in_a_failed_context"]).await;
}

#[tokio::test]
async fn a_stream_continues_after_a_kernels_fault_unless_it_is_told_to_stop() {
    passes(
        Setup::default().expecting_warnings(),
        &["faults", "refusals", "dropped_records", "shared_stream"],
    )
    .await;
}

#[tokio::test]
async fn a_mixed_kernel_gets_the_sync_address_on_each_of_the_daemons_launch_paths() {
    let program = Program::build("scenarios.c").await;
    for path in ["aclrtLaunchKernelWithConfig", "aclrtLaunchKernel", "rtKernelLaunch", "rtLaunch"] {
        let daemon = Setup::default().args(&["--launch-path", path]).start().await;
        succeed(program.on_socket(&daemon).arg("sync_address")).await;
        daemon.stop().await;
    }
}

#[tokio::test]
async fn a_program_lists_and_selects_compute_groups() {
    let setup = Setup::default().env("NPUD_SIM_SOC", "310P").env("NPUD_SIM_GROUPS", 2);
    let (program, daemon) = (Program::build("scenarios.c").await, setup.start().await);
    succeed(program.on_socket(&daemon).arg("groups")).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_forked_child_gets_errors_and_an_exit_handler_still_works() {
    passes(Setup::default(), &["forks", "at_exit"]).await;
}

#[tokio::test]
async fn a_killed_program_leaves_nothing_and_no_memory_is_freed_under_its_kernels() {
    let program = Program::build("scenarios.c").await;
    let server = TlsServer::on_all_transports(Setup::default().expecting_warnings()).await;
    let admin = server.daemon.client().await;
    let allocated = async || admin.physical_device(0).info().await.unwrap().allocated_bytes;
    for transport in LOCAL_AND_REMOTE {
        let mut child = start_until_ready(program.through(&server, transport).arg("killed")).await;
        assert_eq!(allocated().await, 8192);
        child.kill().await.unwrap();
        within(TIMEOUT, "the program's end", async || {
            let usage = admin.holders().await.unwrap();
            let is_another = |holder: &npud_client::Holder| holder.lease != admin.identity().lease;
            allocated().await == 0 && !usage.iter().any(is_another)
        })
        .await;
    }
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_program_whose_daemon_dies_gets_errors() {
    let program = Program::build("scenarios.c").await;
    for transport in [Transport::Socket, Transport::Tls, Transport::PlainTcp] {
        let mut server = TlsServer::on_all_transports(Setup::default()).await;
        let mut child =
            start_until_ready(program.through(&server, transport).arg("daemon_dies")).await;
        server.daemon.kill().await;
        let status = tokio::time::timeout(TIMEOUT, child.wait()).await.unwrap().unwrap();
        let mut complaint = String::new();
        child.stdout.unwrap().read_to_string(&mut complaint).await.unwrap();
        assert!(status.success(), "{transport:?}: {status}: {complaint}");
    }
}

#[tokio::test]
async fn a_programs_memory_counts_against_its_quota() {
    let config = "[[rights]]\nothers = true\nallow = ['launch']\n[[quotas]]\nothers = true\ndevice-memory = '8 MiB'";
    let (program, server) = (Program::build("scenarios.c").await, TlsServer::start(config).await);
    succeed(program.through(&server, Transport::Tls).arg("quota")).await;
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_function_that_is_not_carried_fails_by_name() {
    let (program, daemon) = (Program::build("scenarios.c").await, Setup::default().start().await);
    let (stdout, stderr) = succeed(program.on_socket(&daemon).arg("not_carried")).await;
    assert_eq!(stdout, "aclrtMallocPhysical: npud exec does not carry this function\n");
    let reported = ["aclrtMallocPhysical", "aclCreateDataBuffer"];
    assert_eq!(stderr, reported.map(|name| format!("npud exec does not carry {name}\n")).concat());
    daemon.stop().await;
}
