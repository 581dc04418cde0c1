//! Where a daemon listens, and how to connect there again after the daemon has restarted.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use hyper_util::rt::TokioIo;
use npud_proto::http2;
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep};
use tonic::transport::{Channel, Endpoint};

use crate::connection::remote::Remote;
use crate::connection::{CONNECT_TIMEOUT, socket_advice, tuned, unreachable};
use crate::error::root_cause;
use crate::{Client, Error, Reason, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// The last attempt gets this long, even if the caller's time is nearly over.
const SHORTEST_ATTEMPT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) enum Target {
    Socket(PathBuf),
    /// Each call makes a new local connection.
    Custom(Arc<dyn Fn() -> io::Result<UnixStream> + Send + Sync>),
    Remote(Arc<Remote>),
}

impl Target {
    /// The same daemon, for a connection that does not share this one's lease.
    pub fn without_lease(&self) -> Self {
        match self {
            Self::Socket(_) | Self::Custom(_) => self.clone(),
            Self::Remote(remote) => Self::Remote(remote.without_grace()),
        }
    }

    pub async fn channel(&self) -> Result<Channel> {
        if let Self::Remote(remote) = self {
            return remote.channel(http2::STREAM_WINDOW).await;
        }
        let failed = |error| unreachable(&self.to_string(), &error);
        if let Self::Custom(connect) = self.clone() {
            let connector =
                tower::service_fn(move |_| std::future::ready(connect().map(TokioIo::new)));
            let endpoint = tuned(Endpoint::from_static("http://npud"), http2::STREAM_WINDOW);
            return endpoint.connect_with_connector(connector).await.map_err(failed);
        }
        let endpoint = Endpoint::from_shared(self.to_string()).map_err(failed)?;
        let error = match tuned(endpoint, http2::STREAM_WINDOW).connect().await {
            Ok(channel) => return Ok(channel),
            Err(error) => error,
        };
        let kind = root_cause(&error).downcast_ref::<io::Error>().map(io::Error::kind);
        let advice = match (self, kind) {
            (Self::Socket(path), Some(kind)) => socket_advice::advice(path, kind).await,
            _ => None,
        };
        Err(failed(error).with_advice(advice))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(path) => write!(formatter, "unix://{}", path.display()),
            Self::Custom(_) => formatter.write_str("a private socket"),
            Self::Remote(remote) => formatter.write_str(&remote.address),
        }
    }
}

impl Client {
    /// Returns a new client with a new lease, for the same address and TLS settings. Use this after
    /// the daemon has restarted. If no daemon answers, this tries again for as long as `wait`, and
    /// then fails with `UNREACHABLE`.
    ///
    /// This client does not change. Its attachments stay valid if a keeper holds their memory. Its
    /// other objects, and all handles of sets and buffers, ended with the old daemon.
    pub async fn reconnect(&self, wait: Duration) -> Result<Self> {
        let (start, mut pause) = (Instant::now(), FIRST_PAUSE);
        let time_left = || wait.saturating_sub(start.elapsed());
        loop {
            let limit = time_left().clamp(SHORTEST_ATTEMPT, CONNECT_TIMEOUT);
            match Self::connect_to(self.0.target.without_lease(), limit).await {
                Err(error) if !is_from_a_restart(&error) => return Err(error),
                Err(_) if !time_left().is_zero() => sleep(pause.min(time_left())).await,
                Err(error) if !error.is(Reason::Unreachable) => {
                    return Err(unreachable(&self.0.target.to_string(), &error));
                }
                outcome => return outcome,
            }
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }
}

/// Whether connecting can fail in this way while one daemon stops and the next one starts.
fn is_from_a_restart(error: &Error) -> bool {
    use Reason::{Disconnected, Stopping, UnknownLease, Unreachable};
    match error.known_reason() {
        Some(reason) => matches!(reason, Unreachable | Disconnected | Stopping | UnknownLease),
        // The transport gives no reason when a reply breaks off.
        None => error.reason().is_empty(),
    }
}
