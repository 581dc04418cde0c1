//! Names for publications and resident sets. Each user has namespaces of their own.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use npud_proto::v1::{self as pb, SharedUser};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Call;
use super::fields::{quoted, required, within};
use super::identity::User;
use crate::error::{Code, Error, Result};
use crate::limits;

const DEFAULT_NAMESPACE: &str = "default";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub owner: User,
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} in namespace {}", quoted(&self.name), quoted(&self.namespace))
    }
}

impl From<&Name> for pb::Name {
    fn from(Name { owner, namespace, name }: &Name) -> Self {
        let (owner_uid, owner_shared) = match owner {
            User::Uid(uid) => (Some(*uid), SharedUser::Unspecified),
            User::ContainerRoot => (None, SharedUser::ContainerRoot),
            User::PlainTcp => (None, SharedUser::PlainTcp),
            User::Certificate(_) => (None, SharedUser::Unspecified),
        };
        let certificate = if let User::Certificate(name) = owner { name } else { "" };
        Self {
            namespace: namespace.clone(),
            name: name.clone(),
            owner_uid,
            owner_shared: owner_shared.into(),
            owner_certificate: certificate.to_owned(),
        }
    }
}

impl Name {
    pub fn unknown(&self, kind: &str) -> Error {
        Code::NotFound
            .because("UNKNOWN_NAME", format!("there is no {kind} {self} that you may reach"))
    }

    pub fn taken(&self, by: &str) -> Error {
        Code::AlreadyExists.because("NAME_TAKEN", format!("the name {self} is taken by {by}"))
    }
}

impl Call {
    /// A name to look for.
    pub(super) fn name(&self, name: Option<pb::Name>) -> Result<Name> {
        let pb::Name { namespace, name, owner_uid, owner_shared, owner_certificate } =
            required(name, "name")?;
        let namespace = if namespace.is_empty() { DEFAULT_NAMESPACE.to_owned() } else { namespace };
        if name.is_empty() {
            return Err(Error::missing("name.name"));
        }
        for (field, text) in [("name.name", &name), ("name.namespace", &namespace)] {
            limits::NAME_BYTES.check(text.len())?;
            if text.contains(char::is_control) {
                return Err(Error::invalid(
                    field,
                    format_args!("has a control character: {}", quoted(text)),
                ));
            }
        }
        let owner = match (owner_uid, SharedUser::try_from(owner_shared)) {
            (None, Ok(SharedUser::Unspecified)) if !owner_certificate.is_empty() => {
                User::known_certificate(&owner_certificate)
            }
            _ if !owner_certificate.is_empty() => {
                return Err(Error::invalid(
                    "name.owner_certificate",
                    "is set beside another owner",
                ));
            }
            (uid, Ok(SharedUser::Unspecified)) => uid.map_or(self.peer.user(), User::Uid),
            (None, Ok(SharedUser::ContainerRoot)) => User::ContainerRoot,
            (None, Ok(SharedUser::PlainTcp)) => User::PlainTcp,
            _ => {
                return Err(Error::invalid(
                    "name.owner_shared",
                    "is unknown, or is set beside `owner_uid`",
                ));
            }
        };
        Ok(Name { owner, namespace, name })
    }

    /// Tries `attempt` as [`Directory::retry`] does, as one of the user's waits.
    pub(super) async fn await_name<T>(
        &self,
        names: &Directory,
        patience: Option<Duration>,
        attempt: impl FnMut() -> Option<T>,
    ) -> Result<Option<T>> {
        let _charge = self.charge_wait(Some(patience.unwrap_or_default()))?;
        self.while_leased(async { Ok(names.retry(patience, attempt).await) }).await
    }

    /// A name to take.
    pub(super) fn own_name(&self, name: Option<pb::Name>) -> Result<Name> {
        let name = self.name(name)?;
        if name.owner != self.peer.user() {
            return Err(self.not_the_owner("take a name in a user's namespaces"));
        }
        Ok(name)
    }
}

#[derive(Default)]
pub struct Directory {
    handles: Mutex<BTreeMap<Name, u64>>,
    changed: Notify,
}

/// A taken name, which is free again once this is released or dropped.
pub struct Listing {
    directory: Arc<Directory>,
    pub name: Name,
    handle: u64,
}

impl Directory {
    /// Takes a name for `handle`, or gives the handle that has it.
    pub fn take(self: &Arc<Self>, name: &Name, handle: u64) -> std::result::Result<Listing, u64> {
        match *self.handles.lock().entry(name.clone()).or_insert(handle) {
            holder if holder == handle => {
                Ok(Listing { directory: self.clone(), name: name.clone(), handle })
            }
            holder => Err(holder),
        }
    }

    pub fn find(&self, name: &Name) -> Option<u64> {
        self.handles.lock().get(name).copied()
    }

    /// In order of owner, namespace and name.
    pub fn handles(&self) -> Vec<u64> {
        self.handles.lock().values().copied().collect()
    }

    pub fn count(&self) -> usize {
        self.handles.lock().len()
    }

    /// Has the waiting calls try again.
    pub fn announce_change(&self) {
        self.changed.notify_waiters();
    }

    /// Tries `attempt` now, and again after each change for as long as `patience`.
    pub async fn retry<T>(
        &self,
        patience: Option<Duration>,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        if patience.is_none() {
            return attempt();
        }
        within(patience, async {
            loop {
                let changed = self.changed.notified();
                if let Some(found) = attempt() {
                    return found;
                }
                changed.await;
            }
        })
        .await
    }
}

impl Listing {
    pub fn release(&self) {
        let mut handles = self.directory.handles.lock();
        if handles.get(&self.name) == Some(&self.handle) {
            handles.remove(&self.name);
            self.directory.announce_change();
        }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.release();
    }
}

/// The error of a look-up that found nothing.
pub fn not_found(name: &Name, kind: &str, waited: Option<Duration>) -> Error {
    match waited.filter(|waited| !waited.is_zero()) {
        Some(waited) => {
            let message = format!(
                "no {kind} {name} that you may reach appeared within {}",
                humantime::format_duration(waited)
            );
            Code::DeadlineExceeded.because("WAIT_TIMEOUT", message)
        }
        None => name.unknown(kind),
    }
}
