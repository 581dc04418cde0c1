//! Who is at the other end of a connection.

use std::collections::BTreeSet;
use std::fmt;
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use super::process::Process;
use crate::broker::fields::quoted;
use crate::expiry::Validity;
use crate::names::{DISPLAY_PATIENCE, Id, NAMES};
use crate::procfs::{Status, first_mount};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum User {
    Uid(u32),
    /// uid 0 outside the daemon's namespaces. Most pods run as uid 0, so this is not the host's root.
    ContainerRoot,
    /// Every caller on the plain TCP port. The daemon cannot distinguish between them.
    PlainTcp,
    /// A remote caller, by the common name of their certificate.
    Certificate(&'static str),
}

/// These names are never freed, so only the operator's rules and the operator's CA may add one.
static CERTIFICATE_NAMES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());

/// Everything by which the operator's rules can name a caller.
#[derive(Clone, PartialEq)]
pub struct Subject {
    pub user: User,
    pub gids: Arc<[u32]>,
    /// Whether the caller is in the daemon's own pid and mount namespaces.
    pub in_daemon_namespaces: bool,
}

impl Subject {
    /// Most pods run with gid 0, but that does not make them members of the host's group 0.
    pub fn is_in_group(&self, gid: u32) -> bool {
        self.gids.contains(&gid) && (gid != 0 || self.in_daemon_namespaces)
    }

    pub fn runs_the_daemon(&self) -> bool {
        let daemon = rustix::process::geteuid().as_raw();
        self.in_daemon_namespaces && [User::Uid(0), User::Uid(daemon)].contains(&self.user)
    }
}

/// Leases belong to an identity.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    pub user: User,
    pub(super) container: Container,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Container {
    /// The daemon's own pid and mount namespaces.
    Daemons,
    /// Mount ids are reused, so the cgroup distinguishes a later container from an earlier one.
    Other {
        namespaces: Namespaces,
        cgroup: Vec<u8>,
    },
    Unknown,
}

/// This comes from files that anyone may read, because only root can read the links in another
/// user's `/proc/PID/ns`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Namespaces {
    /// A mount's id belongs to one mount namespace.
    pub first_mount: Vec<u8>,
    pub pid_depth: usize,
}

impl Namespaces {
    fn of(pid: &str) -> Option<Self> {
        // Kernels before 4.1 have no such line.
        let pid_depth =
            Status::of(pid)?.field("NSpid").map_or(1, |it| it.split_whitespace().count());
        Some(Self { first_mount: first_mount(pid)?, pid_depth })
    }
}

impl Container {
    fn of(process: &Process) -> Option<Self> {
        let pid = process.key().pid.to_string();
        let namespaces = Namespaces::of(&pid)?;
        let container = if Some(&namespaces) == Namespaces::of("self").as_ref() {
            Self::Daemons
        } else {
            Self::Other {
                namespaces,
                cgroup: fs::read(format!("/proc/{pid}/cgroup")).unwrap_or_default(),
            }
        };
        // If the process has ended, those files may have belonged to a later process with its pid.
        process.is_alive().then_some(container)
    }
}

impl Identity {
    /// The hash is keyed, so that nobody can choose a lease id that gives them another's audience.
    pub(super) fn audience(&self) -> u64 {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        KEY.hash_one((self.user, (self.user == User::ContainerRoot).then_some(&self.container)))
    }
}

/// What a connection proves about its other end. It is read once, when the connection is accepted.
pub struct Credentials {
    pub(super) identity: Identity,
    pub(super) subject: Subject,
    pub(super) process: Option<Arc<Process>>,
    pub(super) address: Option<SocketAddr>,
    pub(super) certificate: Option<Validity>,
}

impl Credentials {
    pub fn local(uid: u32, gids: Vec<u32>, pid: u32, pidfd: Option<OwnedFd>) -> Self {
        let process = Process::pin(pid, pidfd).ok().flatten();
        let container = process.as_deref().and_then(Container::of).unwrap_or(Container::Unknown);
        let in_daemon_namespaces = container == Container::Daemons;
        let user =
            if uid == 0 && !in_daemon_namespaces { User::ContainerRoot } else { User::Uid(uid) };
        let subject = Subject { user, gids: gids.into(), in_daemon_namespaces };
        Self {
            identity: Identity { user, container },
            subject,
            process,
            address: None,
            certificate: None,
        }
    }

    /// For work that the configuration tells the daemon to do as this user.
    pub fn configured(user: User, gids: &[u32]) -> Self {
        let in_daemon_namespaces = matches!(user, User::Uid(_));
        let container = if in_daemon_namespaces { Container::Daemons } else { Container::Unknown };
        let subject = Subject { user, gids: gids.into(), in_daemon_namespaces };
        Self {
            identity: Identity { user, container },
            subject,
            process: None,
            address: None,
            certificate: None,
        }
    }

    pub fn remote(user: User, address: SocketAddr) -> Self {
        Self {
            identity: Identity { user, container: Container::Unknown },
            subject: Subject { user, gids: Arc::default(), in_daemon_namespaces: false },
            process: None,
            address: Some(address),
            certificate: None,
        }
    }

    pub fn with_certificate(self, validity: Validity) -> Self {
        Self { certificate: Some(validity), ..self }
    }

    pub fn user(&self) -> User {
        self.identity.user
    }
}

impl fmt::Display for User {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uid(uid) => write!(formatter, "{uid}"),
            Self::ContainerRoot => formatter.write_str("container-root"),
            Self::PlainTcp => formatter.write_str("plain-tcp"),
            Self::Certificate(name) => write!(formatter, "cert:{name}"),
        }
    }
}

impl User {
    pub fn uid(self) -> Option<u32> {
        match self {
            Self::Uid(uid) => Some(uid),
            Self::ContainerRoot => Some(0),
            Self::PlainTcp | Self::Certificate(_) => None,
        }
    }

    /// `container-root` has uid 0, but is not the host's root.
    pub fn account(self) -> Option<Id> {
        if let Self::Uid(uid) = self { Some(Id::User(uid)) } else { None }
    }

    /// The account's name as far as it is known now, or else an empty string. This never waits.
    pub fn name(self) -> String {
        self.account().and_then(|id| NAMES.get(id)).as_deref().unwrap_or_default().to_owned()
    }

    /// As [`Self::name`], but the log leaves out a field that is `None`.
    pub fn name_for_log(self) -> Option<String> {
        Some(self.name()).filter(|name| !name.is_empty())
    }

    /// The user as messages name it, such as `1001 (alice)`.
    pub fn label(self) -> String {
        self.account().map_or_else(|| self.to_string(), |id| id.to_string())
    }

    /// Waits briefly, so that [`Self::name`] knows these users.
    pub async fn look_up_names(users: Vec<Self>) {
        let ids: Vec<_> = users.into_iter().filter_map(Self::account).collect();
        NAMES.refresh(&ids, DISPLAY_PATIENCE).await;
    }

    pub fn certificate(name: &str) -> Result<Self, String> {
        if !(1..=255).contains(&name.len()) || name.contains(char::is_control) {
            let name = quoted(name);
            return Err(format!("the common name {name} is not 1 to 255 bytes of plain text"));
        }
        let mut names = CERTIFICATE_NAMES.lock();
        let kept = names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
        names.insert(kept);
        Ok(Self::Certificate(kept))
    }

    /// Looks up a name from a request. An unknown name gives a user who owns nothing.
    pub fn known_certificate(name: &str) -> Self {
        Self::Certificate(CERTIFICATE_NAMES.lock().get(name).copied().unwrap_or_default())
    }
}
