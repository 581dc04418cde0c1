//! What attaching a resident set costs.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use npud_client::{Client, Tensor};

use crate::Daemon;
use crate::measure::{ROUNDS, Samples, cpu_time_of, own_cpu_time, print_figure, print_row};

const TENSORS: u64 = 37_000;
const MARK: &[u8] = b"last";

pub async fn run(daemon: &Daemon) -> Result<()> {
    let client = &daemon.client;
    create(client, "many", TENSORS, 8 << 10).await?;
    create(client, "small", 1, 8 << 20).await?;
    create(client, "large", 1, 8 << 30).await?;
    let cpu_time = || anyhow::Ok(own_cpu_time()? + cpu_time_of(daemon.pid)?);
    let [mut cpu, mut small, mut large] = <[Samples; 3]>::default();
    for _ in 0..ROUNDS {
        let before = cpu_time()?;
        attach(client, "many", TENSORS).await?;
        cpu.push(cpu_time()?.saturating_sub(before).as_secs_f64() * 1e3);
        small.time(100, async || attach(client, "small", 1).await).await?;
        large.time(100, async || attach(client, "large", 1).await).await?;
    }
    print_row("attach and detach an 8 GiB set", "µs", &large, &small, "an 8 MiB set");
    print_figure("attach 37,000 tensors", "ms of CPU, client and daemon together", cpu.median());
    Ok(())
}

async fn create(client: &Client, name: &str, tensors: u64, size_bytes: u64) -> Result<()> {
    let buffer = client.physical_device(0).allocate_shareable(tensors * size_bytes).await?;
    buffer.write(buffer.size() - MARK.len() as u64, MARK).await?;
    let mut draft = client.create_set(name, None).await?;
    draft.add_buffer(&buffer).await?;
    let tensor = |index| Tensor {
        name: format!("model.layers.{}.mlp.experts.{}.down_proj.weight", index / 256, index % 256),
        dtype: "BF16".to_owned(),
        shape: vec![size_bytes / 128, 64],
        offset_bytes: index * size_bytes,
        size_bytes,
        ..Default::default()
    };
    draft.add_tensors((0..tensors).map(tensor)).await?;
    Ok(draft.commit(BTreeMap::new(), vec![]).await?)
}

async fn attach(client: &Client, name: &str, tensors: u64) -> Result<()> {
    let set = client.lookup_set(name, None).await?.attach().await?;
    let (mapping, size) = (&set.mappings[0], MARK.len() as u64);
    ensure!(
        set.tensors.len() as u64 == tensors
            && mapping.read(mapping.size() - size, size).await? == MARK
    );
    Ok(set.detach().await?)
}
