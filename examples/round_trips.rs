//! Times the work by which docs/performance.md compares npud with other remoting systems. It needs a
//! simulated daemon, and prints the median seconds of each piece of work.
//!
//! ```sh
//! cargo run --release --example round_trips                          # on NPUD_SOCKET
//! cargo run --release --example round_trips -- ADDRESS               # over plain TCP
//! cargo run --release --example round_trips -- ADDRESS CA CERT KEY   # over TLS
//! ```

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use npud_client::{Client, Launch, Tls};

const BULK_BYTES: usize = 256 << 20;
const FLOATS: usize = 16;

async fn report(
    name: &str,
    rounds: usize,
    mut work: impl AsyncFnMut() -> Result<()>,
) -> Result<()> {
    let mut seconds = Vec::with_capacity(rounds);
    for _ in 0..rounds {
        let start = Instant::now();
        work().await?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    println!("{name} {:e}", seconds[rounds / 2]);
    Ok(())
}

async fn connect() -> Result<Client> {
    Ok(match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => Client::connect().await?,
        [address] => Client::connect_plain_tcp(address.parse()?).await?,
        [address, ca, cert, key] => {
            Client::connect_tls(address, &Tls::from_files(ca, cert, key)?).await?
        }
        _ => bail!("give no argument, or ADDRESS, or ADDRESS CA CERT KEY"),
    })
}

#[tokio::main]
async fn main() -> Result<()> {
    let device = connect().await?.physical_device(0);
    let (size, stream) = (4 * FLOATS as u64, device.create_stream().await?);
    let (sums, ones) = (device.allocate(size).await?, device.allocate(size).await?);
    ones.write(0, 1_f32.to_le_bytes().repeat(FLOATS)).await?;
    let add = device.load_module(npud_sim::kernel_object(), None).await?.function("add_f32")?;
    let add = Launch::new(&add, 1).args([&sums, &sums, &ones]).arg(FLOATS as u64);

    let mut expected = 0_f32;
    let mut add_and_read = async |launches: u16| {
        for _ in 0..launches {
            stream.launch(add.clone()).await?;
        }
        expected += f32::from(launches);
        let read = stream.read(&sums, size).await?.await?;
        ensure!(read == [expected.to_le_bytes(); FLOATS].as_flattened(), "the sums are wrong");
        Ok(())
    };
    report("read", 3000, async || add_and_read(0).await).await?;
    report("launch_read", 3000, async || add_and_read(1).await).await?;
    report("step", 30, async || add_and_read(1000).await).await?;
    report("allocate", 2000, async || Ok(device.allocate(4096).await?.free().await?)).await?;

    let (source, mut copy) = (Bytes::from(vec![7; BULK_BYTES]), vec![1; BULK_BYTES]);
    let large = device.allocate(BULK_BYTES as u64).await?;
    report("upload", 5, async || Ok(large.write(0, source.clone()).await?)).await?;
    report("download", 5, async || Ok(large.read_to_slice(0, &mut copy).await?)).await?;
    ensure!(source == copy, "the download differs from the upload");
    Ok(())
}
