//! Reads, launches and bulk copies, as unary calls and through `Submit`.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::TryStreamExt;
use npud_client::{Buffer, Client, Launch, Stream, Transfer};

use crate::bare_tonic::Bare;
use crate::direct::Direct;
use crate::measure::{ROUNDS, Samples, print_row};

const CALLS: usize = 1000;
const LAUNCHES: usize = 200_000;
const CHUNK: usize = 1 << 20;
const BULK: usize = 256 << 20;
const BULK_GB: f64 = BULK as f64 / 1e9;

pub async fn run(client: &Client, direct: &mut Direct, bare: &mut Bare) -> Result<()> {
    let device = client.physical_device(0);
    let (buffer, stream) = (device.allocate(BULK as u64).await?, device.create_stream().await?);
    let data: Bytes = (0..=250).cycle().take(BULK).collect::<Vec<u8>>().into();
    buffer.write(0, data.clone()).await?;
    small_read(&buffer, &stream, &data.slice(..64), direct, bare).await?;
    launches(client, &stream, direct, bare).await?;
    host_copies(&buffer, &stream, &data, direct, bare).await?;
    device_copies(client, &buffer, &stream, &data, direct).await
}

async fn small_read(
    buffer: &Buffer,
    stream: &Stream,
    expected: &Bytes,
    direct: &Direct,
    bare: &mut Bare,
) -> Result<()> {
    let memory = direct.allocate(64)?;
    memory.write(0, expected)?;
    let check = |data: &[u8]| {
        ensure!(data == expected);
        Ok(())
    };
    let [mut unary, mut submit, mut echo, mut library] = <[Samples; 4]>::default();
    for _ in 0..ROUNDS {
        unary.time(CALLS, async || check(&buffer.read(0, 64).await?)).await?;
        submit.time(CALLS, async || check(&stream.read(buffer, 64).await?.await?)).await?;
        echo.time(CALLS, async || bare.echo(expected.clone()).await).await?;
        let mut data = [0; 64];
        library.time(CALLS, async || Ok(memory.read(0, &mut data)?)).await?;
        check(&data)?;
    }
    print_row("read 64 B, unary", "µs", &unary, &echo, "bare tonic echo");
    print_row("read 64 B, Submit", "µs", &submit, &echo, "bare tonic echo");
    print_row("read 64 B, Submit", "µs", &submit, &library, "the library");
    Ok(())
}

async fn launches(
    client: &Client,
    stream: &Stream,
    direct: &mut Direct,
    bare: &mut Bare,
) -> Result<()> {
    let nop = client
        .physical_device(0)
        .load_module(npud_sim::kernel_object(), None)
        .await?
        .function("nop")?;
    let launch = || Launch::new(&nop, 1).arg(0_u64);
    let launch_and_wait = async |count| {
        for _ in 0..count {
            stream.launch(launch()).await?;
        }
        Ok(stream.synchronize().await?)
    };
    let [mut unary, mut submit, mut echo, mut library] = <[Samples; 4]>::default();
    let [mut pipelined, mut messages, mut library_rate] = <[Samples; 3]>::default();
    let millions = LAUNCHES as f64 / 1e6;
    for _ in 0..ROUNDS {
        unary.time(CALLS, async || Ok(client.launch(launch()).await?)).await?;
        submit.time(CALLS, async || launch_and_wait(1).await).await?;
        echo.time(CALLS, async || bare.echo(Bytes::from_static(&[1; 64])).await).await?;
        library.time(CALLS, async || direct.launch_and_wait(1)).await?;
        pipelined.rate(millions, launch_and_wait(LAUNCHES)).await?;
        messages.rate(millions, bare.send(Bytes::from_static(&[1; 48]), LAUNCHES)).await?;
        library_rate.rate(millions, async { direct.launch_and_wait(LAUNCHES) }).await?;
    }
    print_row("launch and wait, unary", "µs", &unary, &echo, "bare tonic echo");
    print_row("launch and wait, Submit", "µs", &submit, &echo, "bare tonic echo");
    print_row("launch and wait, Submit", "µs", &submit, &library, "the library");
    print_row(
        "pipelined launches, Submit",
        "M/s",
        &pipelined,
        &messages,
        "bare tonic, 48 B messages",
    );
    print_row("pipelined launches, Submit", "M/s", &pipelined, &library_rate, "the library");
    Ok(())
}

