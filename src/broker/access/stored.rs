//! Users, identities and processes, as a keeper's records spell them.

use super::identity::{Container, Identity, Namespaces, Subject, User};
use super::process::ProcessKey;
use crate::records;

impl User {
    /// Reads what `Display` has written. Other text gives a user whom no caller can be.
    pub fn from_record(text: &str) -> Self {
        let user = match text {
            "container-root" => Some(Self::ContainerRoot),
            "plain-tcp" => Some(Self::PlainTcp),
            _ => match text.strip_prefix("cert:") {
                Some(name) => Self::certificate(name).ok(),
                None => text.parse().ok().map(Self::Uid),
            },
        };
        user.unwrap_or(Self::Certificate(""))
    }
}

impl From<ProcessKey> for records::Process {
    fn from(ProcessKey { pid, start_time }: ProcessKey) -> Self {
        Self { pid, start_time }
    }
}

impl From<records::Process> for ProcessKey {
    fn from(records::Process { pid, start_time }: records::Process) -> Self {
        Self { pid, start_time }
    }
}

impl From<&Identity> for records::Identity {
    fn from(Identity { user, container }: &Identity) -> Self {
        let in_daemon_namespaces = *container == Container::Daemons;
        let container = match container.clone() {
            Container::Other { namespaces: Namespaces { first_mount, pid_depth }, cgroup } => {
                Some(records::Container { first_mount, pid_depth: pid_depth as u64, cgroup })
            }
            Container::Daemons | Container::Unknown => None,
        };
        Self { user: user.to_string(), in_daemon_namespaces, container }
    }
}

impl From<records::Identity> for Identity {
    fn from(record: records::Identity) -> Self {
        let container = match record.container {
            _ if record.in_daemon_namespaces => Container::Daemons,
            Some(records::Container { first_mount, pid_depth, cgroup }) => {
                let pid_depth = pid_depth.try_into().unwrap_or(usize::MAX);
                Container::Other { namespaces: Namespaces { first_mount, pid_depth }, cgroup }
            }
            None => Container::Unknown,
        };
        Self { user: User::from_record(&record.user), container }
    }
}

impl Subject {
    pub fn admission(&self, process: ProcessKey, lease: u64) -> records::Admission {
        let (user, gids) = (self.user.to_string(), self.gids.to_vec());
        let in_daemon_namespaces = self.in_daemon_namespaces;
        records::Admission { process: process.into(), lease, user, gids, in_daemon_namespaces }
    }

    pub fn of_admission(record: &records::Admission) -> Self {
        let (user, gids) = (User::from_record(&record.user), record.gids[..].into());
        Self { user, gids, in_daemon_namespaces: record.in_daemon_namespaces }
    }
}

#[test]
fn each_kind_of_user_reads_back_from_its_record() {
    let certificate = User::certificate("cert:7 \u{fc}").unwrap();
    for user in
        [User::Uid(0), User::Uid(u32::MAX), User::ContainerRoot, User::PlainTcp, certificate]
    {
        assert_eq!(User::from_record(&user.to_string()), user);
    }
}
