//! Copies of 256 MiB. Only the copy is timed. The row and its floor both use pre-faulted memory.

use std::io::Write;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::TryStreamExt;
use npud_client::{Buffer, HostBuffer, Transfer};

use super::pattern::{check, pattern};
use crate::floors::staging;
use crate::rig::{Rig, Transport};
use crate::row::Figures;
use crate::samples::Samples;

const BYTES: usize = 256 << 20;
const TURNS: usize = 5;
const PAGE: usize = 4096;

/// Each turn has different bytes, so a copy that did nothing cannot pass with older data.
struct Payload {
    all: Bytes,
    size: usize,
    gigabytes: f64,
}

impl Payload {
    fn new(rig: &Rig) -> Self {
        let size = rig.size(BYTES);
        Self { all: pattern(size + TURNS * PAGE), size, gigabytes: size as f64 / 1e9 }
    }

    fn of_turn(&self, turn: usize) -> Bytes {
        self.all.slice(turn * PAGE..).slice(..self.size)
    }

    fn of_last_turn(&self, rig: &Rig) -> Bytes {
        self.of_turn(*rig.turns(TURNS).end())
    }

    async fn allocate(&self, rig: &Rig, transport: Transport) -> Result<Buffer> {
        let (_, device) = rig.connect(transport).await?;
        Ok(device.allocate(self.size as u64).await?)
    }
}

/// Checks the downloaded bytes, and clears them for the next download.
fn check_and_wipe(seen: &mut [u8], expected: &[u8]) -> Result<()> {
    check(seen, expected)?;
    seen.fill(0);
    Ok(())
}

async fn download(buffer: &Buffer, mut rest: &mut [u8]) -> Result<()> {
    let mut chunks = buffer.download(0, buffer.size()).await?;
    while let Some(chunk) = chunks.try_next().await? {
        rest.write_all(&chunk)?;
    }
    ensure!(rest.is_empty(), "the download ended early");
    Ok(())
}

async fn shared_pair(rig: &Rig, size: usize) -> Result<(Buffer, HostBuffer)> {
    let (_, device) = rig.connect(Transport::Unix).await?;
    let host = device.allocate_host(size as u64).await?;
    ensure!(host.is_shared(), "the daemon does not share the host buffer");
    Ok((device.allocate(size as u64).await?, host))
}

/// The floor is a queued copy with pinned memory, which is the kind that the daemon makes.
fn against_queued_copy(through: &Samples, pageable: &Samples, pinned: &Samples) -> Vec<Figures> {
    let [from_pageable, from_pinned] = [pageable, pinned].map(|side| side.median().value);
    let note = format!(
        "direct, {from_pageable:.2} GB/s with ordinary memory and {from_pinned:.2} with pinned"
    );
    vec![Figures::medians(through, pinned).noting(note)]
}

pub async fn local_upload(rig: &Rig) -> Result<Vec<Figures>> {
    let payload = Payload::new(rig);
    let (buffer, mut host) = shared_pair(rig, payload.size).await?;
    let (memory, mut stream) = (rig.direct.allocate(payload.size)?, rig.direct.stream()?);
    stream.allocate_staging(payload.size)?;
    let [mut through, mut pageable, mut pinned] = <[Samples; 3]>::default();
    for data in rig.turns(TURNS).map(|turn| payload.of_turn(turn)) {
        host.copy_from_slice(&data);
        through.rate(payload.gigabytes, async { Ok(buffer.write_from(0, &host).await?) }).await?;
        pageable.rate(payload.gigabytes, async { Ok(memory.write(0, &data)?) }).await?;
        staging(&mut stream)?.write(0, &data)?;
        let upload = async {
            stream.upload(memory.range(0, buffer.size())?, 0)?;
            Ok(stream.synchronize()?)
        };
        pinned.rate(payload.gigabytes, upload).await?;
    }
    download(&buffer, &mut host).await?;
    check_and_wipe(&mut host, &payload.of_last_turn(rig))?;
    memory.read(0, &mut host)?;
    check(&host, &payload.of_last_turn(rig))?;
    Ok(against_queued_copy(&through, &pageable, &pinned))
}

pub async fn local_download(rig: &Rig) -> Result<Vec<Figures>> {
    let payload = Payload::new(rig);
    let (buffer, mut host) = shared_pair(rig, payload.size).await?;
    let (memory, mut stream) = (rig.direct.allocate(payload.size)?, rig.direct.stream()?);
    stream.allocate_staging(payload.size)?;
    let (data, mut seen) = (payload.of_turn(0), vec![0; payload.size]);
    buffer.write(0, data.clone()).await?;
    memory.write(0, &data)?;
    let [mut through, mut pageable, mut pinned] = <[Samples; 3]>::default();
    for _ in rig.turns(TURNS) {
        let read = async { Ok(buffer.read_into(0, host).await?) };
        host = through.rate(payload.gigabytes, read).await?;
        check_and_wipe(&mut host, &data)?;
        pageable.rate(payload.gigabytes, async { Ok(memory.read(0, &mut seen)?) }).await?;
        check_and_wipe(&mut seen, &data)?;
        let download = async {
            stream.download(0, memory.range(0, buffer.size())?)?;
            Ok(stream.synchronize()?)
        };
        pinned.rate(payload.gigabytes, download).await?;
    }
    check(&staging(&mut stream)?.read(0..payload.size)?, &data)?;
    Ok(against_queued_copy(&through, &pageable, &pinned))
}

