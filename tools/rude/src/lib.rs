//! Rude clients, which cancel, flood, stall and never read. `npud bench` and the soak run them
//! against a private daemon, beside a polite client.
//!
//! They use HTTP/2 directly, because the client library limits itself. Each runs on a thread of its
//! own, repeats a round of its acts until it is stopped, and counts what it did.

mod cancel;
mod connection;
mod flood;
mod lease;
mod never_read;
mod script;
mod stall;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use tokio::sync::oneshot;

pub use self::connection::Address;
use self::script::Script;
pub use self::script::{Module, Target};

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Cancel,
    Flood,
    Stall,
    NeverRead,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Cancel, Self::Flood, Self::Stall, Self::NeverRead];

    /// Ends only with an error.
    async fn run(self, script: &Script) -> Result<()> {
        match self {
            Self::Cancel => cancel::run(script).await,
            Self::Flood => flood::run(script).await,
            Self::Stall => stall::run(script).await,
            Self::NeverRead => never_read::run(script).await,
        }
    }
}

/// How often a client did each thing.
pub type Counts = BTreeMap<&'static str, usize>;

/// A running rude client. Dropping this stops it.
pub struct RudeClient {
    kind: Kind,
    script: Arc<Script>,
    stop: oneshot::Sender<()>,
    outcome: oneshot::Receiver<Result<()>>,
}

impl RudeClient {
    pub fn start(kind: Kind, target: Target) -> Result<Self> {
        let script = Arc::new(Script::new(target));
        let ((stop, stopped), (report, outcome)) = (oneshot::channel(), oneshot::channel());
        let shared = script.clone();
        // The runtime is dropped before the report, which closes all of the client's connections.
        let run = move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                tokio::select! {
                    outcome = kind.run(&shared) => outcome,
                    _ = stopped => Ok(()),
                }
            })
        };
        std::thread::Builder::new().name("rude".into()).spawn(move || drop(report.send(run())))?;
        Ok(Self { kind, script, stop, outcome })
    }

    /// Whether the client has done each of its acts. It is an error if the client has failed: it
    /// lost its lease or its bytes, or it got an answer that its acts do not explain.
    pub fn has_done_a_round(&mut self) -> Result<bool> {
        match self.outcome.try_recv() {
            Err(oneshot::error::TryRecvError::Empty) => Ok(self.script.has_done_a_round()),
            Ok(Err(error)) => Err(error.context(failure_of(self.kind))),
            _ => bail!(failure_of(self.kind)),
        }
    }

    /// Closes the client's connections, whatever calls are still open on them.
    pub async fn stop(self) -> Result<Counts> {
        drop(self.stop);
        self.outcome.await?.with_context(|| failure_of(self.kind))?;
        Ok(self.script.counts())
    }
}

fn failure_of(kind: Kind) -> String {
    format!("the rude client {kind:?} failed")
}
