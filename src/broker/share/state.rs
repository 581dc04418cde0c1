//! The importers of one shareable buffer: who has been whitelisted, and who is attached now.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use npud_acl::{IpcName, unmaps_importers};
use npud_proto::v1::{self as pb, Access, hold_response::Event as HoldEvent};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::admissions::Admissions;
use super::relay::{Publication, owner_gone};
use crate::broker::access::{Grants, ProcessKey};
use crate::broker::lease::{Call, Ending, NoticeBoard};
use crate::broker::memory::{BufferEntry, Sharing};
use crate::device::{Buffer, Importer, Kept, Writer};
use crate::error::{Because, Error, Reason, Result};
use crate::limits;
use crate::records::{self, Key};

pub struct Share {
    pub handle: u64,
    /// The handle and the attachments hold the memory. The share itself does not.
    buffer: Weak<Buffer>,
    /// This is present if a client owns the memory and its name. Otherwise the daemon owns them.
    pub publication: Option<Publication>,
    notices: Arc<NoticeBoard>,
    /// Driver calls are queued under this lock, so each applies to the name that the state describes.
    state: Mutex<State>,
    detached: Notify,
    /// The time of the last detach or command. This has its own lock, which is never held for long.
    last_use: Mutex<Option<SystemTime>>,
}

#[derive(Default)]
struct State {
    attached: HashMap<u64, Attached>,
    admissions: Admissions,
    /// The number of times that the name had to be destroyed, and the last one that the driver confirmed.
    destructions: (u64, u64),
    /// Once this is set, every later attach fails with it.
    closed: Option<Error>,
    /// The number of evictions that are waiting for the importers to detach.
    evictions: usize,
    /// While this is set, an attach without consent fails with it.
    mark: Option<Error>,
    is_superseded: bool,
}

struct Attached {
    /// This is `None` for a process on another server.
    process: Option<ProcessKey>,
    /// This is `None` after the driver has unmapped the importer.
    buffer: Option<Writer>,
    /// The first reason why the importer had to stop using the memory.
    loss: Option<pb::Error>,
}

pub struct AttachRequest<'a> {
    pub attachment: u64,
    pub buffer: Writer,
    pub importer: Importer,
    pub process: Option<ProcessKey>,
    /// The grants that must allow the attach. The owner needs none.
    pub grants: Option<&'a Grants>,
    pub accepts_changed: bool,
}

pub fn not_shareable() -> Error {
    Reason::NotShareable.because("the buffer was not allocated with `shareable`")
}

impl Share {
    pub fn new(
        entry: &BufferEntry,
        notices: Arc<NoticeBoard>,
        publication: Option<Publication>,
    ) -> Arc<Self> {
        let (buffer, (state, detached, last_use)) =
            (Arc::downgrade(&entry.buffer), Default::default());
        let handle = entry.handle;
        Arc::new(Self { handle, buffer, publication, notices, state, detached, last_use })
    }

