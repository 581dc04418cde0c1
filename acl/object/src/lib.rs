//! Checks a compiled kernel object before CANN sees it. The vendor's loader runs inside the
//! daemon, and accepts a wrong machine or a missing ELF header.

pub mod description;
mod files;

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

pub use files::{MAX_SIDECAR_BYTES, read_files, read_within};
use npud_acl::Magic;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, SectionHeader, SectionTable, Sym};
use sha2::{Digest, Sha256};

pub const MAX_OBJECT_BYTES: usize = 256 << 20;
pub const MAX_SECTIONS: usize = 16_384;
pub const MAX_FUNCTIONS: usize = 4096;
pub const MAX_SYMBOL_BYTES: usize = 512;

const ASCEND_MACHINE: u16 = 0x1029;
/// These suffixes mark the cube half and the vector half of one function.
const MIX_MARKS: [&str; 2] = ["_mix_aic", "_mix_aiv"];
/// The `e_flags` seen on A2 and A3 objects that have no cube code.
const VECTOR_FLAGS: u32 = 0x93_0000;
const META_PREFIX: &[u8] = b".ascend.meta.";
const KERNEL_TYPE_RECORD: u16 = 1;
const CROSS_CORE_SYNC_RECORD: u16 = 2;
const ENTRY_RECORD: u16 = 14;
/// The object's own meta section. With this record and value in it, the loader writes the sync
/// address into the object, and no function takes it as an argument.
const OBJECT_META: &[u8] = b".ascend.meta";
const SYNC_ADDRESS_AT_LOAD: (u16, u32) = (4, 2);

type Sections<'a> = SectionTable<'a, FileHeader64<LE>>;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the kernel object is empty")]
    Empty,
    #[error("not an Ascend kernel object: {0}")]
    BadObject(String),
    #[error("the sidecar {0}")]
    BadSidecar(String),
    #[error("{value} is over the limit of {most} {what}")]
    OverLimit { value: usize, most: usize, what: &'static str },
}

/// A function, as its object describes it.
pub struct Symbol {
    /// The name by which CANN looks the function up.
    pub name: Arc<str>,
    pub entry: u64,
    /// The function mixes cube and vector code or synchronizes cores, and the loader does not
    /// write the sync address into the object.
    pub takes_sync_address: bool,
}

pub struct KernelObject {
    pub magic: Magic,
    pub symbols: Vec<Symbol>,
}

#[derive(Default, serde::Deserialize)]
struct Sidecar {
    magic: Option<String>,
    sha256: Option<String>,
}

fn bad_object(problem: impl Display) -> Error {
    Error::BadObject(problem.to_string())
}

fn check_limit(most: usize, what: &'static str, value: usize) -> Result<()> {
    if value <= most { Ok(()) } else { Err(Error::OverLimit { value, most, what }) }
}

fn check_name_length(length: usize) -> Result<()> {
    check_limit(MAX_SYMBOL_BYTES, "bytes in a function's name", length)
}

/// Quotes untrusted text for a message, with escapes, and cuts it short.
pub fn quoted(text: &str) -> String {
    let start: String = text.chars().take(120).collect();
    format!("{start:?}{}", if start.len() < text.len() { "..." } else { "" })
}

