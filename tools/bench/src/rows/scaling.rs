//! Time and memory with ten times as many objects. Each count has its own daemon, so that the two
//! can take turns. Memory includes what CANN, or the simulator, keeps for each object.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use npud_client::{Buffer, Device, Stream};
use npud_process::Daemon;

use super::pattern::{Small, check};
use crate::pinning::Apart;
use crate::rig::Rig;
use crate::row::Figures;
use crate::samples::{Samples, microseconds};
use crate::usage::{anonymous_bytes, cpu_percent};

const TURNS: usize = 11;
const FEW_BUFFERS: usize = 10_000;
const BUFFER_BYTES: usize = 64;
const ALLOCATIONS_AT_ONCE: usize = 128;
const FEW_CLIENTS: usize = 20;
const IDLE_CLIENTS: usize = 100;

/// A daemon with many buffers.
struct ManyBuffers {
    buffers: Vec<Buffer>,
    device: Device,
    bytes_each: f64,
    next: usize,
    _daemon: Daemon,
}

impl ManyBuffers {
    async fn new(rig: &Rig, count: usize) -> Result<Self> {
        let daemon = rig.new_daemon(&[]).await?;
        let device = rig.device(&daemon.connect().await?);
        let allocate = |count| {
            let allocations = stream::iter(0..count).map(|_| device.allocate(BUFFER_BYTES as u64));
            allocations.buffer_unordered(ALLOCATIONS_AT_ONCE).try_collect::<Vec<_>>()
        };
        // Allocate some first, so that the memory for the chip and for pending calls is not
        // counted.
        let mut buffers = allocate(count.min(FEW_BUFFERS) / 10).await?;
        let (before, rest) = (anonymous_bytes(daemon.pid)?, count - buffers.len());
        buffers.extend(allocate(rest).await?);
        let bytes_each = (anonymous_bytes(daemon.pid)? - before) / rest as f64;
        Ok(Self { buffers, device, bytes_each, next: 0, _daemon: daemon })
    }

    /// Reads a buffer, frees it, and allocates another in its place.
    async fn three_calls(&mut self) -> Result<()> {
        // A prime stride visits every buffer, and defeats prefetching.
        self.next = (self.next + 7919) % self.buffers.len();
        let old = self.buffers.swap_remove(self.next);
        check(&old.read(0, old.size()).await?, &[0; BUFFER_BYTES])?;
        old.free().await?;
        self.buffers.push(self.device.allocate(BUFFER_BYTES as u64).await?);
        Ok(())
    }
}

impl Drop for ManyBuffers {
    fn drop(&mut self) {
        // The buffers end with the daemon. A drop would start a call for each, during the next row.
        self.buffers.drain(..).for_each(std::mem::forget);
    }
}

pub async fn buffers(rig: &Rig) -> Result<Vec<Figures>> {
    let count = rig.count(FEW_BUFFERS);
    let (mut many, mut few) =
        (ManyBuffers::new(rig, 10 * count).await?, ManyBuffers::new(rig, count).await?);
    let [mut with_many, mut with_few] = <[Samples; 2]>::default();
    for _ in rig.turns(TURNS) {
        with_many.time(rig.count(100), async || many.three_calls().await).await?;
        with_few.time(rig.count(100), async || few.three_calls().await).await?;
    }
    Ok(vec![
        Figures::medians(&with_many.divided_by(3.0), &with_few.divided_by(3.0)),
        Figures::new(many.bytes_each, few.bytes_each),
    ])
}

/// A connection that has used its buffer and its stream.
struct ActiveClient {
    small: Small,
    stream: Stream,
}

impl ActiveClient {
    async fn connect(rig: &Rig, daemon: &Daemon) -> Result<Self> {
        let device = rig.device(&daemon.connect().await?);
        let (small, stream) = (Small::new(&device).await?, device.create_stream().await?);
        let client = Self { small, stream };
        client.read_both_ways(1).await?;
        Ok(client)
    }

    async fn read_both_ways(&self, times: usize) -> Result<()> {
        for _ in 0..times {
            self.small.read_unary().await?;
            self.small.read_on(&self.stream).await?;
        }
        Ok(())
    }
}

/// A daemon with many clients. Memory is counted from the second client on, because the first
/// client also opens the chip.
struct ManyClients {
    all: Vec<ActiveClient>,
    bytes_with_one: f64,
    bytes_with_all: f64,
    daemon: Daemon,
}

impl ManyClients {
    async fn new(rig: &Rig, count: usize) -> Result<Self> {
        let daemon = rig.new_daemon(&[]).await?;
        let mut all = vec![ActiveClient::connect(rig, &daemon).await?];
        let bytes_with_one = anonymous_bytes(daemon.pid)?;
        while all.len() < count {
            all.push(ActiveClient::connect(rig, &daemon).await?);
        }
        Ok(Self { all, bytes_with_one, bytes_with_all: anonymous_bytes(daemon.pid)?, daemon })
    }

    fn kib_each(&self) -> f64 {
        (self.bytes_with_all - self.bytes_with_one) / 1024.0 / (self.all.len() - 1) as f64
    }

    /// Spreads about this many calls over the clients. Returns the elapsed microseconds per call.
    async fn read_at_once(&self, calls: usize) -> Result<f64> {
        let times = calls.div_ceil(2 * self.all.len());
        let reads = try_join_all(self.all.iter().map(|client| client.read_both_ways(times)));
        let time = microseconds(async { reads.await.map(drop) }).await?;
        Ok(time / (2 * times * self.all.len()) as f64)
    }

    async fn read_alone(&self) -> Result<()> {
        self.all[0].small.read_on(&self.all[0].stream).await
    }
}

pub async fn clients(rig: &Rig) -> Result<Vec<Figures>> {
    let count = rig.count(FEW_CLIENTS).max(2);
    let sides = [ManyClients::new(rig, 10 * count).await?, ManyClients::new(rig, count).await?];
    let [mut at_once, mut alone] = <[[Samples; 2]; 2]>::default();
    for _ in rig.turns(TURNS) {
        for (side, clients) in sides.iter().enumerate() {
            at_once[side].push([clients.read_at_once(rig.count(1200)).await?]);
        }
    }
    let pinned =
        rig.pin_with(&sides.each_ref().map(|clients| clients.daemon.pid), Apart::Workers)?;
    for _ in rig.turns(TURNS) {
        for (side, clients) in sides.iter().enumerate() {
            alone[side].time(rig.count(400), async || clients.read_alone().await).await?;
        }
    }
    Ok(vec![
        Figures::medians(&at_once[0], &at_once[1]),
        Figures::medians(&alone[0], &alone[1]).pinned_by(&pinned),
        Figures::new(sides[0].kib_each(), sides[1].kib_each()),
    ])
}

/// No client has made a large copy, so the figure includes no pinned staging memory.
pub async fn idle(rig: &Rig) -> Result<Vec<Figures>> {
    let clients = ManyClients::new(rig, rig.count(IDLE_CLIENTS).max(2)).await?;
    tokio::time::sleep(rig.period(Duration::from_millis(200))).await;
    let percent = cpu_percent(clients.daemon.pid, rig.period(Duration::from_secs(2))).await?;
    let mib = |bytes| bytes / f64::from(1 << 20);
    let memory =
        Figures::new(mib(anonymous_bytes(clients.daemon.pid)?), mib(clients.bytes_with_one));
    // Check that the clients are still connected.
    clients.read_at_once(1).await?;
    Ok(vec![Figures::new(percent, 100.0), memory])
}
