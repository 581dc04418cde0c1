//! Teams, their symmetric heaps, and what happens when a PE goes.

use std::time::Duration;

use futures_util::future::join_all;
use npud_client::{Client, Comparison, ErrorKind, Quorum, Signal, Team, TeamShape, Transfer};
use npud_proto::v1::memory_service_client::MemoryServiceClient;
use npud_proto::v1::signal_service_client::SignalServiceClient;
use npud_proto::v1::stream_service_client::StreamServiceClient;
use npud_proto::v1::team_service_client::TeamServiceClient;
use npud_proto::v1::{self as pb, Address};

use crate::support::*;

const PAIR: TeamShape = TeamShape { pe_count: 2, heap_bytes: 8 * MIB };

/// Each PE is a process, on the chip that `chips` gives it.
async fn play_in_processes(daemon: &Daemon, chips: &[u32], heap_bytes: u64, scenarios: &[&str]) {
    let play = async |(pe, chip)| {
        let mut actor = Actor::start(daemon).await;
        actor.must(format!("join team {pe} {} {chip} {heap_bytes}", chips.len())).await;
        for scenario in scenarios {
            actor.must(format!("play {scenario}")).await;
        }
        actor.must("finalize").await;
        actor
    };
    let _alive = join_all(chips.iter().enumerate().map(play)).await;
    wait_until_memory_is_freed(&daemon.client().await.physical_device(0)).await;
}

async fn join(client: &Client, pe: u32, shape: TeamShape) -> npud_client::Result<Team> {
    client.physical_device(pe % 2).join_team("team", pe, shape, TIMEOUT).await
}

async fn pair(daemon: &Daemon) -> [Team; 2] {
    let (first, second) = (daemon.client().await, daemon.client().await);
    tokio::try_join!(join(&first, 0, PAIR), join(&second, 1, PAIR)).unwrap().into()
}

