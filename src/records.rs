//! What the daemon stores in a keeper, so that the next daemon can take over.
//!
//! This is a stored format. Never change a key, a tag or its meaning. A value is one byte with its
//! version, and then a protobuf message. A record belongs to a block and ends with it, or it belongs
//! to a parked set.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use bytes::Bytes;
use npud_keeper::protocol::{Block, Record};
use npud_proto::v1 as pb;
use prost::Message;

const VERSION: u8 = 1;

/// What a record belongs to. The first six keys are on a set's first block, or on the parked set.
#[derive(Clone, Copy)]
pub enum Anchor {
    Block(u64),
    /// The number is the parked set's [`Set::step`].
    Parked(u64),
}

pub enum Key {
    /// This holds a [`Set`]. Writing it commits the set.
    Set,
    /// This holds the set's [`Grants`].
    Grants,
    /// This holds the set's [`Hashes`].
    Hashes,
    /// This holds the `Timestamp` of the set's last look-up.
    Used,
    /// This is empty. A newer version has taken the set's name.
    Superseded,
    /// This is empty, and has the file with a parked set's buffers, one after the other.
    Memory,
    /// This is empty. It says that the keeper of that chip may hold the commit of the block's set.
    Home(u32),
    Attachment(u64),
    /// This holds the `pb::Error` that the attachment's process was told.
    Loss(u64),
    /// This holds an [`Admission`]. The key has its process and its lease.
    Admission(Process, u64),
    /// This holds a `u64`. A name of an earlier generation must be destroyed.
    Revocation,
}

/// The label of a block.
#[derive(Message)]
pub struct Label {
    /// The user whose quota pays for the block, spelled as in the audit log.
    #[prost(string, tag = 1)]
    pub user: String,
}

#[derive(Message)]
pub struct Set {
    #[prost(string, tag = 1)]
    pub user: String,
    #[prost(string, tag = 2)]
    pub namespace: String,
    #[prost(string, tag = 3)]
    pub name: String,
    #[prost(message, repeated, tag = 4)]
    pub buffers: Vec<BlockId>,
    /// Each of these is an encoded `pb::Tensor`.
    #[prost(bytes = "vec", repeated, tag = 5)]
    pub tensors: Vec<Vec<u8>>,
    #[prost(btree_map = "string, string", tag = 6)]
    pub metadata: BTreeMap<String, String>,
    #[prost(message, required, tag = 7)]
    pub commit_time: prost_types::Timestamp,
    #[prost(string, tag = 8)]
    pub fingerprint: String,
    /// A set shares this with the versions that it replaced. 0 is shared with no other set.
    #[prost(uint64, tag = 9)]
    pub family: u64,
    /// This grows at each commit, parking and restoring. Of a family's records, the highest counts.
    #[prost(uint64, tag = 10)]
    pub step: u64,
    /// The number of versions before this one.
    #[prost(uint64, tag = 11)]
    pub replaced: u64,
    /// A parked set has these in place of `buffers`.
    #[prost(message, repeated, tag = 12)]
    pub parked_buffers: Vec<Extent>,
    /// With `user`, these two choose the quotas that apply when someone else restores the set.
    #[prost(uint32, repeated, tag = 13)]
    pub gids: Vec<u32>,
    #[prost(bool, tag = 14)]
    pub in_daemon_namespaces: bool,
}

#[derive(Clone, Copy, Message)]
pub struct Extent {
    #[prost(uint32, tag = 1)]
    pub device: u32,
    #[prost(uint64, tag = 2)]
    pub size: u64,
}

#[derive(Message)]
pub struct Hashes {
    /// The CRC-32 of each tensor.
    #[prost(fixed32, repeated, tag = 1)]
    pub tensors: Vec<u32>,
    /// How many tensors the last verification found changed, and the name of the first.
    #[prost(uint64, tag = 2)]
    pub changed_count: u64,
    #[prost(string, tag = 3)]
    pub first_changed: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Message)]
pub struct BlockId {
    #[prost(uint32, tag = 1)]
    pub device: u32,
    #[prost(uint64, tag = 2)]
    pub block: u64,
}

