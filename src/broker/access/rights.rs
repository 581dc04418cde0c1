//! Checks of a caller's rights. A check that passes costs one atomic load.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::identity::User;
use super::peer::Peer;
use super::policy::{Chips, Right};
use crate::device::{Chip, Host};
use crate::error::{Because, Error, Reason, Result};

/// Where a right is needed.
#[derive(Clone, Copy)]
enum Scope {
    Chip(u32),
    AnyChip,
    EveryChip,
}

impl Peer {
    pub fn chips_with(&self, right: Right) -> Chips {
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
                if right == Right::Admin && !self.subject.in_daemon_namespaces =>
            {
                "nobody has it outside the daemon's own pid and mount namespaces"
            }
            _ if matches!(scope, Scope::EveryChip) => {
                "a [[rights]] rule with no `devices` gives it"
            }
            _ => "ask the operator for a [[rights]] rule that gives it",
        };
        let (user, right) = (self.user().label(), right.name());
        let message = format!("user {user} needs the `{right}` right{place} to {act}; {advice}");
        let error = Reason::MissingRight.because(message).with("right", right);
        self.refused(
            act,
            if let Scope::Chip(id) = scope { error.with("device", id) } else { error },
        )
    }

    pub fn not_the_owner(&self, act: &str) -> Error {
        self.refused(act, Reason::NotTheOwner.because(format!("only the owner may {act}")))
    }

    pub fn neither_owner_nor_admin(&self, act: &str) -> Error {
        let message = format!("only the owner or an admin may {act}");
        self.refused(act, Reason::NotTheOwner.because(message))
    }

    pub fn is_accepted(&self) -> bool {
        self.refusal.is_none() && self.chips_with(Right::Use) != Chips::NONE
    }

    /// Every call must pass this check, whatever else it needs.
    pub fn check_accepted(&self, method: &str) -> Result<()> {
        if let Some(refusal) = &self.refusal {
            return Err(self.refused("pass a quota", refusal.clone()));
        }
        if self.is_accepted() {
            return Ok(());
        }
        let message = format!(
            "user {} has no rights on any chip. Ask the operator for a [[rights]] rule that gives at \
             least the `use` right",
            self.user().label()
        );
        let error = Reason::MissingRight.because(message).with("right", Right::Use.name());
        Err(self.refused(&format!("call {method}"), error))
    }

    #[inline]
    pub fn check_use(&self, device: u32) -> Result<()> {
        self.check(Right::Use, Scope::Chip(device), "use it")
    }

    pub fn check_may_launch(&self) -> Result<()> {
        self.check(Right::Launch, Scope::AnyChip, "load or launch kernels")
    }

    pub fn check_may_launch_on(&self, device: u32) -> Result<()> {
        self.check(Right::Launch, Scope::Chip(device), "load or launch kernels")
    }

    pub fn rights_on(&self, device: u32) -> npud_proto::v1::DeviceRights {
        let may_launch = self.chips_with(Right::Launch).contains(device);
        npud_proto::v1::DeviceRights { device, may_launch, admin: self.is_admin_on(device) }
    }

    /// Returns text such as `use, launch on [0, 1]`.
    pub fn describe_rights(&self) -> String {
        let describe = |right: Right| match self.chips_with(right) {
            Chips::NONE => None,
            Chips::ALL => Some(right.name().to_owned()),
            chips => Some(format!("{} on {chips}", right.name())),
        };
        Right::ALL.into_iter().filter_map(describe).collect::<Vec<_>>().join(", ")
    }

    /// Whether the caller is an admin of every chip.
    pub fn is_admin(&self) -> bool {
        self.chips_with(Right::Admin) == Chips::ALL
    }

    pub fn is_admin_on(&self, device: u32) -> bool {
        self.chips_with(Right::Admin).contains(device)
    }

    pub fn check_admin(&self, act: &str) -> Result<()> {
        self.check(Right::Admin, Scope::EveryChip, act)
    }

    pub fn usable_chips<'a>(&self, host: &'a Host) -> impl Iterator<Item = &'a Arc<Chip>> {
        let usable = self.chips_with(Right::Use);
        host.chips.iter().filter(move |chip| usable.contains(chip.id))
    }

    /// Returns the chip that a request names, if the caller may use it.
    pub fn chip<'a>(&self, host: &'a Host, device: Option<u32>) -> Result<&'a Arc<Chip>> {
        host.chip(device).and_then(|chip| self.check_use(chip.id).map(|()| chip))
    }

    pub fn chip_to_launch_on<'a>(&self, host: &'a Host, id: Option<u32>) -> Result<&'a Arc<Chip>> {
        self.check_may_launch()?;
        self.chip(host, id).and_then(|chip| self.check_may_launch_on(chip.id).map(|()| chip))
    }

    pub fn chip_to_manage<'a>(
        &self,
        host: &'a Host,
        id: Option<u32>,
        act: &str,
    ) -> Result<&'a Arc<Chip>> {
        self.check(Right::Admin, Scope::AnyChip, act)?;
        let chip = host.chip(id)?;
        self.check(Right::Admin, Scope::Chip(chip.id), act).map(|()| chip)
    }
}
