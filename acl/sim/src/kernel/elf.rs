//! Reads and writes Ascend kernel objects.

use std::collections::BTreeMap;

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, SymbolKind, SymbolScope};

use super::twins;

const META: &str = ".ascend.meta";
/// Types of record in a function's meta section.
const KERNEL_TYPE: usize = 1;
const CROSS_CORE_SYNC: usize = 2;
const CORE_RATIO: usize = 3;
/// In the object's own meta section, a record that has the loader patch the FFTS address in.
const PATCHED_FFTS: (usize, u32) = (4, 2);

/// What the runtime concludes from a function's name and metadata.
#[derive(Clone, Copy)]
pub(super) struct Traits {
    pub is_mixed: bool,
    /// On a chip with FFTS, its first argument is the sync address.
    pub takes_sync_address: bool,
}

/// The runtime takes the mark out wherever in the name it stands.
fn without_mix_mark(symbol: &str) -> Option<String> {
    let (head, tail) = symbol.rsplit_once("_mix_aic").or(symbol.rsplit_once("_mix_aiv"))?;
    Some([head, tail].concat())
}

/// The type and first word of each record in a meta section.
fn records(mut section: &[u8]) -> Vec<(usize, u32)> {
    let mut records = Vec::new();
    while let Some((&[a, b, c, d], rest)) = section.split_first_chunk()
        && let Some((value, rest)) = rest.split_at_checked(u16::from_le_bytes([c, d]).into())
    {
        if let Some(&word) = value.first_chunk() {
            records.push((u16::from_le_bytes([a, b]).into(), u32::from_le_bytes(word)));
        }
        section = rest;
    }
    records
}

/// The functions that an object offers. Like the real loader, this checks neither the first four
/// bytes nor the machine.
pub(super) fn functions(object: &[u8]) -> object::Result<BTreeMap<String, Traits>> {
    let patched = [b"\x7fELF", object.get(4..).unwrap_or_default()].concat();
    let file = ElfFile64::<LittleEndian>::parse(&*patched)?;
    let mut metas = BTreeMap::new();
    for section in file.sections() {
        let data = section.data()?;
        if let Some(name) = section.name().ok().filter(|name| name.starts_with(META)) {
            metas.insert(name, records(data));
        }
    }
    let has = |section: &str, record| metas.get(section).is_some_and(|r| r.contains(&record));
    let loader_patches = has(META, PATCHED_FFTS);
    let mut functions = BTreeMap::new();
    for symbol in file.symbols() {
        if symbol.kind() == SymbolKind::Text && symbol.scope() == SymbolScope::Dynamic {
            let symbol = symbol.name()?;
            let (meta, stem) = (format!("{META}.{symbol}"), without_mix_mark(symbol));
            let syncs = has(&meta, (CROSS_CORE_SYNC, 1));
            // A kernel for cube or vector cores alone is mixed by its flag, not by its name.
            let one_kind = [2, 3, 6, 7].into_iter().any(|kind| has(&meta, (KERNEL_TYPE, kind)));
            let is_mixed = if one_kind { syncs } else { stem.is_some() };
            let takes_sync_address = (is_mixed || syncs) && !loader_patches;
            let name = stem.unwrap_or_else(|| symbol.to_owned());
            functions.entry(name).or_insert(Traits { is_mixed, takes_sync_address });
        }
    }
    Ok(functions)
}

/// A kernel object that names the built-in twins.
pub fn kernel_object() -> Vec<u8> {
    kernel_object_naming(&[twins::BASIC_SYMBOLS, twins::PROBE_SYMBOLS].concat())
}

/// A kernel object that names only the twins that show what a launch delivered.
pub fn probe_object() -> Vec<u8> {
    kernel_object_naming(twins::PROBE_SYMBOLS)
}

