//! All the chips that this daemon serves.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use npud_acl::Acl;

use super::chip::{Chip, Surroundings};
use crate::error::{Code, Error, Result};

pub struct Host {
    acl: Arc<Acl>,
    chips: Vec<Arc<Chip>>,
    /// The daemon's id in the host's initial pid namespace.
    pub bare_tgid: Result<u32>,
}

impl Host {
    /// Starts each chip's threads, and opens none.
    pub fn start(acl: Arc<Acl>) -> Result<Self> {
        let devices = acl.devices()?;
        let surroundings = Arc::new(Surroundings::default());
        let chips = devices
            .iter()
            .map(|&device| Chip::start(&acl, device, &devices, surroundings.clone()))
            .collect::<Result<_>>()?;
        Ok(Self { bare_tgid: acl.bare_tgid().map_err(Error::from), acl, chips })
    }

    pub fn acl(&self) -> &Acl {
        &self.acl
    }

    pub fn chips(&self) -> &[Arc<Chip>] {
        &self.chips
    }

    /// Finds the chip that a request names.
    pub fn chip(&self, id: Option<u32>) -> Result<&Arc<Chip>> {
        let id = id.ok_or_else(|| Error::missing("device"))?;
        self.chips.iter().find(|chip| chip.id == id).ok_or_else(|| {
            let known: Vec<_> = self.chips.iter().map(|chip| chip.id).collect();
            Code::NotFound
                .because(
                    "UNKNOWN_DEVICE",
                    format!("there is no device {id}; this daemon serves {known:?}"),
                )
                .with("device", id)
        })
    }

    /// Closes each chip as soon as nothing uses it, and then stops CANN.
    pub async fn close(&self) {
        let outcomes =
            join_all(self.chips.iter().map(|chip| chip.close_when_unused(Duration::MAX))).await;
        if let Some(error) = outcomes.into_iter().find_map(Result::err) {
            return tracing::warn!(%error, "could not close a chip; leaving it to the driver");
        }
        let acl = self.acl.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || acl.finalize()).await {
            tracing::warn!(%error, "could not stop CANN");
        }
    }
}
