//! Who is at the other end of a connection.

use std::collections::BTreeSet;
use std::fmt;
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use super::Peer;
use super::process::Process;
use crate::error::{Code, Result};
use crate::procfs::{Status, first_mount};
use crate::trace::{self, Origin};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum User {
    Uid(u32),
    /// uid 0 outside the daemon's namespaces. Most pods run as that, so it is not the host's root.
    ContainerRoot,
    /// Whoever connects to the plain TCP port. They cannot be told apart.
    PlainTcp,
    /// A remote caller, by the common name of their certificate.
    Certificate(&'static str),
}

/// Each is kept for good, so only the operator's rules and the operator's CA may add to them.
static CERTIFICATE_NAMES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());

/// All that the operator's rules know a caller by.
#[derive(Clone)]
pub struct Subject {
    pub user: User,
    pub gids: Arc<[u32]>,
    /// In the daemon's own pid and mount namespaces.
    pub at_home: bool,
}

impl Subject {
    /// Most pods run with gid 0, which does not make them the host's group of that number.
    pub fn is_in_group(&self, gid: u32) -> bool {
        self.gids.contains(&gid) && (gid != 0 || self.at_home)
    }

    pub fn runs_the_daemon(&self) -> bool {
        let daemon = rustix::process::geteuid().as_raw();
        self.at_home && [User::Uid(0), User::Uid(daemon)].contains(&self.user)
    }
}

/// Leases belong to an identity.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    pub user: User,
    container: Container,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Container {
    /// The daemon's own pid and mount namespaces.
    Daemons,
    /// Mount ids are reused, so the cgroup tells a later container from an earlier one.
    Other {
        namespaces: Namespaces,
        cgroup: Vec<u8>,
    },
    Unknown,
}

/// Read from files that anyone may read: the links in `/proc/PID/ns` are closed to a daemon that
/// is not root.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Namespaces {
    /// A mount's id belongs to one mount namespace.
    first_mount: Vec<u8>,
    pid_depth: usize,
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
        // Otherwise those files may have been another process's.
        process.is_alive().then_some(container)
    }
}

impl Identity {
    /// Keyed, so that nobody can choose a lease id that gives them another's.
    pub(super) fn audience(&self) -> u64 {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        KEY.hash_one((self.user, (self.user == User::ContainerRoot).then_some(&self.container)))
    }
}

/// What a connection proves about its other end. It is read once, when that is accepted.
pub struct Credentials {
    pub(super) identity: Identity,
    pub(super) subject: Subject,
    pub(super) process: Option<Arc<Process>>,
    pub(super) address: Option<SocketAddr>,
}

impl Credentials {
    pub fn local(uid: u32, gids: Vec<u32>, pid: u32, pidfd: Option<OwnedFd>) -> Self {
        let process = Process::pin(pid, pidfd);
        let container = process.as_deref().and_then(Container::of).unwrap_or(Container::Unknown);
        let at_home = container == Container::Daemons;
        let user = if uid == 0 && !at_home { User::ContainerRoot } else { User::Uid(uid) };
        let subject = Subject { user, gids: gids.into(), at_home };
        Self { identity: Identity { user, container }, subject, process, address: None }
    }

    pub fn remote(user: User, address: SocketAddr) -> Self {
        Self {
            identity: Identity { user, container: Container::Unknown },
            subject: Subject { user, gids: Arc::default(), at_home: false },
            process: None,
            address: Some(address),
        }
    }
}

impl Peer {
    pub(super) fn user(&self) -> User {
        self.identity.user
    }

    pub fn is_remote(&self) -> bool {
        self.address.is_some()
    }

    /// The origin of a new call, which names `lease` or none.
    pub fn origin(&self, lease: Option<u64>, external_id: u64) -> Origin {
        // Callers who share a user only by name see no more than their own container's, or lease's, work.
        let audience = if self.user() == User::PlainTcp {
            self.audience ^ lease.unwrap_or(0)
        } else {
            self.audience
        };
        Origin {
            correlation_id: trace::next_correlation_id(),
            external_id,
            lease: lease.unwrap_or(0),
            uid: self.user().uid(),
            audience,
        }
    }

    /// The caller's process, checked to be alive now: a forked child's socket still names its parent.
    pub(super) fn live_process(&self) -> Result<&Arc<Process>> {
        let why = match (&self.process, self.is_remote()) {
            (Some(process), _) if process.is_alive() => return Ok(process),
            (Some(_), _) => "the process that opened this connection has ended",
            (None, true) => "a caller over TCP has no TGID on this host; use the Unix socket",
            (None, _) => "the daemon cannot see the caller's process in /proc",
        };
        Err(Code::FailedPrecondition.because("NO_TGID", why))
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

    pub fn certificate(name: &str) -> std::result::Result<Self, String> {
        if !(1..=255).contains(&name.len()) || name.contains(char::is_control) {
            let name = super::fields::quoted(name);
            return Err(format!("the common name {name} is not 1 to 255 bytes of plain text"));
        }
        let mut names = CERTIFICATE_NAMES.lock();
        let kept = names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
        names.insert(kept);
        Ok(Self::Certificate(kept))
    }

    /// For a name in a request. One that the daemon has never met gives a user who owns nothing.
    pub(super) fn known_certificate(name: &str) -> Self {
        Self::Certificate(CERTIFICATE_NAMES.lock().get(name).copied().unwrap_or_default())
    }
}