#[derive(Message)]
pub struct Grants {
    #[prost(message, repeated, tag = 1)]
    pub grants: Vec<pb::Grant>,
}

#[derive(Clone, Copy, Message)]
pub struct Process {
    #[prost(uint32, tag = 1)]
    pub pid: u32,
    /// In clock ticks after the boot, as in `/proc/PID/stat`.
    #[prost(uint64, tag = 2)]
    pub start_time: u64,
}

#[derive(Message)]
pub struct Attachment {
    /// This is absent for a process on another server.
    #[prost(message, optional, tag = 1)]
    pub process: Option<Process>,
    #[prost(message, required, tag = 2)]
    pub caller: Identity,
    #[prost(bool, tag = 3)]
    pub is_for_another: bool,
    /// Only a process on another server has a time limit. A restart counts as a renewal.
    #[prost(uint64, tag = 4)]
    pub time_limit_millis: u64,
    /// The number by which a caller that got no reply can detach.
    #[prost(uint64, optional, tag = 5)]
    pub attempt: Option<u64>,
}

#[derive(Message)]
pub struct Identity {
    #[prost(string, tag = 1)]
    pub user: String,
    #[prost(bool, tag = 2)]
    pub in_daemon_namespaces: bool,
    /// This is absent in the daemon's namespaces, and if the container is unknown.
    #[prost(message, optional, tag = 3)]
    pub container: Option<Container>,
}

#[derive(Message)]
pub struct Container {
    #[prost(bytes = "vec", tag = 1)]
    pub first_mount: Vec<u8>,
    #[prost(uint64, tag = 2)]
    pub pid_depth: u64,
    #[prost(bytes = "vec", tag = 3)]
    pub cgroup: Vec<u8>,
}

/// A process that a grant has put on the whitelist of the block's present name.
#[derive(Message)]
pub struct Admission {
    #[prost(message, required, tag = 1)]
    pub process: Process,
    #[prost(uint64, tag = 2)]
    pub lease: u64,
    #[prost(string, tag = 3)]
    pub user: String,
    #[prost(uint32, repeated, tag = 4)]
    pub gids: Vec<u32>,
    #[prost(bool, tag = 5)]
    pub in_daemon_namespaces: bool,
}

/// All that an earlier daemon left in one keeper.
#[derive(Default)]
pub struct Stored {
    pub blocks: Vec<StoredBlock>,
    pub parked: BTreeMap<u64, StoredSet>,
}

/// The records that describe a set. They mean nothing without `set`.
#[derive(Default)]
pub struct StoredSet {
    pub set: Option<Set>,
    pub grants: Grants,
    pub hashes: Hashes,
    pub used: Option<prost_types::Timestamp>,
    pub is_superseded: bool,
    pub memory: Option<OwnedFd>,
}

#[derive(Default)]
pub struct StoredBlock {
    pub block: Block,
    pub label: Label,
    pub commit: StoredSet,
    pub homes: Vec<u32>,
    pub attachments: Vec<(u64, Attachment)>,
    pub losses: BTreeMap<u64, pb::Error>,
    pub admissions: Vec<Admission>,
    pub revocation: u64,
}

impl Key {
    /// `Set` is first, so that a set ends before any other part of its description does.
    pub const OF_A_SET: [Self; 6] =
        [Self::Set, Self::Grants, Self::Hashes, Self::Used, Self::Superseded, Self::Memory];

    /// Makes the change that writes this record, or that removes it if there is no value.
    pub fn change(&self, anchor: Anchor, value: Option<Bytes>) -> Record {
        let key = match self {
            Self::Set => "set".to_owned(),
            Self::Grants => "grants".to_owned(),
            Self::Hashes => "hashes".to_owned(),
            Self::Used => "used".to_owned(),
            Self::Superseded => "superseded".to_owned(),
            Self::Memory => "memory".to_owned(),
            Self::Home(device) => format!("home/{device}"),
            Self::Attachment(id) => format!("attachment/{id}"),
            Self::Loss(id) => format!("loss/{id}"),
            Self::Admission(it, lease) => format!("admission/{}/{}/{lease}", it.pid, it.start_time),
            Self::Revocation => "revocation".to_owned(),
        };
        let (block, key) = match anchor {
            Anchor::Block(block) => (block, key),
            Anchor::Parked(step) => (0, format!("parked/{step}/{key}")),
        };
        Record { block, key, has_file: matches!(self, Self::Memory) && value.is_some(), value }
    }
}

