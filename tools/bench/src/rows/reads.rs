//! How long a small read takes.

use anyhow::Result;

use super::pattern::Small;
use crate::pinning::Apart;
use crate::rig::{Rig, Transport};
use crate::row::Figures;
use crate::samples::Samples;

const TURNS: usize = 15;
const CALLS: usize = 400;

pub async fn on_a_stream(rig: &Rig, transport: Transport) -> Result<Vec<Figures>> {
    let (device, stream) = rig.connect_stream(transport).await?;
    let small = Small::new(&device).await?;
    let mut raw = rig.servers().await?.raw(transport)?;
    let pinned = rig.pin(transport, Apart::Workers).await?;
    let [mut read, mut ping] = <[Samples; 2]>::default();
    for _ in rig.turns(TURNS) {
        read.time(rig.count(CALLS), async || small.read_on(&stream).await).await?;
        ping.time(rig.count(CALLS), async || raw.ping()).await?;
    }
    Ok(vec![Figures::medians(&read, &ping).pinned_by(&pinned)])
}

pub async fn unary(rig: &Rig) -> Result<Vec<Figures>> {
    let (_, device) = rig.connect(Transport::Unix).await?;
    let small = Small::new(&device).await?;
    let mut tonic = rig.servers().await?.tonic(Transport::Unix).await?;
    let pinned = rig.pin(Transport::Unix, Apart::Workers).await?;
    let [mut read, mut echo] = <[Samples; 2]>::default();
    for _ in rig.turns(TURNS) {
        read.time(rig.count(CALLS), async || small.read_unary().await).await?;
        echo.time(rig.count(CALLS), async || tonic.echo(small.data.clone()).await).await?;
    }
    Ok(vec![Figures::medians(&read, &echo).pinned_by(&pinned)])
}
