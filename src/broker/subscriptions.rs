//! Who may see which trace records.

use npud_proto::v1 as pb;
use tokio::sync::mpsc;

use super::Call;
use crate::error::{Code, Error, Result};
use crate::limits;
use crate::quota::{Payer, Resource};
use crate::trace::{self, Filter, Kind, Subscription};

impl Call {
    pub fn subscribe(
        self,
        request: pb::SubscribeRequest,
    ) -> Result<mpsc::Receiver<Result<pb::SubscribeResponse>>> {
        if !trace::is_enabled() {
            return Err(Code::FailedPrecondition
                .because("TRACING_OFF", "the daemon was started with --no-tracing"));
        }
        let pb::SubscribeRequest { kinds, devices, leases, exact_times } = request;
        limits::FILTER_ENTRIES.check(kinds.len().max(devices.len()).max(leases.len()))?;
        devices.iter().try_for_each(|&device| self.chip(Some(device)).map(drop))?;
        let kind = |number| {
            let kind = Kind::try_from(number).ok().filter(|&kind| kind != Kind::Unspecified);
            kind.ok_or_else(|| {
                Error::invalid("kinds", format_args!("has {number}, which is no RecordKind"))
            })
        };
        let kinds = kinds.into_iter().map(kind).collect::<Result<_>>()?;
        let (charge, watched) = (self.peer.charge(Resource::Subscriptions, 1)?, devices.clone());
        let sees_all = self.may_trace_others(&devices);
        if sees_all {
            let chips = if devices.is_empty() { "all".to_owned() } else { format!("{devices:?}") };
            self.peer.audit_admin("trace all users", format_args!("devices: {chips}"));
        }
        let audience = (!sees_all).then_some(self.origin.audience);
        let subscription =
            Subscription::new(Filter { kinds, devices, leases, audience, exact_times })?;

        let (responses, receiver) = mpsc::channel(1);
        tokio::spawn(async move {
            let (sender, call) = (&responses, &self);
            let forward = async move {
                let _charge = charge;
                let mut response = pb::SubscribeResponse::default();
                while sender.send(Ok(response)).await.is_ok() {
                    tokio::select! { next = subscription.next() => response = next, () = sender.closed() => break }
                    // A reload may have taken the right away.
                    if sees_all && !call.may_trace_others(&watched) {
                        call.peer.check_admin("trace other users")?;
                    }
                }
                Ok(())
            };
            if let Err(error) = self.while_leased(forward).await {
                let _ = responses.send(Err(error)).await;
            }
        });
        Ok(receiver)
    }

    /// `devices` is a subscription's filter.
    fn may_trace_others(&self, devices: &[u32]) -> bool {
        self.peer.is_admin()
            || (!devices.is_empty() && devices.iter().all(|&id| self.peer.is_admin_on(id)))
    }

    /// Records something that this call has just done.
    pub(super) fn note(
        &self,
        kind: Kind,
        name: &'static str,
        device: u32,
        describe: impl FnOnce(&mut trace::Record),
    ) {
        trace::note(kind, name, Some(device), &self.origin, describe);
    }
}
