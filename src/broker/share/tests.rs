//! The rules of a share, on a paused clock. The importer is a child process that only sleeps.

use std::process::{Child, Command};

use futures_util::FutureExt;
use npud_acl::IpcName;
use npud_proto::v1::{self as pb, hold_response::Event};
use tokio::sync::mpsc::Receiver;
use tokio::time::Instant;

use super::relay::{OWNER_TIMEOUT, Publication};
use super::*;
use crate::broker::access::{Accounts, Credentials, Policy};
use crate::broker::memory::Memory;
use crate::device::Importer;
use crate::error::Reason;
use crate::test_support::{self as support, NEVER};

const IMPORTER_UID: u32 = 60_002;

struct Client {
    call: Call,
    events: Receiver<Result<pb::HoldResponse>>,
}

struct Rig {
    shares: Arc<Shares>,
    owner: Client,
    importer: Client,
    process: Child,
    buffer: u64,
    share: Arc<Share>,
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

async fn client(leases: &Arc<Leases>, uid: u32, pid: u32) -> Client {
    let (peer, _) =
        Accounts::new(Policy::default()).accept(Credentials::local(uid, vec![], pid, None));
    let mut events = leases.hold(peer.clone(), pb::HoldRequest::default()).unwrap();
    let Some(Event::Lease(id)) = events.recv().await.unwrap().unwrap().event else { panic!() };
    Client { call: leases.call(peer, Some(id), Default::default()).unwrap(), events }
}

impl Rig {
    async fn new() -> Self {
        let host = support::host();
        let leases = Leases::start(&host.workers, NEVER, NEVER);
        let process = Command::new("sleep").arg("120").spawn().unwrap();
        let owner = client(&leases, 60_001, std::process::id()).await;
        let importer = client(&leases, IMPORTER_UID, process.id()).await;
        let request = pb::AllocateRequest { device: Some(0), size_bytes: 64, shareable: true };
        let buffer = Memory::new(host.clone(), false).allocate(&owner.call, request).await.unwrap();
        let shares = Arc::new(Shares::new(host, leases));
        let share = shares.share_of(&owner.call.get(buffer).unwrap()).unwrap();
        Self { shares, owner, importer, process, buffer, share }
    }

    async fn grant(&self, access: pb::Access) {
        let grant = pb::Grant::new(pb::grantee::Who::Uid(IMPORTER_UID), access);
        let target = self.shares.grant_target(&self.owner.call, self.buffer).unwrap();
        target.grant(&self.owner.call, grant).await.unwrap();
    }

    async fn attach(&self) -> std::result::Result<pb::AttachResponse, Reason> {
        let request = pb::AttachRequest { buffer: self.buffer, ..Default::default() };
        self.shares
            .attach(Default::default(), &self.importer.call, request)
            .await
            .map_err(|error| error.reason())
    }

    fn detach(&self, attached: &pb::AttachResponse) {
        drop(self.shares.detach(&self.importer.call.peer, attached.attachment).unwrap());
    }

    fn free(&self) {
        self.owner.call.release::<BufferEntry>(self.buffer).unwrap();
    }

    async fn notice(&mut self) -> (u64, String) {
        let event = self.importer.events.recv().await.unwrap().unwrap().event;
        let Some(Event::Notice(notice)) = event else { panic!("{event:?}") };
        (notice.attachment, notice.cause.unwrap().reason)
    }

