//! The words for states and kinds, the same in listings, logs and metrics.

use crate::v1::{Device, DeviceState, HolderKind};

impl DeviceState {
    pub fn word(self) -> &'static str {
        match self {
            Self::Unspecified => "unknown",
            Self::Closed => "closed",
            Self::Open => "open",
            Self::Failed => "failed",
            Self::Lost => "lost",
            Self::Stuck => "stuck",
        }
    }
}

impl Device {
    /// Whether the chip accepts new work.
    pub fn is_in_service(&self) -> bool {
        !self.drained && self.error.is_none()
    }

    /// The state and the drain as one text. A drained chip is `draining` until it has closed.
    pub fn condition(&self) -> String {
        match (self.state(), self.drained) {
            (state, false) => state.word().to_owned(),
            (DeviceState::Open, true) => "draining".to_owned(),
            (DeviceState::Closed, true) => "drained".to_owned(),
            (state, true) => format!("{},drained", state.word()),
        }
    }
}

impl HolderKind {
    pub fn word(self) -> &'static str {
        match self {
            Self::Unspecified => "unknown",
            Self::Lease => "lease",
            Self::Set => "set",
            Self::Importer => "importer",
            Self::Work => "work",
        }
    }
}
