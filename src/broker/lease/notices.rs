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
    by_process: HashMap<ProcessKey, BTreeMap<u64, HoldEvent>>,
    /// The keys in `by_process` of the events about each attachment.
    by_attachment: HashMap<u64, Vec<(ProcessKey, u64)>>,
}

impl NoticeBoard {
    /// An attachment gets each kind of event at most once.
    pub fn post(&self, process: ProcessKey, attachment: u64, event: HoldEvent) {
        self.0.send_modify(|board| {
            board.posted += 1;
            board.by_attachment.entry(attachment).or_default().push((process, board.posted));
            board.by_process.entry(process).or_default().insert(board.posted, event);
        });
    }

    pub fn remove(&self, attachment: u64) {
        self.0.send_if_modified(|board| {
            for (process, serial) in board.by_attachment.remove(&attachment).unwrap_or_default() {
                let Some(notices) = board.by_process.get_mut(&process) else { continue };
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
                    let event = Some(notice);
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
