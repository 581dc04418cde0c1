//! One shareable buffer's importers: who has been whitelisted, and who is attached now.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use npud_acl::IpcName;
use npud_proto::v1::{self as pb, Access};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::grants::{Grantee, Grants};
use super::identity::Subject;
use super::process::ProcessKey;
use super::publications::Publication;
use super::{Broker, Call};
use crate::device::{Buffer, Importer};
use crate::error::{Code, Error, Result};
use crate::limits;

pub struct Share {
    pub handle: u64,
    buffer: Weak<Buffer>,
    /// Present if a client owns the memory and its name. Otherwise the daemon does.
    pub publication: Option<Publication>,
    /// Calls to the driver are queued under this lock, so they happen in the order of its records.
    state: Mutex<State>,
    detached: Notify,
}

#[derive(Default)]
struct State {
    attached: HashMap<u64, Attached>,
    /// Who got onto the present name's whitelist through a grant. Detaching does not take them off.
    admitted: HashMap<(ProcessKey, u64), Subject>,
    /// `admitted` is cleared of dead processes when it has grown to this.
    prune_at: usize,
    /// The name must go, and the driver has not confirmed that yet.
    name_is_tainted: bool,
    /// Why it admits nobody, for good.
    closed: Option<Error>,
    /// How many evictions are waiting for it to empty.
    evictions: usize,
}

struct Attached {
    /// Absent for a process on another server.
    process: Option<ProcessKey>,
    buffer: Option<Arc<Buffer>>,
}

/// A request to attach, once it is known who is to be whitelisted.
pub struct Applicant<'a> {
    pub attachment: u64,
    pub importer: Importer,
    pub process: Option<ProcessKey>,
    /// What must admit the caller, unless it is the owner.
    pub grants: Option<&'a Grants>,
}

pub fn not_shareable() -> Error {
    Code::FailedPrecondition
        .because("NOT_SHAREABLE", "the buffer was not allocated with `shareable`")
}

impl Share {
    pub fn new(handle: u64, buffer: &Arc<Buffer>, publication: Option<Publication>) -> Arc<Self> {
        Arc::new(Self {
            handle,
            buffer: Arc::downgrade(buffer),
            publication,
            state: Mutex::default(),
            detached: Notify::new(),
        })
    }

