//! Notices for importers. A notice is addressed to a process, and stays until the process has
//! detached, so a process that reconnects still gets it.

use std::collections::{BTreeMap, HashMap};

use npud_proto::v1::{self as pb, hold_response::Event as HoldEvent};
use tokio::sync::{mpsc, watch};

use crate::broker::access::ProcessKey;
use crate::error::Result;

#[derive(Default)]
pub struct NoticeBoard(watch::Sender<Board>);

#[derive(Default)]
struct Board {
    posted: u64,
    by_process: HashMap<ProcessKey, BTreeMap<u64, pb::Notice>>,
    /// The keys in `by_process` of the notice about each attachment.
    by_attachment: HashMap<u64, (ProcessKey, u64)>,
}

impl NoticeBoard {
    /// Only the first notice about an attachment counts.
    pub fn post(&self, process: ProcessKey, notice: pb::Notice) {
        let attachment = notice.attachment;
        self.0.send_if_modified(|board| {
            if board.by_attachment.contains_key(&attachment) {
                return false;
            }
            board.posted += 1;
            board.by_attachment.insert(attachment, (process, board.posted));
            board.by_process.entry(process).or_default().insert(board.posted, notice);
            true
        });
    }

    pub fn remove(&self, attachment: u64) {
        self.0.send_if_modified(|board| {
            if let Some((process, serial)) = board.by_attachment.remove(&attachment)
                && let Some(notices) = board.by_process.get_mut(&process)
            {
                notices.remove(&serial);
                if notices.is_empty() {
                    board.by_process.remove(&process);
                }
            }
            false
        });
    }

    /// Sends a process its notices, present and future, until its `Hold` call ends.
    pub async fn deliver(
        &self,
        process: ProcessKey,
        events: &mpsc::Sender<Result<pb::HoldResponse>>,
    ) {
        let mut board = self.0.subscribe();
        let mut sent = 0;
        loop {
            let next = board.borrow_and_update().by_process.get(&process).and_then(|notices| {
                notices.range(sent + 1..).next().map(|(serial, notice)| (*serial, notice.clone()))
            });
            let is_open = match next {
                Some((serial, notice)) => {
                    sent = serial;
                    let event = Some(HoldEvent::Notice(notice));
                    events.send(Ok(pb::HoldResponse { event, grace: None })).await.is_ok()
                }
                None => board.changed().await.is_ok(),
            };
            if !is_open {
                return;
            }
        }
    }
}
