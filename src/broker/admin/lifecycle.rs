//! Taking a chip out of service, and what that does to the chip's users.

use std::sync::Arc;
use std::time::{Duration, Instant};

use npud_proto::v1 as pb;

use super::Admin;
use crate::broker::fields::duration;
use crate::broker::lease::{Call, Ending, Entry, Owner};
use crate::device::{Chip, ChipFailure, DRIVER_MARGIN_BYTES};
use crate::error::{Because, Error, Reason, Result};
use crate::text::table;

/// A reset waits this long for the frees that are already queued.
const SETTLING_TIME: Duration = Duration::from_millis(250);
/// A forced reset waits this long for its aborts, which usually take milliseconds.
const EMPTYING_TIME: Duration = Duration::from_secs(10);
/// Each look at a closed chip's memory opens the chip, which is slow.
const MEASURING_PAUSE: Duration = Duration::from_secs(2);
/// Opening a real chip can take a few seconds.
const MEASURING_TIME: Duration = Duration::from_secs(10);

impl Admin {
    pub async fn drain(
        self: &Arc<Self>,
        call: &Call,
        request: pb::DrainRequest,
    ) -> Result<pb::DrainResponse> {
        let chip = call.peer.chip_to_manage(&self.host, request.device, "drain a chip")?;
        let wait = duration(request.wait, "wait")?;
        chip.health.set_drained(true);
        call.peer.audit_admin("drain", format_args!("device {}", chip.id));
        let Some(wait) = wait else { return Ok(pb::DrainResponse::default()) };
        let start = Instant::now();
        call.while_leased(async {
            // The time is checked between tries, so that a slow close is not blamed on users.
            while chip.health.is_drained() && !chip.close_when_unused(Duration::ZERO).await? {
                if start.elapsed() >= wait {
                    chip.check_keeper_answers()?;
                    let users = self.users_of(chip.id).await;
                    let message =
                        format!("device {} stays drained, but still has {users}", chip.id);
                    return Err(Reason::StillInUse.because(message));
                }
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            let outside_bytes = match request.wait_for_outside {
                true => {
                    wait_for_outside(
                        &self.host.chips,
                        chip,
                        request.allowed_outside_bytes,
                        start,
                        wait,
                    )
                    .await?
                }
                false => None,
            };
            if chip.health.is_drained() {
                return Ok(pb::DrainResponse { outside_bytes });
            }
            let message = format!("device {} was undrained before it closed", chip.id);
            Err(Reason::Undrained.because(message))
        })
        .await
    }

    pub fn undrain(&self, call: &Call, device: Option<u32>) -> Result<()> {
        let chip = call.peer.chip_to_manage(&self.host, device, "undrain a chip")?;
        chip.health.set_drained(false);
        call.peer.audit_admin("undrain", format_args!("device {}", chip.id));
        Ok(())
    }

    pub async fn reset(self: &Arc<Self>, call: &Call, request: pb::ResetRequest) -> Result<()> {
        let chip = call.peer.chip_to_manage(&self.host, request.device, "reset a chip")?;
        let id = chip.id;
        chip.check_keeper_answers()?;
        let _resetting = chip.health.begin_reset()?;
        let mut closed = chip.close_when_unused(SETTLING_TIME).await?;
        if !closed && !request.force {
            let users = self.users_of(id).await;
            let message = format!("device {id} has {users}; only a forced reset destroys that");
            return Err(Reason::DeviceInUse.because(message));
        }
        let forced = if request.force { ", forced" } else { "" };
        call.peer.audit_admin("reset", format_args!("device {id}{forced}"));
        if !closed {
            let cause = format!("an admin has reset device {id}, and what was on it has gone");
            let cause = Reason::DeviceReset.because(cause).with("device", id);
            let start = Instant::now();
            // A call that began before the reset may still add something.
            while !closed && start.elapsed() < EMPTYING_TIME {
                chip.cleared.send_replace(Some(cause.clone()));
                self.clear_chip(id, &cause);
                closed = chip.close_when_unused(SETTLING_TIME).await?;
            }
        }
        if !closed {
            let users = self.users_of(id).await;
            let message = format!(
                "device {id} was cleared but cannot close: it still has {users}. Drain it, so that \
                 it closes when that ends"
            );
            return Err(Reason::StillInUse.because(message));
        }
        if chip.health.is_drained() { Ok(()) } else { chip.reopen().await }
    }

    /// Destroys everything on a chip. Leases keep their objects on the other chips.
    fn clear_chip(&self, device: u32, cause: &Error) {
        for share in self.shares.on(Some(device)) {
            share.end(cause);
            tokio::spawn(share.destroy_name());
        }
        self.leases.all().iter().for_each(|lease| lease.group.end_work_on(device, cause));
        self.destroy_where(cause, |entry| entry.object.is_on(device));
    }

    /// Ends all that needs the daemon's own contexts on a chip. What its keeper holds for resident
    /// sets and for attachments stays.
    fn clear_contexts(&self, chip: &Chip, failure: &Error) {
        let message = format!("{failure}; only resident sets and attachments stay there");
        let cause = &Reason::DeviceReset.because(message).with("device", chip.id);
        chip.cleared.send_replace(Some(cause.clone()));
        for share in self.shares.on(Some(chip.id)) {
            if let Some(kept) = share.kept() {
                kept.unmap();
            } else {
                share.end(cause);
                tokio::spawn(share.destroy_name());
            }
        }
        self.leases.all().iter().for_each(|lease| lease.group.end_work_on(chip.id, cause));
        self.destroy_where(cause, |it| {
            matches!(it.owner, Owner::Lease(_)) && it.object.is_on(chip.id)
        });
    }

    /// A later use of such a handle fails with `cause`.
    pub(super) fn destroy_where(&self, cause: &Error, applies: impl Fn(&Entry) -> bool) {
        let mut doomed = Vec::new();
        self.leases.handles.for_each(|handle, entry| {
            doomed.extend(applies(entry).then_some((handle, entry.owner)));
        });
        for (handle, owner) in doomed {
            match owner {
                Owner::Lease(id) => {
                    self.leases.find(id).iter().for_each(|it| it.destroy_by_reset(handle, cause))
                }
                Owner::User(_) => self.leases.handles.remove(handle, Ending::Reset(cause)),
            }
        }
    }

    /// Each chip has a task of its own, so that a stuck driver call on one chip delays no other.
    pub fn monitor_chips(self: &Arc<Self>, idle_time: Duration, stuck_time: Duration) {
        for chip in &self.host.chips {
            let (admin, chip) = (self.clone(), chip.clone());
            tokio::spawn(self.leases.stopping.clone().run_until_cancelled_owned(async move {
                let on_failure = |failure: &ChipFailure| match failure {
                    ChipFailure::OfChip(cause) => {
                        admin.shares.on(Some(chip.id)).iter().for_each(|share| share.end(cause));
                    }
                    ChipFailure::OfDaemon(failure) => admin.clear_contexts(&chip, failure),
                };
                let threads = chip.watch_threads(stuck_time, || admin.host.workers.ping(chip.id));
                tokio::join!(threads, chip.monitor(idle_time, on_failure));
            }));
        }
    }
}

/// A chip that hangs while it opens must not keep the operator from resetting it.
async fn measure(chip: &Arc<Chip>, is_reference: bool) -> Option<u64> {
    tokio::time::timeout(MEASURING_TIME, chip.measure_outside(is_reference)).await.ok()?.ok()?
}

/// The drained chip cannot be its own reference, or whatever it holds would count as the driver's. So if
/// no chip has been opened yet, this opens another one.
async fn driver_bytes(chips: &[Arc<Chip>], drained: &Chip) -> u64 {
    let known = || chips.iter().filter_map(|chip| chip.outside.driver_bytes()).min();
    let other =
        chips.iter().find(|it| it.id != drained.id && it.health.check_accepts_work().is_ok());
    if let (None, Some(other)) = (known(), other) {
        measure(other, true).await;
    }
    known().unwrap_or(DRIVER_MARGIN_BYTES)
}

/// Waits until no other process holds memory on a closed chip. Returns the last figure.
async fn wait_for_outside(
    chips: &[Arc<Chip>],
    chip: &Arc<Chip>,
    allowed: Option<u64>,
    start: Instant,
    wait: Duration,
) -> Result<Option<u64>> {
    while chip.health.is_drained() {
        let Some(outside) = measure(chip, false).await else { break };
        let allowed = match allowed {
            Some(allowed) => allowed,
            None if outside <= DRIVER_MARGIN_BYTES => DRIVER_MARGIN_BYTES,
            None => driver_bytes(chips, chip).await,
        };
        if outside <= allowed {
            return Ok(Some(outside));
        }
        let Some(left) = wait.checked_sub(start.elapsed()) else {
            let message = format!(
                "device {} stays drained, and npud has closed it, but {} of its memory is in use \
                 outside npud, and at most {} counts as the driver's own; `npu-smi info` lists the \
                 processes",
                chip.id,
                table::size(outside),
                table::size(allowed)
            );
            return Err(Reason::StillInUse.because(message).with("outside_bytes", outside));
        };
        tokio::time::sleep(left.min(MEASURING_PAUSE)).await;
    }
    Ok(None)
}
