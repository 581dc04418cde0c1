//! Kills the daemon before and after each of its requests to a keeper, and checks the next daemon.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, Ordering::SeqCst};
use std::{fs, io, thread};

use npud_client::{Access, Client, Eviction, Grant, Grantee};
use npud_keeper::protocol::{Hello, Reply, Request, Welcome};
use npud_keeper::{receive, send};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

const MOST_PASSES: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Commit,
    Grant,
    Attach,
    Revoke,
    GrantAgain,
    Evict,
    Finished,
}

/// Relays between the daemon and its keepers.
#[derive(Default)]
struct Tripwire {
    daemon: AtomicU32,
    /// The daemon is killed when this many more requests and replies have arrived.
    left: AtomicI64,
    has_tripped: AtomicBool,
}

impl Tripwire {
    fn install(self: &Arc<Self>, daemon: &Daemon, device: u32) {
        let (socket, real) =
            (daemon.keeper_files(device).socket(), daemon.path(&format!("real{device}")));
        fs::rename(&socket, &real).unwrap();
        let (listener, this) = (UnixListener::bind(socket).unwrap(), self.clone());
        thread::spawn(move || {
            for daemon in listener.incoming() {
                let _ = this.relay(&daemon.unwrap(), &UnixStream::connect(&real).unwrap());
            }
        });
    }

    fn relay(&self, daemon: &UnixStream, keeper: &UnixStream) -> io::Result<()> {
        send(keeper, &receive::<Hello>(daemon)?.0, None)?;
        send(daemon, &receive::<Welcome>(keeper)?.0, None)?;
        loop {
            let (request, file) = receive::<Request>(daemon)?;
            let is_list = matches!(request.action, Some(npud_keeper::protocol::Action::List(())));
            self.count(daemon)?;
            send(keeper, &request, file.as_ref().map(AsFd::as_fd))?;
            loop {
                let (reply, file) = receive::<Reply>(keeper)?;
                self.count(daemon)?;
                send(daemon, &reply, file.as_ref().map(AsFd::as_fd))?;
                if !is_list || (reply.block.is_none() && reply.record.is_none()) {
                    break;
                }
            }
        }
    }

    fn count(&self, daemon: &UnixStream) -> io::Result<()> {
        if self.left.fetch_sub(1, SeqCst) != 1 {
            return Ok(());
        }
        self.has_tripped.store(true, SeqCst);
        kill_process(Pid::from_raw(self.daemon.load(SeqCst).cast_signed()).unwrap(), Signal::KILL)?;
        // The daemon must not see the end of this connection.
        receive::<Request>(daemon).map(drop)
    }
}

/// Calls `trial` with 1, 2, 3 and so on, until a trial ends before the daemon is killed.
///
/// One request can carry several records, so the number of messages varies, and a pass can skip a step.
/// The passes are repeated until the trials have had `wanted` different outcomes.
async fn sweep<T: Ord>(wanted: usize, mut trial: impl AsyncFnMut(i64) -> (T, bool)) -> Vec<T> {
    let mut outcomes = BTreeSet::new();
    for _ in 0..MOST_PASSES {
        for count in 1.. {
            let (outcome, is_last) = trial(count).await;
            outcomes.insert(outcome);
            if is_last {
                break;
            }
        }
        if outcomes.len() >= wanted {
            break;
        }
    }
    Vec::from_iter(outcomes)
}

/// The error is the first step that was not acknowledged.
async fn play(
    owner: &Client,
    alice: &mut Actor,
    chips: &[u32],
    eviction: Eviction,
) -> Result<(), Step> {
    commit_weights(owner, "model", chips).await.or(Err(Step::Commit))?;
    let set = owner.lookup_set("model", None).await.or(Err(Step::Grant))?;
    set.grant(Grant::attach_by_user(ALICE)).await.or(Err(Step::Grant))?;
    alice.attempt("map-set model 0").await.or(Err(Step::Attach))?;
    set.revoke(Grantee::Uid(ALICE)).await.or(Err(Step::Revoke))?;
    set.grant(Grant::new(Grantee::Uid(ALICE), Access::Use)).await.or(Err(Step::GrantAgain))?;
    if let Eviction::Wait(_) = eviction {
        for _ in chips {
            alice.attempt("detach").await.or(Err(Step::Evict))?;
        }
    }
    owner.evict_set("model", eviction).await.or(Err(Step::Evict))
}

async fn check(daemon: &Daemon, alice: &mut Actor, chips: &[u32], open_step: Step) {
    let (owner, mut newcomer) =
        (daemon.client().await, Actor::as_user(daemon, ALICE, "60001").await);
    let found = owner.lookup_set("model", None).await.ok();
    match open_step {
        Step::Commit | Step::Evict => {}
        Step::Finished => assert!(found.is_none()),
        _ => assert!(found.is_some()),
    }
    let Some(set) = found else { return };
    assert_weights(&owner, "model", chips).await;
    let admission = newcomer.ask("map-set model 0").await;
    let allowed: &[_] = match open_step {
        Step::Commit => &["UNKNOWN_NAME"],
        Step::Grant | Step::Revoke => &["UNKNOWN_NAME", "ok"],
        Step::Attach => &["ok"],
        Step::GrantAgain => &["UNKNOWN_NAME", "NOT_GRANTED"],
        Step::Evict | Step::Finished => &["NOT_GRANTED"],
    };
    assert!(allowed.contains(&&*admission), "{admission}");
    if admission == "ok" {
        newcomer.must("holds 1").await;
        if open_step == Step::Revoke {
            assert_eq!(set.summary.importers, 1);
        }
        // The next daemon must know all whom the earlier daemon admitted.
        set.revoke(Grantee::Uid(ALICE)).await.unwrap();
    }
    within(TIMEOUT, "the revoke", async || alice.ask("readable").await == "0").await;
    newcomer.kill().await;
    owner.evict_set("model", Eviction::Force).await.unwrap();
}

