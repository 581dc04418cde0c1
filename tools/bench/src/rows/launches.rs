//! Launches: one at a time, in a training step's burst, and pipelined.

use anyhow::{Result, ensure};
use npud_client::{Buffer, Device, Launch, Recorder, Recording, Stream};

use super::pattern::{Small, check, pattern};
use crate::pinning::Apart;
use crate::rig::{Rig, Transport};
use crate::row::{Figures, Skipped};
use crate::samples::Samples;

pub const TURNS: usize = 15;
const CALLS: usize = 400;
pub const STEP_LAUNCHES: usize = 1000;
pub const STEPS: usize = 7;
/// If a simulated 5 µs launch takes longer than this, the simulator's overhead hides the daemon's.
const SLOWEST_DIRECT_LAUNCH: f64 = 5.6;
const PIPELINED: usize = 100_000;
const PIPELINED_TURNS: usize = 9;
const ADDENDS: usize = 16;

pub async fn launch_and_wait(stream: &Stream, launch: &Launch, count: usize) -> Result<()> {
    for _ in 0..count {
        stream.launch(launch.clone()).await?;
    }
    Ok(stream.synchronize().await?)
}

/// An empty kernel has no result to check, so this sends the same burst again as additions.
async fn check_burst(rig: &Rig, device: &Device, stream: &Stream, count: usize) -> Result<()> {
    if rig.direct.is_simulated() {
        Counter::new(device).await?.add_and_read(stream, count).await?;
    }
    Ok(())
}

pub async fn added_time(rig: &Rig) -> Result<Vec<Figures>> {
    let mut launcher = rig.direct_nop()?;
    let (device, stream) = rig.connect_stream(Transport::Unix).await?;
    let nop = rig.nop(&device).await?;
    let mut raw = rig.servers().await?.raw(Transport::Unix)?;
    let pinned = rig.pin(Transport::Unix, Apart::Workers).await?;
    let [mut through, mut direct, mut ping] = <[Samples; 3]>::default();
    for _ in rig.turns(TURNS) {
        through.time(rig.count(CALLS), async || launch_and_wait(&stream, &nop, 1).await).await?;
        direct.time(rig.count(CALLS), async || launcher.launch_and_wait(1)).await?;
        ping.time(rig.count(CALLS), async || raw.ping()).await?;
    }
    check_burst(rig, &device, &stream, 1).await?;
    let [whole, own] = [&through, &direct].map(|side| side.median().value);
    let note = format!("{whole:.1} µs through the daemon, {own:.1} µs direct");
    Ok(vec![Figures::medians(&through.less(&direct), &ping).noting(note).pinned_by(&pinned)])
}

pub async fn unary(rig: &Rig) -> Result<Vec<Figures>> {
    let (client, device) = rig.connect(Transport::Unix).await?;
    let (nop, message) = (rig.nop(&device).await?, pattern(64));
    let mut tonic = rig.servers().await?.tonic(Transport::Unix).await?;
    let [mut launch, mut echo] = <[Samples; 2]>::default();
    for _ in rig.turns(TURNS) {
        launch.time(rig.count(CALLS), async || Ok(client.launch(nop.clone()).await?)).await?;
        echo.time(rig.count(CALLS), async || tonic.echo(message.clone()).await).await?;
    }
    Ok(vec![Figures::medians(&launch, &echo)])
}

/// How the launches of a step reach the daemon.
#[derive(Clone, Copy, PartialEq)]
pub enum Sent {
    OneByOne,
    /// They are a recording, and each replay gives all of them a new argument. No thread is pinned.
    AsReplay,
}

pub async fn step(rig: &Rig, transport: Transport, sent: Sent) -> Result<Vec<Figures>> {
    let mut launcher = rig.direct_nop()?;
    let (device, stream) = rig.connect_stream(transport).await?;
    let nop = rig.nop(&device).await?;
    if rig.simulator_dir().is_ok() {
        rig.slow_down_launches(rig.daemon(transport).await?.pid)?;
        rig.slow_down_launches(std::process::id())?;
    }
    let (launches, steps) = (rig.count(STEP_LAUNCHES), rig.count(STEPS));
    let (pinned, recording) = match sent {
        Sent::OneByOne => (rig.pin(transport, Apart::Workers).await?, None),
        Sent::AsReplay => (None, Some(record(&device, &nop, launches).await?)),
    };
    let run_step = async || match &recording {
        None => launch_and_wait(&stream, &nop, launches).await,
        Some(recording) => {
            stream.replay(recording, [1_u64.into()]).await?;
            Ok(stream.synchronize().await?)
        }
    };
    let [mut through, mut direct] = <[Samples; 2]>::default();
    for _ in rig.turns(TURNS) {
        through.time(steps, &run_step).await?;
        direct.time(steps, async || launcher.launch_and_wait(launches)).await?;
    }
    check_burst(rig, &device, &stream, launches).await?;
    if recording.is_some() && rig.direct.is_simulated() {
        Counter::new(&device).await?.replay_and_read(&device, &stream, launches).await?;
    }
    Ok(vec![judge_step(rig, Figures::medians(&through, &direct).pinned_by(&pinned), launches)])
}

