//! IPC names, in the two drivers' forms.

use crate::Soc;

/// The buffer that a name needs, its terminator included.
pub(crate) const NAME_BUFFER: usize = 65;
const V2_LEN: usize = 64;
const V3_LEN: usize = 50;
/// Set in every byte of a v3 name, which makes it invalid UTF-8.
const V3_MARK: u8 = 0x80;

/// The fields that a name encodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Name {
    pub tgid: u32,
    /// Unique on the exporter's host.
    pub serial: u64,
    pub chip: u32,
    pub sdid: u32,
}

impl Name {
    pub fn to_hex(self) -> String {
        let Self { tgid, serial, chip, sdid } = self;
        format!("{tgid:08x}{serial:016x}{chip:02x}00{sdid:08x}")
    }

    pub fn from_hex(text: &str) -> Option<Self> {
        let field = |range| u32::from_str_radix(text.get(range)?, 16).ok();
        Some(Self {
            tgid: field(0..8)?,
            serial: u64::from_str_radix(text.get(8..24)?, 16).ok()?,
            chip: field(24..26).filter(|&chip| chip < crate::MAX_DEVICES)?,
            sdid: field(28..36)?,
        })
    }

    pub fn encode(self, soc: Soc) -> Vec<u8> {
        let (len, mark) = if soc.has_v3_memory() { (V3_LEN, V3_MARK) } else { (V2_LEN, 0) };
        let padded = format!("{:0<len$}", self.to_hex());
        padded.bytes().map(|byte| byte | mark).collect()
    }

    pub fn decode(bytes: &[u8], soc: Soc) -> Option<Self> {
        let text: String = bytes.iter().map(|b| char::from(b & !V3_MARK)).collect();
        Self::from_hex(&text).filter(|name| name.encode(soc) == bytes)
    }
}
