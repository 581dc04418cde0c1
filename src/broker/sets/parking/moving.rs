//! Moves a set between its chips and host memory.
//!
//! A move makes the new place, records it with a higher step, and only then gives up the old place.
//! So a kill leaves at least one whole copy, and an error or a cancellation leaves the set as it was.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::OptionFuture;
use scopeguard::{ScopeGuard, guard};

use super::Need;
use crate::broker::fields::within;
use crate::broker::lease::{Call, Ending, Handles, Owner};
use crate::broker::memory::{BufferEntry, Withheld, allocate_shareable};
use crate::broker::sets::Sets;
use crate::broker::sets::commit::announce_home;
use crate::broker::sets::place::{Part, Place, Storage};
use crate::broker::sets::resident::{ResidentSet, State, count_importers};
use crate::broker::share::Share;
use crate::device::{Buffer, ParkedMemory};
use crate::error::{Because, Reason, Result};
use crate::quota::{Payer, Resource};

/// Parking waits this long for the commands that write the set.
const WRITERS_TIME: Duration = Duration::from_secs(5);

/// Withholds the set's buffers until the result is dropped.
fn withhold<'a>(handles: &'a Handles, set: &'a ResidentSet, place: &Place) -> impl Drop + use<'a> {
    let (owner, grants) = (Owner::User(set.name.owner), &set.family.grants);
    let entry_of = |part: &Part| handles.peek(part.share.handle, |it| it.to_kind::<BufferEntry>());
    let entries: Vec<_> = place.parts().iter().filter_map(entry_of).collect();
    set.state.lock().is_leaving = true;
    for entry in &entries {
        let withheld = Withheld(entry.successor(grants));
        withheld.0.buffer.end();
        handles.replace(entry.handle, owner, Arc::new(withheld));
        entry.buffer.end();
    }
    guard(entries, move |entries| {
        // This does nothing for a handle that has been removed meanwhile.
        entries
            .iter()
            .for_each(|it| handles.replace(it.handle, owner, Arc::new(it.successor(grants))));
        set.state.lock().is_leaving = false;
    })
}

fn check_not_attached(set: &ResidentSet) -> Result<()> {
    let count @ 1.. = count_importers(set.shares()) else { return Ok(()) };
    let message = format!("the set {} stays, since processes have it attached ({count})", set.name);
    Err(Reason::SetAttached.because(message).with("value", count))
}

