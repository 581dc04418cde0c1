//! Reads and writes Ascend kernel objects.

use std::collections::BTreeSet;

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, SymbolKind, SymbolScope};

use super::twins;

/// The functions that an object offers. Like the real loader, this checks neither the first four
/// bytes nor the machine.
pub(super) fn function_names(object: &[u8]) -> object::Result<BTreeSet<String>> {
    let patched = [b"\x7fELF", object.get(4..).unwrap_or_default()].concat();
    let file = ElfFile64::<LittleEndian>::parse(&*patched)?;
    for section in file.sections() {
        section.data()?;
    }
    let mut names = BTreeSet::new();
    for symbol in file.symbols() {
        if symbol.kind() == SymbolKind::Text && symbol.scope() == SymbolScope::Dynamic {
            let name = symbol.name()?;
            let mixed = name.strip_suffix("_mix_aic").or(name.strip_suffix("_mix_aiv"));
            names.insert(mixed.unwrap_or(name).to_owned());
        }
    }
    Ok(names)
}

/// A kernel object that names the built-in twins.
pub fn kernel_object() -> Vec<u8> {
    kernel_object_naming(&twins::BUILT_IN.map(|(name, _)| name))
}

/// A kernel object in the real format with these functions, and no code in them.
pub fn kernel_object_naming(names: &[&str]) -> Vec<u8> {
    const CODE_BYTES: usize = 64;
    const GLOBAL_FUNCTION: usize = 0x12;
    const KERNEL_TYPE: usize = 1;
    const AI_CORE: usize = 1;

    let mut strings = vec![0];
    let mut symbols = vec![0; SYMBOL_BYTES];
    for (index, name) in names.iter().enumerate() {
        let name = intern(&mut strings, name);
        symbols.extend(pack(&[(name, 4), (GLOBAL_FUNCTION, 1), (0, 1), (TEXT_INDEX, 2)]));
        symbols.extend(pack(&[(index * CODE_BYTES, 8), (CODE_BYTES, 8)]));
    }
    let code = vec![0; names.len() * CODE_BYTES];
    let meta = pack(&[(KERNEL_TYPE, 2), (4, 2), (AI_CORE, 4)]);

    let mut writer = Writer::new();
    writer.section(".text", Kind::Code, &code);
    writer.section(".strtab", Kind::Strings, &strings);
    writer.section(".symtab", Kind::Symbols, &symbols);
    for name in names {
        writer.section(&format!(".ascend.meta.{name}"), Kind::Note, &meta);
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
