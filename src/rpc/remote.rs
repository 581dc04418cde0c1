//! Accepts TCP connections: with mutual TLS, or plain on loopback.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use super::connection::{Accepted, Connection, Entrance};
use super::listener::pause_after;
use super::tls::CurrentTls;
use crate::broker::{Credentials, User, refused_stranger};
use crate::limits;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// HTTP/2's pings find a dead peer sooner, but start only once it has spoken.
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

pub async fn accept_plain(listener: TcpListener, entrance: &Entrance, accepted: &Accepted) {
    loop {
        let slot = entrance.slot().await;
        let (socket, address) = accept(&listener).await;
        let credentials = Credentials::remote(User::PlainTcp, address);
        if let Some(ticket) = entrance.admit(credentials, slot) {
            let _ = accepted.send(Connection::new(socket, ticket));
        }
    }
}

/// Each handshake has a task of its own. When there are too many the oldest gives way, so silent
/// callers keep nobody out.
pub async fn accept_tls(
    listener: TcpListener,
    tls: CurrentTls,
    entrance: &Arc<Entrance>,
    accepted: &Accepted,
) {
    let mut handshakes = VecDeque::<(SocketAddr, AbortOnDropHandle<()>)>::new();
    loop {
        let (socket, address) = accept(&listener).await;
        handshakes.retain(|(_, task)| !task.is_finished());
        if handshakes.len() == limits::HANDSHAKES.most
            && let Some((oldest, _aborted)) = handshakes.pop_front()
        {
            refused_stranger(oldest, "its handshake gave way to newer ones");
        }
        let task = shake_hands(socket, address, tls.clone(), entrance.clone(), accepted.clone());
        handshakes.push_back((address, AbortOnDropHandle::new(tokio::spawn(task))));
    }
}

async fn shake_hands(
    socket: TcpStream,
    address: SocketAddr,
    tls: CurrentTls,
    entrance: Arc<Entrance>,
    accepted: Accepted,
) {
    let current = tls.borrow().clone();
    let (stream, proof) = match tokio::time::timeout(HANDSHAKE_TIME, current.accept(socket)).await {
        Ok(Ok(proved)) => proved,
        Ok(Err(error)) => return refused_stranger(address, format_args!("{error:#}")),
        Err(_) => return refused_stranger(address, "its handshake took too long"),
    };
    let credentials = Credentials::remote(proof.user, address);
    let Some(ticket) = entrance.admit(credentials, entrance.slot().await) else { return };
    let peer = ticket.peer.clone();
    let lapsed = proof.lapsed(tls).map(move |error| peer.audit_refusal("stay connected", error));
    let _ = accepted.send(Connection::new(stream, ticket).until(lapsed));
}
