//! Rights, and what one tenant can learn of another.

use npud_client::ErrorKind;
use tonic::transport::Channel;

use crate::support::rights::*;
use crate::support::*;

#[tokio::test]
async fn every_rpc_refuses_a_caller_without_its_right() {
    check_the_right_of_each_rpc(async |daemon| {
        let plain = format!("http://{}", daemon.tcp_address());
        Channel::from_shared(plain).unwrap().connect().await.unwrap()
    })
    .await;
}

#[tokio::test]
async fn rights_go_by_certificate_and_by_chip() {
    let server = start_with_rights_by_chip().await;
    assert_may_use_only_chip_1(server.client("alice").await).await;
    server.daemon.stop().await;
}

#[tokio::test]
async fn one_tenant_cannot_read_free_attach_list_or_trace_anothers() {
    let server = TlsServer::start("").await;
    assert_isolated(&server.client("alice").await, &server.client("bob").await).await;
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_refusal_is_audited_and_says_which_rule_is_lacking() {
    let rule = "[[rights]]\ncertificates = 'bob'\nallow = 'admin'\ndevices = [0, 1]";
    let server = TlsServer::start(rule).await;
    let (alice, bob) = (server.client("alice").await, server.client("bob").await);
    refusal(bob.end_lease(alice.identity().lease).await, ErrorKind::NotFound, "UNKNOWN_LEASE");
    says(&server.daemon.audited("refusal").join("\n"), &["kill another's lease", "cert:bob"]);
    let error = refusal(bob.metrics().await, ErrorKind::PermissionDenied, "MISSING_RIGHT");
    says(&error.to_string(), &["rule with no `devices`"]);

    server.daemon.stop().await;
}
