//! Plain HTTP for monitors: `/metrics` and `/healthz`.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::{Mutex, Semaphore};

use super::sockets::{accept, bind_tcp};
use crate::broker::Broker;

/// Anyone who reaches the port may send requests, so their cost is bounded.
const MOST_CONNECTIONS: usize = 32;
const REQUEST_TIME: Duration = Duration::from_secs(2);
const CONNECTION_TIME: Duration = Duration::from_secs(10);
/// Gathering the metrics takes at most a tenth of one thread's time.
const GATHERING_SHARE: u32 = 10;

pub struct Monitoring(TcpListener);

struct Pages {
    broker: Arc<Broker>,
    /// The last metrics, and the time until which they are reused.
    metrics: Mutex<(String, Instant)>,
}

impl Monitoring {
    pub async fn bind(address: SocketAddr) -> anyhow::Result<Self> {
        bind_tcp(address).await.map(Self).context("--metrics cannot be used")
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.0.local_addr().ok()
    }

    pub async fn serve(self, broker: Arc<Broker>) {
        let pages =
            Arc::new(Pages { broker, metrics: Mutex::new((String::new(), Instant::now())) });
        let slots = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        while let Ok(slot) = slots.clone().acquire_owned().await {
            let (socket, _) = accept(&self.0).await;
            let pages = pages.clone();
            tokio::spawn(async move {
                let answer = service_fn(|request| {
                    let (request, pages) = (request.into_parts().0, pages.clone());
                    async move {
                        Ok::<_, Infallible>(pages.answer(&request.method, request.uri.path()).await)
                    }
                });
                let connection = http1::Builder::new()
                    .timer(TokioTimer::new())
                    .header_read_timeout(REQUEST_TIME)
                    .keep_alive(false)
                    .serve_connection(TokioIo::new(socket), answer);
                let _ = tokio::time::timeout(CONNECTION_TIME, connection).await;
                drop(slot);
            });
        }
    }
}

impl Pages {
    async fn answer(&self, method: &Method, path: &str) -> Response<String> {
        let (status, text) = match path {
            _ if !matches!(*method, Method::GET | Method::HEAD) => {
                (StatusCode::METHOD_NOT_ALLOWED, "Use GET.\n".to_owned())
            }
            "/metrics" => (StatusCode::OK, self.metrics().await),
            "/healthz" if self.broker.leases.stopping.is_cancelled() => {
                (StatusCode::SERVICE_UNAVAILABLE, "Stopping\n".to_owned())
            }
            "/healthz" => (StatusCode::OK, self.broker.admin.status() + "\n"),
            _ => (StatusCode::NOT_FOUND, "There are /metrics and /healthz.\n".to_owned()),
        };
        let mut response = Response::new(text);
        *response.status_mut() = status;
        let text_type = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
        response.headers_mut().insert(CONTENT_TYPE, text_type);
        response
    }

    async fn metrics(&self) -> String {
        let mut last = self.metrics.lock().await;
        let start = Instant::now();
        if last.1 <= start {
            let text = self.broker.admin.metrics().await;
            *last = (text, start + start.elapsed() * GATHERING_SHARE);
        }
        last.0.clone()
    }
}
