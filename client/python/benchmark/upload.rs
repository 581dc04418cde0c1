//! The Rust side of `run.py`: for each line of input, uploads the given number of bytes and prints
//! the seconds that took.

use std::error::Error;
use std::time::Instant;

use bytes::Bytes;
use npud_client::Client;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let size: usize = std::env::args().nth(1).ok_or("usage: upload BYTES")?.parse()?;
    let data: Bytes = (0..=u8::MAX).cycle().take(size).collect();
    let buffer = Client::connect().await?.device(0).await?.allocate(size as u64).await?;
    for line in std::io::stdin().lines() {
        line?;
        let started = Instant::now();
        buffer.write(0, data.clone()).await?;
        println!("{}", started.elapsed().as_secs_f64());
    }
    Ok(())
}
