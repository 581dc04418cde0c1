//! The gRPC front: identifies the caller, hands the request to the broker, and encodes the reply.

mod caller;
mod chip_health;
mod codec;
mod http;
mod http2;
mod rings;
mod routes;
mod services;
mod sockets;
mod status;

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use tokio::task::coop;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tonic_health::ServingStatus;

pub use http::Monitoring;
pub use sockets::{Listeners, OwnConnections, Tls};

use self::caller::Api;
use self::chip_health::ChipHealth;
use self::routes::Routes;
use crate::bounds::allocator;
use crate::broker::Broker;

/// A peer that has sent nothing, or reads nothing, would delay a graceful stop without limit.
const DRAIN_TIME: Duration = Duration::from_secs(1);

/// Serves until `stop` ends, and then stops the broker.
pub async fn serve(
    broker: Arc<Broker>,
    listeners: Listeners,
    keepalive_time: Duration,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let api = Arc::new(Api(broker.clone()));
    allocator::return_freed_memory()?;
    let services = services::all();
    let names: Vec<_> = services.iter().map(|(name, _)| *name).collect();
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
    let standard = tonic::service::Routes::new(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    let routes = Arc::new(Routes::new(api.clone(), services, standard));
    let (drain, connections) = (CancellationToken::new(), TaskTracker::new());
    let (draining, tracker) = (drain.clone(), connections.clone());
    let accept = listeners.incoming(api).for_each(move |socket| {
        let served = http2::serve(socket, routes.clone(), keepalive_time, draining.clone());
        // A connection takes turns by the clock. tokio's budget would interrupt each of its calls.
        tracker.spawn(coop::unconstrained(served));
        std::future::ready(())
    });
    let mut server = AbortOnDropHandle::new(tokio::spawn(accept));
    tokio::select! {
        () = stop => {}
        () = chips.follow(&broker) => {}
        outcome = &mut server => return Ok(outcome?),
    }
    report(ServingStatus::NotServing).await;
    chips.stop().await;
    broker.stop().await;
    server.abort();
    // The server owns the socket's file, which must be removed before the process exits.
    let _ = server.await;
    drain.cancel();
    connections.close();
    let _ = tokio::time::timeout(DRAIN_TIME, connections.wait()).await;
    Ok(())
}
