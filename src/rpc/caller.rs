//! What every RPC does around its own work: identifies its caller, and traces its entry and exit.

use std::sync::Arc;

use npud_proto::v1::command::Kind as Command;
use npud_proto::{CORRELATION_KEY, EXTERNAL_ID_KEY, LEASE_KEY, RUN_KEY};
use tonic::{Request, Response, Status};

use crate::broker::{Broker, Call, Peer, command};
use crate::device::Output;
use crate::error::{Because, Error, Reason, Result};
use crate::metrics::Method;
use crate::trace::{self, Activity, Kind, Name, Origin};

pub struct Api(pub Arc<Broker>);

/// A request's caller, who may or may not need a lease.
pub struct Caller<'a> {
    broker: &'a Arc<Broker>,
    pub peer: Arc<Peer>,
    lease: Option<u64>,
    origin: Origin,
}

/// The end of a call whose start has been traced.
pub struct Exit {
    correlation_id: u64,
    activity: Option<Activity>,
}

impl Api {
    pub async fn answer<'a, Input, Answer, Work: Future<Output = Result<Answer>>>(
        &'a self,
        method: &Method,
        request: Request<Input>,
        work: impl FnOnce(Caller<'a>, Input) -> Work,
    ) -> std::result::Result<Response<Answer>, Status> {
        let began = method.begin();
        let caller = self.identify(&request).inspect_err(|error| method.end(began, Some(error)))?;
        let exit = caller.enter(method.name);
        let outcome = match caller.peer.check_accepted(method.name) {
            Ok(()) => work(caller, request.into_inner()).await,
            Err(error) => Err(error),
        };
        method.end(began, outcome.as_ref().err());
        exit.reply(outcome)
    }

    fn identify<T>(&self, request: &Request<T>) -> Result<Caller<'_>> {
        let peer = request.extensions().get::<Arc<Peer>>().cloned();
        let peer = peer.ok_or_else(|| Reason::NoPeer.because("the connection has no identity"))?;
        let number = |key| {
            let parse =
                |value: &tonic::metadata::AsciiMetadataValue| value.to_str().ok()?.parse().ok();
            let parsed = request.metadata().get(key).map(parse);
            parsed
                .map(|number| {
                    number.ok_or_else(|| Error::invalid(key, "is not a 64-bit number in decimal"))
                })
                .transpose()
        };
        number(RUN_KEY)?.map_or(Ok(()), |run| self.0.leases.handles.check_run(run))?;
        Ok(self.caller(peer, number(LEASE_KEY)?, number(EXTERNAL_ID_KEY)?.unwrap_or(0)))
    }

    pub fn caller(&self, peer: Arc<Peer>, lease: Option<u64>, external_id: u64) -> Caller<'_> {
        let mut origin = peer.origin(lease, external_id);
        if lease.is_none() && trace::is_watched() {
            origin.lease = self.0.leases.default_lease_of(&peer).unwrap_or(0);
        }
        Caller { broker: &self.0, peer, lease, origin }
    }
}

impl Caller<'_> {
    pub fn enter(&self, method: &'static str) -> Exit {
        trace::note(Kind::ApiEnter, method, None, &self.origin, |_| ());
        let activity = Activity::begin(Kind::ApiExit, None, &self.origin, || Name::Fixed(method));
        Exit { correlation_id: self.origin.correlation_id, activity }
    }

    pub fn call(self) -> Result<Call> {
        self.broker.leases.call(self.peer, self.lease, self.origin)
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
