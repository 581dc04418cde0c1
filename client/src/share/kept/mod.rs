//! Kept attachments: those whose memory a keeper holds. They outlive the lease and the daemon.
//!
//! While the client's lease lives, its `Hold` call delivers their notices, and nothing here runs.
//! After that, one task follows all of them, for as long as one is valid or waits to be detached.
//!
//! ```text
//!             the Hold call ends
//!   Confirmed -----------------> Unconfirmed
//!       |     <-----------------      |
//!       |      CheckAttachment        | a notice, CheckAttachment,
//!       | a notice                    | a dead keeper, or failed reads
//!       +----------> Lost <-----------+
//!
//!   any stage --- no daemon took the Detach ---> Detaching ---> removed
//!   an Attach that got no reply ---------------------^
//! ```

mod daemons;
mod keeper;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use npud_proto::v1::{self as pb, lease_service_client::LeaseServiceClient};
use tokio::runtime::Handle as Runtime;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::timeout;
use tonic::{Request, Response};

use self::keeper::{Keeper, Probe};
use crate::connection::notice::Notices;
use crate::connection::room::Class;
use crate::connection::target::Target;
use crate::{Client, Error, Notice, Reason, Result};

/// A daemon that is silent for this long counts as absent.
const ANSWER_TIME: Duration = Duration::from_secs(5);
/// After these errors, an `Attach` may have taken effect.
const UNFINISHED: [Reason; 3] = [Reason::Disconnected, Reason::Stopping, Reason::KeeperUnavailable];

/// One client's kept attachments. It holds no `Client`, so a `Detach` can outlive the client.
pub(crate) struct KeptAttachments {
    target: Target,
    notices: Notices,
    runtime: Runtime,
    state: watch::Sender<State>,
    /// Makes the task ask the daemon now, and not after its pause.
    ask_now: Notify,
}

#[derive(Default)]
struct State {
    entries: BTreeMap<u64, Entry>,
    /// Each is dropped after the next attempt to send the pending `Detach` calls.
    detach_waiters: Vec<oneshot::Sender<()>>,
    lease_has_ended: bool,
    has_task: bool,
}

struct Entry {
    /// The handle that the client attached. Later daemons give the buffer other handles.
    buffer: u64,
    keeper: Keeper,
    /// Present if this crate has mapped the memory.
    probe: Option<Probe>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// A daemon knows the attachment, and an open `Hold` call will report its loss.
    Confirmed,
    /// No daemon would report a loss, so the task watches the keeper itself.
    Unconfirmed,
    Lost,
    Detaching,
}

impl Entry {
    fn is_valid(&self) -> bool {
        matches!(self.stage, Stage::Confirmed | Stage::Unconfirmed)
    }
}

impl State {
    fn in_stage(&self, stage: Stage) -> impl Iterator<Item = (u64, &Entry)> {
        self.entries.iter().filter(move |(_, it)| it.stage == stage).map(|(id, it)| (*id, it))
    }

    fn has(&self, stage: Stage) -> bool {
        self.in_stage(stage).next().is_some()
    }

    fn needs_task(&self) -> bool {
        self.has(Stage::Detaching)
            || (self.lease_has_ended && self.entries.values().any(Entry::is_valid))
    }

    /// Call this when a `Hold` call has ended.
    fn unconfirm(&mut self, notices: &Notices) {
        if !self.lease_has_ended {
            return;
        }
        for (id, entry) in self.entries.iter_mut().filter(|(_, entry)| entry.is_valid()) {
            entry.stage = if notices.has_loss(*id) { Stage::Lost } else { Stage::Unconfirmed };
        }
    }
}

impl KeptAttachments {
    pub fn new(target: Target, notices: Notices) -> Arc<Self> {
        let (state, ask_now) = Default::default();
        Arc::new(Self { target, notices, runtime: Runtime::current(), state, ask_now })
    }

    /// Makes an attachment, and follows it if a keeper holds its memory.
    pub async fn attach(
        self: &Arc<Self>,
        client: &Client,
        device: u32,
        mut request: Request<pb::AttachRequest>,
    ) -> Result<pb::AttachResponse> {
        let buffer = request.get_ref().buffer;
        // Each `RandomState` has different keys.
        let attempt = client.identity().has_keepers.then(|| RandomState::new().hash_one(()));
        if let Some(attempt) = attempt {
            request.metadata_mut().insert(npud_proto::ATTEMPT_KEY, attempt.into());
        }
        let outcome = client.share_service().attach(request).await;
        let outcome = outcome.map(Response::into_inner).map_err(Error::from);
        match (&outcome, attempt) {
            (Ok(details), _) => self.add(client, buffer, details),
            // The keeper may have a record all the same, and an eviction would wait for it.
            (Err(error), Some(attempt)) if UNFINISHED.iter().any(|&it| error.is(it)) => {
                let (keeper, stage) = (Keeper::unknown(device), Stage::Detaching);
                let entry = Entry { buffer, keeper, probe: None, stage };
                self.change(|state| drop(state.entries.insert(attempt, entry)));
            }
            (Err(_), _) => {}
        }
        outcome
    }

