//! Subscriptions, markers, the profiler and the timeline.

use std::collections::{HashMap, HashSet};
use std::process::Stdio;

use futures_util::{Stream, StreamExt};
use npud_client::{
    Client, Comparison, ErrorKind, MarkKind, ProfilerOptions, RecordKind as Kind, Signal,
    TraceBatch, TraceFilter, TraceRecord, Transfer, Wait,
};
use npud_proto::v1 as pb;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::*;

/// The records up to the first that `is_last`.
async fn records_until(
    batches: &mut (impl Stream<Item = npud_client::Result<TraceBatch>> + Unpin),
    is_last: impl Fn(&TraceRecord) -> bool,
) -> Vec<TraceRecord> {
    let mut records = Vec::new();
    while !records.iter().any(&is_last) {
        let batch = tokio::time::timeout(TIMEOUT, batches.next()).await;
        records.extend(
            batch.unwrap_or_else(|_| panic!("only {records:#?}")).unwrap().unwrap().records,
        );
    }
    records
}

/// A kernel and a put on chip 0, whose signal a stream of chip 1 waits for. It ends with a marker.
async fn pipeline(client: &Client) {
    let (first, second) = (client.physical_device(0), client.physical_device(1));
    let (src, dst) = (first.allocate(256).await.unwrap(), second.allocate(512).await.unwrap());
    let (producer, consumer) =
        (first.create_stream().await.unwrap(), second.create_stream().await.unwrap());
    let kernels = Kernels::load(&first).await;
    let arrival = consumer.wait(Wait::until(dst.at(256), Comparison::Eq, 1)).await.unwrap();
    producer.set_external_id(77);
    producer.mark(MarkKind::RangeStart, "step \"1\"", 1).await.unwrap();
    producer.fill(&src, 256, 3).await.unwrap();
    producer.launch(kernels.sleep_ms(2)).await.unwrap();
    producer.copy(&[Transfer::new(src.at(128), &src, 64)]).await.unwrap();
    producer
        .put_signal(&[Transfer::new(&dst, &src, 256)], Signal::set(dst.at(256), 1))
        .await
        .unwrap();
    producer.mark(MarkKind::RangeEnd, "step \"1\"", 1).await.unwrap();
    arrival.await.unwrap();
    producer.synchronize().await.unwrap();
    consumer.mark(MarkKind::Instant, "done", 0).await.unwrap();
    consumer.synchronize().await.unwrap();
}

#[tokio::test]
async fn subscribers_see_each_kind_of_work_through_their_filters() {
    let daemon = Daemon::start().await;
    let (watcher, client) = (daemon.client().await, daemon.client().await);
    let mut all =
        watcher.subscribe(TraceFilter { exact_times: true, ..Default::default() }).await.unwrap();
    let filter =
        TraceFilter { kinds: vec![Kind::Marker.into()], devices: vec![1], ..Default::default() };
    let mut markers = watcher.subscribe(filter).await.unwrap();
    let shared = client.physical_device(0).allocate_shareable(64).await.unwrap();
    let mut importer = Actor::start(&daemon).await;
    shared.grant(npud_client::Grant::attach_by_lease(importer.lease)).await.unwrap();
    importer.must(format!("attach {}", shared.handle())).await;
    pipeline(&client).await;

    assert_eq!(records_until(&mut markers, |record| record.name == "done").await.len(), 1);
    let records = records_until(&mut all, |record| record.name == "done").await;
    let kinds: HashSet<_> = records.iter().map(|record| record.kind).collect();
    assert_eq!(kinds, (Kind::ApiEnter as i32..=Kind::Marker as i32).collect());
    let kernel = records.iter().find(|record| record.kind() == Kind::Kernel).unwrap();
    assert_eq!(
        (&*kernel.name, kernel.external_id, kernel.lease, kernel.device, kernel.code),
        ("sleep_us", 77, client.identity().lease, Some(0), 0)
    );
    assert!(kernel.stream != 0 && kernel.queued_ns <= kernel.submitted_ns);
    assert!(kernel.submitted_ns + 2_000_000 <= kernel.completed_ns);
    assert_eq!(daemon.live("prof_trace"), 3);
    daemon.stop().await;
}

