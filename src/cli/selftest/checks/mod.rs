//! The checks, in the order in which they run. `docs/selftest.md` says what rests on each.

mod chips;
mod daemon;
mod faults;
mod kernels;
mod memory;
mod sharing;
mod streams;

use anyhow::Result;

use super::rig::Rig;

/// It always runs, and first.
pub const START: &str = "start";

/// The kernels that a user supplies.
pub const COPY: &str = "copy_bytes";
pub const MIXED_COPY: &str = "copy_mixed";
pub const HANG: &str = "hang";

#[derive(PartialEq, Eq)]
pub enum Need {
    /// It could disturb the chip's other users.
    Consent,
    Peer,
    Loss,
    Object,
    Sidecar,
    Function(&'static str),
}

pub struct Check {
    pub name: &'static str,
    pub claim: &'static str,
    pub needs: &'static [Need],
    /// The vendor's sources disagree on it. The daemon works either way, so a no is `unsupported`.
    pub is_disputed: bool,
    /// Gives what it saw that is worth telling.
    pub run: fn(&Rig) -> Result<String>,
}

const fn check(name: &'static str, claim: &'static str, run: fn(&Rig) -> Result<String>) -> Check {
    Check { name, claim, needs: &[], is_disputed: false, run }
}

impl Check {
    const fn needing(self, needs: &'static [Need]) -> Self {
        Self { needs, ..self }
    }

    const fn disputed(self) -> Self {
        Self { is_disputed: true, ..self }
    }
}

/// Those that may leave the chip unusable come last.
pub fn all() -> impl Iterator<Item = &'static Check> {
    [
        chips::CHECKS,
        memory::CHECKS,
        streams::CHECKS,
        sharing::CHECKS,
        kernels::CHECKS,
        daemon::CHECKS,
        faults::CHECKS,
    ]
    .into_iter()
    .flatten()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_each_check_in_order() {
        let manual = include_str!("../../../../docs/selftest.md");
        let listed = manual.lines().filter_map(|line| line.strip_prefix("| `")?.split_once("` | "));
        let listed = listed.filter(|(name, _)| !name.starts_with('-') && !name.contains('('));
        let listed: Vec<_> = listed.collect();
        assert_eq!(listed.len(), super::all().count());
        for ((name, row), check) in listed.into_iter().zip(super::all()) {
            assert_eq!(name, check.name);
            assert!(row.replace('`', "").starts_with(check.claim), "{name}");
        }
    }
}
