//! The differences between products and between CANN versions.

use std::ffi::CStr;

/// The simulated product.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Soc {
    #[default]
    Ascend910B,
    Ascend910_93,
    Ascend950,
    Ascend310P,
}

/// The simulated CANN release.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cann {
    V8_1,
    V8_5,
    #[default]
    V9_1,
}

/// The server field of an SDID outside a super pod.
pub(crate) const NO_SERVER: u32 = 0x3FF;
pub(crate) const NO_POD: u32 = u32::MAX;

impl Soc {
    pub(crate) const ALL: [Self; 4] =
        [Self::Ascend910B, Self::Ascend910_93, Self::Ascend950, Self::Ascend310P];

    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Ascend910B => "910B",
            Self::Ascend910_93 => "910_93",
            Self::Ascend950 => "950",
            Self::Ascend310P => "310P",
        }
    }

    pub(crate) fn name(self) -> &'static CStr {
        match self {
            Self::Ascend910B => c"Ascend910B1",
            Self::Ascend910_93 => c"Ascend910_9391",
            Self::Ascend950 => c"Ascend950PR_9599",
            Self::Ascend310P => c"Ascend310P3",
        }
    }

    /// Whether the driver's memory manager is v3 rather than v2.
    pub(crate) fn has_v3_memory(self) -> bool {
        self == Self::Ascend950
    }

    /// Whether mixed kernels synchronise their cores through an FFTS address.
    pub(crate) fn has_ffts(self) -> bool {
        matches!(self, Self::Ascend910B | Self::Ascend910_93)
    }

    pub(crate) fn streams_per_chip(self) -> u64 {
        if self == Self::Ascend310P { 1024 } else { 1984 }
    }

    pub(crate) fn events_per_chip(self) -> usize {
        if self == Self::Ascend310P { 1023 } else { 65_536 }
    }

    /// The tasks that a stream holds before a submit blocks.
    pub(crate) fn queue_depth(self) -> usize {
        const HELD_BACK: usize = 35;
        match self {
            Self::Ascend950 => 2049 - HELD_BACK,
            _ => 2048 - HELD_BACK,
        }
    }

    pub(crate) fn cube_cores(self) -> u32 {
        match self {
            Self::Ascend950 => 36,
            Self::Ascend310P => 8,
            _ => 24,
        }
    }

    pub(crate) fn vector_cores(self) -> u32 {
        if self == Self::Ascend310P { 7 } else { 2 * self.cube_cores() }
    }

    pub(crate) fn ai_cpus(self) -> u32 {
        if self == Self::Ascend310P { 7 } else { 6 }
    }

    pub(crate) fn l2_bytes(self) -> u32 {
        match self {
            Self::Ascend950 => 128 << 20,
            Self::Ascend310P => 16 << 20,
            _ => 192 << 20,
        }
    }

    /// The number of the AI Core's architecture.
    pub(crate) fn architecture(self) -> u32 {
        match self {
            Self::Ascend950 => 3510,
            Self::Ascend310P => 2002,
            _ => 2201,
        }
    }

    /// The product to which a name such as `Ascend910B3` belongs.
    pub(crate) fn of_name(name: &str) -> Option<Self> {
        let model = name.strip_prefix("Ascend")?;
        Self::ALL.into_iter().find(|soc| model.starts_with(soc.label()))
    }

    pub(crate) fn notifies_per_chip(self) -> usize {
        match self {
            Self::Ascend950 => 65_535,
            Self::Ascend310P => 1024,
            _ => 8192,
        }
    }

    /// Whether two chips of one host have a path between them.
    pub(crate) fn connects(self, chip: u32, peer: u32) -> bool {
        self != Self::Ascend910B || chip / 8 == peer / 8
    }

    /// The server id that is reported outside a super pod.
    pub(crate) fn no_server_id(self) -> u32 {
        match self {
            Self::Ascend950 => 0xFFFF,
            _ => NO_SERVER,
        }
    }

    pub(crate) fn sdid(self, server: u32, chip: u32) -> u32 {
        let dies = if self == Self::Ascend910_93 { 2 } else { 1 };
        (server << 22) | ((chip / dies) << 18) | ((chip % dies) << 16) | chip
    }
}

impl Cann {
    pub(crate) const ALL: [Self; 3] = [Self::V8_1, Self::V8_5, Self::V9_1];

    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::V8_1 => "8.1",
            Self::V8_5 => "8.5",
            Self::V9_1 => "9.1",
        }
    }

    /// The major, minor and release parts of the toolkit's version.
    pub(crate) fn version(self) -> [&'static str; 3] {
        match self {
            Self::V8_1 => ["8", "1", "RC1"],
            Self::V8_5 => ["8", "5", "0"],
            Self::V9_1 => ["9", "1", "0"],
        }
    }

    /// The same for a driver of the release's time.
    pub(crate) fn driver_version(self) -> [&'static str; 3] {
        if self == Self::V8_1 { ["25", "0", "RC1"] } else { ["25", "5", "0"] }
    }
}

pub(crate) fn server_of(sdid: u32) -> u32 {
    sdid >> 22
}
