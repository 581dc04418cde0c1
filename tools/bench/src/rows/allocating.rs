//! How long it takes to allocate and free a small buffer.

use anyhow::Result;
use npud_client::Device;

use super::pattern::{check, pattern};
use crate::rig::{Rig, Transport};
use crate::row::Figures;
use crate::samples::Samples;

const TURNS: usize = 15;
const CALLS: usize = 400;
const BYTES: usize = 4096;

/// The first row never writes its buffers. The second does, so the daemon must zero each again.
pub async fn allocate_and_free(rig: &Rig, transport: Transport) -> Result<Vec<Figures>> {
    let (_, device) = rig.connect(transport).await?;
    let (mut raw, data) = (rig.servers().await?.raw(transport)?, pattern(64));
    let [mut unused, mut written, mut ping] = <[Samples; 3]>::default();
    let allocate = async || device.allocate(BYTES as u64).await;
    for _ in rig.turns(TURNS) {
        unused.time(rig.count(CALLS), async || Ok(allocate().await?.free().await?)).await?;
        let write = async || {
            let buffer = allocate().await?;
            buffer.write(0, data.clone()).await?;
            Ok(buffer.free().await?)
        };
        written.time(rig.count(CALLS), write).await?;
        check_zeros(&device).await?;
        ping.time(rig.count(CALLS), async || raw.ping()).await?;
    }
    Ok(vec![Figures::medians(&unused, &ping), Figures::medians(&written, &ping)])
}

async fn check_zeros(device: &Device) -> Result<()> {
    check(&device.allocate(BYTES as u64).await?.read(0, BYTES as u64).await?, &[0; BYTES])
}