    /// Records an attachment, which holds the memory from now on. The future returns the IPC name
    /// after the importer has been whitelisted.
    pub fn attach(
        &self,
        call: &Call,
        request: AttachRequest<'_>,
    ) -> Result<BoxFuture<'static, Result<IpcName>>> {
        let AttachRequest { attachment, buffer, importer, process, grants, accepts_changed } =
            request;
        let mut state = self.state.lock();
        if grants.is_some_and(|grants| !grants.allow(call.grantee(), Access::Attach)) {
            let message = "the buffer was granted for use in commands, not for attaching";
            return Err(call.peer.refused("attach", Reason::NotGranted.because(message)));
        }
        state.closed.clone().map_or(Ok(()), Err)?;
        if state.evictions > 0 {
            return Err(Reason::Evicting.because("the buffer's set is being evicted or parked"));
        }
        state.mark.clone().filter(|_| !accepts_changed).map_or(Ok(()), Err)?;
        limits::ATTACHMENTS.check(state.attached.len() + 1)?;
        if let (Some(process), Some(grants)) = (process, grants) {
            state.admissions.add(call, process, grants, buffer.kept().map(AsRef::as_ref));
        }
        let name = match &self.publication {
            Some(publication) => publication.whitelist(importer).boxed(),
            None => buffer.whitelist(call.owner(), importer).boxed(),
        };
        state.attached.insert(attachment, Attached { process, buffer: Some(buffer), loss: None });
        if state.is_superseded {
            self.post_supersession(attachment, process);
        }
        Ok(name)
    }

    pub fn restore_admissions(&self, records: &[records::Admission]) {
        self.state.lock().admissions.restore(records);
    }

    /// Takes over an attachment of an earlier daemon. Its process is told of a loss again.
    pub fn restore_attachment(
        &self,
        attachment: u64,
        buffer: Writer,
        process: Option<ProcessKey>,
        loss: Option<pb::Error>,
    ) {
        let attached = Attached { process, buffer: Some(buffer), loss };
        self.post_notice(attachment, &attached);
        self.state.lock().attached.insert(attachment, attached);
    }

    pub fn detach(&self, attachment: u64) {
        *self.last_use.lock() = Some(SystemTime::now());
        self.state.lock().attached.remove(&attachment);
        self.notices.remove(attachment);
        self.detached.notify_waiters();
    }

    /// Takes access away from all importers, if a live process is whitelisted that `grants` no
    /// longer allow. The future ends when the daemon's name has been destroyed.
    pub fn enforce(
        self: &Arc<Self>,
        grants: &Grants,
    ) -> Option<impl Future<Output = Result<()>> + use<>> {
        let mut state = self.state.lock();
        if state.destructions.0 == state.destructions.1 && state.admissions.are_allowed_by(grants) {
            return None;
        }
        let cause = Reason::Revoked
            .because("the owner revoked access, which destroys the buffer's IPC name");
        if self.publication.is_some() {
            // Destroying the name also unmaps the daemon, so the publication ends.
            state.admissions.clear(None);
            self.close(&mut state, &cause);
            return None;
        }
        // The revoke is recorded first, so a daemon that is killed here leaves no admission forgotten.
        let (share, destruction) = (self.clone(), self.buffer().map(|it| it.destroy_name()));
        self.tell_importers(&mut state, &cause);
        state.admissions.clear(self.kept().as_deref());
        state.destructions.0 += 1;
        let (number, destruction) = (state.destructions.0, destruction?);
        let confirmation = tokio::spawn(async move {
            destruction.await?;
            let confirmed = &mut share.state.lock().destructions.1;
            *confirmed = number.max(*confirmed);
            Ok(())
        });
        Some(async { confirmation.await? })
    }

    /// Makes the next [`enforce`](Self::enforce) take access away from all importers.
    pub fn require_new_name(&self) {
        self.state.lock().destructions.0 += 1;
    }

    /// Refuses all later attaches. The present importers may stay.
    pub fn refuse_attaches(&self, cause: Error) {
        self.state.lock().closed.get_or_insert(cause);
    }

    /// Makes attaching need consent, or removes that need. The present importers may stay.
    pub fn set_mark(&self, mark: Option<Error>) {
        self.state.lock().mark = mark;
    }

    /// Tells the importers, present and future, that a newer version of the buffer's set exists.
    pub fn supersede(&self) {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.is_superseded, true) {
            state.attached.iter().for_each(|(&id, it)| self.post_supersession(id, it.process));
        }
    }

    /// Refuses attaches until the guard is dropped.
    pub fn begin_eviction(self: &Arc<Self>) -> impl Drop + use<> {
        self.state.lock().evictions += 1;
        scopeguard::guard(self.clone(), |share| share.state.lock().evictions -= 1)
    }

    /// Ends the share for everyone. The importers are told, and commands on the buffer fail.
    pub fn end(&self, cause: &Error) {
        self.close(&mut self.state.lock(), cause);
    }

    /// Destroys the name while importers may still use it. Call [`end`](Self::end) first. On chips
    /// where this unmaps the importers, they no longer hold the memory.
    pub fn destroy_name(self: &Arc<Self>) -> impl Future<Output = Result<()>> + use<> {
        let is_gone = self.kept().is_some_and(|kept| kept.session.check_alive().is_err());
        let destroy = |it: Arc<Buffer>| {
            (it.destroy_name(), is_gone || unmaps_importers(&it.chip().facts.soc_name))
        };
        let (share, destruction) = (self.clone(), self.buffer().map(destroy));
        async move {
            let Some((destruction, unmaps)) = destruction else { return Ok(()) };
            destruction.await?;
            if unmaps {
                share.state.lock().attached.values_mut().for_each(|it| it.buffer = None);
            }
            Ok(())
        }
    }

    pub fn buffer(&self) -> Option<Arc<Buffer>> {
        self.buffer.upgrade()
    }

    /// Returns `None` unless a keeper holds the buffer.
    pub fn kept(&self) -> Option<Arc<Kept>> {
        self.buffer()?.kept().cloned()
    }

    /// Returns the buffer, if that attachment still holds it.
    pub fn held_by(&self, attachment: u64) -> Option<Arc<Buffer>> {
        self.state.lock().attached.get(&attachment)?.buffer.as_deref().cloned()
    }

    pub fn loss_of(&self, attachment: u64) -> Option<pb::Error> {
        self.state.lock().attached.get(&attachment)?.loss.clone()
    }

    #[cfg(test)]
    pub fn admission_count(&self) -> usize {
        self.state.lock().admissions.count()
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().closed.is_some()
    }

    pub fn is_superseded(&self) -> bool {
        self.state.lock().is_superseded
    }

    pub fn is_attached(&self) -> bool {
        !self.state.lock().attached.is_empty()
    }

    pub fn last_use(&self) -> Option<SystemTime> {
        *self.last_use.lock()
    }

    pub async fn all_detached(&self) {
        loop {
            let detached = self.detached.notified();
            if !self.is_attached() {
                return;
            }
            detached.await;
        }
    }

    /// Returns each attachment's process. For a process on another server, it returns the handle.
    pub fn importers(&self) -> Vec<std::result::Result<ProcessKey, u64>> {
        self.state.lock().attached.iter().map(|(handle, it)| it.process.ok_or(*handle)).collect()
    }

    fn close(&self, state: &mut State, cause: &Error) {
        state.closed = Some(cause.clone());
        self.buffer().inspect(|buffer| buffer.mark_lost(cause.clone()));
        self.tell_importers(state, cause);
    }

    fn tell_importers(&self, state: &mut State, cause: &Error) {
        let (loss, kept) = (pb::Error::from(cause), self.kept());
        for (&attachment, attached) in state.attached.iter_mut().filter(|(_, it)| it.loss.is_none())
        {
            attached.loss = Some(loss.clone());
            kept.iter().for_each(|kept| kept.write(&Key::Loss(attachment), &loss));
            self.post_notice(attachment, attached);
        }
    }

    fn post_notice(&self, attachment: u64, attached: &Attached) {
        if let (Some(process), cause @ Some(_)) = (attached.process, attached.loss.clone()) {
            let notice = pb::Notice { buffer: self.handle, attachment, cause };
            self.notices.post(process, attachment, HoldEvent::Notice(notice));
        }
    }

    fn post_supersession(&self, attachment: u64, process: Option<ProcessKey>) {
        let event = HoldEvent::Superseded(pb::Superseded { buffer: self.handle, attachment });
        process.into_iter().for_each(|it| self.notices.post(it, attachment, event.clone()));
    }
}

impl Sharing for Share {
    fn on_command(&self) {
        *self.last_use.lock() = Some(SystemTime::now());
    }

    /// The daemon's own memory stays with its importers. A publication ends with its owner's lease.
    fn on_handle_end(&self, ending: Ending<'_>) {
        if let (Some(publication), Ending::Abandoned | Ending::Reset(_)) =
            (&self.publication, ending)
        {
            publication.release_name();
            self.end(&owner_gone());
        }
    }
}
