//! One `Submit` call. It passes batches to its submission, and sends the reports back.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use npud_proto::v1 as pb;
use tokio::sync::mpsc;

use super::submission::Submission;
use crate::bounds::wire::{self, Split};
use crate::bounds::{Held, Turns};
use crate::broker::lease::Call;
use crate::error::{Error, Result};

/// A response, and the charge for its results.
type Report = (pb::SubmitResponse, Option<Held>);

/// Each of `requests` is an encoded `SubmitRequest`.
pub fn submit(
    call: Call,
    requests: impl Stream<Item = Result<Bytes>> + Send + 'static,
) -> mpsc::Receiver<Result<Report>> {
    let (responses, receiver) = mpsc::channel(1);
    let call = Arc::new(call);
    tokio::spawn(async move {
        let outcome = call.while_leased(async {
            let mut requests = pin!(requests);
            let first = requests.next().await.unwrap_or_else(|| Err(Error::missing("stream")))?;
            let turns = &call.lease.turns;
            let first = split(turns, first).await?;
            let mut submission = Submission::bind(call.clone(), first.head.stream)?;
            let outcome = carry(&mut submission, turns, first, requests, &responses).await;
            outcome.inspect_err(|error| submission.abort(error))
        });
        if let Err(error) = outcome.await {
            let _ = responses.send(Err(error)).await;
        }
    });
    receiver
}

async fn split(turns: &Turns, batch: Bytes) -> Result<Split<pb::SubmitRequest>> {
    turns.wait().await;
    match wire::is_long(&[], &batch) {
        true => turns.long(|| Split::decode(batch)).await,
        false => turns.timed(|| Split::decode(batch)),
    }
}

async fn carry(
    submission: &mut Submission,
    turns: &Turns,
    first: Split<pb::SubmitRequest>,
    mut requests: impl Stream<Item = Result<Bytes>> + Unpin,
    responses: &mpsc::Sender<Result<Report>>,
) -> Result<()> {
    submission.receive_batch(first)?;
    let mut stuck = pin!(submission.stuck());
    loop {
        while submission.can_enqueue() {
            turns.wait().await;
            match submission.is_next_long() {
                true => turns.long(|| submission.enqueue()).await?,
                false => turns.timed(|| submission.enqueue())?,
            }
        }
        if let Some(outcome) = submission.outcome() {
            return outcome;
        }
        let (has_report, has_unfinished) = (submission.has_report(), submission.has_unfinished());
        let takes_more = submission.has_enqueued_all() && !submission.is_half_closed();
        tokio::select! {
            biased;
            progress = poll_fn(|context| submission.poll_progress(context)) => progress?,
            slot = responses.reserve(), if has_report => {
                slot.map_err(|_| Error::caller_left())?.send(Ok(submission.report()));
            }
            request = requests.next(), if takes_more => match request {
                Some(request) => submission.receive_batch(split(turns, request?).await?)?,
                None => submission.half_close(),
            },
            error = &mut stuck, if has_unfinished => return Err(error),
            () = responses.closed() => return Err(Error::caller_left()),
        }
    }
}
