//! One `Submit` call. It passes batches to its submission, and sends the reports back.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use futures_util::{Stream, StreamExt};
use npud_proto::v1 as pb;
use tokio::sync::mpsc;

use super::submission::Submission;
use crate::broker::lease::Call;
use crate::error::{Error, Result};

pub fn submit(
    call: Call,
    requests: impl Stream<Item = Result<pb::SubmitRequest>> + Send + 'static,
) -> mpsc::Receiver<Result<pb::SubmitResponse>> {
    let (responses, receiver) = mpsc::channel(1);
    let call = Arc::new(call);
    tokio::spawn(async move {
        let outcome = call.while_leased(async {
            let mut requests = pin!(requests);
            let first = requests.next().await.unwrap_or_else(|| Err(Error::missing("stream")))?;
            let mut submission = Submission::bind(call.clone(), first.stream)?;
            let outcome = carry(&mut submission, first, requests, &responses).await;
            outcome.inspect_err(|error| submission.abort(error))
        });
        if let Err(error) = outcome.await {
            let _ = responses.send(Err(error)).await;
        }
    });
    receiver
}

async fn carry(
    submission: &mut Submission,
    first: pb::SubmitRequest,
    mut requests: impl Stream<Item = Result<pb::SubmitRequest>> + Unpin,
    responses: &mpsc::Sender<Result<pb::SubmitResponse>>,
) -> Result<()> {
    submission.receive_batch(first)?;
    let mut stuck = pin!(submission.stuck());
    loop {
        submission.enqueue();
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
                Some(request) => submission.receive_batch(request?)?,
                None => submission.half_close(),
            },
            error = &mut stuck, if has_unfinished => return Err(error),
            () = responses.closed() => return Err(Error::caller_left()),
        }
    }
}
