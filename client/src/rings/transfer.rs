//! A large remote transfer on a connection of its own. The caller's task moves the bytes directly
//! between the socket and the caller's memory.

use std::future::pending;
use std::io;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use npud_proto::v1 as pb;
use npud_ring::handshake::Resource;
use npud_ring::transfer::{self, Outcome};
use tokio::io::AsyncWriteExt;
use tokio::sync::OwnedMutexGuard;

use crate::connection::remote::Socket;
use crate::{Buffer, Client, Error, Result};

/// For a smaller transfer, the handshake and TCP's slow start cost more than the connection saves.
const MIN_BYTES: usize = 32 << 20;
/// The caller's task yields after each of these.
const PIECE_BYTES: usize = 4 << 20;

enum Data<'a> {
    Source(&'a [u8]),
    Target(&'a mut [u8]),
}

impl Data<'_> {
    async fn exchange(self, socket: &mut Box<dyn Socket>) -> io::Result<Outcome> {
        let source = match self {
            Self::Source(source) => source,
            Self::Target(target) => return transfer::read_chunks(socket, target).await,
        };
        let (mut input, mut output) = tokio::io::split(socket);
        let send = async {
            for piece in source.chunks(PIECE_BYTES) {
                output.write_all(piece).await?;
                tokio::task::yield_now().await;
            }
            output.flush().await
        };
        // The daemon may refuse at any time. If sending fails, reading finds the cause.
        tokio::select! {
            biased;
            outcome = transfer::read_outcome(&mut input) => outcome,
            never = send.then(|_| pending()) => never,
        }
    }
}

struct Connection {
    socket: Box<dyn Socket>,
    network_failure: BoxFuture<'static, Error>,
    _turn: OwnedMutexGuard<()>,
}

impl Connection {
    /// Cancels the transfer, and returns when the daemon has ended it.
    async fn cancel(self) {
        let ((mut input, mut output), mut nowhere) =
            (tokio::io::split(self.socket), tokio::io::sink());
        let close = async {
            let _ = output.shutdown().await;
            pending().await
        };
        tokio::select! {
            _ = tokio::io::copy(&mut input, &mut nowhere) => {}
            _ = self.network_failure => {}
            () = close => {}
        }
    }
}

impl Client {
    /// Returns `None` if the transfer must use gRPC.
    async fn transfer(&self, resource: Resource, data: Data<'_>) -> Option<Result<()>> {
        let size = match &data {
            Data::Source(source) => source.len(),
            Data::Target(target) => target.len(),
        };
        let remote = self.0.remote.as_ref().filter(|_| size >= MIN_BYTES)?;
        let _turn = self.0.transfer_turn.clone().try_lock_owned().ok()?;
        let (request, network_failure) = (self.request(resource), remote.next_break().boxed());
        let socket = self.ask_remote(Box::pin(remote.open_transfer(&request))).await?;
        // Later calls wait for a cancelled transfer, because its last bytes may still be written.
        let mut guard = scopeguard::guard(Connection { socket, network_failure, _turn }, |it| {
            self.0.dropped.spawn(it.cancel());
        });
        let Connection { socket, network_failure, .. } = &mut *guard;
        let outcome = tokio::select! {
            outcome = data.exchange(socket) => outcome.map_err(Error::disconnected),
            cause = network_failure => Err(cause),
        };
        scopeguard::ScopeGuard::into_inner(guard);
        Some(outcome.and_then(|outcome| Ok(outcome?)))
    }
}

impl Buffer {
    /// Returns `None` if the upload must use gRPC.
    pub(crate) async fn upload_directly(&self, offset: u64, data: &[u8]) -> Option<Result<()>> {
        let (dst, size_bytes) = (self.at(offset).encode(), data.len() as u64);
        let request = Resource::Upload(pb::UploadRequest { dst, size_bytes, ..Default::default() });
        self.client().transfer(request, Data::Source(data)).await
    }

    /// Returns `None` if the download must use gRPC.
    pub(crate) async fn download_directly(
        &self,
        offset: u64,
        output: &mut [u8],
    ) -> Option<Result<()>> {
        let (src, size_bytes) = (self.at(offset).encode(), output.len() as u64);
        let request = Resource::Download(pb::DownloadRequest { src, size_bytes });
        self.client().transfer(request, Data::Target(output)).await
    }
}
