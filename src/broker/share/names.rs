//! Names for publications, resident sets and teams. Each user has separate namespaces.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use npud_proto::v1::{self as pb, SharedUser};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::broker::access::User;
use crate::broker::fields::{quoted, required, within};
use crate::broker::lease::Call;
use crate::error::{Because, Error, Reason, Result};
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
        let mut message = Self::new(namespace, name);
        match *owner {
            User::Uid(uid) => message.owner_uid = Some(uid),
            User::ContainerRoot => message.set_owner_shared(SharedUser::ContainerRoot),
            User::PlainTcp => message.set_owner_shared(SharedUser::PlainTcp),
            User::Certificate(name) => message.owner_certificate = name.to_owned(),
        }
        message
    }
}

impl Name {
    /// Checks a name to look for, which may be in any user's namespaces.
    pub fn parse(call: &Call, name: Option<pb::Name>) -> Result<Self> {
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
                    format!("has a control character: {}", quoted(text)),
                ));
            }
        }
        let owner = match (owner_uid, SharedUser::try_from(owner_shared), &*owner_certificate) {
            (uid, Ok(SharedUser::Unspecified), "") => uid.map_or(call.peer.user(), User::Uid),
            (None, Ok(SharedUser::Unspecified), certificate) => {
                User::known_certificate(certificate)
            }
            (None, Ok(SharedUser::ContainerRoot), "") => User::ContainerRoot,
            (None, Ok(SharedUser::PlainTcp), "") => User::PlainTcp,
            (_, _, "") => {
                return Err(Error::invalid(
                    "name.owner_shared",
                    "is unknown, or is set beside `owner_uid`",
                ));
            }
            _ => {
                return Err(Error::invalid(
                    "name.owner_certificate",
                    "is set beside another owner",
                ));
            }
        };
        Ok(Self { owner, namespace, name })
    }

    /// Checks a name to take, which must be in the caller's own namespaces.
    pub fn owned_by(call: &Call, name: Option<pb::Name>) -> Result<Self> {
        let name = Some(Self::parse(call, name)?).filter(|name| name.owner == call.peer.user());
        name.ok_or_else(|| call.peer.not_the_owner("take a name in a user's namespaces"))
    }

    pub fn unknown(&self, kind: &str) -> Error {
        Reason::UnknownName.because(format!("there is no {kind} {self} that you may reach"))
    }

    pub fn taken(&self, by: &str) -> Error {
        Reason::NameTaken.because(format!("the name {self} is taken by {by}"))
    }
}

#[derive(Default)]
pub struct Directory {
    handles: Mutex<BTreeMap<Name, u64>>,
    changed: Arc<Notify>,
}

/// A name that is taken. It is free again after this is released or dropped.
pub struct Listing {
    directory: Arc<Directory>,
    pub name: Name,
    handle: u64,
}

impl Directory {
    /// Returns an empty directory whose changes also wake the calls that wait on this one.
    pub fn sibling(&self) -> Arc<Self> {
        Arc::new(Self { handles: Mutex::default(), changed: self.changed.clone() })
    }

    /// Takes a name for `handle`, in the same step in which its present holder loses it.
    pub fn take_over(self: &Arc<Self>, name: &Name, handle: u64) -> Listing {
        self.handles.lock().insert(name.clone(), handle);
        Listing { directory: self.clone(), name: name.clone(), handle }
    }

    /// Takes a name for `handle`, or fails with the handle that has the name.
    pub fn take(self: &Arc<Self>, name: &Name, handle: u64) -> std::result::Result<Listing, u64> {
        let holder = *self.handles.lock().entry(name.clone()).or_insert(handle);
        (holder == handle)
            .then(|| Listing { directory: self.clone(), name: name.clone(), handle })
            .ok_or(holder)
    }

    pub fn find(&self, name: &Name) -> Option<u64> {
        self.handles.lock().get(name).copied()
    }

    /// The handles are sorted by owner, namespace and name.
    pub fn handles(&self) -> Vec<u64> {
        self.handles.lock().values().copied().collect()
    }

    pub fn count(&self) -> usize {
        self.handles.lock().len()
    }

    /// Makes the waiting calls try again.
    pub fn announce_change(&self) {
        self.changed.notify_waiters();
    }

    /// Calls `attempt` now, and again after each change, until it succeeds.
    pub async fn until<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = attempt() {
                return found;
            }
            changed.await;
        }
    }

    /// Repeats `attempt` for up to `wait`, which counts as one of the caller's waits.
    pub async fn retry<T>(
        &self,
        call: &Call,
        wait: Option<Duration>,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Result<Option<T>> {
        if wait.is_none() {
            return Ok(attempt());
        }
        let _charge = call.peer.charge_wait(wait)?;
        call.while_leased(within(wait, self.until(attempt)).map(Ok)).await
    }

    /// Waits for up to `wait` until `name` has a handle that is `visible` to the caller.
    pub async fn look_up<T>(
        &self,
        call: &Call,
        name: &Name,
        kind: &str,
        wait: Option<Duration>,
        visible: impl Fn(u64) -> Option<T>,
    ) -> Result<T> {
        let found = self.retry(call, wait, || visible(self.find(name)?)).await?;
        found.ok_or_else(|| match wait.filter(|it| !it.is_zero()).map(humantime::format_duration) {
            Some(wait) => Reason::WaitTimeout
                .because(format!("no {kind} {name} that you may reach appeared within {wait}")),
            None => name.unknown(kind),
        })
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
