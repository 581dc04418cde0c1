//! A connection to the daemon, and the lease that it holds.

mod bulk;
pub(crate) mod calls;
pub(crate) mod handle;
pub(crate) mod keepalive;
pub(crate) mod notice;
pub(crate) mod releases;
pub(crate) mod remote;
pub(crate) mod room;
mod socket_advice;
pub(crate) mod target;
pub(crate) mod tls;
pub(crate) mod transfer_room;

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use npud_proto::http2;
use npud_proto::v1::{self as pb, lease_service_client::LeaseServiceClient};
use tokio::runtime::Handle as Runtime;
use tokio::task::AbortHandle;
use tonic::metadata::{Ascii, MetadataValue};
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

use crate::connection::bulk::BulkConnection;
use crate::connection::calls::rpc;
use crate::connection::keepalive::{keep_alive, read_lease};
use crate::connection::notice::Notices;
use crate::connection::releases::Releases;
use crate::connection::remote::Remote;
use crate::connection::room::{Class, Room};
use crate::connection::target::Target;
use crate::error::root_cause;
use crate::rings::RemotePause;
use crate::rings::calls::CallRings;
use crate::share::kept::KeptAttachments;
use crate::{Error, Identity, Reason, Result, Tls};

/// With socket activation, or if the daemon is stopped, the socket connects but nothing answers.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// HTTP/2's largest. `Room` bounds the replies, so no unread download need block the other calls.
/// The small replies that h2 lets arrive after their cancellation are in proportion to it too.
const CONNECTION_WINDOW: u32 = i32::MAX.cast_unsigned();

pub(crate) type Transport = InterceptedService<Channel, LeaseMetadata>;

#[derive(Clone)]
pub(crate) struct LeaseMetadata {
    lease: MetadataValue<Ascii>,
    /// The channel reconnects by itself. With this id, a restarted daemon can report its restart.
    run: Option<MetadataValue<Ascii>>,
}

impl Interceptor for LeaseMetadata {
    fn call(&mut self, mut request: Request<()>) -> std::result::Result<Request<()>, Status> {
        request.metadata_mut().insert(npud_proto::LEASE_KEY, self.lease.clone());
        if let Some(run) = &self.run {
            request.metadata_mut().insert(npud_proto::RUN_KEY, run.clone());
        }
        Ok(request)
    }
}

/// A connection and its lease. The lease ends when all clones, and all handles made from them, are
/// dropped. The tokio runtime that made the connection must keep running.
#[derive(Clone)]
pub struct Client(pub(crate) Arc<Connection>);

pub(crate) struct Connection {
    pub transport: Transport,
    identity: Identity,
    pub target: Target,
    pub runtime: Runtime,
    pub notices: Notices,
    pub kept: Arc<KeptAttachments>,
    pub room: Room,
    /// The releases of what the caller has dropped or cancelled. Every later call waits for them.
    pub dropped: Arc<Releases>,
    /// The releases of objects that the caller never got. Only the creation of an object waits.
    pub leftovers: Arc<Releases>,
    #[cfg(feature = "attach")]
    pub exports: crate::local::Exports,
    keepalive: AbortHandle,
    /// Present over TCP.
    pub remote: Option<Arc<Remote>>,
    pub bulk: Option<BulkConnection>,
    pub call_rings: CallRings,
    pub remote_ring_pause: RemotePause,
    /// Only one transfer at a time has a connection of its own, because each counts against a quota.
    pub transfer_turn: Arc<tokio::sync::Mutex<()>>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.keepalive.abort();
        // Without a release, the daemon would keep the lease until the grace time ends.
        if let Some(remote) = self.remote.as_ref().filter(|remote| !remote.grace().is_zero()) {
            remote.set_grace(Duration::ZERO);
            let mut leases = LeaseServiceClient::new(self.transport.clone());
            self.runtime.spawn(async move { leases.release(pb::ReleaseRequest {}).await });
        }
    }
}

macro_rules! services {
    ($($accessor:ident: $module:ident::$client:ident,)*) => {
        impl Client {
            $(pub(crate) fn $accessor(&self) -> pb::$module::$client<Transport> {
                pb::$module::$client::new(self.0.transport.clone())
            })*
        }
    };
}

