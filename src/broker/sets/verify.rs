//! Finds the tensors that have changed since the commit. Ascend has no read-only mapping, so a write
//! can be found but not prevented.

use npud_proto::ACCEPT_CHANGED_KEY;
use npud_proto::v1 as pb;

use super::resident::ResidentSet;
use super::{Sets, hashes};
use crate::broker::fields::quoted;
use crate::broker::lease::Call;
use crate::broker::share::Name;
use crate::error::{Because, Error, Reason, Result};
use crate::records::{Hashes, Key};

impl Sets {
    pub async fn verify(
        &self,
        call: &Call,
        request: pb::VerifySetRequest,
    ) -> Result<pb::VerifySetResponse> {
        let set = self.reach(call, request.name)?;
        if request.accept && set.name.owner != call.peer.user() {
            return Err(call.peer.not_the_owner("accept changes to a set"));
        }
        call.while_leased(set.unless_ended(set.verify(call, request.accept))).await
    }
}

impl ResidentSet {
    async fn verify(&self, call: &Call, accept: bool) -> Result<pb::VerifySetResponse> {
        let (_turn, manifest) = (self.turn.lock().await, &self.description.manifest);
        let present = hashes::compute(call, manifest.spans(), self.place().sources()?).await?;
        let mut expected = self.state.lock().hashes.tensors.clone();
        // A record with no hashes gets them now.
        if expected.len() != present.len() {
            expected.clone_from(&present);
        }
        let changed = (0..present.len()).filter(|&index| present[index] != expected[index]);
        let (changed_count, changed_names) =
            (changed.clone().count() as u64, manifest.names(changed));
        let first_changed = changed_names.first().cloned().unwrap_or_default();
        let Name { owner, namespace, name } = &self.name;
        match (changed_count, accept) {
            (0, _) => {}
            (_, true) => self.log("changes to a set accepted"),
            _ => {
                tracing::warn!(%owner, owner_name = owner.name_for_log(), namespace, name, changed_count, first_changed, "set changed")
            }
        }
        self.set_hashes(match accept {
            true => Hashes { tensors: present, ..Hashes::default() },
            false => Hashes { tensors: expected, changed_count, first_changed },
        });
        self.save().await?;
        Ok(pb::VerifySetResponse { changed_count, changed_names, summary: Some(self.summary()) })
    }

    fn set_hashes(&self, hashes: Hashes) {
        let mut state = self.state.lock();
        state.homes().iter().for_each(|home| home.write(&Key::Hashes, &hashes));
        state.hashes = hashes;
        drop(state);
        let mark = self.mark();
        self.shares().iter().for_each(|share| share.set_mark(mark.clone()));
    }

    /// Returns the error for an attach with no consent, if the last verification found changes.
    pub(super) fn mark(&self) -> Option<Error> {
        let state = self.state.lock();
        let Hashes { changed_count: count @ 1.., first_changed, .. } = &state.hashes else {
            return None;
        };
        let message = format!(
            "the set {} has changed since its commit, in {} (the first is {}). Load it again with \
             `npud load --replace`, accept the changes with `npud verify --accept`, or attach it with \
             `accept_changed` (in gRPC, `{ACCEPT_CHANGED_KEY}: 1`)",
            self.name,
            npud_text::counted(usize::try_from(*count).unwrap_or(usize::MAX), "tensor"),
            quoted(first_changed),
        );
        Some(Reason::SetChanged.because(message).with("value", count))
    }
}
