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
    pub(crate) const ALL: [Self; 2] = [Self::V8_1, Self::V9_1];

    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::V8_1 => "8.1",
            Self::V9_1 => "9.1",
        }
    }
}

pub(crate) fn server_of(sdid: u32) -> u32 {
    sdid >> 22
}
