//! `npud drain`, `npud undrain` and `npud reset`

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, anyhow};
use bytesize::ByteSize;
use npud_client::{Device, Reason};
use npud_text::table;

use crate::cli::options::Target;

#[derive(clap::Args)]
pub struct Chip {
    /// The chip's physical id, as `npud devices` shows it
    device: u32,
    #[command(flatten)]
    daemon: Target,
}

#[derive(clap::Args)]
#[command(after_help = "\
Everything on the chip keeps working, including resident sets. A drain lasts until `npud undrain`, or \
until the daemon restarts. A chip counts as closed only when its keeper has exited too. --wait also \
waits until other processes hold no memory on the chip.")]
pub struct DrainArgs {
    /// Wait this long for the chip to close, and fail if it is still open; the chip stays drained
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    wait: Option<Duration>,
    /// With --wait, how much memory may stay in use outside npud [default: what the driver itself seems to take]
    #[arg(long, value_name = "SIZE", requires = "wait")]
    allow_outside: Option<ByteSize>,
    #[command(flatten)]
    chip: Chip,
}

#[derive(clap::Args)]
#[command(after_help = "\
This is not a hardware reset, and other processes keep their contexts. For a hardware reset, drain the \
chip, and use npu-smi once the chip has closed.")]
pub struct ResetArgs {
    /// Abort the chip's work, destroy everything on it, and evict the resident sets that use it
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    chip: Chip,
}

impl Chip {
    async fn connect(&self) -> Result<Device> {
        Ok(self.daemon.connect().await?.physical_device(self.device))
    }
}

pub async fn drain(args: DrainArgs) -> Result<()> {
    /// Long enough for an empty chip to close, so that it is reported as closed.
    const DEFAULT_WAIT: Duration = Duration::from_millis(200);
    let (device, id) = (args.chip.connect().await?, args.chip.device);
    if let Some(wait) = args.wait {
        return drain_until_free(&device, wait, args.allow_outside).await;
    }
    let outcome = match device.drain(Some(DEFAULT_WAIT)).await {
        Ok(()) => "is drained, and closed.".to_owned(),
        Err(error) if error.known_reason() == Some(Reason::StillInUse) => {
            format!("is draining. `npud ps --device {id}` shows what keeps it open.")
        }
        Err(error) if error.known_reason() == Some(Reason::DeviceStuck) => {
            "takes nothing new, but is stuck, and cannot close.".to_owned()
        }
        Err(error) => return Err(error.into()),
    };
    Ok(writeln!(io::stdout(), "Device {id} {outcome}")?)
}

async fn drain_until_free(
    device: &Device,
    wait: Duration,
    allowed: Option<ByteSize>,
) -> Result<()> {
    let outside = device.drain_until_free(wait, allowed.map(|size| size.0)).await;
    let outside =
        outside.map_err(|error| match error.metadata().contains_key("outside_bytes") {
            true => anyhow!("{error}. If it lists none, allow that memory with --allow-outside"),
            false => error.into(),
        })?;
    let remark = match outside {
        Some(0) => String::new(),
        Some(bytes) => format!(" {} of its memory is in use outside npud.", table::size(bytes)),
        None => " Whether other processes use it is not known; see `npu-smi info`.".to_owned(),
    };
    Ok(writeln!(io::stdout(), "Device {} is drained, and closed.{remark}", device.id())?)
}

pub async fn undrain(chip: Chip) -> Result<()> {
    chip.connect().await?.undrain().await?;
    Ok(writeln!(io::stdout(), "Device {} is no longer drained.", chip.device)?)
}

pub async fn reset(args: ResetArgs) -> Result<()> {
    args.chip.connect().await?.reset(args.force).await.map_err(|error| {
        match error.known_reason() {
            Some(Reason::DeviceInUse) => anyhow!("{error} (--force)"),
            _ => error.into(),
        }
    })?;
    Ok(writeln!(io::stdout(), "Device {} was reset.", args.chip.device)?)
}
