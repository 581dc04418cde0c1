//! Loading a checkpoint, and restoring a parked set. Each floor also allocates and zeroes its device memory.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::Bytes;
use npud_acl::DeviceMemory;
use npud_checkpoint::{Checkpoint, LoadOptions, Source};
use npud_client::{Client, Eviction};
use npud_process::child::temporary_folder;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::pattern::{check, pattern};
use crate::rig::Rig;
use crate::row::Figures;
use crate::samples::Samples;

const TURNS: usize = 7;
const BYTES: usize = 512 << 20;
const LARGE_TENSORS: usize = 64;
const FEW_TENSORS: usize = 10_000;
const SMALL_TENSOR_BYTES: usize = 256;
/// The floor reads into one small buffer, which is faster than reading the whole file first.
const FLOOR_PIECE_BYTES: usize = 2 << 20;
const NAME: &str = "loaded";

/// A safetensors file, which the page cache holds.
struct Model {
    path: PathBuf,
    data: Bytes,
    tensors: usize,
    _folder: TempDir,
}

impl Model {
    fn write(tensors: usize, tensor_bytes: usize) -> Result<Self> {
        let entry = |index| {
            let name = format!(
                "model.layers.{}.mlp.experts.{}.down_proj.weight",
                index / 256,
                index % 256
            );
            let offsets = [index * tensor_bytes, (index + 1) * tensor_bytes];
            (name, json!({"dtype": "U8", "shape": [tensor_bytes], "data_offsets": offsets}))
        };
        let header = Value::from((0..tensors).map(entry).collect::<Map<_, _>>()).to_string();
        let (folder, data) = (temporary_folder("npud-model-")?, pattern(tensors * tensor_bytes));
        let path = folder.path().join("model.safetensors");
        fs::write(
            &path,
            [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat(),
        )?;
        // Otherwise the kernel would write the file to the disk during a turn.
        File::open(&path)?.sync_all()?;
        Ok(Self { path, data, tensors, _folder: folder })
    }

    fn large(rig: &Rig) -> Result<Self> {
        Self::write(LARGE_TENSORS, rig.size(BYTES / LARGE_TENSORS))
    }

    fn gigabytes(&self) -> f64 {
        self.data.len() as f64 / 1e9
    }

    /// Does all that `npud load` does once it has connected.
    async fn load(&self, rig: &Rig, client: &Client) -> Result<()> {
        let checkpoint = Arc::new(Checkpoint::open(&Source::new(&self.path))?);
        let options = LoadOptions::new(NAME, rig.direct.physical_id);
        npud_checkpoint::load(client, &checkpoint, &options, drop).await.map(drop)
    }

    fn copy_file_to(&self, memory: &DeviceMemory) -> Result<()> {
        let (mut file, mut piece, mut offset) =
            (File::open(&self.path)?, vec![0; FLOOR_PIECE_BYTES], 0);
        while let length @ 1.. = file.read(&mut piece)? {
            memory.write(offset, &piece[..length])?;
            offset += length as u64;
        }
        Ok(())
    }

    /// The daemon compares each tensor with its hash, and this compares the last one with the file.
    async fn check_set(&self, client: &Client) -> Result<()> {
        ensure!(
            client.verify_set(NAME).await?.changed_count == 0,
            "some tensors do not have their hashes"
        );
        let set = client.lookup_set(NAME, None).await?;
        let manifest = set.manifest().await?;
        ensure!(manifest.len() == self.tensors, "the set lacks tensors");
        let last = &manifest[self.tensors - 1];
        let seen = set.buffers[last.buffer_index as usize]
            .read(last.offset_bytes, last.size_bytes)
            .await?;
        check(&seen, &self.data[self.data.len() - self.data.len() / self.tensors..])
    }
}

/// The direct calls that allocate memory and fill it.
#[derive(Default)]
struct Floor {
    /// The daemon zeroes new memory, so that no user sees another's data.
    zeroed: Samples,
    /// The simulator then reuses the host's pages of the turn before, and takes no page fault.
    not_zeroed: Samples,
}

impl Floor {
    async fn take_turn(
        &mut self,
        rig: &Rig,
        model: &Model,
        copy: impl Fn(&DeviceMemory) -> Result<()>,
    ) -> Result<()> {
        let size = fs::metadata(&model.path)?.len();
        for (samples, is_zeroed) in [(&mut self.zeroed, true), (&mut self.not_zeroed, false)] {
            let work = async {
                let memory = rig.direct.allocate_shareable(size)?;
                if is_zeroed {
                    memory.fill(0, memory.size(), 0)?;
                }
                copy(&memory).map(|()| memory)
            };
            samples.rate(model.gigabytes(), work).await?;
        }
        Ok(())
    }

    fn beside(&self, through: &Samples) -> Vec<Figures> {
        let note = format!(
            "direct, {:.2} GB/s into memory that is not zeroed first",
            self.not_zeroed.median().value
        );
        vec![Figures::medians(through, &self.zeroed).noting(note)]
    }
}

/// The daemon frees memory in the background, which must not happen during the next measurement.
async fn wait_for_releases(rig: &Rig, client: &Client) -> Result<()> {
    Ok(rig.device(client).allocate(1).await?.free().await?)
}

async fn evict(rig: &Rig, client: &Client) -> Result<()> {
    client.evict_set(NAME, Eviction::Wait(None)).await?;
    wait_for_releases(rig, client).await
}

pub async fn load(rig: &Rig) -> Result<Vec<Figures>> {
    let (model, daemon) = (Model::large(rig)?, rig.new_daemon(&[]).await?);
    let (client, mut through, mut floor) =
        (daemon.connect().await?, Samples::default(), Floor::default());
    for _ in rig.turns(TURNS) {
        through.rate(model.gigabytes(), model.load(rig, &client)).await?;
        model.check_set(&client).await?;
        evict(rig, &client).await?;
        floor.take_turn(rig, &model, |memory| model.copy_file_to(memory)).await?;
    }
    daemon.stop().await?;
    Ok(floor.beside(&through))
}

pub async fn restore(rig: &Rig) -> Result<Vec<Figures>> {
    let (model, daemon) = (Model::large(rig)?, rig.new_daemon(&[]).await?);
    let (client, mut through, mut floor) =
        (daemon.connect().await?, Samples::default(), Floor::default());
    model.load(rig, &client).await?;
    for _ in rig.turns(TURNS) {
        client.park_set(NAME).await?;
        wait_for_releases(rig, &client).await?;
        floor.take_turn(rig, &model, |memory| Ok(memory.write(0, &model.data)?)).await?;
        through.rate(model.gigabytes(), async { Ok(client.restore_set(NAME, &[]).await?) }).await?;
        model.check_set(&client).await?;
    }
    daemon.stop().await?;
    Ok(floor.beside(&through))
}

pub async fn many_tensors(rig: &Rig) -> Result<Vec<Figures>> {
    let (few, daemon) = (rig.count(FEW_TENSORS), rig.new_daemon(&[]).await?);
    let models =
        [Model::write(10 * few, SMALL_TENSOR_BYTES)?, Model::write(few, SMALL_TENSOR_BYTES)?];
    let (client, mut times) = (daemon.connect().await?, <[Samples; 2]>::default());
    for _ in rig.turns(TURNS) {
        for (model, times) in models.iter().zip(&mut times) {
            times.time(1, async || model.load(rig, &client).await).await?;
            model.check_set(&client).await?;
            evict(rig, &client).await?;
        }
    }
    daemon.stop().await?;
    let [many, few] = times.map(|side| side.divided_by(1e3));
    Ok(vec![Figures::medians(&many, &few)])
}
