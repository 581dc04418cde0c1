//! What the processes of one simulated machine share: settings, capacity, identity and the
//! violations file. The servers of a super pod find each other through a second registry.

mod registry;
mod service;
mod wire;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use registry::{Field, Header, Joining, Registry, Table, open_shared, socket_path};
pub(crate) use registry::{Member, Resource};
pub(crate) use service::Request;

use crate::config::Machine;
use crate::product::NO_POD;
use crate::{Config, ConfigError, sys};

pub(crate) const VIOLATIONS_FILE: &str = "violations";
const HOST_REGISTRY: &str = "processes";
const POD_REGISTRY: &str = "pod-processes";
const SETTINGS_FILE: &str = "settings";
const UNKNOWN_TGID: u32 = u32::MAX;

enum Membership {
    Private(Table),
    Shared { dir: PathBuf, registry: Registry, violations: File },
}

pub(crate) struct Host {
    membership: Membership,
    /// The pod's id and registry.
    pod: Option<(u32, Registry)>,
    tgid: AtomicU32,
}

fn unusable(dir: &Path) -> impl Fn(io::Error) -> ConfigError + Copy {
    move |cause| {
        let dir = dir.to_owned();
        ConfigError::Dir { dir, cause }
    }
}

impl Host {
    pub fn join(config: &Config) -> Result<(Self, Machine), ConfigError> {
        let Some(dir) = &config.dir else {
            let host = Self {
                membership: Membership::Private(Table::private().map_err(ConfigError::Start)?),
                pod: None,
                tgid: std::process::id().into(),
            };
            return Ok((host, Machine::resolve(config, &[])?));
        };
        let failed = unusable(dir);
        let dir = std::path::absolute(dir).map_err(failed)?;
        let joining = Joining::open(dir.join(HOST_REGISTRY)).map_err(failed)?;
        let machine = load_machine(config, &dir.join(HOST_REGISTRY), joining.is_first)?;
        let violations = open_shared(&dir.join(VIOLATIONS_FILE), File::options().append(true));
        let violations = violations.map_err(failed)?;

        let (namespace, initial) =
            (sys::pid_namespace(), joining.table.header(Header::PidNamespace));
        if joining.is_first {
            initial.store(namespace.unwrap_or_default(), SeqCst);
        }
        let is_initial = joining.is_first || namespace == Some(initial.load(SeqCst));
        let tgid = if is_initial { std::process::id() } else { UNKNOWN_TGID };
        let fields = [(Field::Tgid, tgid.into()), (Field::InHostNamespace, is_initial.into())];
        let registry = joining.enter(&fields).map_err(failed)?;

        let pod = machine.pod_dir.as_deref();
        let pod = pod.map(|dir| join_pod(dir, machine.server(), tgid).map_err(unusable(dir)));
        let host = Self {
            membership: Membership::Shared { dir, registry, violations },
            pod: pod.transpose()?,
            tgid: tgid.into(),
        };
        host.bare_tgid();
        Ok((host, machine))
    }

    pub fn dir(&self) -> Option<&Path> {
        match &self.membership {
            Membership::Private(_) => None,
            Membership::Shared { dir, .. } => Some(dir),
        }
    }

    fn registry(&self) -> Option<&Registry> {
        match &self.membership {
            Membership::Private(_) => None,
            Membership::Shared { registry, .. } => Some(registry),
        }
    }

    pub fn has_others(&self) -> bool {
        self.registry().is_some_and(|registry| !registry.others(&[]).is_empty())
    }

    fn pod_registry(&self) -> Option<&Registry> {
        self.pod.as_ref().map(|(_, registry)| registry)
    }

    fn registries(&self) -> impl Iterator<Item = &Registry> {
        self.registry().into_iter().chain(self.pod_registry())
    }

    /// The host's table, and this process's slot in it.
    fn table(&self) -> (&Table, usize) {
        match &self.membership {
            Membership::Private(table) => (table, 0),
            Membership::Shared { registry, .. } => (&registry.table, registry.slot),
        }
    }

    /// Appends the line in one write, so that lines never mix and a kill loses no line.
    pub fn log_violation(&self, line: &str) {
        if let Membership::Shared { violations, .. } = &self.membership {
            let _ = { violations }.write_all(line.as_bytes());
        }
    }

    pub fn known_tgid(&self) -> u32 {
        self.tgid.load(SeqCst)
    }

    /// This process's pid in the host's initial namespace. If it is unknown, this asks a peer.
    pub fn bare_tgid(&self) -> u32 {
        if self.known_tgid() == UNKNOWN_TGID
            && let Some(tgid) = self.registry().and_then(ask_own_tgid)
        {
            for registry in self.registries() {
                let field = registry.table.field(registry.slot, Field::Tgid);
                field.store(tgid.into(), SeqCst);
            }
            self.tgid.store(tgid, SeqCst);
        }
        self.known_tgid()
    }

    pub fn next_name_serial(&self) -> u64 {
        let last = self.table().0.header(Header::LastNameSerial);
        last.fetch_add(1, SeqCst) + 1
    }

    pub fn pod_id(&self) -> u32 {
        self.pod.as_ref().map_or(NO_POD, |&(id, _)| id)
    }

    pub fn pod_has_server(&self, server: u32) -> bool {
        let wanted = [(Field::Server, server.into())];
        self.pod_registry().is_some_and(|pod| !pod.others(&wanted).is_empty())
    }