    fn publication(&self) -> Publication {
        let (call, ipc_name) = (&self.owner.call, IpcName::new(b"name").unwrap());
        let (owner, lease) = (call.peer.live_process().unwrap().key(), call.lease.clone());
        Publication {
            owner,
            lease,
            ipc_name,
            offset: 0,
            listing: None,
            relay: self.shares.relay.clone(),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn attaching_needs_a_grant_that_allows_it() {
    let rig = Rig::new().await;
    assert_eq!(rig.attach().await.unwrap_err(), Reason::UnknownHandle);
    rig.grant(pb::Access::Use).await;
    assert_eq!(rig.attach().await.unwrap_err(), Reason::NotGranted);
    assert!(rig.share.importers().is_empty());
    rig.grant(pb::Access::Attach).await;
    assert_eq!(rig.attach().await.unwrap().bare_tgid, rig.process.id());
}

#[tokio::test(start_paused = true)]
async fn a_narrower_grant_destroys_the_name_and_tells_the_importer() {
    let mut rig = Rig::new().await;
    rig.grant(pb::Access::Attach).await;
    let first = rig.attach().await.unwrap();
    rig.grant(pb::Access::Attach).await;
    assert_eq!(rig.attach().await.inspect(|it| rig.detach(it)).unwrap().name, first.name);
    rig.grant(pb::Access::Use).await;
    assert_eq!(rig.notice().await, (first.attachment, "REVOKED".into()));
    rig.grant(pb::Access::Attach).await;
    assert_ne!(rig.attach().await.unwrap().name, first.name);
}

#[tokio::test(start_paused = true)]
async fn a_process_that_has_detached_is_still_whitelisted_so_a_revoke_destroys_the_name() {
    let rig = Rig::new().await;
    rig.grant(pb::Access::Attach).await;
    let first = rig.attach().await.inspect(|it| rig.detach(it)).unwrap();
    rig.grant(pb::Access::Use).await;
    rig.grant(pb::Access::Attach).await;
    assert_ne!(rig.attach().await.unwrap().name, first.name);
}

#[tokio::test(start_paused = true)]
async fn a_process_that_attaches_under_ever_new_leases_is_remembered_in_bounded_room() {
    let mut rig = Rig::new().await;
    rig.grant(pb::Access::Attach).await;
    let first = rig.attach().await.unwrap();
    for _ in 0..300 {
        rig.shares.leases.release(&rig.importer.call);
        rig.importer = client(&rig.shares.leases, IMPORTER_UID, rig.process.id()).await;
        rig.detach(&rig.attach().await.unwrap());
    }
    assert!(rig.share.admission_count() < 100);
    rig.grant(pb::Access::Use).await;
    assert_eq!(rig.notice().await, (first.attachment, "REVOKED".into()));
}

#[tokio::test(start_paused = true)]
async fn an_attachment_keeps_a_freed_buffer_writable_until_its_process_dies() {
    let mut rig = Rig::new().await;
    rig.grant(pb::Access::Attach).await;
    rig.attach().await.unwrap();
    rig.free();
    let buffer = rig.share.buffer().unwrap();
    assert!(buffer.end_of_waits().is_none() && rig.share.all_detached().now_or_never().is_none());
    rig.process.kill().unwrap();
    rig.share.all_detached().await;
    assert_eq!(buffer.end_of_waits().map(|cause| cause.reason()), Some(Reason::BufferFreed));
    drop(buffer);
    assert!(rig.share.buffer().is_none());
}

#[tokio::test(start_paused = true)]
async fn attaching_is_refused_until_every_eviction_has_given_up() {
    let rig = Rig::new().await;
    rig.grant(pb::Access::Attach).await;
    let (first, second) = (rig.share.begin_eviction(), rig.share.begin_eviction());
    drop(first);
    assert_eq!(rig.attach().await.unwrap_err(), Reason::Evicting);
    drop(second);
    assert!(rig.attach().await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_stop_tells_the_importers_and_waits_only_briefly_for_them() {
    let mut rig = Rig::new().await;
    rig.grant(pb::Access::Attach).await;
    let attached = rig.attach().await.unwrap();
    let start = Instant::now();
    rig.shares.dismiss_importers().await;
    assert_eq!(start.elapsed(), IMPORTERS_TIME);
    assert_eq!(rig.notice().await, (attached.attachment, "STOPPING".into()));
    assert_eq!(rig.attach().await.unwrap_err(), Reason::Stopping);
}

#[tokio::test(start_paused = true)]
async fn a_whitelist_order_fails_if_the_publisher_is_silent_or_loses_its_lease() {
    let rig = Rig::new().await;
    let (importer, start) = (Importer { bare_tgid: rig.process.id(), sdid: None }, Instant::now());
    let silent = rig.publication().whitelist(importer).await;
    assert_eq!(
        (silent.unwrap_err().reason(), start.elapsed()),
        (Reason::OwnerSilent, OWNER_TIMEOUT)
    );
    let pending = rig.publication().whitelist(importer);
    rig.shares.leases.release(&rig.owner.call);
    assert_eq!(pending.await.unwrap_err().reason(), Reason::OwnerGone);
    assert!(rig.shares.relay.is_empty());
}
