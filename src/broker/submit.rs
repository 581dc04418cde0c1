//! One `Submit` call: carries batches to its submission, and reports back.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use futures_util::{Stream, StreamExt};
use npud_proto::v1 as pb;
use tokio::sync::mpsc;

use super::Call;
use super::submission::{Submission, caller_left};
use crate::error::{Error, Result};

impl Call {
    pub fn submit(
        self,
        requests: impl Stream<Item = Result<pb::SubmitRequest>> + Send + 'static,
    ) -> mpsc::Receiver<Result<pb::SubmitResponse>> {
        let (responses, receiver) = mpsc::channel(1);
        let call = Arc::new(self);
        tokio::spawn(async move {
            let outcome = call.while_leased(async {
                let mut requests = pin!(requests);
                let first =
                    requests.next().await.unwrap_or_else(|| Err(Error::missing("stream")))?;
                let mut submission = Submission::bind(call.clone(), first.stream)?;
                let outcome = carry(&mut submission, first, requests, &responses).await;
                outcome.inspect_err(|error| submission.break_off(error))
            });
            if let Err(error) = outcome.await {
                let _ = responses.send(Err(error)).await;
            }
        });
        receiver
    }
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
        submission.admit();
        if let Some(outcome) = submission.outcome() {
            return outcome;
        }
        let (has_news, has_unfinished) = (submission.has_news(), submission.has_unfinished());
        let takes_more = submission.has_admitted_all() && !submission.is_half_closed();
        tokio::select! {
            biased;
            progress = poll_fn(|context| submission.poll_progress(context)) => progress?,
            slot = responses.reserve(), if has_news => {
                slot.map_err(|_| caller_left())?.send(Ok(submission.report()));
            }
            request = requests.next(), if takes_more => match request {
                Some(request) => submission.receive_batch(request?)?,
                None => submission.half_close(),
            },
            error = &mut stuck, if has_unfinished => return Err(error),
            () = responses.closed() => return Err(caller_left()),
        }
    }
}
