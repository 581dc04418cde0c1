//! Where PEs wait until their team is complete.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::list_pes;
use super::team::{Presence, Team};
use crate::broker::directory::Name;
use crate::device::Buffer;
use crate::error::{Code, Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub pe_count: u32,
    pub heap_bytes: u64,
}

/// A name is here only while its team forms.
#[derive(Default)]
pub struct Lobby(Mutex<BTreeMap<Name, Forming>>);

struct Forming {
    shape: Shape,
    seats: BTreeMap<u32, Seat>,
    gave_up: BTreeSet<u32>,
}

struct Seat {
    heap: Arc<Buffer>,
    admit: oneshot::Sender<Presence>,
}

/// Gives its seat up when dropped, unless the team has formed.
struct Seated<'a> {
    lobby: &'a Lobby,
    name: Name,
    pe: u32,
    admission: oneshot::Receiver<Presence>,
}

impl Lobby {
    pub async fn join(
        &self,
        name: Name,
        shape: Shape,
        pe: u32,
        heap: Arc<Buffer>,
        timeout: Duration,
    ) -> Result<Presence> {
        let (admit, admission) = oneshot::channel();
        self.seat(&name, shape, pe, Seat { heap, admit })?;
        let mut seated = Seated { lobby: self, name, pe, admission };
        match tokio::time::timeout(timeout, &mut seated.admission).await {
            Ok(presence) => presence.map_err(|_| Error::stopping()),
            Err(_) => {
                let absent = seated.stand_up();
                // The team may have formed at the last moment.
                seated.admission.try_recv().map_err(|_| {
                    let message = format!(
                        "{} did not join team {} in time",
                        absent.unwrap_or_default(),
                        seated.name
                    );
                    Code::DeadlineExceeded.because("TEAM_INCOMPLETE", message)
                })
            }
        }
    }

    fn seat(&self, name: &Name, shape: Shape, pe: u32, seat: Seat) -> Result<()> {
        let mut teams = self.0.lock();
        let forming = teams.entry(name.clone()).or_insert_with(|| Forming {
            shape,
            seats: BTreeMap::new(),
            gave_up: BTreeSet::new(),
        });
        if forming.shape != shape {
            let describe = |Shape { pe_count, heap_bytes }| {
                format!("{pe_count} PEs with heaps of {heap_bytes} bytes")
            };
            let message = format!(
                "team {name} is forming as {}, not {}",
                describe(forming.shape),
                describe(shape)
            );
            return Err(Code::FailedPrecondition.because("TEAM_MISMATCH", message));
        }
        if forming.seats.contains_key(&pe) {
            return Err(Code::AlreadyExists
                .because("PE_TAKEN", format!("PE {pe} has already joined team {name}")));
        }
        forming.seats.insert(pe, seat);
        if forming.seats.len() == shape.pe_count as usize
            && let Some(Forming { seats, .. }) = teams.remove(name)
        {
            let team = Team::new(
                name.clone(),
                shape.heap_bytes,
                seats.values().map(|seat| seat.heap.clone()),
            );
            for (pe, seat) in seats {
                let _ = seat.admit.send(Presence { team: team.clone(), pe });
            }
        }
        Ok(())
    }
}

impl Seated<'_> {
    /// Names the PEs that were still absent.
    fn stand_up(&mut self) -> Option<String> {
        let mut teams = self.lobby.0.lock();
        // A later team may have this name and this PE by now. Closing tells our seat from theirs.
        self.admission.close();
        let forming = teams.get_mut(&self.name)?;
        forming.seats.get(&self.pe).filter(|seat| seat.admit.is_closed())?;
        let absent = list_pes(
            (0..forming.shape.pe_count).filter(|pe| !forming.seats.contains_key(pe)),
            &forming.gave_up,
        );
        forming.gave_up.insert(self.pe);
        forming.seats.remove(&self.pe);
        if forming.seats.is_empty() {
            teams.remove(&self.name);
        }
        Some(absent)
    }
}

impl Drop for Seated<'_> {
    fn drop(&mut self) {
        self.stand_up();
    }
}