    /// The other live processes with this bare TGID, here or on another server of the pod.
    pub fn others_with_tgid(&'static self, server: Option<u32>, tgid: u32) -> Vec<Member> {
        let mut wanted = vec![(Field::Tgid, tgid.into())];
        wanted.extend(server.map(|server| (Field::Server, server.into())));
        let registry = server.map_or(self.registry(), |_| self.pod_registry());
        let members = |registry: &'static Registry| {
            let slots = registry.others(&wanted).into_iter();
            slots.filter_map(|slot| registry.member(slot)).collect()
        };
        registry.map(members).unwrap_or_default()
    }

    /// The other live processes of this host.
    pub fn others(&'static self) -> Vec<Member> {
        let members = |it: &'static Registry| {
            it.others(&[]).into_iter().filter_map(|slot| it.member(slot)).collect()
        };
        self.registry().map(members).unwrap_or_default()
    }

    fn own_usage(&self, resource: Resource, chip: u32) -> &AtomicU64 {
        let (table, slot) = self.table();
        table.usage(slot, resource, chip)
    }

    fn sum(&self, resource: Resource, chip: u32, counts: impl Fn(usize) -> bool) -> u64 {
        let (table, _) = self.table();
        let usage = |slot| (slot, table.usage(slot, resource, chip).load(SeqCst));
        let users = table.slots().map(usage).filter(|&(slot, used)| used > 0 && counts(slot));
        users.map(|(_, used)| used).sum()
    }

    /// The amount that the host's live processes hold.
    pub fn used(&self, resource: Resource, chip: u32) -> u64 {
        self.sum(resource, chip, |slot| self.registry().is_none_or(|r| r.is_occupied(slot)))
    }

    /// Claims first and checks afterwards, so that racing processes cannot both get the last bytes.
    pub fn claim(&self, resource: Resource, chip: u32, amount: u64, limit: u64) -> bool {
        self.own_usage(resource, chip).fetch_add(amount, SeqCst);
        // Checking which processes are alive takes system calls, so do that only near the limit.
        let fits =
            self.sum(resource, chip, |_| true) <= limit || self.used(resource, chip) <= limit;
        if !fits {
            self.release(resource, chip, amount);
        }
        fits
    }

    pub fn release(&self, resource: Resource, chip: u32, amount: u64) {
        // A racing reset may have released everything already.
        let less = |used: u64| Some(used.saturating_sub(amount));
        let _ = self.own_usage(resource, chip).fetch_update(SeqCst, SeqCst, less);
    }

    pub fn release_chip(&self, chip: u32) {
        self.own_usage(Resource::Memory, chip).store(0, SeqCst);
        self.own_usage(Resource::Streams, chip).store(0, SeqCst);
    }
}

/// The host's first process writes its settings, and later ones inherit them.
fn load_machine(config: &Config, dir: &Path, is_first: bool) -> Result<Machine, ConfigError> {
    let failed = unusable(dir);
    let mut options = File::options();
    options.read(true).write(true).truncate(is_first);
    let mut file = open_shared(&dir.join(SETTINGS_FILE), &mut options).map_err(failed)?;
    let mut inherited = Vec::new();
    file.read_to_end(&mut inherited).map_err(failed)?;
    let machine = Machine::resolve(config, &inherited)?;
    if is_first {
        file.write_all(&machine.encode()).map_err(failed)?;
    }
    Ok(machine)
}

fn join_pod(dir: &Path, server: u32, tgid: u32) -> io::Result<(u32, Registry)> {
    let fields = [(Field::Tgid, tgid.into()), (Field::Server, server.into())];
    let registry = Joining::open(dir.join(POD_REGISTRY))?.enter(&fields)?;
    // The inode is the same for every server, and differs between pods.
    let id = fs::metadata(&registry.dir)?.ino() % u64::from(i32::MAX.cast_unsigned());
    Ok((id.try_into().map_err(io::Error::other)?, registry))
}

fn ask_own_tgid(registry: &Registry) -> Option<u32> {
    let peers = registry.others(&[(Field::InHostNamespace, 1)]);
    peers.into_iter().find_map(|slot| {
        let reply = Request::Identify.ask(&socket_path(&registry.dir, slot));
        reply.ok()?.ok()?.0.parse().ok()
    })
}

/// Asks a process of the host in `dir`, without joining that host.
pub(crate) fn ask_process(dir: &Path, tgid: u32, request: &Request) -> io::Result<String> {
    let absent = || {
        let message = format!("process {tgid} is not on the host in {}", dir.display());
        io::Error::new(io::ErrorKind::NotFound, message)
    };
    let registry_dir = dir.join(HOST_REGISTRY);
    let table = Table::open(&registry_dir)?;
    let slots = table.slots().filter(|&slot| table.get(slot, Field::Tgid) == u64::from(tgid));
    let newest = slots.max_by_key(|&slot| table.get(slot, Field::Generation));
    match request.ask(&socket_path(&registry_dir, newest.ok_or_else(absent)?)) {
        Ok(Ok((text, _))) => Ok(text),
        Ok(Err(refusal)) => Err(io::Error::new(io::ErrorKind::InvalidInput, refusal.message)),
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Err(absent()),
        Err(error) => Err(error),
    }
}