#[tokio::test]
async fn replies_and_records_share_a_correlation_id() {
    let daemon = Daemon::start().await;
    let mut batches = daemon.client().await.subscribe(TraceFilter::default()).await.unwrap();
    let mut memory = pb::memory_service_client::MemoryServiceClient::new(daemon.channel().await);
    for (device, external_id) in [(0, 41), (9, 42)] {
        let allocate =
            pb::AllocateRequest { device: Some(device), size_bytes: 8, ..Default::default() };
        let mut request = tonic::Request::new(allocate);
        request.metadata_mut().insert("npud-external-id", external_id.into());
        let (metadata, code) = match memory.allocate(request).await {
            Ok(reply) => (reply.metadata().clone(), 0),
            Err(status) => (status.metadata().clone(), status.code() as i32),
        };
        let id: u64 = metadata.get("npud-correlation").unwrap().to_str().unwrap().parse().unwrap();
        let is_exit =
            |record: &TraceRecord| record.kind() == Kind::ApiExit && record.correlation_id == id;
        let records = records_until(&mut batches, is_exit).await;
        let exit = records.iter().find(|record| is_exit(record)).unwrap();
        assert_eq!((exit.external_id, exit.code, code != 0), (external_id, code, device == 9));
        // The first call started the default lease.
        assert_eq!(exit.lease != 0, device == 9);
    }
    let mark = pb::MarkRequest { kind: MarkKind::Instant.into(), ..Default::default() };
    let mut trace = pb::trace_service_client::TraceServiceClient::new(daemon.channel().await);
    trace.mark(mark).await.unwrap_err();
    let records = records_until(&mut batches, |record| record.kind() == Kind::ApiExit).await;
    assert!(records.iter().all(|record| record.kind() != Kind::Marker), "{records:?}");
    daemon.stop().await;
}

#[tokio::test]
async fn only_an_admin_sees_other_users_work() {
    let daemon = Setup::default().args(&["--plain-tcp", "127.0.0.1:0"]).start().await;
    let admin = daemon.client().await;
    let guest = Client::connect_plain_tcp(daemon.tcp_address()).await.unwrap();
    let filter = TraceFilter { kinds: vec![Kind::Allocation.into()], ..Default::default() };
    let (all, own) = (admin.subscribe(filter.clone()).await, guest.subscribe(filter).await);
    let _first = admin.physical_device(0).allocate(1024).await.unwrap();
    let _second = guest.physical_device(0).allocate(2048).await.unwrap();
    for (batches, sizes) in [(all, &[1024, 2048][..]), (own, &[2048])] {
        let records =
            records_until(&mut batches.unwrap(), |record| record.size_bytes == 2048).await;
        assert!(records.iter().map(|record| &record.size_bytes).eq(sizes), "{records:?}");
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_subscriber_that_does_not_read_is_told_how_many_it_lost() {
    const LAUNCHES: u64 = 150_000;
    let daemon = Daemon::start().await;
    // On a runtime that is not driven, nothing reads its socket.
    let (socket, (resume, resumed)) = (daemon.socket(), std::sync::mpsc::channel());
    let (ready, is_ready) = tokio::sync::oneshot::channel();
    let subscriber = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let filter = TraceFilter { kinds: vec![Kind::Kernel.into()], ..Default::default() };
            let client = Client::connect_unix(socket).await.unwrap();
            let mut batches = client.subscribe(filter).await.unwrap();
            ready.send(()).unwrap();
            resumed.recv().unwrap();
            let (mut seen, mut lost) = (0, 0);
            while seen + lost < LAUNCHES {
                let batch =
                    tokio::time::timeout(TIMEOUT, batches.next()).await.unwrap().unwrap().unwrap();
                (seen, lost) = (seen + batch.records.len() as u64, lost + batch.dropped);
            }
            (seen, lost)
        })
    });
    is_ready.await.unwrap();
    let device = daemon.client().await.physical_device(0);
    let kernels = Kernels::load(&device).await;
    let stream = device.create_stream().await.unwrap();
    for _ in 0..LAUNCHES {
        stream.launch(kernels.plain("nop")).await.unwrap();
    }
    stream.synchronize().await.unwrap();
    resume.send(()).unwrap();
    let (seen, lost) = subscriber.join().unwrap();
    assert!(lost > 0 && seen + lost == LAUNCHES, "{seen} seen, {lost} lost");
    daemon.stop().await;
}

