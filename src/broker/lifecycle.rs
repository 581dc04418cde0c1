//! Taking a chip, or the whole daemon, out of service, and what that does to those who use it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use npud_proto::v1 as pb;

use super::fields::{duration, within};
use super::handles::{Object, Owner};
use super::share::Share;
use super::{Broker, Call};
use crate::device::Chip;
use crate::error::{Code, Error, Result};

/// For frees that are already on their way.
const SETTLING_TIME: Duration = Duration::from_millis(250);
/// After a forced reset's aborts, which usually take milliseconds.
const EMPTYING_TIME: Duration = Duration::from_secs(10);
/// CANN wants importers to close a name before it is destroyed, so a stop gives them this long.
const IMPORTERS_NOTICE: Duration = Duration::from_millis(500);

impl Call {
    pub async fn drain(&self, request: pb::DrainRequest) -> Result<()> {
        let chip = self.chip_to_manage(request.device, "drain a chip")?;
        let wait = duration(request.wait, "wait")?;
        chip.health.set_drained(true);
        self.peer.audit_admin("drain", format_args!("device {}", chip.id));
        let Some(wait) = wait else { return Ok(()) };
        let start = Instant::now();
        self.while_leased(async {
            // The time is checked between tries, so that a slow close is not blamed on users.
            while chip.health.is_drained() && !chip.close_if_unused().await? {
                if start.elapsed() >= wait {
                    let users = self.broker.users_of(chip.id).await;
                    let message =
                        format!("device {} stays drained, but still has {users}", chip.id);
                    return Err(Code::DeadlineExceeded.because("STILL_IN_USE", message));
                }
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            if chip.health.is_drained() {
                return Ok(());
            }
            let message = format!("device {} was undrained before it closed", chip.id);
            Err(Code::Aborted.because("UNDRAINED", message))
        })
        .await
    }

    pub fn undrain(&self, device: Option<u32>) -> Result<()> {
        let chip = self.chip_to_manage(device, "undrain a chip")?;
        chip.health.set_drained(false);
        self.peer.audit_admin("undrain", format_args!("device {}", chip.id));
        Ok(())
    }

    pub async fn reset(&self, request: pb::ResetRequest) -> Result<()> {
        let chip = self.chip_to_manage(request.device, "reset a chip")?;
        let (id, broker) = (chip.id, &self.broker);
        let _resetting = chip.health.begin_reset()?;
        let mut closed = chip.close_when_unused(SETTLING_TIME).await?;
        if !closed && !request.force {
            let users = broker.users_of(id).await;
            let message = format!("device {id} has {users}; only a forced reset destroys that");
            return Err(Code::FailedPrecondition.because("DEVICE_IN_USE", message));
        }
        let forced = if request.force { ", forced" } else { "" };
        self.peer.audit_admin("reset", format_args!("device {id}{forced}"));
        if !closed {
            let cause = format!("an admin has reset device {id}, and what was on it has gone");
            let cause = Code::Aborted.because("DEVICE_RESET", cause).with("device", id);
            let start = Instant::now();
            // A call that was admitted before the reset may yet add something.
            while !closed && start.elapsed() < EMPTYING_TIME {
                broker.clear_chip(chip, &cause);
                closed = chip.close_when_unused(SETTLING_TIME).await?;
            }
        }
        if !closed {
            let users = broker.users_of(id).await;
            let message = format!(
                "device {id} was cleared but cannot close: it still has {users}. Drain it, so that \
                 it closes when that ends"
            );
            return Err(Code::DeadlineExceeded.because("STILL_IN_USE", message));
        }
        if chip.health.is_drained() { Ok(()) } else { chip.reopen().await }
    }
}

impl Broker {
    /// A task for each chip, so that a stuck driver call holds up no other.
    pub(super) fn monitor_chips(self: &Arc<Self>) {
        for chip in self.host.chips() {
            let (broker, chip) = (self.clone(), chip.clone());
            tokio::spawn(self.stopping.clone().run_until_cancelled_owned(async move {
                let tell_importers = |cause: &Error| {
                    broker.shares(Some(chip.id)).iter().for_each(|share| share.end(&broker, cause));
                };
                tokio::join!(
                    chip.watch_threads(broker.settings.chip_stuck_time),
                    chip.look_after(broker.settings.chip_idle_time, tell_importers),
                );
            }));
        }
    }

    /// Those of one chip or of all, including the freed ones that attachments keep.
    fn shares(&self, device: Option<u32>) -> Vec<Arc<Share>> {
        let mut shares = HashMap::new();
        self.handles.for_each(|handle, entry| {
            if let Object::Buffer(held) = &entry.object {
                shares.extend(held.share.clone().map(|share| (handle, share)));
            }
        });
        shares.extend(self.attachments.iter().map(|it| (it.share.handle, it.share.clone())));
        let is_wanted = |share: &Arc<Share>| {
            share.buffer().is_some_and(|it| device.is_none_or(|device| it.chip().id == device))
        };
        shares.into_values().filter(is_wanted).collect()
    }

    /// Destroys all that is on a chip. Leases keep what they have on the others.
    fn clear_chip(&self, chip: &Chip, cause: &Error) {
        for share in self.shares(Some(chip.id)) {
            share.end(self, cause);
            tokio::spawn(share.expel());
        }
        let mut on_chip = HashSet::new();
        self.handles.for_each(|handle, entry| {
            let is_on_chip = match &entry.object {
                Object::Profiler(profiler) => profiler.covers(chip.id),
                object => object.device() == Some(chip.id),
            };
            on_chip.extend(is_on_chip.then_some(handle));
        });
        let mut doomed = Vec::new();
        self.handles.for_each(|handle, entry| {
            let is_doomed = match &entry.object {
                Object::Member(member) => member.device == chip.id,
                Object::Module(functions) => {
                    functions.iter().any(|it| on_chip.contains(&it.function))
                }
                Object::Set(set) => set.shares.iter().any(|it| on_chip.contains(&it.handle)),
                _ => on_chip.contains(&handle),
            };
            doomed.extend(is_doomed.then(|| (handle, entry.owner, entry.object.clone())));
        });

        let leases: HashMap<_, _> = self.leases.all().into_iter().map(|it| (it.id, it)).collect();
        for lease in leases.values() {
            lease.tenant.end_work_on(chip, cause.clone());
        }
        for (handle, owner, object) in doomed {
            match &object {
                Object::Buffer(held) => held.buffer.mark_lost(cause.clone()),
                Object::Event(event) => event.destroy(),
                Object::Set(set) => drop(set.evict(self, cause, true)),
                _ => {}
            }
            self.announce_owner_gone(&object);
            if let Owner::Lease(lease) = owner
                && let Some(lease) = leases.get(&lease)
            {
                lease.destroyed.lock().insert(handle, cause.clone());
                self.handles.remove_from(lease, handle);
            }
        }
    }

    /// The first step of a stop: tells importers, gives them a moment to leave, and then queues
    /// the destruction of each name, which so happens even if a hung kernel keeps the memory.
    pub async fn dismiss_importers(&self) {
        let shares = self.shares(None);
        shares.iter().for_each(|share| share.end(self, &Error::stopping()));
        let gone = async {
            for share in &shares {
                share.emptied().await;
            }
        };
        within(Some(IMPORTERS_NOTICE), gone).await;
        shares.iter().for_each(|share| drop(share.expel()));
    }
}