    /// Records an attachment, which holds the memory from now on. The future gives the name, once
    /// the importer is on its whitelist.
    pub fn attach(
        &self,
        call: &Call,
        buffer: Arc<Buffer>,
        applicant: Applicant<'_>,
    ) -> Result<BoxFuture<'static, Result<IpcName>>> {
        let Applicant { attachment, importer, process, grants } = applicant;
        let mut state = self.state.lock();
        if grants.is_some_and(|grants| !grants.allow(call.grantee(), Access::Attach)) {
            let message = "the buffer was granted for use in commands, not for attaching";
            return Err(call
                .peer
                .refused("attach", Code::PermissionDenied.because("NOT_GRANTED", message)));
        }
        if let Some(cause) = &state.closed {
            return Err(cause.clone());
        }
        if state.evictions > 0 {
            return Err(
                Code::FailedPrecondition.because("EVICTING", "the buffer's set is being evicted")
            );
        }
        if state.attached.len() >= limits::ATTACHMENTS.most {
            return Err(limits::ATTACHMENTS.reached());
        }
        if let (Some(process), Some(_)) = (process, grants) {
            state.note_admission(process, call);
        }
        let name = match &self.publication {
            Some(publication) => publication.whitelist(&call.broker, importer).boxed(),
            None => buffer.admit(importer).boxed(),
        };
        state.attached.insert(attachment, Attached { process, buffer: Some(buffer) });
        Ok(name)
    }

    pub fn detach(&self, broker: &Broker, attachment: u64) {
        self.state.lock().attached.remove(&attachment);
        broker.notices.take_down(attachment);
        self.detached.notify_waiters();
    }

    /// Shuts out everyone, if `grants` no longer admit a live process that they once did. The
    /// future ends when the daemon's name is destroyed.
    pub fn enforce(
        self: &Arc<Self>,
        broker: &Broker,
        grants: &Grants,
    ) -> Option<impl Future<Output = Result<()>> + use<>> {
        let mut state = self.state.lock();
        let is_intruder = |(&(process, lease), subject): (&(ProcessKey, u64), &Subject)| {
            !grants.allow(Grantee { lease, subject }, Access::Attach) && process.is_alive()
        };
        if !state.name_is_tainted && !state.admitted.iter().any(is_intruder) {
            return None;
        }
        state.admitted.clear();
        let cause = Code::Aborted
            .because("REVOKED", "the owner revoked access, which destroys the buffer's IPC name");
        if self.publication.is_some() {
            // The daemon's own mapping goes with the name, so the publication ends.
            self.close(broker, &mut state, &cause);
            return None;
        }
        self.tell_importers(broker, &state, &cause);
        state.name_is_tainted = true;
        let (share, destruction) = (self.clone(), self.buffer.upgrade()?.destroy_name());
        Some(
            destruction.map(move |outcome| {
                outcome.inspect(|()| share.state.lock().name_is_tainted = false)
            }),
        )
    }

    /// Has the next [`enforce`](Self::enforce) shut out everyone.
    pub fn taint_name(&self) {
        self.state.lock().name_is_tainted = true;
    }

    /// Admits nobody from now on. Those who are attached may stay.
    pub fn stop_admitting(&self, cause: Error) {
        self.state.lock().closed.get_or_insert(cause);
    }

    /// Ends it for everyone: the importers are told, and commands on the buffer fail.
    pub fn end(&self, broker: &Broker, cause: &Error) {
        self.close(broker, &mut self.state.lock(), cause);
    }

    /// After [`end`](Self::end): destroys the name under the importers. Where that unmaps them,
    /// the memory need not wait for them any longer.
    pub fn expel(self: &Arc<Self>) -> impl Future<Output = Result<()>> + Send + use<> {
        let destruction = self
            .buffer
            .upgrade()
            .map(|buffer| (buffer.destroy_name(), buffer.chip().unmaps_importers()));
        let share = self.clone();
        async move {
            let Some((destruction, unmaps)) = destruction else { return Ok(()) };
            destruction.await?;
            if unmaps {
                share
                    .state
                    .lock()
                    .attached
                    .values_mut()
                    .for_each(|attached| attached.buffer = None);
            }
            Ok(())
        }
    }

    /// Admits nobody while the guard lives.
    pub fn bar(self: &Arc<Self>) -> Barred {
        self.state.lock().evictions += 1;
        Barred(self.clone())
    }

    pub fn buffer(&self) -> Option<Arc<Buffer>> {
        self.buffer.upgrade()
    }

    /// The buffer, if that attachment still keeps it.
    pub fn kept_by(&self, attachment: u64) -> Option<Arc<Buffer>> {
        self.state.lock().attached.get(&attachment)?.buffer.clone()
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().closed.is_some()
    }

    pub fn is_barred(&self) -> bool {
        self.state.lock().evictions > 0
    }

    pub async fn emptied(&self) {
        loop {
            let detached = self.detached.notified();
            if self.state.lock().attached.is_empty() {
                return;
            }
            detached.await;
        }
    }

    /// One entry for each attachment: its process, or its own handle if that is on another server.
    pub fn importers(&self) -> Vec<std::result::Result<ProcessKey, u64>> {
        self.state
            .lock()
            .attached
            .iter()
            .map(|(handle, attached)| attached.process.ok_or(*handle))
            .collect()
    }

    fn close(&self, broker: &Broker, state: &mut State, cause: &Error) {
        state.closed = Some(cause.clone());
        if let Some(buffer) = self.buffer.upgrade() {
            buffer.mark_lost(cause.clone());
        }
        self.tell_importers(broker, state, cause);
    }

    fn tell_importers(&self, broker: &Broker, state: &State, cause: &Error) {
        for (&attachment, attached) in &state.attached {
            if let Some(process) = attached.process {
                broker.notices.post(
                    process,
                    pb::Notice { buffer: self.handle, attachment, cause: Some(cause.into()) },
                );
            }
        }
    }
}

impl State {
    fn note_admission(&mut self, process: ProcessKey, call: &Call) {
        if self.admitted.len() >= self.prune_at {
            self.admitted.retain(|(process, _), _| process.is_alive());
            self.prune_at = 2 * self.admitted.len() + 64;
        }
        self.admitted.insert((process, call.lease.id), call.peer.subject.clone());
    }
}

pub struct Barred(Arc<Share>);

impl Drop for Barred {
    fn drop(&mut self) {
        self.0.state.lock().evictions -= 1;
    }
}