async fn start_with_tripwire() -> (Daemon, Arc<Tripwire>) {
    let mut daemon = Setup::default().with_keepers().expecting_warnings().start().await;
    // With this set, the keepers stay through all the trials.
    commit_weights(&daemon.client().await, "other", &[1, 0]).await.unwrap();
    daemon.end(Signal::TERM).await;
    let tripwire = Arc::new(Tripwire::default());
    for chip in [0, 1] {
        tripwire.install(&daemon, chip);
    }
    daemon.start_again().await;
    (daemon, tripwire)
}

/// Returns how many of the three steps were acknowledged.
async fn replace_park_and_restore(owner: &Client) -> usize {
    if commit_version(owner, "model", &[1, 0], 2).await.is_err() {
        return 0;
    }
    if owner.park_set("model").await.is_err() {
        return 1;
    }
    2 + usize::from(owner.restore_set("model", &[1, 0]).await.is_ok())
}

pub async fn a_kill_at_any_step_of_replacing_parking_or_restoring_leaves_one_whole_version() {
    let (mut daemon, tripwire) = start_with_tripwire().await;
    let either = |steps| [(steps, 2, false), (steps, 2, true)];
    let mut expected = [[(0, 1, false), (0, 2, false)], either(1), either(2)].concat();
    expected.push((3, 2, false));
    let outcomes = sweep(expected.len(), async |count| {
        let owner = daemon.client().await;
        commit_version(&owner, "model", &[0], 1).await.unwrap();
        tripwire.daemon.store(daemon.pid(), SeqCst);
        tripwire.left.store(count, SeqCst);
        let steps = replace_park_and_restore(&owner).await;
        tripwire.left.store(0, SeqCst);
        daemon.restart(Signal::KILL).await;
        eprintln!("message {count}: killed after {steps} steps");
        let owner = daemon.client().await;
        assert_eq!(owner.sets(None).await.unwrap().len(), 2);
        let is_parked = summary_of(&owner, "model").await.parked;
        let outcome = (steps, whole_version(&owner, "model").await, is_parked);
        // No second copy may stay behind, on a chip or in host memory.
        owner.evict_set("model", Eviction::Wait(None)).await.unwrap();
        for chip in [0, 1] {
            daemon.wait_for_blocks(chip, 1).await;
            let files = fs::read_dir(format!("/proc/{}/fd", daemon.keeper_pid(chip))).unwrap();
            let mut targets = files.filter_map(|file| fs::read_link(file.unwrap().path()).ok());
            assert!(!targets.any(|it| it.to_string_lossy().contains("npud-parked-set")));
        }
        (outcome, !tripwire.has_tripped.swap(false, SeqCst) && steps == 3)
    });
    assert_eq!(outcomes.await, expected);
    daemon.stop().await;
}

pub async fn a_daemon_that_is_killed_at_any_step_leaves_a_set_whole_or_not_at_all() {
    let (mut daemon, tripwire) = start_with_tripwire().await;
    for (chips, eviction) in [(&[0][..], Eviction::Wait(None)), (&[0, 1], Eviction::Force)] {
        let open_steps = sweep(7, async |count| {
            let (owner, mut alice) =
                (daemon.client().await, Actor::as_user(&daemon, ALICE, "60001").await);
            tripwire.daemon.store(daemon.pid(), SeqCst);
            tripwire.left.store(count, SeqCst);
            let open_step =
                play(&owner, &mut alice, chips, eviction).await.err().unwrap_or(Step::Finished);
            // Memory is freed after the eviction's reply.
            within(TIMEOUT, "the kill or the end", async || {
                tripwire.has_tripped.load(SeqCst)
                    || chips.iter().all(|&it| daemon.kept_objects(it)["memory"] == 1)
            })
            .await;
            tripwire.left.store(0, SeqCst);
            daemon.restart(Signal::KILL).await;
            eprintln!("chips {chips:?}, message {count}: killed during {open_step:?}");
            check(&daemon, &mut alice, chips, open_step).await;
            alice.kill().await;
            let admin = daemon.client().await;
            for chip in [0, 1] {
                daemon.wait_for_blocks(chip, 1).await;
                // The daemon counts a block until the keeper's reply has arrived.
                let device = admin.physical_device(chip);
                within(TIMEOUT, "the count", async || allocated(&device).await == WEIGHTS_BYTES)
                    .await;
            }
            (open_step, !tripwire.has_tripped.swap(false, SeqCst))
        })
        .await;
        assert_eq!(open_steps.len(), 7, "some step was never interrupted: {open_steps:?}");
    }
    assert_weights(&daemon.client().await, "other", &[1, 0]).await;
    daemon.stop().await;
}