    fn add(self: &Arc<Self>, client: &Client, buffer: u64, details: &pb::AttachResponse) {
        let Some(bare_tgid) = details.keeper_bare_tgid else { return };
        let keeper = Keeper::find(bare_tgid, details.device, client.identity());
        self.change(|state| {
            // The reply may be handled after the end of the lease.
            let stage = if state.lease_has_ended { Stage::Unconfirmed } else { Stage::Confirmed };
            state.entries.insert(details.attachment, Entry { buffer, keeper, probe: None, stage });
        });
    }

    #[cfg(feature = "attach")]
    pub fn set_probe(&self, attachment: u64, probe: Probe) {
        self.edit(attachment, |entry| entry.probe = Some(probe));
    }

    pub fn contains(&self, attachment: u64) -> bool {
        self.state.borrow().entries.contains_key(&attachment)
    }

    pub fn note_end_of_lease(self: &Arc<Self>) {
        self.change(|state| {
            state.lease_has_ended = true;
            state.unconfirm(&self.notices);
        });
    }

    /// Detaches through `client`'s lease if that still works, and otherwise through the task. The
    /// task continues until a daemon takes the call, but this waits only for its first attempt.
    pub async fn detach(self: &Arc<Self>, client: &Client, attachment: u64) -> Result<()> {
        let mut state = self.state.subscribe();
        let direct = tokio::select! {
            biased;
            _ = state.wait_for(|state| state.lease_has_ended) => Ok(None),
            outcome = timeout(ANSWER_TIME, detach_directly(client, attachment)) => outcome,
        };
        if let Ok(Some(outcome)) = direct {
            self.remove(attachment);
            return outcome;
        }
        let (waiter, attempted) = oneshot::channel();
        self.change(|state| {
            state.entries.entry(attachment).and_modify(|entry| entry.stage = Stage::Detaching);
            state.detach_waiters.push(waiter);
        });
        self.notices.forget(attachment);
        // A silent daemon has had its time already.
        if direct.is_ok() {
            let _ = timeout(ANSWER_TIME, attempted).await;
        }
        Ok(())
    }

    /// Makes a change that may give the task new work, and starts the task if necessary.
    fn change(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let (mut has_work, mut had_task) = (false, false);
        self.state.send_modify(|state| {
            change(state);
            (has_work, had_task) = (state.needs_task(), state.has_task);
            state.has_task |= has_work;
        });
        match (has_work, had_task) {
            (true, true) => self.ask_now.notify_one(),
            (true, false) => drop(self.runtime.spawn(self.clone().run())),
            (false, _) => {}
        }
    }

    fn keepers_in(&self, stage: Stage) -> Vec<(u64, Keeper)> {
        self.state.borrow().in_stage(stage).map(|(id, entry)| (id, entry.keeper)).collect()
    }

    fn edit(&self, attachment: u64, edit: impl FnOnce(&mut Entry)) {
        self.state.send_if_modified(|state| state.entries.get_mut(&attachment).map(edit).is_some());
    }

    fn remove(&self, attachment: u64) {
        self.state.send_if_modified(|state| state.entries.remove(&attachment).is_some());
        self.notices.forget(attachment);
    }

    /// Reports the loss of an attachment, if it is this client's and was valid until now.
    fn lose(&self, attachment: u64, cause: Error) {
        self.state.send_if_modified(|state| {
            // Until the lease ends, its own `Hold` call reports each loss.
            let entry = state.entries.get_mut(&attachment).filter(|_| state.lease_has_ended);
            let Some(entry) = entry.filter(|entry| entry.is_valid()) else { return false };
            entry.stage = Stage::Lost;
            self.notices.post(Notice::AttachmentLost { buffer: entry.buffer, attachment, cause });
            true
        });
    }

    async fn run(self: Arc<Self>) {
        tokio::select! {
            biased;
            () = self.run_out_of_work() => {}
            () = self.follow_daemons() => {}
            () = self.watch_keepers() => {}
        }
    }

    async fn run_out_of_work(&self) {
        let (mut changes, mut has_task) = (self.state.subscribe(), true);
        while has_task {
            let _ = changes.wait_for(|state| !state.needs_task()).await;
            // Another thread may have added work since then.
            self.state.send_modify(|state| {
                has_task = state.needs_task();
                state.has_task = has_task;
                state.detach_waiters.retain(|_| has_task);
            });
        }
    }
}

/// Returns `None` if the keeper may still have a record of the attachment.
async fn detach_directly(client: &Client, attachment: u64) -> Option<Result<()>> {
    let _permit = client.0.room.take(Class::Release).await;
    match client.share_service().detach(pb::DetachRequest { attachment }).await.map_err(Error::from)
    {
        Ok(_) => Some(Ok(())),
        // The answer is final if the lease still lives: the daemon that made the attachment gave it.
        Err(error) if error.is(Reason::UnknownHandle) => {
            let mut leases = LeaseServiceClient::new(client.0.transport.clone());
            leases.who_am_i(pb::WhoAmIRequest {}).await.is_ok().then_some(Err(error))
        }
        Err(_) => None,
    }
}
