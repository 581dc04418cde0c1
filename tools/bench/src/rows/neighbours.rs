//! The slowest calls of a polite client, while a rude client uses the same chip.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use npud_client::{Buffer, Client, Device, Launch};
use npud_rude::{Address, Kind, RudeClient, Target};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;

use super::pattern::{check, pattern};
use crate::rig::Rig;
use crate::row::Figures;
use crate::samples::{Samples, microseconds};

const BYTES: usize = 64 << 10;
/// The fewest samples of each call.
const WARM_UP_CALLS: usize = 30;
const QUIET_CALLS: usize = 300;
const BUSY_CALLS: usize = 800;
/// A call starts this often, even if earlier calls have not ended. If each call waited for the
/// last, a stall of seconds would be one sample, and the p99 would not show it.
const PERIOD: Duration = Duration::from_millis(2);
/// The polite client must not become a flood itself. A stall still gives 4% of the samples.
const OPEN_CALLS: usize = 96;

#[derive(Clone)]
enum PoliteCall {
    Allocate(Device),
    Read(Buffer, Bytes),
    Launch(Client, Box<Launch>),
}

impl PoliteCall {
    async fn milliseconds(self) -> Result<f64> {
        let mut allocated = None;
        let call = async {
            match self {
                Self::Allocate(device) => allocated = Some(device.allocate(BYTES as u64).await?),
                Self::Read(buffer, data) => check(&buffer.read(0, BYTES as u64).await?, &data)?,
                Self::Launch(client, launch) => client.launch(*launch).await?,
            }
            Ok(())
        };
        let time = microseconds(call).await? / 1e3;
        if let Some(buffer) = allocated {
            buffer.free().await?;
        }
        Ok(time)
    }
}

/// Gives the figures of allocate and read, and those of launch if there is a kernel.
pub async fn beside(rig: &Rig, kind: Kind) -> Result<Vec<Figures>> {
    let daemon = rig.new_daemon(&[]).await?;
    let client = daemon.connect().await?;
    let (device, data, module) = (rig.device(&client), pattern(BYTES), rig.module());
    let buffer = device.allocate(BYTES as u64).await?;
    buffer.write(0, data.clone()).await?;
    let mut calls = vec![PoliteCall::Allocate(device.clone()), PoliteCall::Read(buffer, data)];
    if module.is_some() {
        calls.push(PoliteCall::Launch(client, rig.nop(&device).await?.into()));
    }

    let warm_up = time(&calls, rig.count(WARM_UP_CALLS), || Ok(true)).await?;
    let quiet = time(&calls, rig.count(QUIET_CALLS), || Ok(true)).await?;
    let address = Address::Unix(daemon.socket());
    let target = Target { address, chip: device.id(), module, shrink: rig.shrink };
    let mut rude = RudeClient::start(kind, target)?;
    let busy = time(&calls, rig.count(BUSY_CALLS), || rude.has_done_a_round()).await?;
    let counts = rude.stop().await?;
    daemon.stop().await?;

    let tail = |index: usize, times: &[Vec<f64>]| {
        let mut samples = Samples::default();
        samples.push(warm_up[index].clone());
        samples.push(times[index].clone());
        samples.tail()
    };
    let figures = |index| Figures::new(tail(index, &busy), tail(index, &quiet));
    let mut figures: Vec<_> = (0..calls.len()).map(figures).collect();
    let counts: Vec<_> = counts.iter().map(|(what, count)| format!("{what} {count}")).collect();
    figures[0].note = Some(format!("the rude client's counts: {}", counts.join(", ")));
    Ok(figures)
}

/// Starts the calls in turn: each `count` times, and then until `may_end`. Returns their times.
async fn time(
    calls: &[PoliteCall],
    count: usize,
    mut may_end: impl FnMut() -> Result<bool>,
) -> Result<Vec<Vec<f64>>> {
    let (mut ticks, mut running) = (tokio::time::interval(PERIOD), JoinSet::new());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let places = Arc::new(Semaphore::new(OPEN_CALLS));
    while !may_end()? || running.len() < count * calls.len() {
        for (index, call) in calls.iter().cloned().enumerate() {
            ticks.tick().await;
            let place = places.clone().acquire_owned().await?;
            running.spawn(async move {
                let _place = place;
                (index, call.milliseconds().await)
            });
        }
    }
    let mut times = vec![Vec::new(); calls.len()];
    for (index, time) in running.join_all().await {
        times[index].push(time?);
    }
    Ok(times)
}
