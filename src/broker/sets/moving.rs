//! Moves a set between its chips and host memory.
//!
//! A move makes the new place, records it with a higher step, and only then gives up the old place.
//! So a kill leaves at least one whole copy, and an error or a cancellation leaves the set as it was.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::OptionFuture;
use scopeguard::{ScopeGuard, guard};

use super::Sets;
use super::commit::announce_home;
use super::place::{Part, Place, Storage};
use super::resident::{ResidentSet, count_importers};
use crate::broker::fields::within;
use crate::broker::lease::{Call, Ending, Handles, Holding, Object, Owner};
use crate::broker::memory::{BufferEntry, allocate_shareable};
use crate::broker::share::Share;
use crate::device::{Buffer, ParkedMemory};
use crate::error::{Because, Reason, Result};
use crate::quota::{Payer, Resource};

/// Parking waits this long for the commands that write the set.
const WRITERS_TIME: Duration = Duration::from_secs(5);

/// Stands in for a buffer's entry while the buffer is copied, so that no new command can write it.
struct Withheld(BufferEntry);

impl Object for Withheld {
    fn kind() -> &'static str {
        BufferEntry::kind()
    }

    fn is_on(&self, device: u32) -> bool {
        self.0.is_on(device)
    }

    fn holding(&self) -> Holding<'_> {
        self.0.holding()
    }

    fn end(&self, ending: Ending<'_>) {
        self.0.end(ending);
    }
}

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
    fn payer_of(&self, call: &Call, set: &ResidentSet) -> Arc<dyn Payer> {
        match call.peer.user() == set.name.owner {
            true => call.peer.clone(),
            false => self.accounts.payer_for(&set.description.subject),
        }
    }

    /// The caller holds the set's turn.
    pub(super) async fn move_to_host(&self, call: &Call, set: &ResidentSet) -> Result<()> {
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
        let erased = set.move_to(Arc::new(new), async { stored.await.unwrap_or(Ok(())) }).await?;
        let cause =
            Reason::Evicted.because(format!("the set {} was parked; look it up again", set.name));
        for share in old.shares() {
            share.refuse_attaches(cause.clone());
            handles.remove(share.handle, Ending::Released);
        }
        set.log("set parked");
        erased.await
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
        for (&device, extent) in devices.iter().zip(&old.extents) {
            let chip = call.peer.chip(&self.host, Some(device))?.open(call.owner()).await?;
            let buffer = loop {
                match allocate_shareable(chip.clone(), payer.clone(), user, extent.size).await {
                    Err(error) => self.make_room(call, user, device, error).await?,
                    Ok(buffer) => break buffer,
                }
            };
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
        let erased = set.move_to(new.clone(), async { Ok(()) }).await?;
        // A forced reset that began just now has found the buffers, but not the set.
        if let Err(cause) = ScopeGuard::into_inner(new).check_usable() {
            handles.remove(set.handle, Ending::Reset(&cause));
            return Err(cause);
        }
        set.log("set restored");
        erased.await
    }
}

impl ResidentSet {
    /// Records `new` after `preparation`, and makes it the set's place. The future that this returns
    /// ends when the old place's records have gone.
    async fn move_to<F: Future<Output = Result<()>>>(
        &self,
        new: Arc<Place>,
        preparation: F,
    ) -> Result<impl Future<Output = Result<()>> + use<F>> {
        self.state.lock().next_home.clone_from(&new.home);
        scopeguard::defer! {
            let unused = self.state.lock().next_home.take();
            drop(unused.map(|home| home.erase()));
        }
        self.check_not_ended()?;
        preparation.await?;
        self.record(&new);
        OptionFuture::from(new.home.as_ref().map(|home| home.save())).await.transpose()?;
        new.check_usable()?;
        let mut state = self.state.lock();
        self.check_not_ended()?;
        state.next_home = None;
        let old = std::mem::replace(&mut state.place, new);
        let erased = OptionFuture::from(old.home.as_ref().map(|home| home.erase()));
        Ok(async { erased.await.unwrap_or(Ok(())) })
    }
}