services! {
    admin_service: admin_service_client::AdminServiceClient,
    device_service: device_service_client::DeviceServiceClient,
    event_service: event_service_client::EventServiceClient,
    kernel_service: kernel_service_client::KernelServiceClient,
    memory_service: memory_service_client::MemoryServiceClient,
    program_service: program_service_client::ProgramServiceClient,
    recording_service: recording_service_client::RecordingServiceClient,
    set_service: set_service_client::SetServiceClient,
    share_service: share_service_client::ShareServiceClient,
    signal_service: signal_service_client::SignalServiceClient,
    stream_service: stream_service_client::StreamServiceClient,
    team_service: team_service_client::TeamServiceClient,
    trace_service: trace_service_client::TraceServiceClient,
}

impl Client {
    /// Connects to the socket that `NPUD_SOCKET` names, or else to the default socket.
    ///
    /// Every way to connect fails with `UNREACHABLE` if the daemon does not answer within 15 s.
    pub async fn connect() -> Result<Self> {
        let named = std::env::var_os("NPUD_SOCKET").filter(|path| !path.is_empty());
        Self::connect_unix(named.map_or(PathBuf::from(npud_proto::DEFAULT_SOCKET), PathBuf::from))
            .await
    }

    pub async fn connect_unix(path: impl AsRef<Path>) -> Result<Self> {
        let path = std::path::absolute(&path).unwrap_or_else(|_| path.as_ref().to_owned());
        Self::connect_to(Target::Socket(path), CONNECT_TIMEOUT).await
    }

    /// Connects through the Unix sockets that `connect` returns, which must not block. The client
    /// calls it again for each ring and each shared host buffer.
    pub async fn connect_with(
        connect: impl Fn() -> io::Result<std::os::unix::net::UnixStream> + Send + Sync + 'static,
    ) -> Result<Self> {
        let connect = move || {
            let socket = connect()?;
            socket.set_nonblocking(true)?;
            tokio::net::UnixStream::from_std(socket)
        };
        Self::connect_to(Target::Custom(Arc::new(connect)), CONNECT_TIMEOUT).await
    }

    /// Connects to a daemon's `--listen` address, given as `HOST:PORT`.
    ///
    /// The lease survives a short network failure, with its buffers and modules. Calls in progress
    /// and all open [`Stream`](crate::Stream)s fail with `DISCONNECTED`, and are not retried. Later
    /// calls wait for the new connection.
    pub async fn connect_tls(address: impl ToString, tls: &Tls) -> Result<Self> {
        Self::connect_remote(address.to_string(), Some(tls)).await
    }

    /// Connects to a daemon's `--plain-tcp` address. Network failures are handled as over TLS.
    pub async fn connect_plain_tcp(address: SocketAddr) -> Result<Self> {
        Self::connect_remote(address.to_string(), None).await
    }

    /// Connects over TCP, with TLS unless `tls` is `None`. The lease ends as soon as the connection
    /// breaks, so a process that is killed leaves nothing for the grace time.
    pub async fn connect_without_grace(address: impl ToString, tls: Option<&Tls>) -> Result<Self> {
        let remote = Remote::new(address.to_string(), tls)?.never_resuming();
        Self::connect_to(Target::Remote(remote), CONNECT_TIMEOUT).await
    }

    async fn connect_remote(address: String, tls: Option<&Tls>) -> Result<Self> {
        Self::connect_to(Target::Remote(Remote::new(address, tls)?), CONNECT_TIMEOUT).await
    }

    async fn connect_to(target: Target, limit: Duration) -> Result<Self> {
        // The timer goes first, because an unanswered ping ends a connection at about the same time.
        tokio::select! {
            biased;
            () = tokio::time::sleep(limit) => Err(unreachable(&target.to_string(), &no_answer(limit))),
            outcome = Self::begin(target.clone()) => outcome,
        }
    }