async fn finish_writes(buffers: &[Arc<Buffer>]) -> Result<()> {
    let finished = async {
        while buffers.iter().any(|buffer| buffer.has_writers()) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    let busy = || Reason::StillInUse.because("the set stays, since commands are still writing it");
    within(Some(WRITERS_TIME), finished).await.ok_or_else(busy)
}

impl Sets {
    pub(super) fn payer_of(&self, call: &Call, set: &ResidentSet) -> Arc<dyn Payer> {
        match call.peer.user() == set.name.owner {
            true => call.peer.clone(),
            false => self.accounts.payer_for(&set.description.subject),
        }
    }

    /// The caller holds the set's turn.
    pub(super) async fn move_to_host(&self, call: &Call, set: &ResidentSet) -> Result<()> {
        self.copy_to_host(call, set).await.map(|()| self.parking.count_move())
    }

    async fn copy_to_host(&self, call: &Call, set: &ResidentSet) -> Result<()> {
        let (old, handles) = (set.place(), &self.leases.handles);
        check_not_attached(set)?;
        let _charges = self.parking.charge(&*self.payer_of(call, set), old.size_bytes())?;
        let _refusals: Vec<_> = old.shares().iter().map(Share::begin_eviction).collect();
        check_not_attached(set)?;
        let (_withheld, buffers) = (withhold(handles, set, &old), old.buffers()?);
        finish_writes(&buffers).await?;
        let (memory, file) = ParkedMemory::copy_of(&buffers, call.owner()).await?;
        let step = handles.next_handle();
        let new = Place {
            step,
            home: old.home.as_ref().map(|home| home.for_parking(step)),
            extents: old.extents.clone(),
            storage: Storage::Parked { memory: Arc::new(memory), _charges },
        };
        let home = new.home.clone();
        let stored =
            OptionFuture::from(home.as_ref().map(|it| it.store_memory(call.owner(), file)));
        set.move_to(Arc::new(new), async { stored.await.unwrap_or(Ok(())) }).await?;
        let cause =
            Reason::Evicted.because(format!("the set {} was parked; look it up again", set.name));
        for share in old.shares() {
            share.refuse_attaches(cause.clone());
            handles.remove(share.handle, Ending::Released);
        }
        set.log("set parked");
        Ok(())
    }

    /// The caller holds the set's turn. `devices` has a chip for each buffer.
    pub(super) async fn move_to_chips(
        &self,
        call: &Call,
        set: &ResidentSet,
        devices: &[u32],
    ) -> Result<()> {
        let (old, handles, user) = (set.place(), &self.leases.handles, set.name.owner);
        let Storage::Parked { memory, .. } = &old.storage else { return Ok(()) };
        let (payer, mut buffers) = (self.payer_of(call, set), Vec::new());
        set.state.lock().check_not_evicting()?;
        let wanted =
            Vec::from_iter(devices.iter().zip(&old.extents).map(|(&it, at)| (it, at.size)));
        for (index, &(device, size)) in wanted.iter().enumerate() {
            let chip = call.peer.chip(&self.host, Some(device))?.open(call.owner()).await?;
            let need = Need { user, device, later: &wanted[index + 1..] };
            let allocate = || allocate_shareable(chip.clone(), payer.clone(), user, size);
            let buffer = self.with_room(call, need, allocate).await?;
            buffer.trace_as(&call.origin);
            buffers.push(buffer);
        }
        for (buffer, start) in buffers.iter().zip(Vec::from_iter(old.parked_starts())) {
            memory.copy_to(start, buffer, call.owner()).await?;
        }
        announce_home(&buffers).await?;
        let mut parts = Vec::new();
        for buffer in buffers {
            let entry = BufferEntry::new(handles.next_handle(), buffer, set.family.grants.clone());
            parts
                .extend(Part::of(&entry, &self.shares).inspect(|it| it.share.set_mark(set.mark())));
            let charge = self.accounts.restore(user, Resource::Handles, 1);
            handles.restore(entry.handle, user, Arc::new(entry), charge);
        }
        let new = guard(Place::on_chips(handles.next_handle(), parts), |new| {
            new.shares().iter().for_each(|share| handles.remove(share.handle, Ending::Released));
        });
        set.state.lock().last_lookup = SystemTime::now();
        set.move_to(new.clone(), async { Ok(()) }).await?;
        ScopeGuard::into_inner(new);
        set.log("set restored");
        Ok(())
    }
}

impl State {
    /// An eviction that is waiting has closed only the buffers that the set had when it began.
    fn check_not_evicting(&self) -> Result<()> {
        let error = || Reason::Evicting.because("the set is being evicted");
        (self.evictions == 0 || !self.place.is_parked()).then_some(()).ok_or_else(error)
    }
}

impl ResidentSet {
    /// Records `new` after `preparation`, and makes it the set's place.
    async fn move_to(
        &self,
        new: Arc<Place>,
        preparation: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        self.state.lock().next_home.clone_from(&new.home);
        scopeguard::defer! {
            let mut state = self.state.lock();
            state.next_home.take().into_iter().for_each(|unused| self.family.erase(unused));
        }
        self.check_not_ended()?;
        preparation.await?;
        self.record(&new, &self.family.grants);
        OptionFuture::from(new.home.as_ref().map(|home| home.save())).await.transpose()?;
        // Under this lock, a forced reset has either marked the new buffers, or will find the set on them.
        let mut state = self.state.lock();
        new.check_usable()?;
        self.check_not_ended()?;
        state.check_not_evicting()?;
        state.next_home = None;
        let old = std::mem::replace(&mut state.place, new);
        old.home.iter().for_each(|home| self.family.erase(home.clone()));
        drop(state);
        Ok(())
    }
}
