//! The room of an upload or a download. Its caller may stall it until a later transfer has ended,
//! so a stalled transfer must not keep its room.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::oneshot;

use crate::Client;
use crate::connection::room::Class;

/// A transfer whose caller does nothing for this long gives its room to another transfer.
const STALL_TIME: Duration = Duration::from_millis(500);

/// A task holds the permit, until this is dropped or the caller has stalled.
pub(crate) struct TransferRoom {
    pub progress: Arc<Progress>,
    _running: oneshot::Sender<()>,
}

/// Tells whether a transfer waits for its caller.
#[derive(Default)]
pub(crate) struct Progress {
    /// The caller must give or take a chunk.
    pub chunks: Turns,
    /// The transfer has been woken, and the caller must poll it.
    polls: Turns,
    waker: AtomicWaker,
}

/// This counts the turns of the caller and of this crate. It is odd in the caller's turn.
#[derive(Default)]
pub(crate) struct Turns(AtomicU64);

impl Turns {
    pub fn begin(&self, is_callers: bool) {
        let next = (self.0.load(Ordering::Relaxed) | 1) + 1 + u64::from(is_callers);
        self.0.store(next, Ordering::Relaxed);
    }

    fn is_stalled(&self, seen: &mut u64) -> bool {
        let turn = self.0.load(Ordering::Relaxed);
        turn == std::mem::replace(seen, turn) && turn % 2 == 1
    }
}

impl TransferRoom {
    pub async fn take(client: &Client, class: Class) -> Self {
        let ((running, mut ended), (grant, granted)) =
            (oneshot::channel(), oneshot::channel::<()>());
        let (progress, owner) = (Arc::new(Progress::default()), client.clone());
        let (watched, free) = (progress.clone(), client.0.room.take_from_first_half(class));
        let has_room = free.is_some();
        client.0.runtime.spawn(async move {
            let _permit = match free {
                Some(permit) => permit,
                None => tokio::select! {
                    permit = owner.0.room.take(class) => permit,
                    _ = &mut ended => return,
                },
            };
            drop((owner, grant));
            let mut seen = [0; 2];
            while tokio::time::timeout(STALL_TIME, &mut ended).await.is_err() {
                if watched.chunks.is_stalled(&mut seen[0]) | watched.polls.is_stalled(&mut seen[1])
                {
                    return;
                }
            }
        });
        let turn = async {
            if !has_room {
                let _ = granted.await;
            }
            client.0.dropped.finished().await;
        };
        progress.watch(turn).await;
        Self { progress, _running: running }
    }
}

impl Progress {
    /// Runs one poll of the transfer, with a waker that records when the next poll is due.
    pub fn poll<T>(
        self: &Arc<Self>,
        context: &Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> T,
    ) -> T {
        self.waker.register(context.waker());
        self.polls.begin(false);
        poll(&mut Context::from_waker(&Waker::from(self.clone())))
    }

    pub async fn watch<T>(self: &Arc<Self>, transfer: impl Future<Output = T>) -> T {
        let mut transfer = pin!(transfer);
        poll_fn(|context| self.poll(context, |context| transfer.as_mut().poll(context))).await
    }

    /// Watches an upload's chunks. It is the caller's turn while none is ready.
    pub fn watch_source<S: Stream>(
        self: &Arc<Self>,
        chunks: S,
    ) -> impl Stream<Item = S::Item> + use<S> {
        let (mut chunks, progress) = (Box::pin(chunks), self.clone());
        stream::poll_fn(move |context| {
            let polled = chunks.poll_next_unpin(context);
            progress.chunks.begin(polled.is_pending());
            polled
        })
    }
}

impl Wake for Progress {
    fn wake(self: Arc<Self>) {
        self.polls.0.fetch_or(1, Ordering::Relaxed);
        self.waker.wake();
    }
}
