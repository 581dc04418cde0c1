//! The Rust side of `run.py`. For each line of input, it does the work that the line names, and prints
//! the seconds that this took.

use std::error::Error;
use std::time::Instant;

use bytes::Bytes;
use npud_client::{Argument, Client, Launch, Recorder};

const USAGE: &str = "usage: rust_side KERNEL_OBJECT UPLOAD_BYTES LAUNCHES STEPS";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [object, size, launches, steps] = &arguments[..] else { return Err(USAGE.into()) };
    let (size, launches, steps): (usize, usize, usize) =
        (size.parse()?, launches.parse()?, steps.parse()?);
    let device = Client::connect().await?.device(0).await?;
    let data: Bytes = (0..=u8::MAX).cycle().take(size).collect();
    let (large, small) = (device.allocate(size as u64).await?, device.allocate(64).await?);
    let (module, stream) =
        (device.load_module(std::fs::read(object)?, None).await?, device.create_stream().await?);
    let add = Launch::new(&module.function("add_f32")?, 1).args([&small; 3]).arg(16_u64);
    let nop = Launch::new(&module.function("nop")?, 1).arg(Argument::from(0_u64).marked(0));
    let mut recorder = Recorder::default();
    (0..steps).for_each(|_| _ = recorder.launch(nop.clone()));
    let recording = device.record(recorder).await?;
    for line in std::io::stdin().lines() {
        let (work, started) = (line?, Instant::now());
        match &*work {
            "upload" => large.write(0, data.clone()).await?,
            "launch" => {
                for _ in 0..launches {
                    stream.launch(add.clone()).await?;
                }
                stream.synchronize().await?;
            }
            "replay" => {
                stream.replay(&recording, [1_u64.into()]).await?;
                stream.synchronize().await?;
            }
            _ => return Err(format!("{work:?} is not upload, launch or replay").into()),
        }
        println!("{}", started.elapsed().as_secs_f64());
    }
    Ok(())
}
