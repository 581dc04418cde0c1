//! All the chips that this daemon serves, with their workers.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::join_all;
use npud_acl::{Acl, VisibleDeviceId};

use super::chip::{Chip, KeeperSettings, SharedChipState};
use super::exec::Workers;
use crate::error::{Because, Error, Reason, Result};

const NO_LIST: &str = "could not list the NPUs";

pub struct Host {
    pub acl: Arc<Acl>,
    pub chips: Vec<Arc<Chip>>,
    pub workers: Workers,
    /// The daemon's id in the host's initial pid namespace.
    pub bare_tgid: Result<u32>,
}

impl Host {
    /// Starts each chip's threads, but opens no chip.
    pub fn start(acl: Arc<Acl>, keepers: Option<&KeeperSettings>) -> anyhow::Result<Self> {
        let devices = acl.devices().context(NO_LIST)?;
        Self::start_with(acl, &devices, keepers)
    }

    /// Like [`Self::start`], for only some of the chips that CANN sees.
    pub fn start_with(
        acl: Arc<Acl>,
        devices: &[VisibleDeviceId],
        keepers: Option<&KeeperSettings>,
    ) -> anyhow::Result<Self> {
        let shared = Arc::new(SharedChipState::default());
        let ids = devices.iter().map(|&id| acl.physical_id(id));
        let ids: Vec<_> = ids.collect::<npud_acl::Result<_>>().context(NO_LIST)?;
        // Without this, a fault in a replay gives a range of steps.
        if let Err(error) = acl.watch_failed_tasks() {
            tracing::debug!(%error, "CANN will not say which task has failed");
        }
        let workers = Workers::start(&ids).context("could not start a thread")?;
        let start =
            |&id| Chip::start(&acl, id, devices, shared.clone(), keepers, workers.on_close());
        let chips = devices.iter().map(start).collect::<anyhow::Result<_>>()?;
        Ok(Self { bare_tgid: acl.bare_tgid().map_err(Error::from), acl, chips, workers })
    }

    pub fn has_keepers(&self) -> bool {
        self.chips.iter().any(|chip| chip.keeper.is_some())
    }

    /// Finds the chip that a request names.
    pub fn chip(&self, id: Option<u32>) -> Result<&Arc<Chip>> {
        let id = id.ok_or_else(|| Error::missing("device"))?;
        self.chips.iter().find(|chip| chip.id == id).ok_or_else(|| {
            let known: Vec<_> = self.chips.iter().map(|chip| chip.id).collect();
            let message = format!("there is no device {id}; this daemon serves {known:?}");
            Reason::UnknownDevice.because(message).with("device", id)
        })
    }

    /// Returns the daemon's bare TGID. The pid in a socket's credentials is a bare TGID only if
    /// the daemon runs in the host's initial pid namespace, so this fails anywhere else.
    pub fn check_pid_namespace(&self) -> Result<u32> {
        let own = std::process::id();
        let found = match &self.bare_tgid {
            Ok(bare) if *bare == own => return Ok(own),
            Ok(bare) => format!("its pid is {own}, but its bare TGID is {bare}"),
            Err(error) => error.to_string(),
        };
        Err(Reason::NotInHostPidNamespace.because(format!(
            "the daemon cannot tell other processes' bare TGIDs from outside the host's initial pid \
             namespace ({found}); run it on the host, or in a container with the host's pids"
        )))
    }

    /// Closes each chip as soon as nothing uses it, and then stops CANN.
    pub async fn close(&self) {
        let closing = self.chips.iter().map(|chip| chip.close_when_unused(Duration::MAX));
        if let Some(error) = join_all(closing).await.into_iter().find_map(Result::err) {
            return tracing::warn!(%error, "could not close a chip; leaving it to the driver");
        }
        let acl = self.acl.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || acl.finalize()).await {
            tracing::warn!(%error, "could not stop CANN");
        }
    }
}
