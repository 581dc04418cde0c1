//! Time and memory at ten times the count. Each count has a daemon of its own, so that the two can
//! take turns. Memory includes what CANN, or the simulator, keeps for each object.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use npud_client::{Buffer, Device, Stream};

use super::pattern::{Small, check};
use crate::cli::bench::daemon::Daemon;
use crate::cli::bench::pinning::Apart;
use crate::cli::bench::rig::Rig;
use crate::cli::bench::row::Figures;
use crate::cli::bench::samples::{Samples, microseconds};

const TURNS: usize = 11;
const FEW_BUFFERS: usize = 10_000;
const BUFFER_BYTES: usize = 64;
const ALLOCATIONS_AT_ONCE: usize = 128;
const FEW_CLIENTS: usize = 20;
const IDLE_CLIENTS: usize = 100;

/// A daemon with many buffers.
struct Hoard {
    buffers: Vec<Buffer>,
    device: Device,
    bytes_each: f64,
    next: usize,
    _daemon: Daemon,
}

impl Hoard {
    async fn new(rig: &Rig, count: usize) -> Result<Self> {
        let daemon = rig.new_daemon(&[]).await?;
        let device = rig.device(&daemon.connect().await?);
        let allocate = |count| {
            let allocations = stream::iter(0..count).map(|_| device.allocate(BUFFER_BYTES as u64));
            allocations.buffer_unordered(ALLOCATIONS_AT_ONCE).try_collect::<Vec<_>>()
        };
        // What the chip and the calls in flight take is no buffer's.
        let mut buffers = allocate(count.min(FEW_BUFFERS) / 10).await?;
        let (before, rest) = (daemon.anonymous_bytes()?, count - buffers.len());
        buffers.extend(allocate(rest).await?);
        let bytes_each = (daemon.anonymous_bytes()? - before) / rest as f64;
        Ok(Self { buffers, device, bytes_each, next: 0, _daemon: daemon })
    }

    /// Reads a buffer, frees it, and allocates another in its place.
    async fn three_calls(&mut self) -> Result<()> {
        // A prime stride visits them all, and no cache foresees it.
        self.next = (self.next + 7919) % self.buffers.len();
        let old = self.buffers.swap_remove(self.next);
        check(&old.read(0, old.size()).await?, &[0; BUFFER_BYTES])?;
        old.free().await?;
        self.buffers.push(self.device.allocate(BUFFER_BYTES as u64).await?);
        Ok(())
    }
}

impl Drop for Hoard {
    fn drop(&mut self) {
        // They go with the daemon. Dropping them would start a call for each, during the next row.
        self.buffers.drain(..).for_each(std::mem::forget);
    }
}

pub async fn buffers(rig: &Rig) -> Result<Vec<Figures>> {
    let count = rig.count(FEW_BUFFERS);
    let (mut many, mut few) = (Hoard::new(rig, 10 * count).await?, Hoard::new(rig, count).await?);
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

/// A connection with a buffer and a stream, both of which it has used.
struct Member {
    small: Small,
    stream: Stream,
}

impl Member {
    async fn join(rig: &Rig, daemon: &Daemon) -> Result<Self> {
        let device = rig.device(&daemon.connect().await?);
        let (small, stream) = (Small::new(&device).await?, device.create_stream().await?);
        let member = Self { small, stream };
        member.read_both_ways(1).await?;
        Ok(member)
    }

    async fn read_both_ways(&self, times: usize) -> Result<()> {
        for _ in 0..times {
            self.small.read_unary().await?;
            self.small.read_on(&self.stream).await?;
        }
        Ok(())
    }
}

/// A daemon with many clients. Its first one is set apart: what the chip takes is no client's.
struct Crowd {
    members: Vec<Member>,
    bytes_with_one: f64,
    bytes_with_all: f64,
    daemon: Daemon,
}

impl Crowd {
    async fn new(rig: &Rig, count: usize) -> Result<Self> {
        let daemon = rig.new_daemon(&[]).await?;
        let mut members = vec![Member::join(rig, &daemon).await?];
        let bytes_with_one = daemon.anonymous_bytes()?;
        while members.len() < count {
            members.push(Member::join(rig, &daemon).await?);
        }
        Ok(Self { members, bytes_with_one, bytes_with_all: daemon.anonymous_bytes()?, daemon })
    }

    fn kib_each(&self) -> f64 {
        (self.bytes_with_all - self.bytes_with_one) / 1024.0 / (self.members.len() - 1) as f64
    }

    /// Shares out about this many calls, and gives the microseconds that went by for each.
    async fn read_at_once(&self, calls: usize) -> Result<f64> {
        let times = calls.div_ceil(2 * self.members.len());
        let reads = try_join_all(self.members.iter().map(|member| member.read_both_ways(times)));
        let time = microseconds(async { reads.await.map(drop) }).await?;
        Ok(time / (2 * times * self.members.len()) as f64)
    }

    async fn read_alone(&self) -> Result<()> {
        self.members[0].small.read_on(&self.members[0].stream).await
    }
}

pub async fn clients(rig: &Rig) -> Result<Vec<Figures>> {
    let count = rig.count(FEW_CLIENTS).max(2);
    let crowds = [Crowd::new(rig, 10 * count).await?, Crowd::new(rig, count).await?];
    let [mut at_once, mut alone] = <[[Samples; 2]; 2]>::default();
    for _ in rig.turns(TURNS) {
        for (side, crowd) in crowds.iter().enumerate() {
            at_once[side].push([crowd.read_at_once(rig.count(1200)).await?]);
        }
    }
    let pinned = rig.pin_with(&crowds.each_ref().map(|crowd| crowd.daemon.pid), Apart::Workers)?;
    for _ in rig.turns(TURNS) {
        for (side, crowd) in crowds.iter().enumerate() {
            alone[side].time(rig.count(400), async || crowd.read_alone().await).await?;
        }
    }
    Ok(vec![
        Figures::medians(&at_once[0], &at_once[1]),
        Figures::medians(&alone[0], &alone[1]).pinned_by(&pinned),
        Figures::new(crowds[0].kib_each(), crowds[1].kib_each()),
    ])
}

/// No client has made a large copy, so the daemon has no pinned staging to leave out.
pub async fn idle(rig: &Rig) -> Result<Vec<Figures>> {
    let crowd = Crowd::new(rig, rig.count(IDLE_CLIENTS).max(2)).await?;
    let pause = async |time| {
        tokio::time::sleep(rig.period(time)).await;
        Ok(())
    };
    pause(Duration::from_millis(200)).await?;
    let percent = crowd.daemon.cpu_percent(pause(Duration::from_secs(2))).await?;
    let mib = |bytes| bytes / f64::from(1 << 20);
    let memory = Figures::new(mib(crowd.daemon.anonymous_bytes()?), mib(crowd.bytes_with_one));
    // They were idle, and not gone.
    crowd.read_at_once(1).await?;
    Ok(vec![Figures::new(percent, 100.0), memory])
}
