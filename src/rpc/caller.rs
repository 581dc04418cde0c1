//! What every RPC does around its own work: identifies its caller, and traces its entry and exit.

use std::sync::Arc;

use npud_proto::v1::command::Kind as Command;
use npud_proto::{
    ACCEPT_CHANGED_KEY, ATTEMPT_KEY, CORRELATION_KEY, EXTERNAL_ID_KEY, LEASE_KEY, OFFSETS_KEY,
    RUN_KEY,
};
use tonic::codegen::http::HeaderMap;
use tonic::{Response, Status};

use super::http2::{Body, Incoming, Messages};
use crate::broker::{AttachOptions, Broker, Call, Peer, command};
use crate::device::Output;
use crate::error::{Error, Result};
use crate::metrics::Method;
use crate::trace::{self, Activity, Kind, Name, Origin};

/// A keeper's attachments keep their ids when the daemon restarts.
const FOR_ANY_RUN: [&str; 3] = ["check_attachment", "detach", "renew_attachment"];

/// This call tells a refused caller who it is, and its request has no fields.
pub const FOR_ANY_CALLER: &str = "describe_caller";

pub struct Api(pub Arc<Broker>);

/// A request's caller, who may or may not need a lease.
pub struct Caller<'a> {
    pub broker: &'a Arc<Broker>,
    pub peer: Arc<Peer>,
    pub attach_options: AttachOptions,
    lease: Option<u64>,
    origin: Origin,
    is_spare: bool,
}

/// The end of a call whose start has been traced.
pub struct Exit {
    correlation_id: u64,
    activity: Option<Activity>,
}

pub fn number_in(headers: &HeaderMap, key: &str) -> Result<Option<u64>> {
    let Some(value) = headers.get(key) else { return Ok(None) };
    let number = value.to_str().ok().and_then(|text| text.parse().ok());
    number.map(Some).ok_or_else(|| Error::invalid(key, "is not a 64-bit number in decimal"))
}

impl Api {
    pub async fn answer<'a, Work: Future<Output = Result<Body>>>(
        &'a self,
        method: &Method,
        Incoming { head, messages, connection, is_spare, .. }: Incoming,
        work: impl FnOnce(Caller<'a>, Messages) -> Work,
    ) -> std::result::Result<Response<Body>, Status> {
        let began = method.begin();
        let caller = self.identify(connection.peer.clone(), &head.headers, method.name);
        drop(head);
        let caller = caller.inspect_err(|error| method.end(began, Some(error)))?;
        let exit = caller.enter(method.name);
        let accepted = match method.name {
            FOR_ANY_CALLER => Ok(()),
            name => caller.peer.check_accepted(name),
        };
        let outcome = match accepted {
            Ok(()) => work(Caller { is_spare, ..caller }, messages).await,
            Err(error) => Err(error),
        };
        method.end(began, outcome.as_ref().err());
        exit.reply(outcome)
    }

    fn identify(&self, peer: Arc<Peer>, headers: &HeaderMap, method: &str) -> Result<Caller<'_>> {
        let number = |key| number_in(headers, key);
        let has_keepers = self.0.host.has_keepers();
        let run = number(RUN_KEY)?.filter(|_| !(has_keepers && FOR_ANY_RUN.contains(&method)));
        run.map_or(Ok(()), |run| self.0.leases.handles.check_run(run, has_keepers))?;
        let caller = self.caller(peer, number(LEASE_KEY)?, number(EXTERNAL_ID_KEY)?.unwrap_or(0));
        if method != "attach" {
            return Ok(caller);
        }
        let attach_options = AttachOptions {
            attempt: number(ATTEMPT_KEY)?,
            applies_offsets: number(OFFSETS_KEY)? == Some(1),
            accepts_changed: number(ACCEPT_CHANGED_KEY)? == Some(1),
        };
        Ok(Caller { attach_options, ..caller })
    }

    pub fn caller(&self, peer: Arc<Peer>, lease: Option<u64>, external_id: u64) -> Caller<'_> {
        let mut origin = peer.origin(lease, external_id);
        if lease.is_none() && trace::is_watched() {
            origin.lease = self.0.leases.default_lease_of(&peer).unwrap_or(0);
        }
        Caller {
            broker: &self.0,
            peer,
            attach_options: AttachOptions::default(),
            lease,
            origin,
            is_spare: false,
        }
    }
}

impl Caller<'_> {
    pub fn enter(&self, method: &'static str) -> Exit {
        trace::note(Kind::ApiEnter, method, None, &self.origin, |_| ());
        let activity = Activity::begin(Kind::ApiExit, None, &self.origin, || Name::Fixed(method));
        Exit { correlation_id: self.origin.correlation_id, activity }
    }

    pub fn call(self) -> Result<Call> {
        let mut call = self.broker.leases.call(self.peer, self.lease, self.origin)?;
        call.is_spare = self.is_spare;
        Ok(call)
    }

    pub async fn execute(self, command: Command) -> Result<Output> {
        command::execute(&self.call()?, command).await
    }
}

impl Exit {
    /// Returns the call's correlation id.
    pub fn end(self, error: Option<&Error>) -> u64 {
        if let Some(activity) = self.activity {
            activity.end(error);
        }
        self.correlation_id
    }

    fn reply<T>(self, outcome: Result<T>) -> std::result::Result<Response<T>, Status> {
        let correlation_id = self.end(outcome.as_ref().err());
        let mut reply = outcome.map(Response::new).map_err(Status::from);
        if correlation_id != 0 {
            let metadata = reply.as_mut().map_or_else(Status::metadata_mut, Response::metadata_mut);
            metadata.insert(CORRELATION_KEY, correlation_id.into());
        }
        reply
    }
}
