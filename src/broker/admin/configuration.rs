//! The calls about the daemon's configuration, which a higher layer reads.

use std::sync::{Arc, Weak};

use futures_util::future::BoxFuture;
use npud_proto::v1 as pb;

use super::Admin;
use crate::broker::lease::Call;
use crate::error::{Error, Result};
use crate::expiry::Expiry;

/// The configuration of the running daemon.
pub trait Configuration: Send + Sync {
    /// Reads the file again, and applies it. After an error, nothing has changed.
    fn reload(self: Arc<Self>) -> BoxFuture<'static, Result<pb::ReloadResponse>>;
    /// Returns what `npud doctor` says about the configuration.
    fn check(self: Arc<Self>) -> BoxFuture<'static, Vec<pb::Finding>>;
    fn state(&self) -> ConfigurationState;
}

/// How the last reload ended, and when the TLS files in force expire.
pub struct ConfigurationState {
    pub is_refused: bool,
    pub settings_needing_restart: usize,
    pub certificates: Vec<Expiry>,
}

impl Admin {
    /// Call this once, before serving.
    pub fn set_configuration(&self, configuration: Weak<dyn Configuration>) {
        self.configuration.get_or_init(|| configuration);
    }

    pub(super) fn configuration(&self) -> Option<Arc<dyn Configuration>> {
        self.configuration.get()?.upgrade()
    }

    pub async fn reload(&self, call: &Call) -> Result<pb::ReloadResponse> {
        call.peer.check_admin("reload the configuration")?;
        call.peer.audit_admin("ask for a reload", "of the configuration");
        self.configuration().ok_or_else(Error::stopping)?.reload().await
    }
}