pub async fn tcp_upload(rig: &Rig) -> Result<Vec<Figures>> {
    let payload = Payload::new(rig);
    let buffer = payload.allocate(rig, Transport::Tcp).await?;
    let mut raw = rig.servers().await?.raw(Transport::Tcp)?;
    let [mut through, mut floor] = <[Samples; 2]>::default();
    for data in rig.turns(TURNS).map(|turn| payload.of_turn(turn)) {
        through.rate(payload.gigabytes, async { Ok(buffer.write(0, data.clone()).await?) }).await?;
        floor.rate(payload.gigabytes, async { raw.upload(&data) }).await?;
    }
    let mut seen = buffer.read(0, buffer.size()).await.map(Vec::from)?;
    check_and_wipe(&mut seen, &payload.of_last_turn(rig))?;
    raw.download(&mut seen)?;
    check(&seen, &payload.of_last_turn(rig))?;
    Ok(vec![Figures::medians(&through, &floor)])
}

pub async fn tcp_download(rig: &Rig) -> Result<Vec<Figures>> {
    let payload = Payload::new(rig);
    let buffer = payload.allocate(rig, Transport::Tcp).await?;
    let mut raw = rig.servers().await?.raw(Transport::Tcp)?;
    let (data, mut seen) = (payload.of_turn(0), vec![0; payload.size]);
    buffer.write(0, data.clone()).await?;
    raw.upload(&data)?;
    let [mut through, mut floor] = <[Samples; 2]>::default();
    for _ in rig.turns(TURNS) {
        let read = async { Ok(buffer.read_to_slice(0, &mut seen).await?) };
        through.rate(payload.gigabytes, read).await?;
        check_and_wipe(&mut seen, &data)?;
        floor.rate(payload.gigabytes, async { raw.download(&mut seen) }).await?;
        check_and_wipe(&mut seen, &data)?;
    }
    Ok(vec![Figures::medians(&through, &floor)])
}

pub async fn write_bytes(rig: &Rig) -> Result<Vec<Figures>> {
    let payload = Payload::new(rig);
    let buffer = payload.allocate(rig, Transport::Unix).await?;
    let memory = rig.direct.allocate(payload.size)?;
    let [mut through, mut direct] = <[Samples; 2]>::default();
    for data in rig.turns(TURNS).map(|turn| payload.of_turn(turn)) {
        through.rate(payload.gigabytes, async { Ok(buffer.write(0, data.clone()).await?) }).await?;
        direct.rate(payload.gigabytes, async { Ok(memory.write(0, &data)?) }).await?;
    }
    let mut seen = buffer.read(0, buffer.size()).await.map(Vec::from)?;
    check_and_wipe(&mut seen, &payload.of_last_turn(rig))?;
    memory.read(0, &mut seen)?;
    check(&seen, &payload.of_last_turn(rig))?;
    Ok(vec![Figures::medians(&through, &direct)])
}

/// `Buffer::read` returns new memory, so its time includes page faults, unlike the floor's.
pub async fn read_bytes(rig: &Rig) -> Result<Vec<Figures>> {
    let payload = Payload::new(rig);
    let buffer = payload.allocate(rig, Transport::Unix).await?;
    let memory = rig.direct.allocate(payload.size)?;
    let (data, mut seen) = (payload.of_turn(0), vec![0; payload.size]);
    buffer.write(0, data.clone()).await?;
    memory.write(0, &data)?;
    let [mut through, mut direct] = <[Samples; 2]>::default();
    for _ in rig.turns(TURNS) {
        let read = async { Ok(buffer.read(0, buffer.size()).await?) };
        check(&through.rate(payload.gigabytes, read).await?, &data)?;
        direct.rate(payload.gigabytes, async { Ok(memory.read(0, &mut seen)?) }).await?;
        check_and_wipe(&mut seen, &data)?;
    }
    Ok(vec![Figures::medians(&through, &direct)])
}

pub async fn on_chip(rig: &Rig) -> Result<Vec<Figures>> {
    let payload = Payload::new(rig);
    let (data, size) = (payload.of_turn(0), payload.size as u64);
    let (client, device) = rig.connect(Transport::Unix).await?;
    let (src, dst) = (device.allocate(size).await?, device.allocate(size).await?);
    let (from, to) = (rig.direct.allocate(payload.size)?, rig.direct.allocate(payload.size)?);
    src.write(0, data.clone()).await?;
    from.write(0, &data)?;
    let (transfers, mut stream) = ([Transfer::new(&dst, &src, size)], rig.direct.stream()?);
    let [mut through, mut direct] = <[Samples; 2]>::default();
    for _ in rig.turns(TURNS) {
        through.rate(payload.gigabytes, async { Ok(client.copy(&transfers).await?) }).await?;
        let copy = async {
            stream.copy(to.range(0, size)?, from.range(0, size)?)?;
            Ok(stream.synchronize()?)
        };
        direct.rate(payload.gigabytes, copy).await?;
    }
    check(&dst.read(0, size).await?, &data)?;
    Ok(vec![Figures::medians(&through, &direct)])
}
