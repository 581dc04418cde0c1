//! Where PEs wait until their team is complete.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::team::{Membership, Team, list_pes};
use crate::broker::share::Name;
use crate::device::{Buffer, Workers};
use crate::error::{Because, Reason, Result};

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
    waiting: BTreeMap<u32, WaitingPe>,
    withdrawn: BTreeSet<u32>,
}

struct WaitingPe {
    heap: Arc<Buffer>,
    reply: oneshot::Sender<Membership>,
}

/// Dropping this removes the PE from the lobby, unless the team has formed.
struct Joining<'a> {
    lobby: &'a Lobby,
    name: Name,
    pe: u32,
    formed: oneshot::Receiver<Membership>,
}

impl Lobby {
    pub async fn join(
        &self,
        name: Name,
        shape: Shape,
        pe: u32,
        heap: Arc<Buffer>,
        timeout: Duration,
        workers: &Workers,
    ) -> Result<Membership> {
        let (reply, formed) = oneshot::channel();
        self.enter(&name, shape, pe, WaitingPe { heap, reply }, workers)?;
        let mut joining = Joining { lobby: self, name, pe, formed };
        match tokio::time::timeout(timeout, &mut joining.formed).await {
            Ok(membership) => Ok(membership?),
            Err(_) => {
                let absent = joining.leave();
                // The team may have formed at the last moment.
                joining.formed.try_recv().map_err(|_| {
                    let message = format!(
                        "{} did not join team {} in time",
                        absent.unwrap_or_default(),
                        joining.name
                    );
                    Reason::TeamIncomplete.because(message)
                })
            }
        }
    }

    fn enter(
        &self,
        name: &Name,
        shape: Shape,
        pe: u32,
        entry: WaitingPe,
        workers: &Workers,
    ) -> Result<()> {
        let mut teams = self.0.lock();
        let forming = teams.entry(name.clone()).or_insert_with(|| Forming {
            shape,
            waiting: BTreeMap::new(),
            withdrawn: BTreeSet::new(),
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
            return Err(Reason::TeamMismatch.because(message));
        }
        if forming.waiting.contains_key(&pe) {
            return Err(Reason::PeTaken.because(format!("PE {pe} has already joined team {name}")));
        }
        forming.waiting.insert(pe, entry);
        if forming.waiting.len() == shape.pe_count as usize
            && let Some(Forming { waiting, .. }) = teams.remove(name)
        {
            let heaps = waiting.values().map(|entry| entry.heap.clone());
            let team = Team::new(name.clone(), shape.heap_bytes, heaps, workers);
            for (pe, entry) in waiting {
                let _ = entry.reply.send(Membership { team: team.clone(), pe });
            }
        }
        Ok(())
    }
}

impl Joining<'_> {
    /// Removes the PE from the lobby, and names the PEs that were still absent.
    fn leave(&mut self) -> Option<String> {
        let mut teams = self.lobby.0.lock();
        // A later team may have this name and this PE by now. Only our own channel is closed.
        self.formed.close();
        let forming = teams.get_mut(&self.name)?;
        forming.waiting.get(&self.pe).filter(|entry| entry.reply.is_closed())?;
        let absent = list_pes(
            (0..forming.shape.pe_count).filter(|pe| !forming.waiting.contains_key(pe)),
            &forming.withdrawn,
        );
        forming.withdrawn.insert(self.pe);
        forming.waiting.remove(&self.pe);
        if forming.waiting.is_empty() {
            teams.remove(&self.name);
        }
        Some(absent)
    }
}

impl Drop for Joining<'_> {
    fn drop(&mut self) {
        self.leave();
    }
}
