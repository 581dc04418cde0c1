//! The checks, in the order in which they run. `docs/selftest.md` says what depends on each.

mod chips;
mod daemon;
mod faults;
#[allow(unsafe_code)]
mod host_memory;
mod keepers;
mod kernels;
mod memory;
mod sharing;
mod streams;

use anyhow::Result;

use crate::rig::Rig;

/// This check always runs, and runs first.
pub const START: &str = "start";

/// This check builds the kernels, unless the user supplies them.
pub const BUILD: &str = "kernel-build";

/// The kernels that the checks launch.
pub const COPY: &str = "copy_bytes";
pub const MIXED_COPY: &str = "copy_mixed";
pub const HANG: &str = "hang";

#[derive(PartialEq, Eq)]
pub enum Need {
    /// The check could disturb the chip's other users.
    Disruptive,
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
    /// The vendor's sources disagree on the claim. The daemon works either way, so a false claim is
    /// reported as `unsupported`.
    pub is_disputed: bool,
    /// Returns a detail for the report, which may be empty.
    pub run: fn(&Rig) -> Result<String>,
}

const fn check(name: &'static str, run: fn(&Rig) -> Result<String>) -> Check {
    Check { name, claim: "", needs: &[], is_disputed: false, run }
}

impl Check {
    const fn claims(self, claim: &'static str) -> Self {
        Self { claim, ..self }
    }

    const fn needs(self, needs: &'static [Need]) -> Self {
        Self { needs, ..self }
    }

    const fn disputed(self) -> Self {
        Self { is_disputed: true, ..self }
    }
}

/// The checks that may leave the chip unusable come last.
pub fn all() -> impl Iterator<Item = &'static Check> {
    [
        chips::CHECKS,
        memory::CHECKS,
        streams::CHECKS,
        sharing::CHECKS,
        kernels::CHECKS,
        daemon::CHECKS,
        keepers::CHECKS,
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
            assert!(!check.claim.is_empty(), "{name}");
            assert!(row.replace('`', "").starts_with(check.claim), "{name}");
        }
    }
}
