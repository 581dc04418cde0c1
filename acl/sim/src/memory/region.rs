//! Resolves an address and a length to the bytes there, with all access checks.

use std::io;
use std::sync::Arc;

use npud_shim::{Result, ensure, failure};

use super::arena::Arena;
use super::heap::{RESERVABLE, arena_offset, chip_of, is_import};
use super::virtual_memory::Mapped;
use crate::Soc;
use crate::ipc::Import;
use crate::sim::Sim;
use crate::sys::mapping::{Bytes, Mapping, Window};

/// Where memory physically is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Home {
    Host,
    Chip(u32),
    OtherServer,
}

enum Backing<'a> {
    Pageable(Bytes<'a>),
    Pinned(Arc<Mapping>),
    Allocated(u32, Arc<Arena>),
    Imported(Arc<Import>),
    /// Adjacent mappings of physical handles, which are all alike. The first is apart.
    Mapped(Arc<Mapped>, Vec<Arc<Mapped>>),
}

/// A range that lies within one block of memory, or within adjacent mappings.
pub(crate) struct Region<'a> {
    backing: Backing<'a>,
    offset: usize,
    pub address: usize,
    pub len: usize,
}

enum Storage<'a> {
    Host(Bytes<'a>),
    /// An arena, and an offset in it.
    Device(&'a Arena, usize),
}

impl<'a> Region<'a> {
    pub fn pageable(bytes: Bytes<'a>) -> Self {
        Self {
            backing: Backing::Pageable(bytes),
            offset: 0,
            address: bytes.address(),
            len: bytes.len(),
        }
    }

    pub fn is_pageable(&self) -> bool {
        matches!(self.backing, Backing::Pageable(_))
    }

    pub fn home(&self) -> Home {
        match &self.backing {
            Backing::Pageable(_) | Backing::Pinned(_) => Home::Host,
            Backing::Allocated(chip, _) => Home::Chip(*chip),
            Backing::Imported(import) => import.home,
            Backing::Mapped(first, _) => first.physical.home,
        }
    }

    /// The chip on which this process allocated or imported the memory.
    pub fn device(&self) -> Option<u32> {
        match &self.backing {
            Backing::Pageable(_) | Backing::Pinned(_) => None,
            Backing::Allocated(chip, _) => Some(*chip),
            Backing::Imported(import) => Some(import.chip),
            Backing::Mapped(first, _) => Some(first.physical.chip),
        }
    }

    /// The import by name that this region is part of.
    pub fn import(&self) -> Option<&Arc<Import>> {
        match &self.backing {
            Backing::Imported(import) => Some(import),
            _ => None,
        }
    }

    pub fn is_imported_by_handle(&self) -> bool {
        matches!(&self.backing, Backing::Mapped(first, _) if first.physical.is_imported)
    }

    pub fn is_imported(&self) -> bool {
        self.import().is_some() || self.is_imported_by_handle()
    }

    /// Whether this is an import of another device's or server's memory.
    pub fn is_foreign(&self) -> bool {
        matches!(&self.backing, Backing::Imported(i) if i.home != Home::Chip(i.chip))
    }

    /// Fails if the memory is on a lost chip, or is an import that has been unmapped.
    pub fn check_alive(&self, sim: &Sim) -> Result {
        if let Home::Chip(chip) = self.home() {
            sim.devices.check_working(chip)?;
        }
        match &self.backing {
            Backing::Imported(import) => import.check_mapped(sim.machine.soc),
            _ => Ok(()),
        }
    }

    /// Fails unless tasks on the chip have a path to this memory.
    pub fn check_path(&self, sim: &Sim, chip: u32) -> Result {
        if let Backing::Mapped(first, rest) = &self.backing
            && rest.iter().chain([first]).all(|mapping| mapping.admits(chip))
        {
            return Ok(());
        }
        match (self.home(), self.device()) {
            (Home::Chip(home), _) if home != chip => {
                sim.devices.check_link(chip, home)?;
                self.check_open_to_peers(sim)
            }
            (Home::OtherServer, Some(importer)) => sim.devices.check_link(chip, importer),
            _ => Ok(()),
        }
    }

    /// On a 310P, other chips can access only memory that was allocated with a `_P2P` policy.
    fn check_open_to_peers(&self, sim: &Sim) -> Result {
        if let (Soc::Ascend310P, Backing::Allocated(id, _)) = (sim.machine.soc, &self.backing) {
            let address = self.address;
            let block = sim.devices.open_chip(*id).and_then(|chip| chip.heap.block_at(address));
            let is_p2p = block.is_some_and(|(_, layout)| layout.is_p2p);
            ensure!(
                is_p2p,
                RT_DRV_INTERNAL_ERROR,
                "{address:#x} needs a _P2P policy for a peer to reach it"
            );
        }
        Ok(())
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        Region::pageable(Bytes::of(&mut bytes)).copy_from(self);
        bytes
    }

    /// The storage from a position on, and how many of the region's bytes follow in it.
    fn storage(&self, position: usize) -> (Storage<'_>, usize) {
        let (offset, left) = (self.offset + position, self.len - position);
        let storage = match &self.backing {
            Backing::Pageable(bytes) => Storage::Host(bytes.slice(offset, left)),
            Backing::Pinned(block) => Storage::Host(block.bytes().slice(offset, left)),
            Backing::Allocated(_, arena) => Storage::Device(arena, offset),
            Backing::Imported(import) => {
                let (arena, offset) = import.storage(offset);
                return (Storage::Device(arena, offset), left.min(arena.size() - offset));
            }
            Backing::Mapped(first, rest) => {
                let address = self.address + position;
                let before = &rest[..rest.partition_point(|mapping| mapping.address <= address)];
                let mapping = before.last().unwrap_or(first);
                let offset = address - mapping.address;
                let storage = Storage::Device(&mapping.physical.arena, offset);
                return (storage, left.min(mapping.len() - offset));
            }
        };
        (storage, left)
    }

    /// The region's pieces of storage, with their lengths.
    fn pieces(&self) -> impl Iterator<Item = (Storage<'_>, usize)> {
        let mut position = 0;
        std::iter::from_fn(move || {
            let piece = (position < self.len).then(|| self.storage(position))?;
            position += piece.1;
            Some(piece)
        })
    }

    pub fn copy_from(&self, source: &Region<'_>) {
        self.copy_part(0, source, 0, self.len);
    }

    /// Copies `len` bytes to a position in this region from a position in the source.
    pub fn copy_part(&self, at: usize, source: &Region<'_>, source_at: usize, len: usize) {
        assert!(at + len <= self.len && source_at + len <= source.len);
        let mut done = 0;
        while done < len {
            let ((to, room), (from, available)) =
                (self.storage(at + done), source.storage(source_at + done));
            let piece = (len - done).min(room).min(available);
            match (to, from) {
                (Storage::Host(to), Storage::Host(from)) => {
                    to.slice(0, piece).copy_from(from.slice(0, piece));
                }
                (Storage::Host(to), Storage::Device(from, at)) => from.read(at, to.slice(0, piece)),
                (Storage::Device(to, at), Storage::Host(from)) => {
                    to.write(at, from.slice(0, piece))
                }
                (Storage::Device(to, at), Storage::Device(from, from_at)) => {
                    to.copy_from(at, from, from_at, piece);
                }
            }
            done += piece;
        }
    }

    /// Adds one int32 to another. Both are in device memory.
    pub fn add_from(&self, source: &Region<'_>) {
        let mut addend = [0; 4];
        Region::pageable(Bytes::of(&mut addend)).copy_from(source);
        if let (Storage::Device(arena, offset), _) = self.storage(0) {
            arena.add(offset, u32::from_le_bytes(addend));
        }
    }

    /// Maps device memory into a new window. Also returns the host address of the first byte.
    pub fn open_window(&self) -> io::Result<(Window, usize)> {
        let host_page = rustix::param::page_size();
        let lead = self.offset % host_page;
        let (window, mut position) = (Window::reserve((lead + self.len).max(1))?, lead);
        for (storage, len) in self.pieces() {
            if let Storage::Device(arena, offset) = storage {
                let before = offset % host_page;
                arena.prepare_view(offset, len);
                window.place(position - before, before + len, arena.fd(), offset - before)?;
            }
            position += len;
        }
        let first = window.start() + lead;
        Ok((window, first))
    }

    pub fn fill(&self, value: u8) {
        for (storage, len) in self.pieces() {
            match storage {
                Storage::Host(bytes) => bytes.fill(value),
                Storage::Device(arena, offset) => arena.fill(offset, len, value),
            }
        }
    }
}

impl Sim {
    /// Finds device or pinned memory.
    pub fn locate(&self, address: usize, len: usize) -> Result<Region<'static>> {
        if RESERVABLE.contains(&address) {
            let (first, rest) = self.virtual_memory.mappings_of(address, len)?;
            let offset = address - first.address;
            return Ok(Region { backing: Backing::Mapped(first, rest), offset, address, len });
        }
        let found = self.backing_at(address);
        let (backing, offset, room) =
            found.ok_or_else(|| failure!(RT_PARAM_INVALID, "{address:#x} is not allocated"))?;
        ensure!(
            len <= room,
            RT_PARAM_INVALID,
            "{len} bytes at {address:#x} pass the end of the allocation, which has {room} left"
        );
        Ok(Region { backing, offset, address, len })
    }

    /// Returns the backing, the offset in its storage, and the bytes left in the block.
    fn backing_at(&self, address: usize) -> Option<(Backing<'static>, usize, usize)> {
        let Some(id) = chip_of(address) else {
            let (block, offset) = self.pinned.find(address)?;
            let room = block.bytes().len() - offset;
            return Some((Backing::Pinned(block), offset, room));
        };
        if is_import(address) {
            let import = self.imports.read().at(address)?;
            let within = address - import.address;
            let (offset, room) = (import.offset + within, import.mapped_len - within);
            return Some((Backing::Imported(import), offset, room));
        }
        let chip = self.devices.open_chip(id)?;
        let (start, layout) = chip.heap.block_at(address)?;
        let room = (start + layout.size).saturating_sub(address);
        let backing = Backing::Allocated(id, chip.heap.arena.clone());
        Some((backing, arena_offset(address), room))
    }

    /// Finds memory for a task that is running on the chip.
    pub fn reach(&self, chip: u32, address: usize, len: usize) -> Result<Region<'static>> {
        let region = self.locate(address, len)?;
        region.check_path(self, chip)?;
        region.check_alive(self)?;
        Ok(region)
    }
}
