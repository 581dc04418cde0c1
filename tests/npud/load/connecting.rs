//! Connecting to a daemon that does not answer.

use npud_client::{Client, ErrorKind};
use rustix::process::Signal;

use crate::support::*;

#[tokio::test]
async fn connecting_to_a_stopped_daemon_times_out_on_each_transport() {
    let server = TlsServer::on_all_transports(Setup::default()).await;
    let (daemon, tls) = (&server.daemon, server.tls("alice"));
    daemon.signal(Signal::STOP);
    within(TIMEOUT, "the stop", async || daemon.proc_file("status").contains("stopped")).await;
    let all = async {
        tokio::join!(
            Client::connect_unix(daemon.socket()),
            Client::connect_plain_tcp(daemon.tcp_address()),
            Client::connect_tls(daemon.address("listen"), &tls),
            async {
                // The sockets connect in real time, and the rest of the timeout takes no time.
                tokio::time::sleep(millis(200)).await;
                tokio::time::pause();
            }
        )
    };
    let (local, plain, secure, ()) = tokio::time::timeout(TIMEOUT, all).await.unwrap();
    tokio::time::resume();
    daemon.signal(Signal::CONT);
    for outcome in [local, plain, secure] {
        let error = refusal(outcome, ErrorKind::Unavailable, "UNREACHABLE");
        says(&error.to_string(), &["could not reach npud at", "did not answer within"]);
    }
    server.daemon.stop().await;
}
