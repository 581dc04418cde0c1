//! Finding and listing committed sets.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use npud_proto::v1::{self as pb, Access};
use prost::Message;

use super::resident::ResidentSet;
use super::{Sets, draft};
use crate::broker::access::User;
use crate::broker::fields::duration;
use crate::broker::lease::Call;
use crate::broker::share::Name;
use crate::error::{Because, Error, Reason, Result};
use crate::limits;
use crate::records::Key;

/// With fingerprints of this size, the most sets fit in one reply.
const LISTED_FINGERPRINT_BYTES: usize = 256;
/// An error travels in headers, so it shows at most this much of a fingerprint.
const SHOWN_FINGERPRINT_BYTES: usize = 400;

pub(super) fn may_use(call: &Call, set: &ResidentSet) -> bool {
    set.name.owner == call.peer.user() || set.family.grants.allow(call.grantee(), Access::Use)
}

/// Shows both fingerprints. Long ones are shown from shortly before their first difference.
fn mismatch(name: &Name, actual: &str, wanted: &str) -> Error {
    let [actual, wanted] = [actual, wanted].map(|text| format!("{text:?}"));
    let same = actual.bytes().zip(wanted.bytes()).take_while(|(one, other)| one == other).count();
    let is_long = actual.len().max(wanted.len()) > SHOWN_FINGERPRINT_BYTES;
    let [actual, wanted] = [actual, wanted].map(|text| {
        let start = text.floor_char_boundary(if is_long { same.saturating_sub(100) } else { 0 });
        let end = text.floor_char_boundary(start + SHOWN_FINGERPRINT_BYTES);
        let dots = |is_cut| if is_cut { "..." } else { "" };
        format!("{}{}{}", dots(start > 0), &text[start..end], dots(end < text.len()))
    });
    Reason::FingerprintMismatch.because(format!(
        "the fingerprint {wanted} was demanded, but {actual} is that of the set {name}"
    ))
}

impl Sets {
    /// Returns a set that the caller owns or has a grant for. An admin sees every set, but cannot
    /// use its memory.
    pub(super) fn visible(&self, call: &Call, handle: u64) -> Option<Arc<ResidentSet>> {
        self.with_handle(handle)
            .filter(|set| may_use(call, set) || set.is_administered_by(&call.peer))
    }

    pub(super) fn reach(&self, call: &Call, name: Option<pb::Name>) -> Result<Arc<ResidentSet>> {
        let name = Name::parse(call, name)?;
        let set = self.names.find(&name).and_then(|handle| self.visible(call, handle));
        set.ok_or_else(|| name.unknown("committed set"))
    }

    pub async fn lookup(
        &self,
        call: &Call,
        pb::LookupSetRequest { name, wait }: pb::LookupSetRequest,
    ) -> Result<pb::LookupSetResponse> {
        let pb::FindSetResponse { summary, buffers, metadata } =
            self.find(call, pb::FindSetRequest { name, wait, ..Default::default() }).await?;
        Ok(pb::LookupSetResponse { summary, buffers, metadata })
    }

    pub async fn find(
        &self,
        call: &Call,
        request: pb::FindSetRequest,
    ) -> Result<pb::FindSetResponse> {
        let pb::FindSetRequest { name, wait, fingerprint, leave_parked } = request;
        let (name, mut wait) = (Name::parse(call, name)?, duration(wait, "wait")?);
        limits::FINGERPRINT_BYTES.check(fingerprint.as_ref().map_or(0, String::len))?;
        loop {
            let start = Instant::now();
            let set = self.wait_for(call, &name, wait, fingerprint.as_deref()).await?;
            let is_use = !leave_parked && may_use(call, &set);
            let is_away = || {
                let state = set.state.lock();
                state.is_leaving || state.place.is_parked()
            };
            let mut outcome = Ok(());
            if is_use && is_away() {
                outcome = self.restore_on(call, &set, &[]).await;
            }
            // A caller must not rely on a grant that a crash could still undo.
            set.save().await?;
            wait = wait.map(|it| it.saturating_sub(start.elapsed()));
            let met_eviction = outcome.as_ref().is_err_and(|it| it.reason() == Reason::Evicting);
            if set.check_not_ended().is_err() || (met_eviction && wait > Some(Duration::ZERO)) {
                self.shares.check_not_stopping()?;
                continue;
            }
            outcome?;
            let (summary, metadata) = (Some(set.summary()), set.description.metadata.clone());
            if is_use && is_away() {
                continue;
            }
            let mut state = set.state.lock();
            if is_use {
                // This needs no request of its own: the attach that follows carries it.
                state.last_lookup = SystemTime::now();
                let time = prost_types::Timestamp::from(state.last_lookup);
                state.homes().iter().for_each(|home| home.write(&Key::Used, &time));
            }
            let buffers = state.place.parts().iter().map(|part| part.info).collect();
            return Ok(pb::FindSetResponse { summary, buffers, metadata });
        }
    }

    async fn wait_for(
        &self,
        call: &Call,
        name: &Name,
        wait: Option<Duration>,
        fingerprint: Option<&str>,
    ) -> Result<Arc<ResidentSet>> {
        let unmet = |set: &ResidentSet| fingerprint.filter(|&it| it != set.description.fingerprint);
        let settled = |handle| {
            // The draft ends after its set has the name, so the order of these checks matters.
            let has_draft = self.drafts.find(name).is_some();
            let set =
                self.visible(call, handle).filter(|_| self.names.find(name) == Some(handle))?;
            let may_change = set.is_being_evicted() || (has_draft && unmet(&set).is_some());
            (!may_change).then_some(set)
        };
        let set = match self.names.look_up(call, name, "committed set", wait, settled).await {
            Err(error) if matches!(error.reason(), Reason::WaitTimeout | Reason::UnknownName) => {
                self.names.find(name).and_then(|handle| self.visible(call, handle)).ok_or(error)
            }
            outcome => outcome,
        }?;
        match unmet(&set) {
            Some(wanted) => Err(mismatch(name, &set.description.fingerprint, wanted)),
            None => Ok(set),
        }
    }

    pub fn read_manifest(
        &self,
        call: &Call,
        request: &pb::ReadManifestRequest,
    ) -> Result<pb::ReadManifestResponse> {
        let Some(set) = self.visible(call, request.set) else {
            draft::find(call, request.set)?;
            return Err(Reason::NotCommitted.because("the set is still a draft"));
        };
        let (manifest, state) = (&set.description.manifest, set.state.lock());
        manifest.page(&request.page_token, request.page_size, &state.hashes.tensors)
    }

    pub async fn list(&self, call: &Call, namespace: &str) -> Vec<pb::SetSummary> {
        let sets = self.names.handles().into_iter().filter_map(|handle| self.visible(call, handle));
        let sets = sets.filter(|set| namespace.is_empty() || set.name.namespace == namespace);
        let (owners, mut summaries): (Vec<_>, Vec<_>) =
            sets.map(|set| (set.name.owner, set.summary())).unzip();
        User::look_up_names(owners.clone()).await;
        summaries.iter_mut().zip(owners).for_each(|(it, owner)| it.owner_name = owner.name());
        let bytes: usize = summaries.iter().map(|it| it.encoded_len() + 4).sum();
        for pb::SetSummary { fingerprint, .. } in &mut summaries {
            if bytes > limits::MESSAGE_BYTES.most {
                fingerprint.truncate(fingerprint.floor_char_boundary(LISTED_FINGERPRINT_BYTES));
            }
        }
        summaries
    }
}
