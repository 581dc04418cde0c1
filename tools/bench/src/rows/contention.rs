//! Small reads while another client copies gigabytes on the same chip.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use npud_client::{Buffer, Client, HostBuffer, Stream, Transfer};
use tokio::runtime::{Builder, Runtime};

use super::pattern::{Small, check, pattern};
use crate::pinning::{Apart, COPIER};
use crate::rig::{Rig, Transport};
use crate::row::Figures;
use crate::samples::{Samples, microseconds};

const TURNS: usize = 4;
const COPY_BYTES: usize = 256 << 20;
const READS: usize = 100;
/// The pause between reads. Without it, thousands of fast reads would hide a stall in the p99.
const PAUSE: Duration = Duration::from_millis(1);

/// The other client, which has a thread of its own.
#[derive(Clone)]
struct Copier {
    client: Client,
    buffers: [Buffer; 2],
    data: Bytes,
    host: Arc<HostBuffer>,
}

impl Copier {
    /// An upload of each kind, and two copies within the chip: 1 GiB.
    async fn copy(self) -> Result<()> {
        let [src, dst] = &self.buffers;
        src.write(0, self.data.clone()).await?;
        src.write_from(0, &self.host).await?;
        for _ in 0..2 {
            self.client.copy(&[Transfer::new(dst, src, src.size())]).await?;
        }
        check(&dst.read(dst.size() - 64, 64).await?, &self.data[self.data.len() - 64..])
    }
}

/// Allows a runtime to be dropped inside another runtime.
struct OtherThread(Option<Runtime>);

impl Drop for OtherThread {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

pub async fn reads(rig: &Rig) -> Result<Vec<Figures>> {
    let (device, stream) = rig.connect_stream(Transport::Unix).await?;
    let small = Small::new(&device).await?;
    let runtime =
        Builder::new_multi_thread().worker_threads(1).thread_name(COPIER).enable_all().build()?;
    let (other, _thread) = (runtime.handle().clone(), OtherThread(Some(runtime)));
    let socket = rig.daemon(Transport::Unix).await?.socket();
    let client = other.spawn(Client::connect_unix(socket)).await??;
    let (size, copier_chip) = (rig.size(COPY_BYTES), rig.device(&client));
    let buffers =
        [copier_chip.allocate(size as u64).await?, copier_chip.allocate(size as u64).await?];
    let (data, mut host) = (pattern(size), copier_chip.allocate_host(size as u64).await?);
    host.copy_from_slice(&data);
    let copier = Copier { client, buffers, data, host: Arc::new(host) };

    let pinned = rig.pin(Transport::Unix, Apart::Copiers).await?;
    let [mut busy, mut quiet] = <[[Samples; 2]; 2]>::default();
    for _ in rig.turns(TURNS) {
        let copying = other.spawn(copier.clone().copy());
        read_until(&small, &stream, &mut busy, |_| copying.is_finished()).await?;
        copying.await??;
        read_until(&small, &stream, &mut quiet, |reads| reads == rig.count(READS)).await?;
    }
    let figures = |(busy, quiet): (&Samples, &Samples)| {
        Figures::new(busy.tail(), quiet.tail()).pinned_by(&pinned)
    };
    Ok(busy.iter().zip(&quiet).map(figures).collect())
}

/// Adds a turn of reads on the stream, and one of unary reads.
async fn read_until(
    small: &Small,
    stream: &Stream,
    samples: &mut [Samples; 2],
    is_over: impl Fn(usize) -> bool,
) -> Result<()> {
    let (mut on_stream, mut unary) = (Vec::new(), Vec::new());
    while unary.is_empty() || !is_over(unary.len()) {
        tokio::time::sleep(PAUSE).await;
        on_stream.push(microseconds(small.read_on(stream)).await?);
        tokio::time::sleep(PAUSE).await;
        unary.push(microseconds(small.read_unary()).await?);
    }
    samples[0].push(on_stream);
    samples[1].push(unary);
    Ok(())
}

/// A client's own upload must not delay its small commands.
pub async fn remote_reads(rig: &Rig) -> Result<Vec<Figures>> {
    let (device, stream) = rig.connect_stream(Transport::Tcp).await?;
    let (small, data) = (Small::new(&device).await?, pattern(rig.size(COPY_BYTES)));
    let buffer = device.allocate(data.len() as u64).await?;
    let [mut busy, mut quiet] = <[[Samples; 2]; 2]>::default();
    for _ in rig.turns(TURNS) {
        let (buffer, data) = (buffer.clone(), data.clone());
        let upload = tokio::spawn(async move { buffer.write(0, data).await });
        read_until(&small, &stream, &mut busy, |_| upload.is_finished()).await?;
        upload.await??;
        read_until(&small, &stream, &mut quiet, |reads| reads == rig.count(READS)).await?;
    }
    Ok(vec![Figures::medians(&busy[0], &quiet[0])])
}
