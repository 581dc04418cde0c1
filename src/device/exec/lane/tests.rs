//! The rules of a lane, on a paused clock. Each test gives the lane its turns itself.

use npud_acl::{CallBuilder, LaunchPath};
use tokio::sync::{mpsc, oneshot};
use tokio::time::advance;

use super::failure::STOPPING_TIME;
use super::*;
use crate::device::*;
use crate::test_support::{self as support, NEVER, NoQuota, eventually};

const SECOND: Duration = Duration::from_secs(1);

struct Rig {
    host: Arc<Host>,
    lane: Lane,
    progress: mpsc::UnboundedReceiver<Progress>,
    sent: u64,
    completed: u64,
    outputs: Vec<(u64, Output)>,
    failure: Option<Failure>,
}

impl Rig {
    async fn new() -> Self {
        let host = support::host();
        let (chip, group) = (support::open(&host).await, SchedulingGroup::new(&host.workers));
        let slot = Arc::new(());
        let mut lane = Lane::new(0, chip, group, LaneKind::Named(slot, Default::default()), None);
        let (reports, progress) = mpsc::unbounded_channel();
        lane.receive(LaneMessage::Bind(reports));
        Self { host, lane, progress, sent: 0, completed: 0, outputs: vec![], failure: None }
    }

    async fn place(&self, size: u64) -> (Place, Writer) {
        let buffer = Buffer::allocate(self.lane.chip.clone(), None, size, false).await.unwrap();
        (Place { buffer: buffer.clone(), offset: 0 }, Writer::new(buffer))
    }

    async fn kernel(&self, name: &str, timeout: Duration) -> Command {
        Command::Launch(support::launch(&self.host, name, timeout).await)
    }

    fn send(&mut self, command: impl Into<Arc<Command>>) {
        self.sent += 1;
        let job = Job::new(command, Reply::Numbered(self.sent), None);
        self.lane.receive(LaneMessage::Enqueue(vec![job]));
    }

    fn call(&mut self, command: Command) -> oneshot::Receiver<Result<Output>> {
        let (reply, outcome) = oneshot::channel();
        self.lane.receive(LaneMessage::Enqueue(vec![Job::new(
            command,
            Reply::Call(reply, None),
            None,
        )]));
        outcome
    }

    fn turn(&mut self) -> Next {
        let (_, next) = self.lane.turn(Instant::now());
        while let Ok(progress) = self.progress.try_recv() {
            match progress {
                Progress::Completed { through, outputs } => {
                    self.completed = through;
                    self.outputs.extend(outputs);
                }
                Progress::Failed(failure) => self.failure = Some(failure),
                Progress::Ended(cause) => panic!("{cause}"),
            }
        }
        next
    }

    fn until(&mut self, done: impl Fn(&Self) -> bool) {
        eventually(|| (self.turn(), done(self)).1.then_some(()));
    }

    fn finish(&mut self) {
        self.until(|rig| rig.completed == rig.sent || rig.failure.is_some());
        assert!(self.failure.is_none(), "{}", self.failure.as_ref().unwrap().error);
    }

    /// Returns the reason, and the numbers of the last completed, last started and failed commands.
    fn failure(&mut self) -> (Reason, u64, u64, Option<u64>) {
        self.until(|rig| rig.failure.is_some());
        let failure = self.failure.as_ref().unwrap();
        (
            failure.error.reason(),
            failure.completed_through,
            failure.submitted_through,
            failure.command,
        )
    }

    fn acknowledge(&mut self) {
        self.lane.receive(LaneMessage::Acknowledge(oneshot::channel().0));
        self.failure = None;
    }
}

fn write(dst: &Place, word: i32) -> Command {
    Command::Write { dst: dst.clone(), data: word.to_le_bytes().to_vec().into() }
}

