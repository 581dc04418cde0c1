//! Recordings: what a replay runs, what it holds, and how it fails.

use npud_client::{
    Access, Argument, Client, Comparison, Device, Error, ErrorKind, Eviction, Grant, Grantee,
    Launch, Recorder, Recording, Signal, Transfer, Wait,
};
use npud_proto::v1::recording_service_client::RecordingServiceClient;
use npud_proto::v1::{self as pb, Operand, command::Kind};

use crate::support::*;

async fn start(setup: Setup) -> (Daemon, Client, Device, Kernels) {
    let daemon = setup.start().await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let kernels = Kernels::load(&device).await;
    (daemon, client, device, kernels)
}

async fn record(device: &Device, add: impl FnOnce(&mut Recorder) -> &mut Recorder) -> Recording {
    device.record(add(&mut Recorder::default()).clone()).await.unwrap()
}

fn launches<'a>(steps: &'a mut Recorder, launch: &Launch, count: usize) -> &'a mut Recorder {
    (0..count).fold(steps, |steps, _| steps.launch(launch.clone()))
}

fn step_of(error: &Error) -> usize {
    error.metadata().get("step").unwrap_or_else(|| panic!("no step in {error:?}")).parse().unwrap()
}

#[tokio::test]
async fn each_kind_of_step_runs_in_order_with_each_replays_values() {
    on_each_profile(async |daemon| {
        let client = daemon.client().await;
        let (device, far) = (client.physical_device(0), client.physical_device(1));
        let (kernels, stream) =
            (Kernels::load(&device).await, device.create_stream().await.unwrap());
        let (sums, ones) = (device.allocate(MIB).await.unwrap(), device.allocate(8).await.unwrap());
        let (word, results) = (device.allocate(4).await.unwrap(), far.allocate(24).await.unwrap());
        let add = kernels.add().args([&sums, &sums, &ones]).arg(Argument::from(0_u64).marked(0));
        let recording = record(&device, |steps| {
            steps.fill(&sums, MIB, 0).write(&ones, floats(&[1.0, 1.0]));
            let result = [Transfer::new(results.at(0).marked(1), &sums, 8)];
            launches(steps, &add, 1500)
                .put_signal(&result, Signal::set(&word, 0).marked(2))
                .wait(Wait::until(&word, Comparison::Eq, 0).marked(2).timeout(TIMEOUT))
                .copy(&[Transfer::new(&ones, &sums, 8)])
                .signal(Signal::add(&word, 100))
        });
        let recording = recording.await;
        assert_eq!(ones.read(0, 8).await.unwrap(), floats(&[0.0; 2]));
        let values = |count: u64, offset, signal: i32| {
            [count.into(), results.at(offset).into(), signal.into()]
        };
        stream.replay(&recording, values(1, 0, 5)).await.unwrap();
        stream.replay(&recording, values(2, 8, 6)).await.unwrap();
        assert_eq!(stream.fetch(&word).await.unwrap().await.unwrap(), 106);
        client.replay(&recording, values(0, 16, 7)).await.unwrap();
        let expected = floats(&[1500.0, 0.0, 1500.0, 1500.0, 0.0, 0.0]);
        assert_eq!(results.read(0, 24).await.unwrap(), expected);
        assert_eq!(client.fetch(&word).await.unwrap(), 107);
    })
    .await;
}

