//! The connection to each later daemon. It confirms attachments, hears their notices, and detaches.

use std::collections::BTreeMap;
use std::future::pending;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use npud_proto::v1 as pb;
use npud_proto::v1::device_service_client::DeviceServiceClient;
use npud_proto::v1::hold_response::Event as HoldEvent;
use npud_proto::v1::lease_service_client::LeaseServiceClient;
use npud_proto::v1::share_service_client::ShareServiceClient;
use tokio::time::{Instant, sleep, timeout};
use tonic::Streaming;
use tonic::transport::Channel;

use super::keeper::{Keeper, Life};
use super::{ANSWER_TIME, KeptAttachments, Stage};
use crate::connection::keepalive::read_lease;
use crate::connection::target::Target;
use crate::{Error, Reason};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE_TO_CONNECT: Duration = Duration::from_secs(1);
/// A daemon that does not know an attachment may learn of it later, when its keeper answers.
const LONGEST_PAUSE_TO_ASK_AGAIN: Duration = Duration::from_secs(4);
/// A daemon shows a keeper shortly before it has taken over the keeper's attachments.
const TAKEOVER_TIME: Duration = Duration::from_secs(2);
const CALLS_AT_ONCE: usize = 32;

/// A connection to one daemon. Its calls name no lease and no run.
struct Link {
    channel: Channel,
    /// Absent if the daemon refused a lease, as it does at a quota. The other calls need none.
    hold: Option<Streaming<pb::HoldResponse>>,
    /// The attachments that the last round of `Detach` calls found to be gone, and since when.
    seemed_gone: BTreeMap<u64, Instant>,
}

impl Link {
    async fn open(target: &Target) -> Option<Self> {
        let channel = target.channel().await.ok()?;
        let hold = async {
            let mut leases = LeaseServiceClient::new(channel.clone());
            let mut events = leases.hold(pb::HoldRequest::default()).await.ok()?.into_inner();
            read_lease(&mut events).await.ok().map(|_| events)
        };
        Some(Self { hold: hold.await, channel, seemed_gone: BTreeMap::new() })
    }

    fn shares(&self) -> ShareServiceClient<Channel> {
        ShareServiceClient::new(self.channel.clone())
    }
}

impl KeptAttachments {
    /// Never returns.
    pub(super) async fn follow_daemons(&self) {
        let (mut link, mut pause) = (None, FIRST_PAUSE);
        loop {
            let mut waiters = Vec::new();
            self.state.send_modify(|state| waiters = std::mem::take(&mut state.detach_waiters));
            if link.is_none() {
                link = timeout(ANSWER_TIME, Link::open(&self.target)).await.ok().flatten();
            }
            if let Some(link) = &mut link {
                let _ = timeout(ANSWER_TIME, self.send_detaches(link)).await;
                let _ = timeout(ANSWER_TIME, self.confirm(link)).await;
            }
            // The records of these attachments have ended with their keepers.
            let detaching = self.keepers_in(Stage::Detaching).into_iter();
            detaching.filter(|(_, it)| it.life() == Life::Dead).for_each(|(id, _)| self.remove(id));
            drop(waiters);

            link.take_if(|link| link.hold.is_none());
            let is_connected = link.is_some();
            let longest =
                if is_connected { LONGEST_PAUSE_TO_ASK_AGAIN } else { LONGEST_PAUSE_TO_CONNECT };
            let has_questions = {
                let state = self.state.borrow();
                state.has(Stage::Unconfirmed) || state.has(Stage::Detaching)
            };
            pause = tokio::select! {
                biased;
                () = self.hear_notices(link.as_mut().and_then(|link| link.hold.as_mut())) => {
                    link = None;
                    self.state.send_modify(|state| state.unconfirm(&self.notices));
                    sleep(FIRST_PAUSE).await;
                    FIRST_PAUSE
                }
                () = self.ask_now.notified() => FIRST_PAUSE,
                () = sleep(pause), if has_questions || !is_connected => longest.min(2 * pause),
            };
        }
    }

    /// Returns when the `Hold` call ends.
    async fn hear_notices(&self, hold: Option<&mut Streaming<pb::HoldResponse>>) {
        let Some(hold) = hold else { return pending().await };
        while let Ok(Some(response)) = hold.message().await {
            match response.event {
                Some(HoldEvent::Notice(notice)) => {
                    self.lose(notice.attachment, notice.cause.unwrap_or_default().into());
                }
                Some(HoldEvent::Superseded(it)) if self.contains(it.attachment) => {
                    self.notices.post_superseded(it.attachment);
                }
                _ => {}
            }
        }
    }

    async fn confirm(&self, link: &mut Link) {
        let checks = self.keepers_in(Stage::Unconfirmed).into_iter().map(|(attachment, _)| {
            let (mut shares, request) = (link.shares(), pb::CheckAttachmentRequest { attachment });
            async move { (attachment, shares.check_attachment(request).await) }
        });
        let mut answers = stream::iter(checks.collect::<Vec<_>>()).buffer_unordered(CALLS_AT_ONCE);
        while let Some((attachment, answer)) = answers.next().await {
            if answer.as_ref().is_ok_and(|answer| answer.get_ref().superseded) {
                self.notices.post_superseded(attachment);
            }
            match answer.map(|answer| answer.into_inner().loss) {
                Ok(Some(cause)) => self.lose(attachment, cause.into()),
                Ok(None) if link.hold.is_some() => self.edit(attachment, |entry| {
                    if entry.stage == Stage::Unconfirmed {
                        entry.stage = Stage::Confirmed;
                    }
                }),
                // `UNKNOWN_HANDLE` is no loss, because this daemon may not use the keeper.
                _ => {}
            }
        }
    }

    async fn send_detaches(&self, link: &mut Link) {
        let calls = self.keepers_in(Stage::Detaching).into_iter().map(|(attachment, keeper)| {
            let (mut shares, request) = (link.shares(), pb::DetachRequest { attachment });
            async move { (attachment, keeper, shares.detach(request).await.map_err(Error::from)) }
        });
        let mut answers = stream::iter(calls.collect::<Vec<_>>()).buffer_unordered(CALLS_AT_ONCE);
        let mut unknown = Vec::new();
        while let Some((attachment, keeper, answer)) = answers.next().await {
            match answer {
                Ok(_) => self.remove(attachment),
                Err(error) if error.is(Reason::UnknownHandle) => unknown.push((attachment, keeper)),
                Err(_) => {}
            }
        }
        let seemed_gone = std::mem::take(&mut link.seemed_gone);
        if unknown.is_empty() {
            return;
        }
        let mut service = DeviceServiceClient::new(link.channel.clone());
        let Ok(listed) = service.list_devices(pb::ListDevicesRequest {}).await else { return };
        for (attachment, keeper) in unknown {
            let since = seemed_gone.get(&attachment).copied().unwrap_or_else(Instant::now);
            match knows_all_records(&listed.get_ref().devices, &keeper) {
                true if since.elapsed() >= TAKEOVER_TIME => self.remove(attachment),
                true => _ = link.seemed_gone.insert(attachment, since),
                false => {}
            }
        }
    }
}

/// Whether a daemon with these chips would know an attachment that `keeper` still had a record of.
/// If not, a later daemon could find the record, and would then wait for this process.
fn knows_all_records(devices: &[pb::Device], keeper: &Keeper) -> bool {
    let chip = devices.iter().find(|device| device.id == keeper.device);
    chip.and_then(|chip| chip.keeper.as_ref()).is_some_and(|used| {
        used.error.is_none()
            && (used.bare_tgid == Some(keeper.bare_tgid) || keeper.life() != Life::Alive)
    })
}