/// A kernel object in the real format with these functions, and no code in them.
pub fn kernel_object_naming(names: &[&str]) -> Vec<u8> {
    const CODE_BYTES: usize = 64;
    const GLOBAL_FUNCTION: usize = 0x12;
    const AI_CORE: usize = 1;
    const MIXED_LED_BY_CUBE: usize = 4;

    let mut strings = vec![0];
    let mut symbols = vec![0; SYMBOL_BYTES];
    for (index, name) in names.iter().enumerate() {
        let name = intern(&mut strings, name);
        symbols.extend(pack(&[(name, 4), (GLOBAL_FUNCTION, 1), (0, 1), (TEXT_INDEX, 2)]));
        symbols.extend(pack(&[(index * CODE_BYTES, 8), (CODE_BYTES, 8)]));
    }
    let code = vec![0; names.len() * CODE_BYTES];
    let record = |kind, value| pack(&[(kind, 2), (4, 2), (value, 4)]);
    let plain = record(KERNEL_TYPE, AI_CORE);
    let one_to_two = record(CORE_RATIO, 1 | (2 << 16));
    let mixed =
        [record(KERNEL_TYPE, MIXED_LED_BY_CUBE), record(CROSS_CORE_SYNC, 1), one_to_two].concat();

    let mut writer = Writer::new();
    writer.section(".text", Kind::Code, &code);
    writer.section(".strtab", Kind::Strings, &strings);
    writer.section(".symtab", Kind::Symbols, &symbols);
    for name in names {
        let meta = if without_mix_mark(name).is_some() { &mixed } else { &plain };
        writer.section(&format!("{META}.{name}"), Kind::Note, meta);
    }
    writer.finish()
}

const HEADER_BYTES: usize = 64;
const SECTION_HEADER_BYTES: usize = 64;
const SYMBOL_BYTES: usize = 24;
const TEXT_INDEX: usize = 1;
const STRTAB_INDEX: usize = 2;

/// Lays out (value, width in bytes) pairs, little-endian.
fn pack(fields: &[(usize, usize)]) -> Vec<u8> {
    let bytes = |&(value, width): &(usize, usize)| value.to_le_bytes().into_iter().take(width);
    fields.iter().flat_map(bytes).collect()
}

fn intern(table: &mut Vec<u8>, text: &str) -> usize {
    let offset = table.len();
    table.extend(text.bytes().chain([0]));
    offset
}

/// Section types, by their ELF numbers.
#[derive(Clone, Copy)]
enum Kind {
    Code = 1,
    Symbols = 2,
    Strings = 3,
    Note = 7,
}

struct Writer {
    file: Vec<u8>,
    headers: Vec<u8>,
    names: Vec<u8>,
}

impl Writer {
    fn new() -> Self {
        Self { file: vec![0; HEADER_BYTES], headers: vec![0; SECTION_HEADER_BYTES], names: vec![0] }
    }

    fn section(&mut self, name: &str, kind: Kind, data: &[u8]) {
        let name = intern(&mut self.names, name);
        self.append(name, kind, data);
    }

    fn append(&mut self, name: usize, kind: Kind, data: &[u8]) {
        const ALLOCATED_AND_EXECUTABLE: usize = 6;
        let (flags, link, first_global, entry_bytes) = match kind {
            Kind::Code => (ALLOCATED_AND_EXECUTABLE, 0, 0, 0),
            Kind::Symbols => (0, STRTAB_INDEX, 1, SYMBOL_BYTES),
            Kind::Strings | Kind::Note => (0, 0, 0, 0),
        };
        self.headers.extend(pack(&[
            (name, 4),
            (kind as usize, 4),
            (flags, 8),
            (0, 8), // address
            (self.file.len(), 8),
            (data.len(), 8),
            (link, 4),
            (first_global, 4),
            (8, 8), // alignment
            (entry_bytes, 8),
        ]));
        self.file.extend(data);
        self.file.resize(self.file.len().next_multiple_of(8), 0);
    }

    fn finish(mut self) -> Vec<u8> {
        let name = intern(&mut self.names, ".shstrtab");
        let names = std::mem::take(&mut self.names);
        self.append(name, Kind::Strings, &names);
        let sections = self.headers.len() / SECTION_HEADER_BYTES;
        let mut header = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
        header.extend(pack(&[
            (2, 2),      // an executable
            (0x1029, 2), // for Ascend
            (1, 4),      // version
            (0, 8),      // entry
            (0, 8),      // no program headers
            (self.file.len(), 8),
            (0x94_0000, 4), // the flags of a 910B object
            (HEADER_BYTES, 2),
            (0, 4), // size and count of program headers
            (SECTION_HEADER_BYTES, 2),
            (sections, 2),
            (sections - 1, 2), // the section names
        ]));
        self.file[..HEADER_BYTES].copy_from_slice(&header);
        [self.file, self.headers].concat()
    }
}