pub fn encode(value: &impl Message) -> Bytes {
    let mut bytes = Vec::with_capacity(1 + value.encoded_len());
    bytes.push(VERSION);
    value.encode(&mut bytes).expect("a vector grows as needed");
    bytes.into()
}

fn decode<M: Message + Default>(what: &str, bytes: &[u8]) -> Result<M, String> {
    match bytes.split_first() {
        Some((&VERSION, rest)) => M::decode(rest).map_err(|it| format!("{what} is damaged: {it}")),
        Some((version, _)) => Err(format!(
            "{what} has version {version}, but this npud knows only version {VERSION} of records"
        )),
        None => Err(format!("{what} is empty")),
    }
}

fn is_known(grant: &pb::Grant) -> bool {
    grant.access() != pb::Access::Unspecified && grant.grantee.is_some_and(|it| it.who.is_some())
}

impl StoredSet {
    /// Returns false if `key` is not one of a set's keys.
    fn add(&mut self, key: &str, what: &str, value: &[u8]) -> Result<bool, String> {
        match key {
            "set" => self.set = Some(decode(what, value)?),
            "grants" => {
                self.grants = decode(what, value)?;
                if !self.grants.grants.iter().all(is_known) {
                    return Err(format!("{what} has a kind of grant that this npud does not know"));
                }
            }
            "hashes" => self.hashes = decode(what, value)?,
            "used" => self.used = Some(decode(what, value)?),
            "superseded" => self.is_superseded = decode::<()>(what, value).map(|()| true)?,
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// Fails with the first thing that this release does not know, because ignoring it could lose a set.
pub fn read(blocks: Vec<Block>, records: Vec<(Record, Option<OwnedFd>)>) -> Result<Stored, String> {
    let (mut stored, mut parked) = (BTreeMap::new(), BTreeMap::<u64, StoredSet>::new());
    for block in blocks {
        let label = decode(&format!("the label of block {}", block.id), &block.label)?;
        stored.insert(block.id, StoredBlock { block, label, ..StoredBlock::default() });
    }
    for (Record { block, key, value, .. }, file) in records {
        let (what, value) = (&format!("the record {key:?}"), &value.unwrap_or_default());
        let unknown = || format!("{what} is of a kind that this npud does not know");
        let (kind, rest) = key.split_once('/').unwrap_or((&key, ""));
        if (block, kind) == (0, "parked") {
            let (step, key) = rest.split_once('/').ok_or_else(unknown)?;
            let it = parked.entry(step.parse().map_err(|_| unknown())?).or_default();
            if key == "memory" {
                decode::<()>(what, value)?;
                let lost =
                    || format!("the file of {what} did not arrive; raise the limit on files");
                it.memory = Some(file.ok_or_else(lost)?);
            } else if !it.add(key, what, value)? {
                return Err(unknown());
            }
            continue;
        }
        let it = stored.get_mut(&block).ok_or_else(unknown)?;
        let id = || rest.parse().map_err(|_| unknown());
        match kind {
            _ if it.commit.add(&key, what, value)? => {}
            "revocation" if rest.is_empty() => it.revocation = decode(what, value)?,
            "home" => {
                decode::<()>(what, value)?;
                it.homes.push(rest.parse().map_err(|_| unknown())?);
            }
            "attachment" => it.attachments.push((id()?, decode(what, value)?)),
            "loss" => drop(it.losses.insert(id()?, decode(what, value)?)),
            "admission" => it.admissions.push(decode(what, value)?),
            _ => return Err(unknown()),
        }
    }
    Ok(Stored { blocks: stored.into_values().collect(), parked })
}
