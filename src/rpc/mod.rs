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
mod transfers;

use std::sync::Arc;
use std::time::Duration;

use npud_proto::{http2, v1 as pb};
use tokio_util::sync::CancellationToken;
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::ServingStatus;
use tower::util::MapResponseLayer;

pub use http::Monitoring;
pub use listener::Listeners;
pub use tls::Tls;

use self::caller::Api;
use self::chip_health::ChipHealth;
use crate::broker::Broker;
use crate::limits;

/// A peer that has sent nothing, or reads nothing, would delay a graceful stop without limit.
const DRAIN_TIME: Duration = Duration::from_secs(1);

fn name_of<S: NamedService>(_: &S) -> &'static str {
    S::NAME
}

/// npud's own services, and their names.
fn own_services(api: &Arc<Api>) -> (Routes, Vec<&'static str>) {
    let (mut routes, mut names) = (Routes::builder(), Vec::new());
    macro_rules! add {
        ($($server:expr),*) => {$(
            let service = $server(api.clone());
            names.push(name_of(&service));
            routes.add_service(service);
        )*};
    }
    add!(
        pb::admin_service_server::AdminServiceServer::from_arc,
        pb::device_service_server::DeviceServiceServer::from_arc,
        pb::event_service_server::EventServiceServer::from_arc,
        pb::kernel_service_server::KernelServiceServer::from_arc,
        pb::lease_service_server::LeaseServiceServer::from_arc,
        transfers::MemoryService,
        pb::set_service_server::SetServiceServer::from_arc,
        pb::share_service_server::ShareServiceServer::from_arc,
        pb::signal_service_server::SignalServiceServer::from_arc,
        pb::stream_service_server::StreamServiceServer::from_arc,
        pb::team_service_server::TeamServiceServer::from_arc,
        pb::trace_service_server::TraceServiceServer::from_arc
    );
    (routes.routes(), names)
}

/// Serves until `stop` ends, and then stops the broker.
pub async fn serve(
    broker: Arc<Broker>,
    listeners: Listeners,
    keepalive_time: Duration,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let api = Arc::new(Api(broker.clone()));
    let (routes, names) = own_services(&api);
    let (health, health_service) = tonic_health::server::health_reporter();
    let report = async |status| {
        // The empty name is the daemon as a whole.
        for service in [""].iter().chain(&names) {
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
    let routes = routes
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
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
    broker.stop().await;
    drain.cancel();
    if tokio::time::timeout(DRAIN_TIME, &mut server).await.is_err() {
        server.abort();
        // The server owns the socket's file, which must be removed before the process exits.
        let _ = server.await;
    }
    Ok(())
}
