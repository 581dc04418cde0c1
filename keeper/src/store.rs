//! What a keeper holds: blocks of device memory with their IPC names, and records.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use npud_acl::{Acl, Context, Device, DeviceMemory, Export, Pages, VisibleDeviceId, code};
use prost::bytes::Bytes;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::protocol::{Action, Block, Failure, Record, Reply, Whitelist};

/// Other requests wait for about this long behind a `Zero`.
const ZEROING_TIME: Duration = Duration::from_millis(1);
const ZEROING_PIECE: u64 = 4 << 20;

pub struct Store {
    blocks: BTreeMap<u64, Allocation>,
    /// The key is the record's block and its own key.
    records: BTreeMap<(u64, String), (Bytes, Option<OwnedFd>)>,
    last_id: u64,
    /// The chip opens at the first allocation.
    context: Option<Arc<Context>>,
    acl: Arc<Acl>,
    device: VisibleDeviceId,
}

struct Allocation {
    block: Block,
    export: Option<Export>,
    memory: Arc<DeviceMemory>,
}

impl Store {
    pub fn new(acl: Arc<Acl>, device: VisibleDeviceId) -> io::Result<Self> {
        let mut random = [0; 8];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let (last_id, (blocks, records)) = (u64::from_ne_bytes(random) >> 1, Default::default());
        Ok(Self { blocks, records, last_id, context: None, acl, device })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.blocks.is_empty() && self.records.is_empty()
    }

    pub(crate) fn apply(&mut self, changes: Vec<Record>, mut file: Option<OwnedFd>) {
        for Record { block, key, value, has_file } in changes {
            match value.filter(|_| block == 0 || self.blocks.contains_key(&block)) {
                Some(value) => {
                    self.records.insert((block, key), (value, file.take_if(|_| has_file)))
                }
                None => self.records.remove(&(block, key)),
            };
        }
    }

    pub(crate) fn list(&self) -> impl Iterator<Item = (Reply, Option<BorrowedFd<'_>>)> {
        let blocks = self.blocks.values().map(|it| Some(it.block.clone()));
        let records = self.records.iter().map(|((block, key), (value, file))| {
            let (key, value, has_file) = (key.clone(), Some(value.clone()), file.is_some());
            let record = Some(Record { block: *block, key, value, has_file });
            (Reply { record, ..Reply::default() }, file.as_ref().map(AsFd::as_fd))
        });
        blocks.map(|block| (Reply { block, ..Reply::default() }, None)).chain(records)
    }

    pub(crate) fn act(&mut self, action: Action) -> Result<Option<Block>, Failure> {
        match action {
            Action::Write(()) | Action::List(()) => {}
            Action::Allocate(Block { size, label, .. }) => {
                return self.allocate(size, label).map(Some);
            }
            Action::Zero(id) => return self.find(id)?.zero().map(Some),
            Action::Name(it) => return self.find(it.id)?.name(it.name_generation).map(Some),
            Action::Whitelist(it) => self.find(it.block)?.whitelist(&it)?,
            Action::DestroyName(id) => self.find(id)?.destroy_name()?,
            Action::Free(id) => self.free(id)?,
            Action::Probe(()) => self.context.as_ref().map_or(Ok(()), Context::probe)?,
            Action::Close(()) => drop(self.context.take_if(|_| self.blocks.is_empty())),
        }
        Ok(None)
    }

    fn find(&mut self, id: u64) -> Result<&mut Allocation, Failure> {
        self.blocks.get_mut(&id).ok_or_else(|| format!("there is no block {id}").into())
    }

    fn allocate(&mut self, size: u64, label: Bytes) -> Result<Block, Failure> {
        let context = match &mut self.context {
            Some(context) => context,
            closed => closed.insert(Context::new(&Device::open(&self.acl, self.device)?)?),
        };
        let memory = Arc::new(DeviceMemory::allocate(context, size, Pages::Whole)?);
        self.last_id += 1;
        // An importer sees whole pages, so the padding is zeroed too.
        let (id, mapped_size, unzeroed_bytes) = (self.last_id, memory.size(), memory.size());
        let block = Block { id, size, mapped_size, unzeroed_bytes, label, ..Block::default() };
        let mut allocation = Allocation { block, export: None, memory };
        let block = allocation.zero()?;
        self.blocks.insert(id, allocation);
        Ok(block)
    }

    /// Importers would see the next allocation at that address, so the name must end first.
    fn free(&mut self, id: u64) -> Result<(), Failure> {
        self.find(id)?.destroy_name()?;
        self.blocks.remove(&id);
        let records = (id, String::new())..(id + 1, String::new());
        self.records.extract_if(records, |_, _| true).for_each(drop);
        Ok(())
    }
}

impl Allocation {
    fn zero(&mut self) -> Result<Block, Failure> {
        let (start, left) = (Instant::now(), &mut self.block.unzeroed_bytes);
        while *left > 0 {
            let size = ZEROING_PIECE.min(*left);
            self.memory.fill(self.memory.size() - *left, size, 0)?;
            *left -= size;
            if start.elapsed() >= ZEROING_TIME {
                break;
            }
        }
        Ok(self.block.clone())
    }

    fn name(&mut self, generation: u64) -> Result<Block, Failure> {
        if self.block.unzeroed_bytes > 0 {
            return Err("the block has not been zeroed yet".to_owned().into());
        }
        if self.export.is_none() {
            let name = self.export.insert(Export::new(&self.memory)?).name();
            (self.block.name, self.block.name_generation) = (name.as_bytes().into(), generation);
        }
        Ok(self.block.clone())
    }

    fn whitelist(&self, &Whitelist { bare_tgid, sdid, .. }: &Whitelist) -> Result<(), Failure> {
        let export = self.export.as_ref().ok_or_else(|| "the block has no name".to_owned())?;
        Ok(match sdid {
            Some(sdid) => export.allow_in_super_pod(sdid, bare_tgid),
            None => export.allow(bare_tgid),
        }?)
    }

    fn destroy_name(&mut self) -> Result<(), Failure> {
        match self.export.as_mut().map_or(Ok(()), Export::destroy) {
            // A lost chip has no memory left to protect.
            Err(error) if error.code() != Some(code::RT_LOST_HEARTBEAT) => return Err(error.into()),
            _ => (self.export, self.block.name) = (None, Vec::new()),
        }
        Ok(())
    }
}
