//! Who may see which trace records.

use npud_proto::v1 as pb;
use tokio::sync::mpsc;

use super::Admin;
use crate::broker::access::Peer;
use crate::broker::lease::Call;
use crate::error::{Because, Error, Reason, Result};
use crate::limits;
use crate::quota::{Payer, Resource};
use crate::trace::{self, Filter, Kind, Subscription};

impl Admin {
    pub fn subscribe(
        &self,
        call: Call,
        request: pb::SubscribeRequest,
    ) -> Result<mpsc::Receiver<Result<pb::SubscribeResponse>>> {
        if !trace::is_enabled() {
            return Err(Reason::TracingOff.because("the daemon was started with --no-tracing"));
        }
        let pb::SubscribeRequest { kinds, devices, leases, exact_times } = request;
        limits::FILTER_ENTRIES.check(kinds.len().max(devices.len()).max(leases.len()))?;
        devices
            .iter()
            .try_for_each(|&device| call.peer.chip(&self.host, Some(device)).map(drop))?;
        let kind = |number| {
            let kind = Kind::try_from(number).ok().filter(|&kind| kind != Kind::Unspecified);
            kind.ok_or_else(|| {
                Error::invalid("kinds", format_args!("has {number}, which is no RecordKind"))
            })
        };
        let kinds = kinds.into_iter().map(kind).collect::<Result<_>>()?;
        let (charge, watched) = (call.peer.charge(Resource::Subscriptions, 1)?, devices.clone());
        let sees_all = may_trace_others(&call.peer, &devices);
        if sees_all {
            let chips = if devices.is_empty() { "all".to_owned() } else { format!("{devices:?}") };
            call.peer.audit_admin("trace all users", format_args!("devices: {chips}"));
        }
        let audience = (!sees_all).then_some(call.origin.audience);
        let subscription =
            Subscription::new(Filter { kinds, devices, leases, audience, exact_times })?;

        let (responses, receiver) = mpsc::channel(1);
        tokio::spawn(async move {
            let (sender, peer) = (&responses, &call.peer);
            let forward = async move {
                let _charge = charge;
                let mut response = pb::SubscribeResponse::default();
                while sender.send(Ok(response)).await.is_ok() {
                    tokio::select! { next = subscription.next() => response = next, () = sender.closed() => break }
                    // A reload may have taken the right away.
                    if sees_all && !may_trace_others(peer, &watched) {
                        peer.check_admin("trace other users")?;
                    }
                }
                Ok(())
            };
            if let Err(error) = call.while_leased(forward).await {
                let _ = responses.send(Err(error)).await;
            }
        });
        Ok(receiver)
    }
}

/// `devices` is a subscription's filter.
fn may_trace_others(peer: &Peer, devices: &[u32]) -> bool {
    peer.is_admin() || (!devices.is_empty() && devices.iter().all(|&id| peer.is_admin_on(id)))
}
