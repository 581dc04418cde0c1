//! Checks a compiled kernel object before CANN sees it. The vendor's loader runs inside the
//! daemon, and accepts a wrong machine or a missing ELF header.

use std::collections::HashSet;
use std::ffi::CString;
use std::fmt::Display;

use npud_acl::Magic;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, SectionHeader, SectionTable, Sym};

use super::fields::quoted;
use crate::error::{Code, Error, Result};
use crate::limits;

const ASCEND_MACHINE: u16 = 0x1029;
/// The cube and vector halves of one function.
const MIX_ENDINGS: [&str; 2] = ["_mix_aic", "_mix_aiv"];
/// The `e_flags` seen on A2 and A3 objects that have no cube code.
const VECTOR_FLAGS: u32 = 0x93_0000;
const KERNEL_TYPE_RECORD: u16 = 1;

type Sections<'a> = SectionTable<'a, FileHeader64<LE>>;

pub struct KernelObject {
    pub magic: Magic,
    /// As CANN looks them up.
    pub names: Vec<CString>,
}

fn bad_object(problem: impl Display) -> Error {
    Code::InvalidArgument
        .because("BAD_KERNEL_OBJECT", format!("not an Ascend kernel object: {problem}"))
}

impl KernelObject {
    pub fn check(object: &[u8], sidecar: &str) -> Result<Self> {
        if object.is_empty() {
            return Err(Error::missing("binary"));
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
        for section in sections.iter() {
            sections.section_name(LE, section).map_err(bad_object)?;
            section.data(LE, object).map_err(bad_object)?;
        }
        let symbols = function_symbols(&sections, object)?;
        let magic = match magic_of_sidecar(sidecar)? {
            Some(magic) => magic,
            None => guess_magic(header.e_flags(LE).0, &symbols, &sections, object),
        };
        let mut seen = HashSet::new();
        let names = symbols
            .iter()
            .map(|symbol| {
                MIX_ENDINGS.iter().find_map(|ending| symbol.strip_suffix(ending)).unwrap_or(symbol)
            })
            .filter(|name| seen.insert(*name))
            .map(|name| CString::new(name).map_err(bad_object))
            .collect::<Result<_>>()?;
        Ok(Self { magic, names })
    }
}

fn function_symbols<'a>(sections: &Sections<'a>, object: &'a [u8]) -> Result<Vec<&'a str>> {
    let table = sections.symbols(LE, object, elf::SHT_SYMTAB).map_err(bad_object)?;
    let mut names = Vec::new();
    for symbol in table.iter() {
        let name = table.symbol_name(LE, symbol).map_err(bad_object)?;
        // Checked for all symbols, which could otherwise each make a scan of one huge name.
        limits::SYMBOL_BYTES.check(name.len())?;
        let is_kernel = symbol.st_type() == elf::STT_FUNC
            && symbol.st_bind() == elf::STB_GLOBAL
            && symbol.st_visibility() != elf::STV_HIDDEN
            && !symbol.is_undefined(LE)
            && !name.is_empty();
        if is_kernel {
            names.push(
                str::from_utf8(name).map_err(|_| bad_object("a function's name is not UTF-8"))?,
            );
            limits::MODULE_FUNCTIONS.check(names.len())?;
        }
    }
    if names.is_empty() { Err(bad_object("it has no global function")) } else { Ok(names) }
}

fn magic_of_sidecar(sidecar: &str) -> Result<Option<Magic>> {
    #[derive(serde::Deserialize)]
    struct Sidecar {
        magic: Option<String>,
    }
    let sidecar = sidecar.trim_start_matches('\u{feff}').trim();
    if sidecar.is_empty() {
        return Ok(None);
    }
    let bad_sidecar = |problem: String| {
        Code::InvalidArgument.because("BAD_SIDECAR", format!("`sidecar_json` {problem}"))
    };
    let Sidecar { magic } = serde_json::from_str(sidecar).map_err(|error| {
        bad_sidecar(format!("is not a kernel's JSON: {}", quoted(&error.to_string())))
    })?;
    match magic.as_deref() {
        None => Ok(None),
        Some("RT_DEV_BINARY_MAGIC_ELF") => Ok(Some(Magic::AiCore)),
        Some("RT_DEV_BINARY_MAGIC_ELF_AICUBE") => Ok(Some(Magic::Cube)),
        Some(
            "RT_DEV_BINARY_MAGIC_ELF_AIVEC"
            | "FFTS_BINARY_MAGIC_ELF_MIX_AIC"
            | "FFTS_BINARY_MAGIC_ELF_MIX_AIV",
        ) => Ok(Some(Magic::Vector)),
        Some(other) => Err(bad_sidecar(format!(
            "has the magic {}, which names no AI Core object",
            quoted(other)
        ))),
    }
}

fn guess_magic(flags: u32, symbols: &[&str], sections: &Sections<'_>, object: &[u8]) -> Magic {
    if symbols.iter().any(|symbol| MIX_ENDINGS.iter().any(|ending| symbol.ends_with(ending))) {
        return Magic::AiCore;
    }
    let meta = symbols
        .first()
        .and_then(|first| sections.section_by_name(LE, format!(".ascend.meta.{first}").as_bytes()));
    match meta.and_then(|(_, section)| kernel_type(section.data(LE, object).ok()?)) {
        Some(2) => Magic::Cube,
        Some(3) => Magic::Vector,
        None if flags == VECTOR_FLAGS => Magic::Vector,
        _ => Magic::AiCore,
    }
}

/// A meta section holds records of a u16 type, a u16 length and a value.
fn kernel_type(mut records: &[u8]) -> Option<u8> {
    loop {
        let (&[type_low, type_high, length_low, length_high], rest) =
            records.split_first_chunk()?;
        let (value, rest) =
            rest.split_at_checked(u16::from_le_bytes([length_low, length_high]).into())?;
        if u16::from_le_bytes([type_low, type_high]) == KERNEL_TYPE_RECORD {
            return value.first().copied();
        }
        records = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_halves_of_a_mixed_kernel_are_one_function() {
        let object =
            npud_sim::kernel_object_naming(&["conv_0_mix_aic", "conv_0_mix_aiv", "pool_1"]);
        let checked = KernelObject::check(&object, "").unwrap();
        assert_eq!(checked.names, [c"conv_0", c"pool_1"].map(CString::from));
        assert_eq!(checked.magic, Magic::AiCore);
    }

    #[test]
    fn a_sidecar_saved_on_windows_reads_the_same() {
        let sidecar = "\u{feff}{\r\n  \"magic\": \"RT_DEV_BINARY_MAGIC_ELF_AICUBE\"\r\n}\r\n";
        assert_eq!(
            KernelObject::check(&npud_sim::kernel_object(), sidecar).unwrap().magic,
            Magic::Cube
        );
    }

    #[test]
    fn every_truncation_is_refused() {
        let object = npud_sim::kernel_object();
        assert!(
            (0..object.len()).all(|length| KernelObject::check(&object[..length], "").is_err())
        );
    }
}
