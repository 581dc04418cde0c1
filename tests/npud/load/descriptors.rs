//! No client can use up the daemon's file descriptors.

use futures_util::{StreamExt, stream};
use npud_client::{Client, ErrorKind, Importer};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use crate::support::*;

fn sleeper() -> (Child, Importer) {
    let child = Command::new("sleep").arg("600").kill_on_drop(true).spawn().unwrap();
    let bare_tgid = child.id().unwrap();
    (child, Importer::Process { bare_tgid })
}

async fn attach_one_process(open_files: u64, count: usize) {
    let mut daemon = Setup::default().with_open_files(open_files).start().await;
    let client = daemon.client().await;
    let buffer = client.physical_device(0).allocate_shareable(MIB).await.unwrap();
    let (before, (_child, importer)) = (daemon.descriptors(), sleeper());
    let attachments = stream::iter(0..count).map(|_| buffer.whitelist(importer));
    let _attachments: Vec<_> = attachments.buffer_unordered(32).map(Result::unwrap).collect().await;
    assert!(daemon.descriptors() <= before + 1);
    daemon.output(&["ps"]).await;
    daemon.kill().await;
}

#[tokio::test]
async fn a_process_takes_one_descriptor_for_all_its_attachments() {
    attach_one_process(256, 500).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn the_most_attachments_fit_in_half_as_many_open_files() {
    attach_one_process(16_384, 32_768).await;
}

#[tokio::test]
async fn processes_rings_and_tcp_connections_leave_the_reserve_alone() {
    let setup = Setup::default().with_open_files(128).expecting_warnings();
    let daemon = setup.args(&["--plain-tcp", "127.0.0.1:0"]).start().await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let buffer = device.allocate_shareable(MIB).await.unwrap();
    let (before, mut held, mut children) = (daemon.descriptors(), Vec::new(), Vec::new());
    for _ in 0..130 {
        let ((child, importer), stream) = (sleeper(), device.create_stream().await.unwrap());
        stream.synchronize().await.unwrap();
        let socket = TcpStream::connect(daemon.tcp_address());
        let socket = if held.len() < 40 { Some(socket.await.unwrap()) } else { None };
        held.push((buffer.whitelist(importer).await.unwrap(), stream, socket));
        children.push(child);
    }
    assert!(daemon.descriptors() <= before + 33, "{before} became {}", daemon.descriptors());
    assert!(Client::connect_unix(daemon.socket()).await.unwrap().identity().admin);

    // The daemon also sees the end of the processes that it has no pidfd for.
    let handles = used(&client, "handles").await;
    drop(children);
    within(TIMEOUT, "the detaches", async || used(&client, "handles").await == handles - 130).await;
    daemon.stop().await;
}

#[tokio::test]
async fn with_no_descriptor_left_the_error_says_so_and_blames_no_process() {
    let daemon = Daemon::start().await;
    let buffer = daemon.client().await.physical_device(0).allocate_shareable(MIB).await.unwrap();
    let limit_to = |current| {
        let limit = Rlimit { current, ..getrlimit(Resource::Nofile) };
        prlimit(Pid::from_raw(daemon.pid().cast_signed()), Resource::Nofile, limit).unwrap();
    };
    // The first attachment reads what the daemon keeps about itself.
    buffer.whitelist(Importer::ThisProcess).await.unwrap();
    let (_child, importer) = sleeper();
    limit_to(Some(3));
    let outcome = buffer.whitelist(importer).await;
    limit_to(getrlimit(Resource::Nofile).maximum);
    let error = refusal(outcome, ErrorKind::ResourceExhausted, "OVER_LIMIT");
    says(&error.to_string(), &["no free file descriptor"]);
    buffer.whitelist(importer).await.unwrap();
    daemon.stop().await;
}
