//! Who is at the other end of a connection, and what they may do.

use std::fmt;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::sync::{Arc, LazyLock};

use super::process::{Process, status_field};
use crate::error::{Code, Result};
use crate::trace::{self, Origin};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum User {
    Uid(u32),
    /// uid 0 outside the daemon's namespaces. Most pods run as that, so it is not the host's root.
    ContainerRoot,
    /// Whoever connects to the plain TCP port. They cannot be told apart.
    PlainTcp,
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
        let mut first_mount = Vec::new();
        BufReader::new(File::open(format!("/proc/{pid}/mountinfo")).ok()?)
            .read_until(b' ', &mut first_mount)
            .ok()?;
        let pid_depth =
            status_field(pid, "NSpid").map_or(1, |pids| pids.split_whitespace().count());
        Some(Self { first_mount, pid_depth })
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
    fn audience(&self) -> u64 {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        KEY.hash_one((self.user, (self.user == User::ContainerRoot).then_some(&self.container)))
    }
}

/// What a connection's credentials say. They are read once, when it is accepted.
pub struct Peer {
    pub(super) identity: Identity,
    pub(super) gids: Arc<[u32]>,
    /// Absent over TCP, and for a process that the daemon's pid namespace does not show.
    pub(super) process: Option<Arc<Process>>,
    pub(super) admin: bool,
    audience: u64,
}

impl Peer {
    pub fn local(uid: u32, gids: Vec<u32>, pid: u32, pidfd: Option<OwnedFd>) -> Self {
        let process = Process::pin(pid, pidfd);
        let container = process.as_deref().and_then(Container::of).unwrap_or(Container::Unknown);
        let user = if uid == 0 && container != Container::Daemons {
            User::ContainerRoot
        } else {
            User::Uid(uid)
        };
        let admin = container == Container::Daemons
            && (uid == 0 || uid == rustix::process::geteuid().as_raw());
        let identity = Identity { user, container };
        Self { audience: identity.audience(), identity, gids: gids.into(), process, admin }
    }

    pub fn plain_tcp() -> Self {
        let identity = Identity { user: User::PlainTcp, container: Container::Unknown };
        Self {
            audience: identity.audience(),
            identity,
            gids: Arc::default(),
            process: None,
            admin: false,
        }
    }

    pub(super) fn user(&self) -> User {
        self.identity.user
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

    pub fn is_admin(&self) -> bool {
        self.admin
    }

    pub fn is_admin_on(&self, _device: u32) -> bool {
        self.is_admin()
    }

    /// For a request whose chip is not known yet.
    pub fn check_admin_somewhere(&self, act: &str) -> Result<()> {
        self.check_admin(act)
    }

    pub fn check_admin_on(&self, device: u32, act: &str) -> Result<()> {
        if self.is_admin_on(device) { Ok(()) } else { self.check_admin(act) }
    }

    pub fn check_admin(&self, act: &str) -> Result<()> {
        if self.admin {
            return Ok(());
        }
        let message = format!(
            "only an admin may {act}: root or the daemon's user, from the daemon's own namespaces"
        );
        self.audit_refusal(act, &message);
        Err(Code::PermissionDenied.because("MISSING_RIGHT", message).with("right", "admin"))
    }

    pub(super) fn may_launch(&self) -> bool {
        self.admin || self.user() == User::PlainTcp
    }

    pub(super) fn check_may_launch(&self) -> Result<()> {
        if self.may_launch() {
            return Ok(());
        }
        let message = "kernels need the `launch` right, which root and the daemon's user have, \
                       from the daemon's own pid and mount namespaces";
        Err(Code::PermissionDenied.because("MISSING_RIGHT", message).with("right", "launch"))
    }

    /// The caller's process, checked to be alive now: a forked child's socket still names its parent.
    pub(super) fn live_process(&self) -> Result<&Arc<Process>> {
        let why = match (&self.process, self.user()) {
            (Some(process), _) if process.is_alive() => return Ok(process),
            (Some(_), _) => "the process that opened this connection has ended",
            (None, User::PlainTcp) => {
                "a caller over TCP has no TGID on this host; use the Unix socket"
            }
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
        }
    }
}

impl User {
    pub fn uid(self) -> Option<u32> {
        match self {
            Self::Uid(uid) => Some(uid),
            Self::ContainerRoot => Some(0),
            Self::PlainTcp => None,
        }
    }
}
