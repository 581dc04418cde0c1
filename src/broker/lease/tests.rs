//! The rules of leases and of their handles, on a paused clock.

use std::sync::Arc;
use std::time::Duration;

use npud_proto::v1::{self as pb, hold_response::Event};
use parking_lot::Mutex;
use tokio::sync::mpsc::Receiver;
use tokio::time::sleep;

use super::*;
use crate::broker::access::{Accounts, Credentials, Peer, Policy, User};
use crate::device::Workers;
use crate::error::{Because, Reason, Result};
use crate::quota::Resource;

const IDLE_TIME: Duration = Duration::from_secs(80);
const GRACE_TIME: Duration = Duration::from_secs(30);
const SECOND: Duration = Duration::from_secs(1);

/// An object that records each of its ends.
#[derive(Clone, Default)]
struct Probe(Arc<Mutex<Vec<&'static str>>>);

impl Object for Probe {
    fn kind() -> &'static str {
        "probe"
    }

    fn is_on(&self, _: u32) -> bool {
        true
    }

    fn holding(&self) -> Holding<'_> {
        Holding::Nothing
    }

    fn end(&self, ending: Ending<'_>) {
        self.0.lock().push(match ending {
            Ending::Released => "released",
            Ending::Abandoned => "abandoned",
            Ending::Reset(_) => "reset",
        });
    }
}

fn leases() -> Arc<Leases> {
    Leases::start(&Workers::default(), IDLE_TIME, GRACE_TIME)
}

fn peer(name: &str) -> Arc<Peer> {
    let credentials =
        Credentials::remote(User::certificate(name).unwrap(), ([127, 0, 0, 1], 1).into());
    Accounts::new(Policy::default()).accept(credentials).0
}

fn call(leases: &Leases, peer: &Arc<Peer>, lease: Option<u64>) -> Result<Call> {
    leases.call(peer.clone(), lease, Default::default())
}

async fn hold(
    leases: &Arc<Leases>,
    peer: &Arc<Peer>,
    resumable: bool,
    resume: u64,
) -> (u64, Receiver<Result<pb::HoldResponse>>) {
    let mut events = leases.hold(peer.clone(), pb::HoldRequest { resumable, resume }).unwrap();
    let Some(Event::Lease(id)) = events.recv().await.unwrap().unwrap().event else { panic!() };
    (id, events)
}

fn reason<T>(outcome: Result<T>) -> Reason {
    outcome.err().unwrap().reason()
}

#[tokio::test(start_paused = true)]
async fn a_default_lease_ends_only_after_the_idle_time_with_no_call_running() {
    let (leases, alice) = (leases(), peer("alice"));
    let running = call(&leases, &alice, None).unwrap();
    let id = running.lease.id;
    sleep(3 * IDLE_TIME).await;
    drop(running);
    sleep(IDLE_TIME - SECOND).await;
    assert!(leases.find(id).is_some());
    sleep(7 * SECOND).await;
    assert!(leases.find(id).is_none());
    assert_ne!(call(&leases, &alice, None).unwrap().lease.id, id);
}

#[tokio::test(start_paused = true)]
async fn a_held_lease_is_never_idle_and_ends_with_its_keepalive() {
    let (leases, alice) = (leases(), peer("alice"));
    let (id, keepalive) = hold(&leases, &alice, false, 0).await;
    sleep(10 * IDLE_TIME).await;
    assert!(call(&leases, &alice, Some(id)).is_ok());
    assert_eq!(
        reason(leases.hold(alice.clone(), pb::HoldRequest { resumable: true, resume: id })),
        Reason::NotResumable
    );
    drop(keepalive);
    sleep(Duration::from_millis(1)).await;
    assert_eq!(reason(call(&leases, &alice, Some(id))), Reason::UnknownLease);
    assert_eq!(alice.quota(Resource::Leases).used, 0);
}

