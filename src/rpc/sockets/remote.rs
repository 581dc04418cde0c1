//! Accepts TCP connections: with mutual TLS, or plain on loopback.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use npud_ring::handshake::{PROTOCOL, is_remote_handshake};
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use super::connection::{Accepted, Acceptor, Connection, ConnectionPermit};
use super::listener::pause_after;
use super::tls::CurrentTls;
use crate::broker::{Credentials, User, audit};
use crate::limits;
use crate::rpc::caller::Api;
use crate::rpc::rings;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// HTTP/2's pings find a dead peer sooner, but start only after the peer has sent something.
const TCP_KEEPALIVE: Duration = Duration::from_secs(60);

pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok((socket, address)) => {
                // These fail only on a connection that is already broken.
                let _ = socket.set_nodelay(true);
                let _ = sockopt::set_socket_keepalive(&socket, true);
                let _ = sockopt::set_tcp_keepidle(&socket, TCP_KEEPALIVE);
                return (socket, address);
            }
            Err(error) => pause_after(&error).await,
        }
    }
}

pub async fn accept_plain(
    listener: TcpListener,
    api: Arc<Api>,
    acceptor: &Acceptor,
    accepted: &Accepted,
) {
    loop {
        let slot = acceptor.remote_slot().await;
        let (socket, address) = accept(&listener).await;
        let credentials = Credentials::remote(User::PlainTcp, address);
        if let Some(permit) = acceptor.accept(credentials, slot) {
            tokio::spawn(detect_protocol(socket, permit, api.clone(), accepted.clone()));
        }
    }
}

async fn detect_protocol(
    socket: TcpStream,
    permit: ConnectionPermit,
    api: Arc<Api>,
    accepted: Accepted,
) {
    match permit.in_time(is_remote_handshake(&socket)).await {
        Ok(true) => drop(rings::serve_remote(api, socket, permit, std::future::pending()).await),
        Ok(false) => drop(accepted.send(Connection::new(socket, permit))),
        Err(_) => {}
    }
}

/// Each handshake has a task of its own. If there are too many, the oldest is aborted, so that
/// silent callers cannot block others.
pub async fn accept_tls(
    listener: TcpListener,
    tls: CurrentTls,
    api: Arc<Api>,
    acceptor: &Arc<Acceptor>,
    accepted: &Accepted,
) {
    let mut handshakes = VecDeque::<(SocketAddr, AbortOnDropHandle<()>)>::new();
    loop {
        let (socket, address) = accept(&listener).await;
        handshakes.retain(|(_, task)| !task.is_finished());
        if handshakes.len() == limits::HANDSHAKES.most
            && let Some((oldest, _aborted)) = handshakes.pop_front()
        {
            audit::refused_unauthenticated(oldest, "its handshake gave way to newer ones");
        }
        let task = handshake(
            socket,
            address,
            tls.clone(),
            api.clone(),
            acceptor.clone(),
            accepted.clone(),
        );
        handshakes.push_back((address, AbortOnDropHandle::new(tokio::spawn(task))));
    }
}

async fn handshake(
    socket: TcpStream,
    address: SocketAddr,
    tls: CurrentTls,
    api: Arc<Api>,
    acceptor: Arc<Acceptor>,
    accepted: Accepted,
) {
    let current = tls.borrow().clone();
    let (stream, proof) = match tokio::time::timeout(HANDSHAKE_TIME, current.accept(socket)).await {
        Ok(Ok(proved)) => proved,
        Ok(Err(error)) => {
            return audit::refused_unauthenticated(address, format_args!("{error:#}"));
        }
        Err(_) => return audit::refused_unauthenticated(address, "its handshake took too long"),
    };
    let credentials = Credentials::remote(proof.user, address).with_certificate(proof.validity);
    let Some(permit) = acceptor.accept(credentials, acceptor.remote_slot().await) else { return };
    let peer = permit.peer.clone();
    let invalidated =
        proof.invalidated(tls).map(move |error| peer.audit_refusal("stay connected", error));
    if stream.get_ref().1.alpn_protocol() == Some(PROTOCOL) {
        // This task counts as a handshake, and may be aborted.
        tokio::spawn(rings::serve_remote(api, stream, permit, invalidated));
    } else {
        let _ = accepted.send(Connection::new(stream, permit).until(invalidated));
    }
}