impl KernelObject {
    pub fn check(object: &[u8], sidecar: &str) -> Result<Self> {
        if object.is_empty() {
            return Err(Error::Empty);
        }
        let header =
            FileHeader64::<LE>::parse(object).ok().filter(|header| header.is_little_endian());
        let header =
            header.ok_or_else(|| bad_object("it has no 64-bit little-endian ELF header"))?;
        let machine = header.e_machine(LE).0;
        if machine != ASCEND_MACHINE {
            return Err(bad_object(format_args!(
                "its ELF machine is {machine:#x}, not {ASCEND_MACHINE:#x}"
            )));
        }
        let sections = header.sections(LE, object).map_err(bad_object)?;
        check_limit(MAX_SECTIONS, "sections in a kernel object", sections.len())?;
        let (mut metadata, mut is_synced_at_load) = (HashMap::new(), false);
        for section in sections.iter() {
            let (name, data) = (
                sections.section_name(LE, section).map_err(bad_object)?,
                section.data(LE, object).map_err(bad_object)?,
            );
            check_name_length(name.len().saturating_sub(META_PREFIX.len()))?;
            metadata.extend(name.strip_prefix(META_PREFIX).map(|symbol| (symbol, Meta(data))));
            is_synced_at_load |= name == OBJECT_META && Meta(data).has(SYNC_ADDRESS_AT_LOAD);
        }
        let names = function_symbols(&sections, object)?;
        let meta_of = |symbol: &str| metadata.get(symbol.as_bytes()).copied().unwrap_or_default();
        let sidecar = Sidecar::parse(sidecar)?;
        sidecar.check_hash(object)?;

        let (mut seen, mut symbols, mut any_mixed) = (HashMap::new(), Vec::new(), false);
        for &symbol in &names {
            // CANN removes the mark from any position in the name.
            let around_mark = MIX_MARKS.iter().find_map(|mark| symbol.rsplit_once(mark));
            let name: Arc<str> =
                around_mark.map_or(symbol.into(), |(head, tail)| [head, tail].concat().into());
            if name.is_empty() {
                return Err(bad_object(format_args!(
                    "{symbol} is half of a function with no name"
                )));
            }
            let meta = meta_of(symbol);
            any_mixed |= around_mark.is_some() || matches!(meta.kernel_type(), Some(4 | 5));
            // Code for the cube or the vector cores alone is not mixed, whatever its name.
            let is_mixed =
                around_mark.is_some() && !matches!(meta.kernel_type(), Some(2 | 3 | 6 | 7));
            // The two halves of a function differ only in the mark.
            if let Some((other, its_parts)) = seen.insert(name.clone(), (symbol, around_mark)) {
                if its_parts != around_mark {
                    return Err(bad_object(format_args!(
                        "{} and {} would both be the function {}",
                        quoted(other),
                        quoted(symbol),
                        quoted(&name)
                    )));
                }
            } else {
                let tiling_key = || name.rsplit_once('_')?.1.parse().ok();
                symbols.push(Symbol {
                    entry: meta.entry().or_else(tiling_key).unwrap_or(0),
                    name,
                    takes_sync_address: !is_synced_at_load
                        && (is_mixed || meta.synchronizes_cores()),
                });
            }
        }
        let magic = sidecar.magic()?.unwrap_or_else(|| match meta_of(names[0]).kernel_type() {
            _ if any_mixed => Magic::AiCore,
            Some(2) => Magic::Cube,
            Some(3) => Magic::Vector,
            None if header.e_flags(LE).0 == VECTOR_FLAGS => Magic::Vector,
            _ => Magic::AiCore,
        });
        Ok(Self { magic, symbols })
    }

    pub fn stated_magic(sidecar: &str) -> Result<Option<Magic>> {
        Sidecar::parse(sidecar)?.magic()
    }
}

/// Returns at least one name.
fn function_symbols<'a>(sections: &Sections<'a>, object: &'a [u8]) -> Result<Vec<&'a str>> {
    let table = sections.symbols(LE, object, elf::SHT_SYMTAB).map_err(bad_object)?;
    let mut names = Vec::new();
    for symbol in table.iter() {
        let name = table.symbol_name(LE, symbol).map_err(bad_object)?;
        // Check all symbols. Otherwise each of them could cause a scan of the same huge name.
        check_name_length(name.len())?;
        let is_kernel = symbol.st_type() == elf::STT_FUNC
            && symbol.st_bind() == elf::STB_GLOBAL
            && symbol.st_visibility() != elf::STV_HIDDEN
            && !symbol.is_undefined(LE)
            && !name.is_empty();
        if is_kernel {
            names.push(
                str::from_utf8(name).map_err(|_| bad_object("a function's name is not UTF-8"))?,
            );
            check_limit(MAX_FUNCTIONS, "functions in one module", names.len())?;
        }
    }
    if names.is_empty() { Err(bad_object("it has no global function")) } else { Ok(names) }
}

fn bad_sidecar(problem: impl Display) -> Error {
    Error::BadSidecar(problem.to_string())
}

impl Sidecar {
    fn parse(text: &str) -> Result<Self> {
        match text.trim_start_matches('\u{feff}').trim() {
            "" => Ok(Self::default()),
            // serde would accept a JSON array as the fields in their order.
            text if !text.starts_with('{') => Err(bad_sidecar("is not a kernel's JSON object")),
            text => serde_json::from_str(text).map_err(|error| {
                bad_sidecar(format_args!("is not a kernel's JSON: {}", quoted(&error.to_string())))
            }),
        }
    }

    fn check_hash(&self, object: &[u8]) -> Result<()> {
        let Some(stated) =
            self.sha256.as_deref().map(str::trim).filter(|stated| !stated.is_empty())
        else {
            return Ok(());
        };
        let actual = format!("{:x}", Sha256::digest(object));
        if stated.eq_ignore_ascii_case(&actual) {
            return Ok(());
        }
        Err(bad_sidecar(format_args!(
            "is another object's: its sha256 is {}, but this one's is {actual}",
            quoted(stated)
        )))
    }

