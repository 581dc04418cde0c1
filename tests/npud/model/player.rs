//! Takes each step on the daemon and in the model, and compares the two.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use npud_client::{Client, Error, Grant, Result};
use npud_proto::v1::{self as pb, Comparison, SignalOp, command_result::Value, grantee::Who};
use tokio::task::JoinHandle;

use super::oracle::{Expected, FAILURES, Model, Owner, PendingWait};
use super::seat::Seat;
use super::step::*;
use super::wire::Wire;
use crate::support::bare::{self, under};
use crate::support::*;

type Outcome = Result<Option<Value>>;

pub struct Player<'a> {
    pub model: Model,
    daemon: &'a Daemon,
    admin: Client,
    seats: Vec<Seat>,
    /// These three have an entry for each of the model's.
    buffers: Vec<u64>,
    leases: Vec<u64>,
    waits: Vec<JoinHandle<Outcome>>,
    outcomes: BTreeMap<String, u64>,
}

impl<'a> Player<'a> {
    pub async fn connect(server: &'a TlsServer) -> Self {
        let (mut model, mut seats) = (Model::default(), Vec::new());
        for (client, user) in CLIENTS.into_iter().enumerate() {
            seats.push(Seat::connect(server, user).await);
            model.begin_lease(client);
        }
        Self {
            model,
            daemon: &server.daemon,
            admin: server.daemon.client().await,
            leases: seats.iter().map(|seat| seat.lease).collect(),
            seats,
            buffers: Vec::new(),
            waits: Vec::new(),
            outcomes: BTreeMap::new(),
        }
    }

    #[track_caller]
    fn compare(&mut self, seen: Outcome, expected: Expected<Option<Value>>) {
        let outcome = match (&seen, &expected) {
            (Ok(Some(Value::Data(seen))), Ok(Some(Value::Data(expected)))) => {
                assert_same(seen, expected, "a read");
                "ok"
            }
            (Ok(seen), Ok(expected)) if seen == expected => "ok",
            (Err(error), Err(reasons)) if reasons.contains(&error.reason()) => error.reason(),
            _ => {
                let [seen, expected] = [format!("{seen:?}"), format!("{expected:?}")];
                panic!("the daemon gave {seen:.600}, and the model {expected:.600}")
            }
        };
        *self.outcomes.entry(outcome.to_owned()).or_default() += 1;
    }

    #[track_caller]
    fn compare_status<T>(
        &mut self,
        seen: std::result::Result<T, impl Into<Error>>,
        expected: Expected,
    ) {
        self.compare(seen.map(|_| None).map_err(Into::into), expected.map(|()| None));
    }

    /// The caller's connection, the lease that it names, and its view of the handles.
    fn parts(&self, by: Caller) -> (&Seat, u64, Wire<'_>) {
        let functions = &self.seats[self.model.leases[by.lease].client].functions;
        (&self.seats[by.client], self.leases[by.lease], Wire { buffers: &self.buffers, functions })
    }

    fn who(&self, grantee: Grantee) -> Who {
        match grantee {
            Grantee::Lease(lease) => Who::Lease(self.leases[lease]),
            Grantee::LocalUser => Who::Uid(own_uid()),
        }
    }

    fn call(
        &self,
        by: Caller,
        stream: u64,
        command: &Command,
    ) -> impl Future<Output = Outcome> + use<> {
        let (seat, lease, wire) = self.parts(by);
        bare::call(seat.channel.clone(), lease, stream, wire.command(command))
    }

    pub async fn take(&mut self, step: Step) {
        let changes_totals = matches!(
            step,
            Step::Allocate { .. } | Step::Free(..) | Step::Evict(_) | Step::EndLease(..)
        );
        self.perform(step).await;
        for (index, expected) in self.model.take_ended_waits() {
            let seen = self.waits.remove(index).await.unwrap();
            self.compare(seen, expected);
        }
        if let Some(early) = self.waits.iter_mut().find(|wait| wait.is_finished()) {
            panic!("a pending wait gave {:?}, which the model does not end", early.await);
        }
        if changes_totals {
            self.check_totals().await;
        }
    }

