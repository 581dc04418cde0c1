//! What the daemon stores in a keeper, so that the next daemon can take over.
//!
//! This is a stored format. Never change a key, a tag or its meaning. A value is one byte with its
//! version, and then a protobuf message. Every record belongs to a block, and ends with that block.

use std::collections::BTreeMap;

use bytes::Bytes;
use npud_keeper::protocol::{Block, Record};
use npud_proto::v1 as pb;
use prost::Message;

const VERSION: u8 = 1;

pub enum Key {
    /// This holds a [`Set`], and is on the set's first buffer. Writing it commits the set.
    Set,
    /// This holds the set's [`Grants`], and is on the same buffer.
    Grants,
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

/// A block as an earlier daemon left it.
#[derive(Default)]
pub struct StoredBlock {
    pub block: Block,
    pub label: Label,
    pub set: Option<Set>,
    pub grants: Grants,
    pub homes: Vec<u32>,
    pub attachments: Vec<(u64, Attachment)>,
    pub losses: BTreeMap<u64, pb::Error>,
    pub admissions: Vec<Admission>,
    pub revocation: u64,
}

impl Key {
    /// Makes the change that writes this record of `block`, or that removes it if there is no value.
    pub fn change(&self, block: u64, value: Option<Bytes>) -> Record {
        let key = match self {
            Self::Set => "set".to_owned(),
            Self::Grants => "grants".to_owned(),
            Self::Home(device) => format!("home/{device}"),
            Self::Attachment(id) => format!("attachment/{id}"),
            Self::Loss(id) => format!("loss/{id}"),
            Self::Admission(it, lease) => format!("admission/{}/{}/{lease}", it.pid, it.start_time),
            Self::Revocation => "revocation".to_owned(),
        };
        Record { block, key, value, has_file: false }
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

/// Fails with the first thing that this release does not know, because ignoring it could lose a set.
pub fn read(blocks: Vec<Block>, records: Vec<Record>) -> Result<Vec<StoredBlock>, String> {
    let mut stored = BTreeMap::new();
    for block in blocks {
        let label = decode(&format!("the label of block {}", block.id), &block.label)?;
        stored.insert(block.id, StoredBlock { block, label, ..StoredBlock::default() });
    }
    for Record { block, key, value, .. } in records {
        let (what, value) = (&format!("the record {key:?}"), &value.unwrap_or_default());
        let unknown = || format!("{what} is of a kind that this npud does not know");
        let it = stored.get_mut(&block).ok_or_else(unknown)?;
        let (kind, rest) = key.split_once('/').unwrap_or((&key, ""));
        let id = || rest.parse().map_err(|_| unknown());
        match kind {
            "set" if rest.is_empty() => it.set = Some(decode(what, value)?),
            "grants" if rest.is_empty() => {
                it.grants = decode(what, value)?;
                if !it.grants.grants.iter().all(is_known) {
                    return Err(format!("{what} has a kind of grant that this npud does not know"));
                }
            }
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
    Ok(stored.into_values().collect())
}
