//! Reads and writes Ascend kernel objects.

use std::collections::BTreeMap;

use object::read::elf::ElfFile64;
use object::write::{self, StandardSection, Symbol, SymbolSection};
use object::{
    Architecture, BinaryFormat, Endianness, FileFlags, LittleEndian, Object, ObjectSection,
    ObjectSymbol, SectionKind, SymbolFlags, SymbolKind, SymbolScope, elf,
};

use super::twins;

const META: &str = ".ascend.meta";
/// Types of record in a function's meta section.
const KERNEL_TYPE: u16 = 1;
const CROSS_CORE_SYNC: u16 = 2;
const CORE_RATIO: u16 = 3;
/// A record in the object's own meta section that makes the loader fill in the FFTS address.
const PATCHED_FFTS: (u16, u32) = (4, 2);

/// What the runtime derives from a function's name and metadata.
#[derive(Clone, Copy)]
pub(super) struct Traits {
    pub is_mixed: bool,
    /// On a chip with FFTS, the function's first argument is the sync address.
    pub takes_sync_address: bool,
}

/// The runtime removes the mark from any position in the name.
fn without_mix_mark(symbol: &str) -> Option<String> {
    let (head, tail) = symbol.rsplit_once("_mix_aic").or(symbol.rsplit_once("_mix_aiv"))?;
    Some([head, tail].concat())
}

/// The type and first word of each record in a meta section.
fn records(mut section: &[u8]) -> Vec<(u16, u32)> {
    let mut records = Vec::new();
    while let Some((&[a, b, c, d], rest)) = section.split_first_chunk()
        && let Some((value, rest)) = rest.split_at_checked(u16::from_le_bytes([c, d]).into())
    {
        if let Some(&word) = value.first_chunk() {
            records.push((u16::from_le_bytes([a, b]), u32::from_le_bytes(word)));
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
    const CODE: [u8; 64] = [0; 64];
    const AI_CORE: u32 = 1;
    const MIXED_LED_BY_CUBE: u32 = 4;
    const PLAIN: &[(u16, u32)] = &[(KERNEL_TYPE, AI_CORE)];
    const MIXED: &[(u16, u32)] =
        &[(KERNEL_TYPE, MIXED_LED_BY_CUBE), (CROSS_CORE_SYNC, 1), (CORE_RATIO, 1 | (2 << 16))];
    const EM_ASCEND: u16 = 0x1029;
    const FLAGS_OF_910B: elf::FileFlags = elf::FileFlags(0x94_0000);

    let mut file = write::Object::new(BinaryFormat::Elf, Architecture::Aarch64, Endianness::Little);
    file.flags =
        FileFlags::Elf { os_abi: elf::ELFOSABI_NONE, abi_version: 0, e_flags: FLAGS_OF_910B };
    let text = file.section_id(StandardSection::Text);
    // An ELF string ends at its first zero byte.
    for name in names.iter().filter_map(|name| name.split('\0').next()) {
        let symbol = Symbol {
            name: name.into(),
            value: file.append_section_data(text, &CODE, 8),
            size: CODE.len() as u64,
            kind: SymbolKind::Text,
            scope: SymbolScope::Dynamic,
            weak: false,
            section: SymbolSection::Section(text),
            flags: SymbolFlags::None,
        };
        file.add_symbol(symbol);
        let meta = file.add_section(Vec::new(), format!("{META}.{name}").into(), SectionKind::Note);
        for (kind, value) in if without_mix_mark(name).is_some() { MIXED } else { PLAIN } {
            let record = [&kind.to_le_bytes()[..], &4_u16.to_le_bytes(), &value.to_le_bytes()];
            file.append_section_data(meta, &record.concat(), 8);
        }
    }
    let mut bytes = file.write().expect("the writer supports these sections and symbols");
    // The writer knows neither executables nor Ascend, so patch `e_type` and `e_machine`.
    bytes[16..18].copy_from_slice(&elf::ET_EXEC.0.to_le_bytes());
    bytes[18..20].copy_from_slice(&EM_ASCEND.to_le_bytes());
    bytes
}