    async fn perform(&mut self, step: Step) {
        match step {
            Step::Allocate { by, chip, size, shareable } => {
                let (seat, lease, _) = self.parts(by);
                let request =
                    pb::AllocateRequest { device: Some(chip), size_bytes: size, shareable };
                let seen = seat.memory().allocate(under(lease, request)).await;
                if let Ok(allocated) = &seen {
                    assert!(!self.buffers.contains(&allocated.get_ref().buffer), "an old handle");
                    self.buffers.push(allocated.get_ref().buffer);
                }
                let expected = self.model.allocate(by, chip, size, shareable);
                self.compare_status(seen, expected);
            }
            Step::Free(by, handle) => {
                let (seat, lease, wire) = self.parts(by);
                let request = pb::FreeRequest { buffer: wire.handle(handle) };
                let seen = seat.memory().free(under(lease, request)).await;
                let expected = self.model.free(by, handle);
                self.compare_status(seen, expected);
            }
            Step::Grant(by, handle, grantee, access) => {
                let (seat, lease, wire) = self.parts(by);
                let request = pb::GrantRequest {
                    target: Some(pb::grant_request::Target::Buffer(wire.handle(handle))),
                    grant: Some(Grant::new(self.who(grantee), access)),
                };
                let seen = seat.shares().grant(under(lease, request)).await;
                let expected = self.model.grant(by, handle, grantee, access);
                self.compare_status(seen, expected);
            }
            Step::Revoke(by, handle, grantee) => {
                let (seat, lease, wire) = self.parts(by);
                let request = pb::RevokeRequest {
                    target: Some(pb::revoke_request::Target::Buffer(wire.handle(handle))),
                    grantee: Some(pb::Grantee { who: Some(self.who(grantee)) }),
                    destroy_name: false,
                };
                let seen = seat.shares().revoke(under(lease, request)).await;
                let expected = self.model.revoke(by, handle, grantee);
                self.compare_status(seen, expected);
            }
            Step::Attach(by, handle) => {
                let (seat, lease, wire) = self.parts(by);
                let seen = seat.attach_and_detach(lease, wire.handle(handle)).await;
                self.compare_status(seen, self.model.attach(by, handle));
            }
            Step::Commit(buffer) => {
                let by = self.model.owner_of(buffer).unwrap();
                let seen = self.seats[by.client].commit(self.buffers[buffer]).await;
                self.model.commit(by, buffer);
                self.compare_status(seen, Ok(()));
            }
            Step::Evict(buffer) => {
                let by = self.model.owner_of(buffer).unwrap();
                let seen = self.seats[by.client].evict(self.buffers[buffer]).await;
                self.model.buffers[buffer].owner = Owner::Freed;
                self.compare_status(seen, Ok(()));
            }
            Step::Call(by, command) => {
                let seen = self.call(by, 0, &command).await;
                let expected = self.model.run(by, None, &command);
                self.compare(seen, expected);
            }
            Step::Upload { by, dst, size, seed } => {
                let (seat, lease, wire) = self.parts(by);
                let seen = seat.upload(lease, wire.address(dst), pattern(seed, size)).await;
                let expected = self.model.run(by, None, &Command::Write { dst, size, seed });
                self.compare(seen.map(|()| None), expected);
            }
            Step::Download { by, src, size } => {
                let (seat, lease, wire) = self.parts(by);
                let seen = seat.download(lease, wire.address(src), size).await;
                let expected = self.model.run(by, None, &Command::Read { src, size });
                self.compare(seen.map(Some), expected);
            }
            Step::OnStream { client, chip, way: Way::Calls, commands } => {
                self.call_on_stream(self.model.caller(client), chip, &commands).await
            }
            Step::OnStream { client, chip, way, commands } => {
                self.submit(self.model.caller(client), chip, way, &commands).await
            }
            Step::AddTogether(word, addends) => {
                let add = |(by, addend)| {
                    let update = Update(word, SignalOp::Add, addend);
                    (by, Command::Signal { transfers: vec![], update, request_id: None })
                };
                let adds: Vec<_> = addends.into_iter().map(add).collect();
                let seen = join_all(adds.iter().map(|(by, add)| self.call(*by, 0, add))).await;
                for ((by, add), seen) in adds.iter().zip(seen) {
                    let expected = self.model.run(*by, None, add);
                    self.compare(seen, expected);
                }
            }
            Step::BeginWait(by, word, value) => {
                self.check_wait_count(by).await;
                let (seat, lease, wire) = self.parts(by);
                let wait = wire.wait(Condition(word, Comparison::Eq, value), None);
                self.waits.push(tokio::spawn(bare::call(seat.channel.clone(), lease, 0, wait)));
                self.model.waits.push(PendingWait { lease: by.lease, word, value });
                self.check_wait_count(by).await;
            }
            Step::EndLease(client, ending) => {
                self.end_lease(client, ending).await;
                self.seats[client] = Seat::begin(self.seats[client].channel.clone()).await;
                self.leases.push(self.seats[client].lease);
                self.model.begin_lease(client);
            }
        }
    }