#[tokio::test]
async fn a_replayed_launch_gets_the_same_block_as_a_plain_one_on_each_path() {
    let paths = ["aclrtLaunchKernelWithHostArgs", "rtKernelLaunch", "aclrtLaunchKernelWithConfig"];
    for path in paths.into_iter().chain(["aclrtLaunchKernelV2", "aclrtLaunchKernel", "rtLaunch"]) {
        let (daemon, client, device, _) =
            start(Setup::default().args(&["--launch-path", path])).await;
        let module = device.load_module(npud_sim::probe_object(), None).await.unwrap();
        let [echo, copy] = ["echo_args", "copy_bytes"].map(|it| module.function(it).unwrap());
        let out = device.allocate(256).await.unwrap();
        let block = |small: u8, address, raw: &[u8]| {
            let launch = Launch::new(&echo, 1).arg(&out).arg(51_u64);
            let launch = launch.arg(Argument::from(small).marked(0)).arg(out.at(address).marked(1));
            launch.arg(out.at(9)).arg(7_i16).arg(Argument::raw(raw.to_vec(), 16).marked(2))
        };
        let through_workspace = |steps: &mut Recorder, size: u64| {
            let tiling = Argument::tiling(vec![0; 5]).marked(3);
            let launch = Launch::new(&copy, 1).arg(out.at(128)).arg(tiling).arg(5_u64);
            steps.launch(launch.arg(Argument::workspace(size)));
        };
        let recording = record(&device, |steps| {
            [64, 4 * MIB, 64].into_iter().for_each(|size| through_workspace(steps, size));
            steps.launch(block(0, 0, b"abc"))
        });
        let values = [3_u8.into(), out.at(77).into(), Argument::raw(&b"xyz"[..], 1)];
        let values = values.into_iter().chain([Argument::tiling(&b"tiles"[..])]);
        client.replay(&recording.await, values).await.unwrap();
        let replayed = out.read(0, 256).await.unwrap();
        out.fill(0, 128, 0).await.unwrap();
        client.launch(block(3, 77, b"xyz")).await.unwrap();
        assert_eq!(replayed, out.read(0, 256).await.unwrap(), "{path}");
        assert_eq!((&replayed[48..51], &replayed[128..133]), (&b"xyz"[..], &b"tiles"[..]));
        daemon.stop().await;
    }
}

#[tokio::test]
async fn a_fault_names_its_step_and_its_replay_and_nothing_runs_behind_it() {
    on_both_back_ends(async |daemon| {
        let client = daemon.client().await;
        let device = client.physical_device(1);
        let (kernels, word) = (Kernels::load(&device).await, device.allocate(4).await.unwrap());
        // The kernel faults if it is to add more than its buffer holds.
        let add = kernels.add().args([&word; 3]).arg(Argument::from(0_u64).marked(0));
        for (before, after) in [(0, 0), (3, 2), (700, 700)] {
            let recording = record(&device, |steps| {
                launches(steps, &kernels.plain("nop"), before).launch(add.clone());
                launches(steps, &kernels.plain("nop"), after)
            });
            let (recording, stream) = (recording.await, device.create_stream().await.unwrap());
            for count in [0_u64, 1 << 30, 0] {
                let _ = stream.replay(&recording, [count.into()]).await;
            }
            let _ = stream.signal(Signal::set(&word, 1)).await;
            let error = refusal(stream.synchronize().await, ErrorKind::Aborted, "DEVICE_FAULT");
            assert_eq!((step_of(&error), error.commands().unwrap().command), (before, Some(2)));
            says(&error.to_string(), &[&format!("step {before}: ")]);
            assert_eq!(client.fetch(&word).await.unwrap(), 0);
            stream.acknowledge().unwrap();
            stream.replay(&recording, [0_u64.into()]).await.unwrap();
            stream.synchronize().await.unwrap();
        }
    })
    .await;
}

#[tokio::test]
async fn without_the_tasks_id_a_fault_gives_a_range_that_has_its_step() {
    let (daemon, client, device, kernels) =
        start(Setup::default().env("NPUD_SIM_CANN", "8.1")).await;
    let recording = record(&device, |steps| {
        launches(steps, &kernels.plain("nop"), 1000).launch(kernels.plain("fault"));
        launches(steps, &kernels.plain("nop"), 1000)
    });
    let error = client.replay(&recording.await, []).await.unwrap_err();
    let step = |key| error.metadata().get(key).or(error.metadata().get("step")).unwrap();
    let [first, last] = ["first_step", "last_step"].map(|key| step(key).parse::<u32>().unwrap());
    assert!((first..=last).contains(&1000) && last - first < 512, "{error}");
    daemon.stop().await;
}

