//! The handles of recordings.

use std::sync::Arc;

use npud_proto::v1 as pb;

use super::Commands;
use super::resolver::Recording;
use crate::bounds::wire::Split;
use crate::broker::lease::{Call, Ending, Holding, Object};
use crate::error::Result;

impl Commands {
    pub async fn create_recording(
        &self,
        call: &Call,
        request: Split<pb::CreateRecordingRequest>,
    ) -> Result<u64> {
        let chip = call.peer.chip(&self.host, request.head.device)?.open(call.owner()).await?;
        let handle = call.lease.handles.next_handle();
        let record = || Recording::record(call, chip, handle, request);
        let recording = Arc::new(call.lease.turns.long(record).await?);
        call.add_all(&[(handle, recording)]).map(|()| handle)
    }
}

pub fn destroy_recording(call: &Call, handle: u64) -> Result<()> {
    call.release::<Recording>(handle).map(drop)
}

impl Object for Recording {
    fn kind() -> &'static str {
        "recording"
    }

    fn is_on(&self, device: u32) -> bool {
        self.steps.chip.id == device || self.held.values().any(|it| it.chip().id == device)
    }

    fn holding(&self) -> Holding<'_> {
        Holding::Chip(self.steps.chip.id)
    }

    fn end(&self, _: Ending<'_>) {
        self.held.values().for_each(|buffer| buffer.end());
    }
}
