//! What `npud exec` needs. A caller with the `launch` right can already reach all that this shows.

use std::time::Duration;

use npud_proto::v1 as pb;

use super::Kernels;
use crate::broker::lease::Call;
use crate::broker::memory::BufferEntry;
use crate::device::{BufferKind, Event};
use crate::error::{Error, Result};
use crate::limits;

impl Kernels {
    pub fn reveal_address(&self, call: &Call, handle: u64) -> Result<u64> {
        call.peer.check_may_launch()?;
        // The entry cannot end during this, because the table is locked.
        let (buffer, is_own) = BufferEntry::reach(call, handle, |entry, owner| {
            let is_own = call.owns(owner);
            if is_own && entry.buffer.kind == BufferKind::Private {
                entry
                    .revealed
                    .get_or_init(|| call.lease.revealed.get_or_init(Default::default).clone());
                entry.buffer.note_written();
            }
            (entry.buffer.clone(), is_own)
        })?;
        call.peer.check_may_launch_on(buffer.chip().id)?;
        if !is_own {
            return Err(call.peer.not_the_owner("learn the address of a buffer"));
        }
        if buffer.kind != BufferKind::Private {
            return Err(Error::invalid("buffer", "is shared, so its address may change"));
        }
        Ok(buffer.position())
    }

    pub async fn enable_peer_access(
        &self,
        call: &Call,
        request: pb::EnablePeerAccessRequest,
    ) -> Result<()> {
        let chip = call.peer.chip_to_launch_on(&self.host, request.device)?;
        let peer = request.peer.ok_or_else(|| Error::missing("peer"))?;
        let peer = call.peer.chip_to_launch_on(&self.host, Some(peer))?;
        if chip.id == peer.id {
            return Err(Error::invalid("peer", "is the chip itself"));
        }
        chip.open(call.owner()).await?.enable_peer_access(peer.open(call.owner()).await?).await
    }

    pub fn event_time(&self, call: &Call, handle: u64) -> Result<Duration> {
        call.peer.check_may_launch()?;
        let event = call.get::<Event>(handle)?;
        call.peer.check_may_launch_on(event.chip.id)?;
        event.timestamp("event")
    }

    pub async fn ask_cann(
        &self,
        call: &Call,
        request: pb::AskCannRequest,
    ) -> Result<pb::AskCannResponse> {
        let chip = call.peer.chip_to_launch_on(&self.host, request.device)?;
        limits::NAME_BYTES.check(request.name.len())?;
        // CANN makes a path from the name.
        if !request.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte)) {
            return Err(Error::invalid("name", "has more than letters, digits, `_` and `-`"));
        }
        chip.ask(call.owner(), request).await
    }
}