#[tokio::test]
async fn shmems_scenarios_give_their_values_on_2_4_and_8_pes() {
    let scenarios = [
        "heap",
        "signal-rings",
        "typed-puts",
        "puts-on-a-stream",
        "put-signal-ring",
        "quiet",
        "fence",
        "barrier",
        "wait-any",
    ];
    let daemon = Setup::default()
        .args(&["--sim-devices", "4"])
        .env("NPUD_SIM_LATENCY", "0us..300us")
        .start()
        .await;
    for chips in [&[0, 1][..], &[0, 1, 2, 3], &[0, 0, 1, 1, 2, 2, 3, 3]] {
        play_in_processes(&daemon, chips, 4 * MIB, &scenarios).await;
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_reader_that_polls_its_own_mapping_never_sees_a_signal_before_its_data() {
    let daemon =
        Setup::default().env("NPUD_SIM_LATENCY", "0us..40us").env("NPUD_SIM_SEED", 7).start().await;
    for chips in [[0, 0], [0, 1]] {
        play_in_processes(&daemon, &chips, 32 * MIB, &["polled-mapping"]).await;
    }
    daemon.stop().await;
}

#[tokio::test]
async fn joining_has_a_deadline_and_refuses_a_pe_that_does_not_fit() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let trio = TeamShape { pe_count: 3, ..PAIR };
    let alone = client.physical_device(0).join_team("team", 1, trio, millis(20)).await;
    assert!(
        refusal(alone, ErrorKind::DeadlineExceeded, "TEAM_INCOMPLETE")
            .to_string()
            .contains("PE 0, 2 did not join")
    );
    wait_until_memory_is_freed(&client.physical_device(0)).await;

    // A PE that dies in the lobby gives its seat up.
    let mut impatient = Actor::start(&daemon).await;
    impatient.tell(format!("join team 0 2 0 {}", PAIR.heap_bytes)).await;
    stays_pending(impatient.answer()).await;
    impatient.kill().await;
    wait_until_memory_is_freed(&client.physical_device(0)).await;

    let mut first = Box::pin(join(&client, 0, PAIR));
    stays_pending(&mut first).await;
    refusal(join(&client, 0, PAIR).await, ErrorKind::AlreadyExists, "PE_TAKEN");
    refusal(join(&client, 2, PAIR).await, ErrorKind::InvalidArgument, "INVALID_FIELD");
    for odd in [trio, TeamShape { heap_bytes: MIB, ..PAIR }] {
        refusal(join(&client, 1, odd).await, ErrorKind::FailedPrecondition, "TEAM_MISMATCH");
    }
    tokio::try_join!(first, join(&client, 1, PAIR)).unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn a_barrier_that_times_out_names_who_is_late_and_can_be_tried_again() {
    let daemon = Daemon::start().await;
    let [early, late] = pair(&daemon).await;
    let error = refusal(
        early.with_timeout(millis(20)).barrier().await,
        ErrorKind::DeadlineExceeded,
        "WAIT_TIMEOUT",
    );
    assert!(error.to_string().starts_with("PE 1 of team"), "{error}");
    stays_pending(early.barrier()).await;
    tokio::time::sleep(millis(50)).await;
    // Neither attempt is still there to be met.
    let mut second = Box::pin(late.barrier());
    stays_pending(&mut second).await;
    tokio::try_join!(early.barrier(), second).unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn when_a_pe_is_killed_every_wait_and_barrier_ends_and_names_it() {
    for setup in [Setup::default(), Setup::default().without_pidfds()] {
        let daemon = setup.start().await;
        let (trio, clients) =
            (TeamShape { pe_count: 3, ..PAIR }, [daemon.client().await, daemon.client().await]);
        let mut producer = Actor::start(&daemon).await;
        producer.tell(format!("join team 2 3 0 {}\nplay allocate-word", trio.heap_bytes)).await;
        let (first, second) =
            tokio::try_join!(join(&clients[0], 0, trio), join(&clients[1], 1, trio)).unwrap();
        let (word, _) =
            tokio::try_join!(first.allocate::<i32>(1), second.allocate::<i32>(1)).unwrap();
        let device = clients[1].physical_device(1);
        let (waiting, meeting) =
            tokio::try_join!(device.create_stream(), device.create_stream()).unwrap();
        second.on_stream(&waiting).wait_until_nbi(word, Comparison::Eq, 1).await.unwrap();
        second.on_stream(&meeting).barrier_nbi().await.unwrap();
        let conditions =
            [second.until(word, Comparison::Eq, 1), second.until(word, Comparison::Eq, 2)];
        let mut pending = Box::pin(async {
            let ends = tokio::join!(
                first.wait_until(word, Comparison::Eq, 1),
                first.barrier(),
                clients[1].wait_many(Quorum::Any, &conditions),
                waiting.synchronize(),
                meeting.synchronize()
            );
            [ends.0.map(drop), ends.1, ends.2.map(drop), ends.3, ends.4]
        });
        stays_pending(&mut pending).await;

        producer.kill().await;
        for outcome in tokio::time::timeout(Duration::from_secs(1), pending).await.unwrap() {
            let error = refusal(outcome, ErrorKind::Aborted, "PE_GONE");
            assert!(
                error.to_string().contains("PE 2 of team") && error.metadata()["pe"] == "2",
                "{error}"
            );
        }
        refusal(first.allocate::<u8>(1).await, ErrorKind::Aborted, "PE_GONE");
        refusal(first.fetch(2, word).await, ErrorKind::Aborted, "PE_GONE");
        // The survivors can still save what they have, and the dead one's heap comes back.
        first.put(1, word, &[5]).await.unwrap();
        assert_eq!(second.wait_until(word, Comparison::Eq, 5).await.unwrap(), 5);
        within(TIMEOUT, "the heap's return", async || {
            allocated(&clients[0].physical_device(0)).await == trio.heap_bytes
        })
        .await;
        daemon.stop().await;
    }
}

#[tokio::test]
async fn a_name_used_again_never_sees_the_old_teams_signals() {
    let daemon = Daemon::start().await;
    let old = pair(&daemon).await;
    let (word, _) = tokio::try_join!(old[0].allocate::<i32>(1), old[1].allocate::<i32>(1)).unwrap();
    old[0].put(1, word, &[1]).await.unwrap();
    let new = pair(&daemon).await;
    assert_eq!(tokio::try_join!(new[0].allocate(1), new[1].allocate(1)).unwrap(), (word, word));
    let mut wait = Box::pin(new[1].wait_until(word, Comparison::Ne, 0));
    old[0].put_signal(1, word.slice(..0), &[], Signal::add(old[0].at(1, word), 1)).await.unwrap();
    assert_eq!(old[1].fetch(1, word).await.unwrap(), 2);
    // Nor does the old team's end reach the new one.
    drop(old);
    stays_pending(&mut wait).await;
    new[0].signal_nbi(Signal::set(new[0].at(1, word), 9)).await.unwrap();
    assert_eq!(wait.await.unwrap(), 9);
    daemon.stop().await;
}

#[tokio::test]
async fn a_put_that_is_refused_or_fails_writes_nothing_and_raises_no_signal() {
    let daemon = Daemon::start().await;
    let [team, other] = pair(&daemon).await;
    let (block, _) =
        tokio::try_join!(team.allocate::<i32>(MIB), other.allocate::<i32>(MIB)).unwrap();
    let (word, data) = (block.element(0), block.slice(16..));
    // The large one goes as several commands.
    for ones in [vec![1; 4], vec![1; 3 << 18]] {
        for (pe, word, kind, reason) in [
            (1, team.address(1, 2), ErrorKind::InvalidArgument, "MISALIGNED_WORD"),
            (1, team.at(1, data.element(3)), ErrorKind::InvalidArgument, "OVERLAP"),
            (1, team.at(2, word), ErrorKind::NotFound, "UNKNOWN_PE"),
            (2, team.at(1, word), ErrorKind::NotFound, "UNKNOWN_PE"),
            (1, team.address(1, PAIR.heap_bytes), ErrorKind::OutOfRange, "OUT_OF_BOUNDS"),
        ] {
            refusal(team.put_signal(pe, data, &ones, Signal::set(word, 1)).await, kind, reason);
            team.stream().acknowledge();
        }
    }
    refusal(team.put(1, word, &[1, 1]).await, ErrorKind::OutOfRange, "OUT_OF_BOUNDS");
    assert!(other.get(1, block).await.unwrap().iter().all(|&element| element == 0));

    daemon.inject("aclrtMemcpyAsync:900:fault");
    let pieces: Vec<_> = (16..16_000)
        .step_by(16)
        .map(|at| Transfer::new(team.at(1, block.element(at)), team.at(0, data), 64))
        .collect();
    team.stream().put_signal(&pieces, Signal::set(team.at(1, word), 1)).await.unwrap();
    refusal(team.quiet().await, ErrorKind::Aborted, "DEVICE_FAULT");
    assert_eq!(other.fetch(1, word).await.unwrap(), 0);
    daemon.stop().await;
}

#[tokio::test]
async fn unary_calls_with_no_stream_use_the_default_one() {
    let daemon = Daemon::start().await;
    let channel = daemon.channel().await;
    let (mut memory, mut signals) =
        (MemoryServiceClient::new(channel.clone()), SignalServiceClient::new(channel.clone()));
    let (mut teams, mut streams) =
        (TeamServiceClient::new(channel.clone()), StreamServiceClient::new(channel));
    let join = pb::JoinTeamRequest {
        name: Some("solo".into()),
        pe: Some(0),
        pe_count: 1,
        heap_bytes: 4096,
        device: Some(0),
        timeout: None,
    };
    let pb::JoinTeamResponse { team, heap, stream } =
        teams.join_team(join).await.unwrap().into_inner();
    let at = |offset| Some(Address::in_heap(team, 0, offset));
    let set = |word, value| Some(pb::SignalUpdate { word, op: pb::SignalOp::Set.into(), value });
    let fetch = async |offset| {
        signals
            .clone()
            .fetch(pb::FetchRequest { word: at(offset), stream: 0 })
            .await
            .unwrap()
            .into_inner()
            .value
    };

    // A wait on the default stream holds back what is queued without blocking.
    let gate = pb::WaitRequest {
        word: at(0),
        comparison: pb::Comparison::Ne.into(),
        stream,
        ..Default::default()
    };
    stays_pending(signals.clone().wait(gate)).await;
    let transfers =
        vec![pb::Transfer { dst: at(8), data: vec![7, 0, 0, 0].into(), ..Default::default() }];
    memory.copy(pb::CopyRequest { transfers, non_blocking: true, stream: 0 }).await.unwrap();
    teams.fence(pb::FenceRequest { team, stream: 0 }).await.unwrap();
    signals
        .clone()
        .signal(pb::SignalRequest {
            update: set(at(4), 1),
            non_blocking: true,
            ..Default::default()
        })
        .await
        .unwrap();
    stays_pending(teams.quiet(pb::QuietRequest { team, stream: 0 })).await;
    assert_eq!([fetch(4).await, fetch(8).await], [0, 0]);
    signals
        .clone()
        .signal(pb::SignalRequest {
            update: set(Some(Address::new(heap, 0)), 1),
            ..Default::default()
        })
        .await
        .unwrap();
    teams.barrier(pb::BarrierRequest { team, ..Default::default() }).await.unwrap();
    assert_eq!([fetch(4).await, fetch(8).await], [1, 7]);

    // The failure of a call that did not block is not lost.
    daemon.inject("aclrtMemcpyAsync:1:fault");
    let transfers =
        vec![pb::Transfer { dst: at(64), src: at(128), size_bytes: 64, ..Default::default() }];
    let put = pb::PutSignalRequest {
        transfers,
        update: set(at(4), 2),
        non_blocking: true,
        ..Default::default()
    };
    signals.put_signal(put).await.unwrap();
    assert!(
        teams
            .quiet(pb::QuietRequest { team, stream: 0 })
            .await
            .unwrap_err()
            .message()
            .contains("507013")
    );
    refusal(
        teams.fence(pb::FenceRequest { team, stream: 0 }).await.map_err(Into::into),
        ErrorKind::FailedPrecondition,
        "STREAM_FAILED",
    );
    streams.acknowledge(pb::AcknowledgeRequest { stream }).await.unwrap();
    teams.leave_team(pb::LeaveTeamRequest { team }).await.unwrap();
    wait_until_memory_is_freed(&daemon.client().await.physical_device(0)).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_timeout_blames_only_the_pe_that_never_came() {
    let daemon = Daemon::start().await;
    let (client, trio) = (daemon.client().await, TeamShape { pe_count: 3, ..PAIR });
    let teams = join_all((0..3).map(|pe| join(&client, pe, trio))).await;
    let impatient = teams[..2].iter().map(|team| team.as_ref().unwrap().with_timeout(millis(200)));
    for outcome in join_all(impatient.map(async |team| team.barrier().await)).await {
        assert!(outcome.unwrap_err().to_string().starts_with("PE 2 of team"));
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_freed_blocks_waits_end_and_a_stuck_stream_does_not_hide_a_dead_pe() {
    let daemon = Daemon::start().await;
    let (first, second) = (daemon.client().await, daemon.client().await);
    let (team, other) = tokio::try_join!(join(&first, 0, PAIR), join(&second, 1, PAIR)).unwrap();
    let (word, _) = tokio::try_join!(team.allocate::<i32>(1), other.allocate::<i32>(1)).unwrap();
    // A call of its own could overtake the puts that are queued on the default stream.
    refusal(
        first.signal(Signal::set(team.at(1, word), 1)).await,
        ErrorKind::FailedPrecondition,
        "STREAM_BOUND",
    );
    let mut wait = Box::pin(team.wait_until(word, Comparison::Eq, 1));
    stays_pending(&mut wait).await;
    tokio::try_join!(team.free(word), other.free(word)).unwrap();
    refusal(wait.await, ErrorKind::Aborted, "BUFFER_FREED");

    team.stream()
        .launch(Kernels::load(&first.physical_device(0)).await.plain("hang"))
        .await
        .unwrap();
    drop(other);
    refusal(
        tokio::time::timeout(TIMEOUT, team.barrier()).await.unwrap(),
        ErrorKind::Aborted,
        "PE_GONE",
    );
    daemon.stop().await;
}