    /// A call that is refused leaves the stream alone. One that fails stops all behind it.
    async fn call_on_stream(&mut self, by: Caller, chip: u32, commands: &[Command]) {
        let stream = self.seats[by.client].stream(self.daemon, chip, Way::Calls).await.0;
        let mut failure = None;
        for command in commands {
            let seen = self.call(by, stream, command).await;
            let expected = match failure {
                None => self.model.run(by, Some(chip), command),
                Some(_) => {
                    self.model.check(by, Some(chip), command).and(Err(vec!["STREAM_FAILED"]))
                }
            };
            let reason = expected.as_ref().err().map(|reasons| reasons[0]);
            failure = failure.or(reason.filter(|reason| FAILURES.contains(reason)));
            self.compare(seen, expected);
        }
        let (seat, lease, _) = self.parts(by);
        assert_eq!(bare::acknowledge(&seat.channel, lease, stream).await.as_deref(), failure);
    }

    /// Any error stops a batch.
    async fn submit(&mut self, by: Caller, chip: u32, way: Way, commands: &[Command]) {
        let batch = commands.iter().map(|command| self.parts(by).2.command(command)).collect();
        let bound = self.seats[by.client].stream(self.daemon, chip, way).await.1.as_mut().unwrap();
        let first = bound.sent + 1;
        bound.send(batch);
        let (results, failure) = bound.finish().await;
        if failure.is_some() {
            bound.acknowledge();
        }
        let mut results: BTreeMap<_, _> =
            results.into_iter().map(|it| (it.number, it.value)).collect();
        let mut failure = failure.map(Error::from);
        let range = failure.as_ref().and_then(Error::commands);
        let is_fault = failure.as_ref().is_some_and(|error| error.reason() == "DEVICE_FAULT");
        for (number, command) in (first..).zip(commands) {
            let expected = self.model.run(by, Some(chip), command);
            let is_complete = range.is_none_or(|range| number <= range.completed_through);
            if is_complete {
                self.compare(Ok(results.remove(&number).flatten()), expected);
            } else if expected.is_ok() {
                // After a fault the runtime does not tell how far the stream had got.
                assert!(is_fault, "command {} is not complete: {failure:?}", number - first);
            } else {
                let range = range.unwrap();
                assert!(range.command == Some(number) || (is_fault && range.command.is_none()));
                assert!(!is_fault || number <= range.submitted_through, "{range:?}");
                self.compare(Err(failure.take().unwrap()), expected);
                break;
            }
        }
        assert!(failure.is_none() && results.is_empty(), "{failure:?}, {:?}", results.keys());
    }

    async fn end_lease(&mut self, client: usize, ending: Ending) {
        let seat = &mut self.seats[client];
        match ending {
            Ending::Release => seat.release().await,
            Ending::HoldBreaks => seat.hold = None,
            Ending::ByAnAdmin => self.admin.end_lease(seat.lease).await.unwrap(),
        }
        within(TIMEOUT, "the lease's end", async || seat.who_am_i().await.is_err()).await;
        self.model.end_lease(self.model.caller(client).lease);
    }

    /// A wait counts towards its user's quota once the daemon has taken it.
    async fn check_wait_count(&self, by: Caller) {
        let is_users = |wait: &&PendingWait| self.model.user_of(wait.lease) == CLIENTS[by.client];
        let expected = self.model.waits.iter().filter(is_users).count() as u64;
        within(TIMEOUT, "the model's count of waits", async || {
            used_by(&self.seats[by.client].who_am_i().await.unwrap(), "waits") == expected
        })
        .await;
    }

    async fn check_totals(&self) {
        let expected: Vec<_> = (0..CHIPS).map(|chip| self.model.allocated(chip)).collect();
        within(TIMEOUT, "the model's allocated bytes", async || {
            let chips = self.admin.devices().await.unwrap();
            chips.iter().map(|chip| chip.allocated_bytes).eq(expected.iter().copied())
        })
        .await;
    }

    /// Compares every byte, ends everything, and gives how often each outcome was seen.
    pub async fn finish(mut self) -> BTreeMap<String, u64> {
        for index in 0..self.buffers.len() {
            let Some(by) = self.model.owner_of(index) else { continue };
            let buffer = &self.model.buffers[index];
            let (src, size) = (Place(Handle::Buffer(index), 0), buffer.bytes.len() as u64);
            let is_in_a_set = matches!(buffer.owner, Owner::Set(_));
            self.take(Step::Download { by, src, size }).await;
            if is_in_a_set {
                self.take(Step::Evict(index)).await;
            }
        }
        for client in 0..CLIENTS.len() {
            self.take(Step::EndLease(client, Ending::Release)).await;
        }
        self.outcomes
    }
}
