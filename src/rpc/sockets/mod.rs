//! Listens, accepts connections, and identifies their peers.

mod connection;
mod credentials;
mod listener;
mod remote;
mod socket_file;
mod tls;

pub(super) use connection::{Connection, ConnectionPermit};
pub(super) use listener::bind_tcp;
pub use listener::{Listeners, OwnConnections};
pub(super) use remote::accept;
pub use tls::Tls;