    fn magic(&self) -> Result<Option<Magic>> {
        match self.magic.as_deref() {
            None => Ok(None),
            Some("RT_DEV_BINARY_MAGIC_ELF") => Ok(Some(Magic::AiCore)),
            Some("RT_DEV_BINARY_MAGIC_ELF_AICUBE") => Ok(Some(Magic::Cube)),
            Some(
                "RT_DEV_BINARY_MAGIC_ELF_AIVEC"
                | "FFTS_BINARY_MAGIC_ELF_MIX_AIC"
                | "FFTS_BINARY_MAGIC_ELF_MIX_AIV",
            ) => Ok(Some(Magic::Vector)),
            Some(other) => Err(bad_sidecar(format_args!(
                "has the magic {}, which names no AI Core object",
                quoted(other)
            ))),
        }
    }
}

/// A function's meta section: records of a u16 type, a u16 length and a value.
#[derive(Clone, Copy, Default)]
struct Meta<'a>(&'a [u8]);

impl Meta<'_> {
    fn records(&self) -> impl Iterator<Item = (u16, &[u8])> {
        let mut records = self.0;
        let next = move || {
            let (&[type_low, type_high, length_low, length_high], rest) =
                records.split_first_chunk()?;
            let (value, rest) =
                rest.split_at_checked(u16::from_le_bytes([length_low, length_high]).into())?;
            records = rest;
            Some((u16::from_le_bytes([type_low, type_high]), value))
        };
        // Real sections have a few records. The bound prevents a long scan for each function.
        std::iter::from_fn(next).take(256)
    }

    fn record(&self, wanted: u16) -> Option<&[u8]> {
        self.records().find(|&(kind, _)| kind == wanted).map(|(_, value)| value)
    }

    fn has(&self, (wanted, word): (u16, u32)) -> bool {
        self.records().any(|(kind, value)| kind == wanted && value.starts_with(&word.to_le_bytes()))
    }

    fn kernel_type(&self) -> Option<u8> {
        self.record(KERNEL_TYPE_RECORD)?.first().copied()
    }

    fn synchronizes_cores(&self) -> bool {
        self.record(CROSS_CORE_SYNC_RECORD).is_some_and(|value| value.first() == Some(&1))
    }

    /// In its record, the entry follows a flag and padding.
    fn entry(&self) -> Option<u64> {
        self.record(ENTRY_RECORD)?.get(4..)?.first_chunk().copied().map(u64::from_le_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_halves_of_a_mixed_kernel_are_one_function() {
        let object =
            npud_sim::kernel_object_naming(&["conv_70_mix_aic", "conv_70_mix_aiv", "pool"]);
        let checked = KernelObject::check(&object, "").unwrap();
        let symbols: Vec<_> =
            checked.symbols.iter().map(|it| (&*it.name, it.entry, it.takes_sync_address)).collect();
        assert_eq!(symbols, [("conv_70", 70, true), ("pool", 0, false)]);
        assert_eq!(checked.magic, Magic::AiCore);
    }

    #[test]
    fn a_sidecar_saved_on_windows_reads_the_same() {
        let object = npud_sim::kernel_object();
        let hash = format!("{:X}", Sha256::digest(&object));
        let sidecar = format!(
            "\u{feff}{{\r\n\"magic\": \"RT_DEV_BINARY_MAGIC_ELF_AICUBE\",\r\n\"sha256\": \"{hash}\"}}\r\n"
        );
        assert_eq!(KernelObject::check(&object, &sidecar).unwrap().magic, Magic::Cube);
    }

    #[test]
    fn half_of_a_function_with_no_name_is_refused() {
        let checked = KernelObject::check(&npud_sim::kernel_object_naming(&["_mix_aic"]), "");
        assert!(matches!(checked, Err(Error::BadObject(_))));
    }

    #[test]
    fn two_functions_that_would_share_a_name_are_refused() {
        for names in
            [["a_mix_aic_1", "a_1"], ["a_1", "a_1_mix_aiv"], ["a_mix_aic_1", "a_1_mix_aiv"]]
        {
            let checked = KernelObject::check(&npud_sim::kernel_object_naming(&names), "");
            assert!(checked.err().unwrap().to_string().contains("would both be"), "{names:?}");
        }
    }

    #[test]
    fn a_sidecar_that_is_a_list_is_refused() {
        let checked = KernelObject::check(&npud_sim::kernel_object(), "[null, null]");
        assert!(matches!(checked, Err(Error::BadSidecar(_))));
    }

    #[test]
    fn every_truncation_is_refused() {
        let object = npud_sim::kernel_object();
        assert!(
            (0..object.len()).all(|length| KernelObject::check(&object[..length], "").is_err())
        );
    }
}