#[tokio::test]
async fn a_timeout_names_its_step_and_a_cancel_ends_a_replay() {
    let (daemon, client, device, kernels) = start(Setup::default()).await;
    let (word, nop) = (device.allocate(4).await.unwrap(), kernels.plain("nop"));
    let never = Wait::until(&word, Comparison::Eq, 1);
    let hang = kernels.plain("hang").timeout(millis(100));
    let hangs = record(&device, |steps| launches(steps, &nop, 90).launch(hang).launch(nop.clone()));
    let waits = record(&device, |steps| launches(steps, &nop, 90).wait(never.timeout(millis(1))));
    for (recording, reason) in [(hangs.await, "KERNEL_TIMEOUT"), (waits.await, "WAIT_TIMEOUT")] {
        let outcome = client.replay(&recording, []).await;
        assert_eq!(step_of(&refusal(outcome, ErrorKind::DeadlineExceeded, reason)), 90);
    }
    let blocked = record(&device, |steps| steps.wait(never).fill(&word, 4, 9)).await;
    let stream = device.create_stream().await.unwrap();
    stream.replay(&blocked, []).await.unwrap();
    stays_pending(stream.synchronize()).await;
    stream.cancel().await;
    client.signal(Signal::set(&word, 1)).await.unwrap();
    stays_pending(client.wait(Wait::until(&word, Comparison::Ne, 1))).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_recording_holds_its_buffers_and_counts_against_the_quotas() {
    let (daemon, client, device, kernels) = start(Setup::default()).await;
    let (source, target) = (device.allocate(4).await.unwrap(), device.allocate(8).await.unwrap());
    source.write(0, floats(&[2.0])).await.unwrap();
    let handles = used(&client, "handles").await;
    let recording = record(&device, |steps| {
        steps.launch(kernels.add().args([&source; 3]).arg(1_u64));
        steps.copy(&[Transfer::new(&target, &source, 4)]);
        steps.copy(&[Transfer::new(target.at(0).marked(0), &source, 4)]);
        steps.wait(Wait::until(&target, Comparison::Ne, 0))
    });
    let recording = recording.await;
    assert_eq!((used(&client, "handles").await, used(&client, "waits").await), (handles + 1, 0));
    let in_use = used(&client, "device-memory").await;
    bare::free(&daemon, &client, &source).await;
    refusal(source.read(0, 4).await, ErrorKind::NotFound, "UNKNOWN_HANDLE");
    client.replay(&recording, [target.at(4).into()]).await.unwrap();
    assert_eq!(target.read(0, 8).await.unwrap(), floats(&[4.0, 4.0]));
    // A value cannot name the freed buffer.
    let outcome = client.replay(&recording, [(&source).into()]).await;
    refusal(outcome, ErrorKind::NotFound, "UNKNOWN_HANDLE");
    assert_eq!(used(&client, "device-memory").await, in_use);
    drop((recording, source, target, kernels));
    wait_until_quotas_are_unused(&client).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_recording_loses_a_buffer_that_is_revoked_freed_or_evicted() {
    let (daemon, client, device, kernels) = start(Setup::default().with_keepers()).await;
    let (owner, who) = (daemon.client().await, Grantee::Lease(client.identity().lease));
    let (own, lent) =
        (device.allocate(4).await.unwrap(), owner.physical_device(0).allocate(4).await.unwrap());
    let resident = client.buffer(commit_set(&client, "weights", 4).await).await.unwrap();
    resident.write(0, floats(&[3.0])).await.unwrap();
    lent.grant(Grant::new(who, Access::Use)).await.unwrap();
    let borrowed = client.buffer(lent.handle()).await.unwrap();
    let add = kernels.add().args([&own, &resident, &resident]).arg(1_u64);
    let of_set = record(&device, |steps| steps.launch(add.clone())).await;
    let copy = [Transfer::new(&borrowed, &own, 4)];
    let of_both = record(&device, |steps| steps.launch(add.clone()).copy(&copy)).await;
    client.replay(&of_both, []).await.unwrap();
    assert_eq!(lent.read(0, 4).await.unwrap(), floats(&[6.0]));

    let lost_step = async |recording| {
        own.fill(0, 4, 0).await.unwrap();
        let outcome = client.replay(recording, []).await;
        assert_eq!(own.read(0, 4).await.unwrap(), floats(&[0.0]), "a step has run");
        step_of(&refusal(outcome, ErrorKind::NotFound, "UNKNOWN_HANDLE"))
    };
    lent.revoke(who).await.unwrap();
    assert_eq!(lost_step(&of_both).await, 1);
    lent.grant(Grant::new(who, Access::Use)).await.unwrap();
    client.replay(&of_both, []).await.unwrap();
    lent.free().await.unwrap();
    assert_eq!(lost_step(&of_both).await, 1);
    client.evict_set("weights", Eviction::Wait(None)).await.unwrap();
    assert_eq!(lost_step(&of_set).await, 0);
    within(TIMEOUT, "the memory's return", async || allocated(&device).await == 4).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_replay_needs_the_rights_of_its_steps_and_ends_with_a_reset() {
    let rights = |allow| format!("[[rights]]\nothers = true\nallow = '{allow}'");
    let server = TlsServer::start(&rights("launch")).await;
    let (alice, bob) = (server.client("alice").await, server.channel("bob").await);
    let device = alice.physical_device(0);
    let (kernels, buffer) = (Kernels::load(&device).await, device.allocate(4).await.unwrap());
    let launching = record(&device, |steps| steps.launch(kernels.plain("nop"))).await;
    let filling = record(&device, |steps| steps.fill(&buffer, 4, 1)).await;
    let request = pb::ReplayRequest { recording: filling.handle(), ..Default::default() };
    let outcome = RecordingServiceClient::new(bob).replay(request).await.map_err(Error::from);
    refusal(outcome, ErrorKind::NotFound, "UNKNOWN_HANDLE");

    assert!(server.reload(&rights("use")).await);
    refusal(alice.replay(&launching, []).await, ErrorKind::PermissionDenied, "MISSING_RIGHT");
    alice.replay(&filling, []).await.unwrap();
    server.daemon.client().await.physical_device(0).reset(true).await.unwrap();
    assert_eq!(alice.replay(&filling, []).await.unwrap_err().reason(), "DEVICE_RESET");
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_long_replay_takes_turns_with_other_leases() {
    let setup =
        Setup::default().env("NPUD_SIM_FAULTS", "aclrtLaunchKernelWithHostArgs:1+:busy=200us");
    let (daemon, client, device, kernels) = start(setup).await;
    let (started, other) = (device.allocate(4).await.unwrap(), daemon.client().await);
    let others = other.physical_device(0).allocate(4).await.unwrap();
    let recording = record(&device, |steps| {
        launches(steps.signal(Signal::set(&started, 1)), &kernels.plain("nop").repeat(100), 10_000)
    });
    let stream = device.create_stream().await.unwrap();
    stream.replay(&recording.await, []).await.unwrap();
    client.wait(Wait::until(&started, Comparison::Eq, 1)).await.unwrap();
    // The replay would take over three minutes.
    for _ in 0..20 {
        tokio::time::timeout(TIMEOUT, others.read(0, 4)).await.unwrap().unwrap();
    }
    stream.cancel().await;
    daemon.stop().await;
}

#[tokio::test]
async fn each_mistake_is_refused_by_name_before_any_step_runs() {
    let (daemon, client, device, kernels) = start(Setup::default()).await;
    let (buffer, far) = (device.allocate(8).await.unwrap(), client.physical_device(1));
    let recording = record(&device, |steps| {
        let add = kernels.add().args([buffer.at(0).marked(0); 3]);
        steps.fill(buffer.at(0).marked(0), 8, 1).launch(add.arg(Argument::from(0_u64).marked(1)))
    });
    let (recording, elsewhere) = (recording.await, far.allocate(8).await.unwrap());
    let at = |offset| Argument::from(buffer.at(offset));
    for (values, phrase) in [
        (vec![at(0)], "has 1 entries, but the recording has 2 parameters"),
        (vec![at(0), 1_u32.into()], "value 1: `value` is a value of 4 bytes, not a value of 8"),
        (vec![1_u64.into(), 1_u64.into()], "is a value of 8 bytes, not an address"),
        (vec![at(0), at(0)], "is an address, not"),
        (vec![at(0), Argument::null()], "is neither"),
        (vec![at(4), 1_u64.into()], "step 0: "),
        (vec![(&elsewhere).into(), 1_u64.into()], "the recording is on device 0"),
    ] {
        says(&client.replay(&recording, values).await.unwrap_err().to_string(), &[phrase]);
    }
    let stream = far.create_stream().await.unwrap();
    stream.replay(&recording, [at(0), 0_u64.into()]).await.unwrap();
    assert_eq!(stream.synchronize().await.unwrap_err().reason(), "WRONG_DEVICE");
    assert_eq!(buffer.read(0, 8).await.unwrap(), vec![0; 8]);

    let dst = Some(pb::Address::new(buffer.handle(), 0));
    let fill =
        |size_bytes, stream| Kind::Fill(pb::FillRequest { dst, size_bytes, value: 1, stream });
    let slot = |parameter, step, operand: Operand| pb::Slot {
        parameter,
        step,
        operand: operand.into(),
        index: 0,
    };
    let word = Kind::Wait(pb::WaitRequest { word: dst, comparison: 1, ..Default::default() });
    let once = Kind::Signal(pb::SignalRequest { request_id: "a".into(), ..Default::default() });
    let marked = slot(0, 0, Operand::Destination);
    for (steps, slots, phrase) in [
        (vec![], vec![], "`commands` is missing"),
        (vec![fill(8, 0), fill(9, 0)], vec![], "step 1: "),
        (vec![fill(8, 5)], vec![], "each replay chooses the stream"),
        (vec![Kind::Read(Default::default())], vec![], "step 0: `kind` is not a write"),
        (vec![Kind::Replay(Default::default())], vec![], "`kind` is not"),
        (vec![once], vec![], "only the first replay"),
        (vec![fill(8, 0)], vec![slot(0, 1, Operand::Destination)], "`step` is 1, not 0 to 0"),
        (vec![fill(8, 0)], vec![slot(0, 0, Operand::Source)], "does not have"),
        (vec![fill(8, 0)], vec![marked, marked], "twice"),
        (vec![fill(8, 0)], vec![slot(1, 0, Operand::Destination)], "none for parameter 0"),
        (vec![fill(8, 0)], vec![slot(u32::MAX, 0, Operand::Destination)], "over the limit of 1024"),
        (vec![fill(8, 0), word], vec![marked, slot(0, 1, Operand::Value)], "in step 0 it is an"),
        (vec![fill(8, 0); 16_385], vec![], "over the limit of 16384 steps"),
        (vec![fill(8, 0)], vec![marked; 65_537], "over the limit of 65536 slots"),
    ] {
        let commands = steps.into_iter().map(|it| pb::Command { kind: Some(it), external_id: 0 });
        let request =
            pb::CreateRecordingRequest { device: Some(0), slots, commands: commands.collect() };
        let mut service = RecordingServiceClient::new(daemon.channel().await);
        let outcome = service.create_recording(bare::under(client.identity().lease, request)).await;
        says(outcome.unwrap_err().message(), &[phrase]);
    }
    daemon.stop().await;
}

#[tokio::test]
async fn each_replays_waits_count_against_the_quota() {
    let (daemon, client, device, _kernels) = start(Setup::default()).await;
    let word = device.allocate(4).await.unwrap();
    let waits = record(&device, |steps| steps.wait(Wait::until(&word, Comparison::Eq, 1))).await;
    let signal = async {
        within(TIMEOUT, "two waits", async || used(&client, "waits").await == 2).await;
        client.signal(Signal::set(&word, 1)).await
    };
    tokio::try_join!(client.replay(&waits, []), client.replay(&waits, []), signal).unwrap();
    within(TIMEOUT, "no wait", async || used(&client, "waits").await == 0).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_replay_that_uses_a_teams_heap_needs_a_stream() {
    let (daemon, client, device, _kernels) = start(Setup::default()).await;
    let shape = npud_client::TeamShape { pe_count: 1, heap_bytes: 2 * MIB };
    let team = device.join_team("team", 0, shape, TIMEOUT).await.unwrap();
    let (word, own) = (team.allocate::<i32>(1).await.unwrap(), device.allocate(4).await.unwrap());
    let in_heap = || team.at(0, word);
    let fixed = record(&device, |steps| steps.signal(Signal::add(in_heap(), 1))).await;
    let marked = record(&device, |steps| steps.signal(Signal::add(own.at(0).marked(0), 1))).await;
    let stream = device.create_stream().await.unwrap();
    for (recording, values) in [(&fixed, vec![]), (&marked, vec![Argument::from(in_heap())])] {
        says(&client.replay(recording, values.clone()).await.unwrap_err().to_string(), &["stream"]);
        stream.replay(recording, values).await.unwrap();
    }
    stream.synchronize().await.unwrap();
    assert_eq!(client.fetch(in_heap()).await.unwrap(), 2);
    daemon.stop().await;
}
