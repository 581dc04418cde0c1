//! The gRPC front: identifies the caller, hands the request to the broker, and encodes the reply.

mod caller;
mod chip_health;
mod connection;
mod credentials;
mod http;
mod listener;
mod remote;
mod services;
mod shared_memory;
mod socket_file;
mod status;
mod tls;

use std::sync::Arc;
use std::time::Duration;

use npud_proto::http2;
use npud_proto::v1::admin_service_server::{self, AdminServiceServer};
use npud_proto::v1::device_service_server::{self, DeviceServiceServer};
use npud_proto::v1::event_service_server::{self, EventServiceServer};
use npud_proto::v1::kernel_service_server::{self, KernelServiceServer};
use npud_proto::v1::lease_service_server::{self, LeaseServiceServer};
use npud_proto::v1::memory_service_server::{self, MemoryServiceServer};
use npud_proto::v1::set_service_server::{self, SetServiceServer};
use npud_proto::v1::share_service_server::{self, ShareServiceServer};
use npud_proto::v1::signal_service_server::{self, SignalServiceServer};
use npud_proto::v1::stream_service_server::{self, StreamServiceServer};
use npud_proto::v1::team_service_server::{self, TeamServiceServer};
use npud_proto::v1::trace_service_server::{self, TraceServiceServer};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::ServingStatus;
use tower::util::MapResponseLayer;

pub use http::Monitoring;
pub use listener::Listeners;
pub use tls::Tls;

use self::chip_health::ChipHealth;
use crate::broker::Broker;
use crate::limits;

/// A peer that has sent nothing, or reads nothing, would hold up a graceful stop for ever.
const DRAIN_TIME: Duration = Duration::from_secs(1);
/// What the health service answers for. The empty name is the daemon as a whole.
const SERVICES: [&str; 13] = [
    "",
    admin_service_server::SERVICE_NAME,
    device_service_server::SERVICE_NAME,
    event_service_server::SERVICE_NAME,
    kernel_service_server::SERVICE_NAME,
    lease_service_server::SERVICE_NAME,
    memory_service_server::SERVICE_NAME,
    set_service_server::SERVICE_NAME,
    share_service_server::SERVICE_NAME,
    signal_service_server::SERVICE_NAME,
    stream_service_server::SERVICE_NAME,
    team_service_server::SERVICE_NAME,
    trace_service_server::SERVICE_NAME,
];

/// Serves until `stop` ends, and then stops the broker.
pub async fn serve(
    broker: Arc<Broker>,
    listeners: Listeners,
    keepalive_time: Duration,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let (health, health_service) = tonic_health::server::health_reporter();
    let report = async |status| {
        for service in SERVICES {
            health.set_service_status(service, status).await;
        }
    };
    report(ServingStatus::Serving).await;
    let mut chips = ChipHealth::new(health.clone());
    chips.update(&broker).await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(npud_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            // So that grpcurl can print an error's details.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let api = Arc::new(caller::Api(broker.clone()));
    let routes = Routes::new(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(AdminServiceServer::from_arc(api.clone()))
        .add_service(DeviceServiceServer::from_arc(api.clone()))
        .add_service(EventServiceServer::from_arc(api.clone()))
        .add_service(KernelServiceServer::from_arc(api.clone()))
        .add_service(LeaseServiceServer::from_arc(api.clone()))
        .add_service(MemoryServiceServer::from_arc(api.clone()))
        .add_service(SetServiceServer::from_arc(api.clone()))
        .add_service(ShareServiceServer::from_arc(api.clone()))
        .add_service(SignalServiceServer::from_arc(api.clone()))
        .add_service(StreamServiceServer::from_arc(api.clone()))
        .add_service(TeamServiceServer::from_arc(api.clone()))
        .add_service(TraceServiceServer::from_arc(api.clone()));
    let drain = CancellationToken::new();
    let builder = || {
        Server::builder()
            .initial_stream_window_size(http2::STREAM_WINDOW)
            .initial_connection_window_size(http2::CONNECTION_WINDOW)
            .max_frame_size(http2::FRAME_BYTES)
            .max_concurrent_streams(u32::try_from(limits::CONNECTION_CALLS.most).ok())
            .layer(MapResponseLayer::new(status::explain_undecodable))
    };
    let (local, remote) = listeners.incoming(api);
    // A local client is not pinged: it may be stopped in a debugger, and its process is watched.
    let local = builder()
        .add_routes(routes.clone())
        .serve_with_incoming_shutdown(local, drain.clone().cancelled_owned());
    let remote = builder()
        .http2_keepalive_interval(Some(keepalive_time))
        .http2_keepalive_timeout(Some(keepalive_time))
        .add_routes(routes)
        .serve_with_incoming_shutdown(remote, drain.clone().cancelled_owned());
    let mut server = tokio::spawn(async { tokio::try_join!(local, remote).map(drop) });
    tokio::select! {
        () = stop => {}
        () = chips.follow(&broker) => {}
        outcome = &mut server => return Ok(outcome??),
    }
    report(ServingStatus::NotServing).await;
    chips.stop().await;
    broker.dismiss_importers().await;
    broker.stop();
    drain.cancel();
    if tokio::time::timeout(DRAIN_TIME, &mut server).await.is_err() {
        server.abort();
    }
    Ok(())
}