#[tokio::test]
async fn the_profiler_is_one_admins_and_stops_with_its_lease() {
    let root = tempfile::tempdir().unwrap();
    let args = ["--profile-dir", root.path().to_str().unwrap(), "--plain-tcp", "127.0.0.1:0"];
    let daemon = Setup::default().args(&args).start().await;
    let client = daemon.client().await;
    let guest = Client::connect_plain_tcp(daemon.tcp_address()).await.unwrap();
    let into = |folder: &str| ProfilerOptions {
        devices: vec![0],
        folder: folder.to_owned(),
        ..Default::default()
    };
    refusal(guest.start_profiler(into("a")).await, ErrorKind::PermissionDenied, "MISSING_RIGHT");
    for outside in ["../a", "/a", "a/b", "..", ""] {
        let error = client.start_profiler(into(outside)).await.err().unwrap();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{outside}");
    }
    let profiler = client.start_profiler(into("a")).await.unwrap();
    refusal(
        client.start_profiler(into("b")).await,
        ErrorKind::FailedPrecondition,
        "PROFILER_RUNNING",
    );
    assert_eq!(std::fs::read_dir(profiler.stop().await.unwrap()).unwrap().count(), 1);

    let channel = daemon.channel().await;
    let (lease, held) = bare::hold(&channel).await;
    let request = bare::under(lease, into("b"));
    pb::trace_service_client::TraceServiceClient::new(channel)
        .start_profiler(request)
        .await
        .unwrap();
    assert_eq!(daemon.live("profiler"), 1);
    drop(held);
    within(TIMEOUT, "the profiler's end", async || daemon.live("profiler") == 0).await;
    daemon.stop().await;
}

/// The timeline and the summary of an `npud trace` that is stopped as soon as `work` ends.
async fn traced(daemon: &Daemon, work: impl AsyncFnOnce()) -> (Value, String) {
    let mut tracer = npud()
        .args(["trace", "-o"])
        .arg(daemon.path("trace.json"))
        .env("NPUD_SOCKET", daemon.socket())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut messages = BufReader::new(tracer.stderr.take().unwrap()).lines();
    messages.next_line().await.unwrap();
    work().await;
    let pid = rustix::process::Pid::from_raw(tracer.id().unwrap().cast_signed()).unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::INT).unwrap();
    assert!(tracer.wait().await.unwrap().success());
    let file = std::fs::read(daemon.path("trace.json")).unwrap();
    (serde_json::from_slice(&file).unwrap(), messages.next_line().await.unwrap().unwrap())
}

#[tokio::test]
async fn a_trace_that_is_stopped_behind_a_burst_keeps_all_of_it() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let (kernels, stream) = (Kernels::load(&device).await, device.create_stream().await.unwrap());
    let burst = async || {
        for _ in 0..10_000 {
            stream.launch(kernels.plain("nop")).await.unwrap();
        }
        stream.synchronize().await.unwrap();
    };
    let (file, summary) = traced(&daemon, burst).await;
    let events = file["traceEvents"].as_array().unwrap();
    assert_eq!(events.iter().filter(|event| event["cat"] == "kernel").count(), 10_000, "{summary}");
    daemon.stop().await;
}

#[tokio::test]
async fn the_timeline_keeps_the_trace_formats_rules() {
    let daemon = Daemon::start().await;
    let (file, _) = traced(&daemon, async || pipeline(&daemon.client().await).await).await;
    let phase = |phase: &'static str| {
        file["traceEvents"].as_array().unwrap().iter().filter(move |event| event["ph"] == phase)
    };
    let track = |event: &Value| (event["pid"].as_u64(), event["tid"].as_u64());
    let nanoseconds = |value: &Value| (value.as_f64().unwrap() * 1e3).round();
    let span = |slice: &Value| {
        nanoseconds(&slice["ts"])..nanoseconds(&slice["ts"]) + nanoseconds(&slice["dur"])
    };
    let names: HashMap<_, _> =
        phase("M").map(|event| (track(event), &event["args"]["name"])).collect();
    assert_eq!(
        names.values().filter(|name| name.as_str().unwrap().starts_with("stream ")).count(),
        2
    );
    let mut free_from = HashMap::new();
    for slice in phase("X").filter(|slice| slice["cat"] != "wake") {
        assert!(names.contains_key(&track(slice)), "{slice}");
        assert!(
            free_from.insert(track(slice), span(slice).end) <= Some(span(slice).start),
            "{slice}"
        );
    }
    let bound_to = |end: &Value| {
        let encloses = |slice: &&Value| {
            track(slice) == track(end) && span(slice).contains(&nanoseconds(&end["ts"]))
        };
        phase("X").rfind(encloses).unwrap()["cat"].as_str().unwrap()
    };
    let flow = |start: &Value| {
        let end = phase("f").find(|end| end["id"] == start["id"]).unwrap();
        assert!(nanoseconds(&start["ts"]) <= nanoseconds(&end["ts"]));
        (bound_to(start), bound_to(end))
    };
    assert_eq!(
        phase("s").map(flow).collect::<Vec<_>>(),
        [("launch", "kernel"), ("signal", "wake")]
    );
    assert!(phase("b").chain(phase("e")).map(|event| &event["name"]).eq(["step \"1\""; 2].iter()));
    assert_eq!(phase("C").map(|event| &event["pid"]).collect::<HashSet<_>>().len(), 2);
    daemon.stop().await;
}
