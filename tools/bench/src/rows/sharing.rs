//! What attaching a resident set costs.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use npud_client::{Client, Tensor};

use super::pattern::check;
use crate::rig::Rig;
use crate::row::Figures;
use crate::samples::Samples;
use crate::usage::cpu_time;

const TURNS: usize = 7;
const FEW_TENSORS: usize = 3700;
const WEIGHT: &str = "down_proj.weight";
const MARK: &[u8] = b"last";

pub async fn attach(rig: &Rig) -> Result<Vec<Figures>> {
    rig.check_can_attach()?;
    let daemon = rig.new_daemon(&[]).await?;
    let (client, tensors) = (daemon.connect().await?, rig.count(FEW_TENSORS));
    let create = |name: &str, tensors, size| Set::create(rig, &client, name.into(), tensors, size);
    let by_size = [
        create("large", 1, rig.size(8 << 30)).await?,
        create("small", 1, rig.size(8 << 20)).await?,
    ];
    let by_count =
        [create("many", 10 * tensors, 8 << 10).await?, create("few", tensors, 8 << 10).await?];
    let both = || anyhow::Ok(cpu_time(std::process::id())? + cpu_time(daemon.pid)?);
    let [mut times, mut cpu] = <[[Samples; 2]; 2]>::default();
    for _ in rig.turns(TURNS) {
        for side in 0..2 {
            times[side].time(rig.count(100), async || by_size[side].attach(&client).await).await?;
            let before = both()?;
            by_count[side].attach(&client).await?;
            cpu[side].push([both()?.saturating_sub(before).as_secs_f64() * 1e3]);
        }
    }
    daemon.stop().await?;
    Ok(vec![Figures::medians(&times[0], &times[1]), Figures::medians(&cpu[0], &cpu[1])])
}

pub struct Set {
    name: String,
    tensors: usize,
}

impl Set {
    pub async fn create(
        rig: &Rig,
        client: &Client,
        name: String,
        tensors: usize,
        size_bytes: usize,
    ) -> Result<Self> {
        let (count, size_bytes) = (tensors as u64, size_bytes as u64);
        let buffer = rig.device(client).allocate_shareable(count * size_bytes).await?;
        buffer.write(buffer.size() - MARK.len() as u64, MARK).await?;
        let mut draft = client.create_set(&*name, None).await?;
        draft.add_buffer(&buffer).await?;
        let tensor = |index| Tensor {
            name: format!("model.layers.{}.mlp.experts.{}.{WEIGHT}", index / 256, index % 256),
            dtype: "BF16".to_owned(),
            shape: vec![size_bytes / 128, 64],
            offset_bytes: index * size_bytes,
            size_bytes,
            ..Default::default()
        };
        draft.add_tensors((0..count).map(tensor)).await?;
        draft.commit(BTreeMap::new(), vec![]).await?;
        Ok(Self { name, tensors })
    }

    pub async fn attach(&self, client: &Client) -> Result<()> {
        let set = client.lookup_set(&*self.name, None).await?.attach().await?;
        let (mapping, size) = (&set.mappings[0], MARK.len() as u64);
        ensure!(set.tensors.len() == self.tensors, "the set lacks tensors");
        check(&mapping.read(mapping.size() - size, size).await?, MARK)?;
        Ok(set.detach().await?)
    }
}
