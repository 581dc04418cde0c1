//! IPC names, in the two drivers' forms.

use std::ops::Range;

use crate::Soc;
use crate::config::Machine;

/// The buffer that a name needs, its terminator included.
pub(crate) const NAME_BUFFER: usize = 65;
const V2_LEN: usize = 64;
const V3_LEN: usize = 50;
/// A v3 name has 40 bytes of numbers, which end with its key. A bitmap then marks their zero bytes.
const V3_KEY: Range<usize> = 32..40;
/// Set in every byte of that bitmap, which makes the name invalid UTF-8.
const V3_MARK: u8 = 0x80;
/// The simulator's key holds the exporter, the chip, and this many bits of the serial.
const SERIAL_BITS: u32 = 26;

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
        if !soc.has_v3_memory() {
            return format!("{:0<V2_LEN$}", self.to_hex()).into_bytes();
        }
        let key =
            (u64::from(self.tgid) << 32) | (u64::from(self.chip) << SERIAL_BITS) | self.serial;
        let mut name =
            [[0; V3_KEY.start].as_slice(), &key.to_le_bytes(), &[V3_MARK; V3_LEN - V3_KEY.end]]
                .concat();
        for at in (0..V3_KEY.end).filter(|&at| name[at] == 0).collect::<Vec<_>>() {
            name[at] = 1;
            name[V3_KEY.end + at / 7] |= 1 << (at % 7);
        }
        name
    }

    /// The v3 driver reads only the key, so such a name has many spellings.
    pub fn decode(bytes: &[u8], machine: &Machine) -> Option<Self> {
        if !machine.soc.has_v3_memory() {
            return Self::from_hex(str::from_utf8(bytes).ok()?)
                .filter(|it| it.encode(machine.soc) == bytes);
        }
        let bitmap = bytes.get(V3_KEY.end..V3_LEN)?;
        let is_zero = |at: usize| bitmap[at / 7] & (1 << (at % 7)) != 0;
        if (V3_KEY.end..7 * bitmap.len()).any(is_zero) {
            return None;
        }
        let key = V3_KEY
            .rev()
            .fold(0, |key, at| (key << 8) | if is_zero(at) { 0 } else { u64::from(bytes[at]) });
        let chip = u32::try_from((key & u64::from(u32::MAX)) >> SERIAL_BITS).ok()?;
        let (tgid, serial) = (u32::try_from(key >> 32).ok()?, key % (1 << SERIAL_BITS));
        (chip < crate::MAX_DEVICES).then(|| Self { tgid, serial, chip, sdid: machine.sdid(chip) })
    }
}
