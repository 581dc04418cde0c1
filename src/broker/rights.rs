//! Checks of a caller's rights. One that passes costs the load of one atomic.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::identity::User;
use super::policy::{Chips, Right};
use super::{Broker, Call, Peer};
use crate::device::Chip;
use crate::error::{Code, Error, Result};

/// Where a right is needed.
#[derive(Clone, Copy)]
enum Scope {
    Chip(u32),
    AnyChip,
    EveryChip,
}

impl Peer {
    pub(super) fn chips_with(&self, right: Right) -> Chips {
        Chips(self.rights[right as usize].load(Ordering::Relaxed))
    }

    #[inline]
    fn check(&self, right: Right, scope: Scope, act: &str) -> Result<()> {
        let chips = self.chips_with(right);
        let allowed = match scope {
            Scope::Chip(id) => chips.contains(id),
            Scope::AnyChip => chips != Chips::NONE,
            Scope::EveryChip => chips == Chips::ALL,
        };
        if allowed { Ok(()) } else { Err(self.missing(right, scope, act)) }
    }

    #[cold]
    fn missing(&self, right: Right, scope: Scope, act: &str) -> Error {
        let place = match scope {
            Scope::Chip(id) => format!(" on device {id}"),
            Scope::AnyChip => String::new(),
            Scope::EveryChip => " on every device".to_owned(),
        };
        let advice = match self.user() {
            User::PlainTcp if right == Right::Admin => "nobody has it over plain TCP",
            User::Uid(_) | User::ContainerRoot
                if right == Right::Admin && !self.subject.at_home =>
            {
                "nobody has it outside the daemon's own pid and mount namespaces"
            }
            _ if matches!(scope, Scope::EveryChip) => {
                "a [[rights]] rule with no `devices` gives it"
            }
            _ => "the daemon's [[rights]] rules give it",
        };
        let (user, right) = (self.user(), right.name());
        let message = format!("user {user} needs the `{right}` right{place} to {act}; {advice}");
        let error = Code::PermissionDenied.because("MISSING_RIGHT", message).with("right", right);
        self.refused(
            act,
            match scope {
                Scope::Chip(id) => error.with("device", id),
                _ => error,
            },
        )
    }

    /// What every call must pass, whatever else it needs.
    pub fn check_admitted(&self, method: &str) -> Result<()> {
        if let Some(refusal) = &self.refusal {
            return Err(self.refused("pass a quota", refusal.clone()));
        }
        if self.chips_with(Right::Use) != Chips::NONE {
            return Ok(());
        }
        Err(self.missing(Right::Use, Scope::AnyChip, &format!("call {method}")))
    }

    #[inline]
    pub(super) fn check_use(&self, device: u32) -> Result<()> {
        self.check(Right::Use, Scope::Chip(device), "use it")
    }

    pub(super) fn check_may_launch(&self) -> Result<()> {
        self.check(Right::Launch, Scope::AnyChip, "load or launch kernels")
    }

    pub(super) fn check_may_launch_on(&self, device: u32) -> Result<()> {
        self.check(Right::Launch, Scope::Chip(device), "load or launch kernels")
    }

    pub(super) fn rights_on(&self, device: u32) -> npud_proto::v1::DeviceRights {
        let may_launch = self.chips_with(Right::Launch).contains(device);
        npud_proto::v1::DeviceRights { device, may_launch, admin: self.is_admin_on(device) }
    }

    /// As in `use, launch on [0, 1]`.
    pub(super) fn describe_rights(&self) -> String {
        let describe = |right: Right| match self.chips_with(right) {
            Chips::NONE => None,
            Chips::ALL => Some(right.name().to_owned()),
            chips => Some(format!("{} on {chips}", right.name())),
        };
        Right::ALL.into_iter().filter_map(describe).collect::<Vec<_>>().join(", ")
    }

    /// On every chip.
    pub fn is_admin(&self) -> bool {
        self.chips_with(Right::Admin) == Chips::ALL
    }

    pub fn is_admin_on(&self, device: u32) -> bool {
        self.chips_with(Right::Admin).contains(device)
    }

    pub fn check_admin(&self, act: &str) -> Result<()> {
        self.check(Right::Admin, Scope::EveryChip, act)
    }

    /// For a request whose chip is not known yet.
    fn check_admin_somewhere(&self, act: &str) -> Result<()> {
        self.check(Right::Admin, Scope::AnyChip, act)
    }

    fn check_admin_on(&self, device: u32, act: &str) -> Result<()> {
        self.check(Right::Admin, Scope::Chip(device), act)
    }
}

impl Broker {
    /// Those that `peer` may use.
    pub(super) fn chips_of(&self, peer: &Peer) -> impl Iterator<Item = &Arc<Chip>> {
        let usable = peer.chips_with(Right::Use);
        self.host.chips().iter().filter(move |chip| usable.contains(chip.id))
    }
}

impl Call {
    /// The chip that a request names, if the caller may use it.
    pub(super) fn chip(&self, device: Option<u32>) -> Result<&Arc<Chip>> {
        let chip = self.broker.host.chip(device)?;
        self.peer.check_use(chip.id).map(|()| chip)
    }

    /// The same, if the caller is its admin.
    pub(super) fn chip_to_manage(&self, device: Option<u32>, act: &str) -> Result<&Arc<Chip>> {
        self.peer.check_admin_somewhere(act)?;
        let chip = self.broker.host.chip(device)?;
        self.peer.check_admin_on(chip.id, act).map(|()| chip)
    }
}