#[tokio::test(start_paused = true)]
async fn a_resumable_lease_gets_a_new_grace_time_after_each_break() {
    let (leases, first, second) = (leases(), peer("alice"), peer("alice"));
    let (id, _) = hold(&leases, &first, true, 0).await;
    sleep(GRACE_TIME - SECOND).await;
    assert_eq!(hold(&leases, &second, true, id).await.0, id);
    assert!(first.disconnect.is_cancelled() && !second.disconnect.is_cancelled());
    sleep(GRACE_TIME - SECOND).await;
    assert!(leases.find(id).is_some());
    sleep(2 * SECOND).await;
    assert!(leases.find(id).is_none());
}

#[tokio::test(start_paused = true)]
async fn another_user_can_use_neither_a_lease_nor_its_handles() {
    let (leases, alice, bob) = (leases(), peer("alice"), peer("bob"));
    let (owner, other) = (call(&leases, &alice, None).unwrap(), call(&leases, &bob, None).unwrap());
    let handle = owner.add(|_| Probe::default()).unwrap();
    assert_eq!(reason(call(&leases, &bob, Some(owner.lease.id))), Reason::UnknownLease);
    assert_eq!(reason(other.get::<Probe>(handle)), Reason::UnknownHandle);
    assert_eq!(reason(other.release::<Probe>(handle)), Reason::UnknownHandle);
    assert_eq!(reason(owner.get::<crate::device::Event>(handle)), Reason::UnknownHandle);
    assert!(owner.get::<Probe>(handle).unwrap().0.lock().is_empty());
}

#[tokio::test(start_paused = true)]
async fn each_object_ends_once_even_while_a_call_still_holds_it() {
    let (leases, alice) = (leases(), peer("alice"));
    let (call, probes) = (call(&leases, &alice, None).unwrap(), [(); 4].map(|()| Probe::default()));
    let [released, reset, abandoned] =
        [0, 1, 2].map(|it| call.add(|_| probes[it].clone()).unwrap());
    let _still_held = call.get::<Probe>(abandoned).unwrap();
    call.release::<Probe>(released).unwrap();
    call.lease.destroy_by_reset(reset, &Reason::DeviceReset.because("reset"));
    assert_eq!(reason(call.release::<Probe>(released)), Reason::UnknownHandle);
    assert_eq!(reason(call.release::<Probe>(reset)), Reason::DeviceReset);
    leases.release(&call);
    leases.release(&call);
    assert_eq!(reason(call.add(|_| probes[3].clone())), Reason::LeaseEnded);
    let ends = probes.map(|probe| probe.0.lock().join(" "));
    assert_eq!(ends, ["released", "reset", "abandoned", "abandoned"]);
    assert_eq!(alice.quota(Resource::Handles).used, 0);
}

#[tokio::test(start_paused = true)]
async fn a_handle_that_was_given_to_the_user_outlives_the_lease() {
    let (leases, alice, probe) = (leases(), peer("alice"), Probe::default());
    let first = call(&leases, &alice, None).unwrap();
    let handle = first.add(|_| probe.clone()).unwrap();
    assert_eq!(first.lock_handles(handle, &[handle + 1]).err(), Some(handle + 1));
    first.lock_handles(handle, &[]).unwrap().give_to_user(handle, Arc::new(probe.clone()));
    leases.release(&first);
    assert!(call(&leases, &alice, None).unwrap().get::<Probe>(handle).is_ok());
    assert!(probe.0.lock().is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_end_of_a_lease_ends_its_waiting_calls_and_tells_its_keepalive() {
    let (leases, alice) = (leases(), peer("alice"));
    let (id, mut keepalive) = hold(&leases, &alice, false, 0).await;
    let call = call(&leases, &alice, Some(id)).unwrap();
    let (outcome, ()) =
        tokio::join!(call.while_leased(std::future::pending::<Result<()>>()), async {
            sleep(SECOND).await;
            leases.release(&call);
        });
    assert_eq!(reason(outcome), Reason::LeaseEnded);
    assert_eq!(reason(keepalive.recv().await.unwrap()), Reason::LeaseEnded);
}