fn reason_of(mut outcome: oneshot::Receiver<Result<Output>>) -> Reason {
    outcome.try_recv().unwrap().unwrap_err().reason()
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_command_can_run_twice() {
    let mut rig = Rig::new().await;
    let ((src, _a), (dst, _b), (word, _c)) =
        (rig.place(64).await, rig.place(64).await, rig.place(4).await);
    let (host, _file) = HostBuffer::create(rig.lane.chip.clone(), 4096, vec![]).await.unwrap();
    let (host, event) = (Arc::new(host), Arc::new(Event::new(rig.lane.chip.clone())));
    let mut call = CallBuilder::new(LaunchPath::HostArgs, 1, 1);
    call.push_workspace(100);
    let (call, nop) = (call.finish(false).unwrap(), support::launch(&rig.host, "nop", NEVER).await);
    let is_positive = Condition {
        word: word.clone(),
        comparison: i32::gt,
        value: 0,
        timeout: None,
        charge: None,
    };
    let commands = [
        Command::HostCopy(HostCopy {
            device: src.clone(),
            host: host.clone(),
            range: 0..4,
            to_host: false,
        }),
        Command::Put(Put {
            writes: vec![(dst.advanced(8), vec![9; 4].into())],
            transfers: vec![Transfer { dst: dst.clone(), src, size: 4 }],
            signal: Some(Update { word, op: UpdateOp::Add, value: 5 }),
            dedup: None,
        }),
        Command::Wait { conditions: vec![is_positive.into()], quorum: Quorum::Only },
        Command::Read { src: dst.clone(), size: 12 },
        Command::Fill { dst, size: 64, value: 0 },
        Command::Launch(Launch {
            call,
            workspace_payer: Some(Arc::new(NoQuota)),
            repeat: 3,
            timed: true,
            ..nop
        }),
        Command::RecordEvent(event.clone()),
        Command::WaitEvent(WaitEvent {
            event: event.clone(),
            recording: None,
            timeout: None,
            _charge: None,
        }),
        Command::Barrier(Box::new(|| async { Ok(()) }.boxed())),
    ];
    let commands = commands.map(Arc::new);
    for round in 1..=2 {
        host.write(0, &[round; 4]).unwrap();
        commands.iter().for_each(|command| rig.send(command.clone()));
        rig.finish();
        let mut outputs = rig.outputs.drain(..).map(|(_, output)| output);
        assert_eq!(outputs.next().unwrap().into_word(), 5 * i32::from(round));
        assert_eq!(outputs.next().unwrap().into_data(), [[round; 4], [0; 4], [9; 4]].concat());
        assert_eq!(outputs.next().unwrap().into_timings().durations.len(), 3);
        assert_eq!(event.latest_recording(), u64::from(round));
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_fails_its_kernel_drops_later_jobs_and_lasts_until_it_is_acknowledged() {
    let mut rig = Rig::new().await;
    let ((word, _handle), hang) = (rig.place(4).await, rig.kernel("hang", SECOND).await);
    rig.send(write(&word, 1));
    rig.send(hang);
    let conditions = vec![
        Condition {
            word: word.clone(),
            comparison: i32::eq,
            value: 1,
            timeout: None,
            charge: None,
        }
        .into(),
    ];
    let later = rig.call(Command::Wait { conditions, quorum: Quorum::Only });
    rig.until(|rig| !rig.lane.is_idle());
    advance(SECOND).await;
    assert!(rig.turn() == Next::Turn && rig.lane.failure.is_none());
    advance(SECOND).await;
    assert_eq!(rig.failure(), (Reason::KernelTimeout, 1, 2, Some(2)));
    assert_eq!(reason_of(later), Reason::Dropped);
    assert_eq!(reason_of(rig.call(write(&word, 2))), Reason::StreamFailed);
    assert_eq!(word.read_word(&Default::default()).unwrap(), 1);
    rig.acknowledge();
    rig.send(write(&word, 3));
    rig.finish();
    assert_eq!(word.read_word(&Default::default()).unwrap(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_refused_command_fails_after_the_earlier_jobs_and_an_earlier_fault_comes_first() {
    for (kernel, expected) in [
        ("nop", (Reason::MissingField, 1, 2, Some(2))),
        ("fault", (Reason::DeviceFault, 0, 1, Some(1))),
    ] {
        let mut rig = Rig::new().await;
        let launch = rig.kernel(kernel, NEVER).await;
        rig.send(launch);
        rig.send(Command::Refused(Error::missing("dst")));
        assert_eq!(rig.failure(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_turn_ends_when_its_time_has_passed() {
    let mut rig = Rig::new().await;
    let (word, _handle) = rig.place(4).await;
    (1..=5).for_each(|value| rig.send(write(&word, value)));
    let start = Instant::now();
    advance(2 * TURN).await;
    assert_eq!(rig.lane.turn(start), (true, Next::Turn));
    assert_eq!(word.read_word(&Default::default()).unwrap(), 1);
    assert_eq!((rig.turn(), rig.completed), (Next::Wake(None), 5));
}

#[tokio::test(start_paused = true)]
async fn a_waiting_lane_asks_to_be_woken_at_its_deadline_and_fails_then() {
    let mut rig = Rig::new().await;
    let event = Arc::new(Event::new(rig.lane.chip.clone()));
    rig.send(Command::WaitEvent(WaitEvent {
        event,
        recording: None,
        timeout: Some(SECOND),
        _charge: None,
    }));
    let deadline = Instant::now() + SECOND;
    assert_eq!(rig.turn(), Next::Wake(Some(deadline)));
    advance(SECOND / 2).await;
    assert_eq!(rig.turn(), Next::Wake(Some(deadline)));
    advance(SECOND / 2).await;
    assert_eq!(rig.failure(), (Reason::WaitTimeout, 0, 1, Some(1)));
}

#[tokio::test(start_paused = true)]
async fn work_that_does_not_stop_is_reported_as_still_running_and_later_jobs_wait_for_it() {
    let mut rig = Rig::new().await;
    let ((dst, _handle), (unblock, blocked)) =
        (rig.place(1 << 20).await, std::sync::mpsc::channel());
    rig.lane.chip.side.post(&rig.lane.group.owner, move || blocked.recv().unwrap());
    rig.send(Command::Fill { dst: dst.clone(), size: 1 << 20, value: 7 });
    rig.turn();
    rig.lane.receive(LaneMessage::Cancel(Error::caller_left(), oneshot::channel().0));
    assert_eq!(rig.turn(), Next::Wake(Some(Instant::now() + STOPPING_TIME)));
    assert!(rig.failure.is_none());
    advance(STOPPING_TIME).await;
    assert_eq!(rig.failure(), (Reason::Cancelled, 0, 1, None));
    let reported = npud_proto::v1::Error::from(&rig.failure.as_ref().unwrap().error);
    assert_eq!(reported.metadata["still_running"], "true");

    rig.acknowledge();
    rig.send(write(&dst, 3));
    assert_eq!((rig.turn(), rig.completed), (Next::Wake(None), 0));
    unblock.send(()).unwrap();
    rig.finish();
    // The fill had not started when it was cancelled, so it never does.
    assert_eq!(
        [
            dst.read_word(&Default::default()).unwrap(),
            dst.advanced(4).read_word(&Default::default()).unwrap()
        ],
        [3, 0]
    );
}

#[tokio::test(start_paused = true)]
async fn the_waits_on_a_freed_buffer_end_after_its_last_queued_write() {
    let mut rig = Rig::new().await;
    let (word, handle) = rig.place(4).await;
    rig.send(write(&word, 1));
    drop(handle);
    assert!(word.buffer.end_of_waits().is_none());
    rig.finish();
    assert_eq!(word.buffer.end_of_waits().map(|cause| cause.reason()), Some(Reason::BufferFreed));
}