pub fn judge_step(rig: &Rig, mut figures: Figures, launches: usize) -> Figures {
    let each = figures.floor.value / launches as f64;
    let mut note = format!("a direct launch took {each:.2} µs");
    if rig.simulator_dir().is_ok() && each >= SLOWEST_DIRECT_LAUNCH {
        figures.floor_is_too_slow = true;
        note += &format!(", but the ratio counts only under {SLOWEST_DIRECT_LAUNCH} µs");
    }
    figures.noting(note)
}

async fn record(device: &Device, launch: &Launch, count: usize) -> Result<Recording> {
    let mut steps = Recorder::default();
    (0..count).for_each(|_| _ = steps.launch(launch.clone()));
    Ok(device.record(steps).await?)
}

pub async fn pipelined_adds(rig: &Rig) -> Result<Vec<Figures>> {
    ensure!(rig.direct.is_simulated(), Skipped("it needs the simulator's add_f32"));
    let (device, stream) = rig.connect_stream(Transport::Tcp).await?;
    let mut counter = Counter::new(&device).await?;
    let mut tonic = rig.servers().await?.tonic(Transport::Tcp).await?;
    let count = rig.count(PIPELINED);
    let [mut launches, mut messages] = <[Samples; 2]>::default();
    for _ in rig.turns(PIPELINED_TURNS) {
        launches.rate(count as f64 / 1e6, counter.add_and_read(&stream, count)).await?;
        messages.rate(count as f64 / 1e6, tonic.send(pattern(48), count)).await?;
    }
    Ok(vec![Figures::medians(&launches, &messages)])
}

pub async fn pipelined(rig: &Rig, transport: Transport) -> Result<Vec<Figures>> {
    let mut launcher = rig.direct_nop()?;
    let (device, stream) = rig.connect_stream(transport).await?;
    let nop = rig.nop(&device).await?;
    let count = rig.count(PIPELINED);
    check_burst(rig, &device, &stream, count).await?;
    let [mut through, mut direct] = <[Samples; 2]>::default();
    for _ in rig.turns(PIPELINED_TURNS) {
        through.rate(count as f64 / 1e6, launch_and_wait(&stream, &nop, count)).await?;
        direct.rate(count as f64 / 1e6, async { launcher.launch_and_wait(count) }).await?;
    }
    Ok(vec![Figures::medians(&through, &direct)])
}

pub async fn then_read(rig: &Rig) -> Result<Vec<Figures>> {
    let (device, stream) = rig.connect_stream(Transport::Tcp).await?;
    let nop = rig.nop(&device).await?;
    let small = Small::new(&device).await?;
    let mut counter =
        if rig.direct.is_simulated() { Some(Counter::new(&device).await?) } else { None };
    let mut launch_and_read = async || match &mut counter {
        Some(counter) => counter.add_and_read(&stream, 1).await,
        None => {
            stream.launch(nop.clone()).await?;
            small.read_on(&stream).await
        }
    };
    let mut raw = rig.servers().await?.raw(Transport::Tcp)?;
    let pinned = rig.pin(Transport::Tcp, Apart::Workers).await?;
    let [mut through, mut ping] = <[Samples; 2]>::default();
    for _ in rig.turns(TURNS) {
        through.time(rig.count(CALLS), &mut launch_and_read).await?;
        ping.time(rig.count(CALLS), async || raw.ping()).await?;
    }
    Ok(vec![Figures::medians(&through, &ping).pinned_by(&pinned)])
}

/// Sixteen floats. Each launch adds 1 to them, so a lost or repeated launch is detected.
struct Counter {
    sums: Buffer,
    add: Launch,
    expected: f32,
}

impl Counter {
    async fn new(device: &Device) -> Result<Self> {
        let data = 1_f32.to_le_bytes().repeat(ADDENDS);
        let size = data.len() as u64;
        let (sums, ones) = (device.allocate(size).await?, device.allocate(size).await?);
        ones.write(0, data).await?;
        let add = device.load_module(npud_sim::kernel_object(), None).await?.function("add_f32")?;
        let add = Launch::new(&add, 1).args([&sums, &sums, &ones]).arg(ADDENDS as u64);
        Ok(Self { sums, add, expected: 0.0 })
    }

    async fn add_and_read(&mut self, stream: &Stream, count: usize) -> Result<()> {
        for _ in 0..count {
            stream.launch(self.add.clone()).await?;
        }
        self.check_added(stream, count).await
    }

    async fn replay_and_read(
        &mut self,
        device: &Device,
        stream: &Stream,
        count: usize,
    ) -> Result<()> {
        stream.replay(&record(device, &self.add, count).await?, []).await?;
        self.check_added(stream, count).await
    }

    async fn check_added(&mut self, stream: &Stream, count: usize) -> Result<()> {
        self.expected += count as f32;
        let sums = stream.read(&self.sums, self.sums.size()).await?.await?;
        check(&sums, [self.expected.to_le_bytes(); ADDENDS].as_flattened())
    }
}