async fn host_copies(
    buffer: &Buffer,
    stream: &Stream,
    data: &Bytes,
    direct: &Direct,
    bare: &mut Bare,
) -> Result<()> {
    let (memory, mut scratch) = (direct.allocate(BULK as u64)?, vec![1; BULK]);
    memory.write(0, data)?;
    let [mut upload, mut submit_up, mut library_up, mut tonic] = <[Samples; 4]>::default();
    let [mut download, mut submit_down, mut library_down] = <[Samples; 3]>::default();
    for _ in 0..ROUNDS {
        upload.rate(BULK_GB, async { Ok(buffer.write(0, data.clone()).await?) }).await?;
        let write =
            async { Ok(stream.write(buffer, data.clone()).await.and(stream.synchronize().await)?) };
        submit_up.rate(BULK_GB, write).await?;
        library_up.rate(BULK_GB, async { Ok(memory.write(0, data)?) }).await?;
        tonic.rate(BULK_GB, bare.send(data.slice(..CHUNK), BULK / CHUNK)).await?;
        download.rate(BULK_GB, download_into(&mut scratch, buffer)).await?;
        ensure!(scratch == *data);
        scratch.fill(0);
        submit_down.rate(BULK_GB, read_into(&mut scratch, buffer, stream)).await?;
        ensure!(scratch == *data);
        library_down.rate(BULK_GB, async { Ok(memory.read(0, &mut scratch)?) }).await?;
        scratch.fill(0);
    }
    print_row("upload 256 MiB, Upload", "GB/s", &upload, &tonic, "bare tonic, 1 MiB messages");
    print_row("upload 256 MiB, Upload", "GB/s", &upload, &library_up, "the library");
    print_row("upload 256 MiB, Submit", "GB/s", &submit_up, &library_up, "the library");
    print_row("download 256 MiB, Download", "GB/s", &download, &library_down, "the library");
    print_row("download 256 MiB, Submit", "GB/s", &submit_down, &library_down, "the library");
    Ok(())
}

async fn download_into(mut rest: &mut [u8], buffer: &Buffer) -> Result<()> {
    let mut chunks = buffer.download(0, buffer.size()).await?;
    while let Some(chunk) = chunks.try_next().await? {
        std::io::Write::write_all(&mut rest, &chunk)?;
    }
    Ok(())
}

async fn read_into(mut rest: &mut [u8], buffer: &Buffer, stream: &Stream) -> Result<()> {
    let (mut offsets, mut reads) = ((0..buffer.size()).step_by(CHUNK), VecDeque::new());
    loop {
        for offset in offsets.by_ref().take(4 - reads.len()) {
            reads.push_back(stream.read(buffer.at(offset), CHUNK as u64).await?);
        }
        let Some(read) = reads.pop_front() else { return Ok(()) };
        std::io::Write::write_all(&mut rest, &read.await?)?;
    }
}

async fn device_copies(
    client: &Client,
    src: &Buffer,
    stream: &Stream,
    data: &Bytes,
    direct: &mut Direct,
) -> Result<()> {
    let size = src.size();
    let dst = client.physical_device(0).allocate(size).await?;
    let transfers = [Transfer::new(&dst, src, size)];
    let (from, to) = (direct.allocate(size)?, direct.allocate(size)?);
    from.write(0, data)?;
    let [mut unary, mut submit, mut library] = <[Samples; 3]>::default();
    for _ in 0..ROUNDS {
        unary.rate(BULK_GB, async { Ok(client.copy(&transfers).await?) }).await?;
        submit
            .rate(BULK_GB, async {
                Ok(stream.copy(&transfers).await.and(stream.synchronize().await)?)
            })
            .await?;
        let copy = async {
            direct.stream.copy(to.range(0, size)?, from.range(0, size)?)?;
            Ok(direct.stream.synchronize()?)
        };
        library.rate(BULK_GB, copy).await?;
    }
    ensure!(dst.read(0, size).await? == data);
    print_row("copy 256 MiB on a chip, unary", "GB/s", &unary, &library, "the library");
    print_row("copy 256 MiB on a chip, Submit", "GB/s", &submit, &library, "the library");
    Ok(())
}