    async fn begin(target: Target) -> Result<Self> {
        let channel = target.channel().await?;
        let remote = match &target {
            Target::Remote(remote) => Some(remote.clone()),
            Target::Socket(_) | Target::Custom(_) => None,
        };
        let resumable = remote.as_ref().is_some_and(|remote| remote.resumes);
        let request = pb::HoldRequest { resumable, resume: 0 };
        let mut events = match LeaseServiceClient::new(channel.clone()).hold(request).await {
            Ok(events) => events.into_inner(),
            Err(status) => return Err(with_caller(status.into(), channel).await),
        };
        let (lease, grace) = read_lease(&mut events).await?;
        remote.iter().for_each(|remote| remote.set_grace(grace));
        let mut lease = LeaseMetadata { lease: lease.into(), run: None };
        let identity = LeaseServiceClient::with_interceptor(channel.clone(), lease.clone())
            .who_am_i(pb::WhoAmIRequest {})
            .await?
            .into_inner();
        lease.run = Some(identity.daemon_run.into());

        let (made, connection) = tokio::sync::oneshot::channel();
        let keepalive = tokio::spawn(async move {
            if let Ok(connection) = connection.await {
                keep_alive(connection, events).await;
            }
        });
        let notices = Notices::default();
        let client = Self(Arc::new(Connection {
            bulk: remote.as_ref().map(|remote| BulkConnection::beside(remote, lease.clone())),
            transport: InterceptedService::new(channel, lease),
            identity,
            kept: KeptAttachments::new(target.without_lease(), notices.clone()),
            target,
            runtime: Runtime::current(),
            notices,
            room: Room::new(),
            dropped: Releases::new(),
            leftovers: Releases::new(),
            #[cfg(feature = "attach")]
            exports: Default::default(),
            keepalive: keepalive.abort_handle(),
            remote,
            call_rings: CallRings::default(),
            remote_ring_pause: RemotePause::default(),
            transfer_turn: Arc::default(),
        }));
        let _ = made.send(Arc::downgrade(&client.0));
        Ok(client)
    }

    /// How the daemon saw this client when it connected: its lease, uid, bare TGID and rights.
    pub fn identity(&self) -> &Identity {
        &self.0.identity
    }

    /// The current [`identity`](Self::identity), with the current use of each quota.
    pub async fn who_am_i(&self) -> Result<Identity> {
        let leases = LeaseServiceClient::new(self.0.transport.clone());
        self.call(Class::Control, rpc!(leases, who_am_i(pb::WhoAmIRequest {}))).await
    }

    /// Ends a remote lease for all clones, and waits for the daemon. Dropping does the same in the
    /// background, but the process may exit first. A local lease is not affected.
    pub async fn release_remote(&self) -> Result<()> {
        let Some(remote) = &self.0.remote else { return Ok(()) };
        remote.set_grace(Duration::ZERO);
        LeaseServiceClient::new(self.0.transport.clone()).release(pb::ReleaseRequest {}).await?;
        Ok(())
    }

    /// Whether `error` is a network failure that the lease may survive.
    pub(crate) fn may_survive(&self, error: &Error) -> bool {
        error.is(Reason::Disconnected)
            && self.0.remote.as_ref().is_some_and(|remote| !remote.grace().is_zero())
    }
}

/// A caller who gets no lease should still learn who the daemon takes it for.
async fn with_caller(refusal: Error, channel: Channel) -> Error {
    if !refusal.is(Reason::MissingRight) && !refusal.is(Reason::OverQuota) {
        return refusal;
    }
    let reply =
        LeaseServiceClient::new(channel).describe_caller(pb::DescribeCallerRequest {}).await;
    refusal.with_caller(reply.ok().and_then(|reply| reply.into_inner().identity))
}

pub(crate) fn tuned(endpoint: Endpoint, stream_window: u32) -> Endpoint {
    endpoint
        .initial_stream_window_size(stream_window)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(http2::FRAME_BYTES)
        // h2 forgets a cancelled call after a time, and then counts each late frame of its reply as
        // an error. By default, 1,024 of those in a connection's life would end the connection.
        .http2_max_local_error_reset_streams(None)
}

pub(crate) fn no_answer(time: Duration) -> io::Error {
    let message =
        format!("it did not answer within {time:?}; see `systemctl status npud` on its host");
    io::Error::new(io::ErrorKind::TimedOut, message)
}

pub(crate) fn unreachable(target: &str, error: &(dyn std::error::Error + 'static)) -> Error {
    let message = format!("could not reach npud at {target}: {}", root_cause(error));
    Error::new(Reason::Unreachable, message)
}
