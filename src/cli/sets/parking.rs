//! `npud park` and `npud restore`

use std::io::{self, Write};
use std::time::Instant;

use npud_client::{Name, SetSummary};
use npud_text::table;

use super::set_name::{SetName, or_name_others};
use crate::cli::options::{self, DEVICE_HELP, Target};

#[derive(clap::Args)]
pub struct ParkArgs {
    #[command(flatten)]
    name: SetName,
    #[command(flatten)]
    daemon: Target,
}

#[derive(clap::Args)]
#[command(
    after_help = "With no --device, the set returns to the chips that it was on. For a set that \
    was on several chips, give one chip for all of it, or one for each of those chips in ascending order."
)]
pub struct RestoreArgs {
    #[command(flatten)]
    name: SetName,
    #[arg(long, help = DEVICE_HELP, value_delimiter = ',')]
    device: Vec<u32>,
    #[command(flatten)]
    daemon: Target,
}

pub async fn park(args: ParkArgs) -> anyhow::Result<()> {
    let (client, start) = (args.daemon.connect().await?, Instant::now());
    let name = Name::from(args.name);
    let set = or_name_others(&client, &name, client.park_set(name.clone()).await).await?;
    Ok(report("Parked", &set, "in host memory", start)?)
}

pub async fn restore(args: RestoreArgs) -> anyhow::Result<()> {
    let (client, start, mut devices) = (args.daemon.connect().await?, Instant::now(), Vec::new());
    for device in args.device {
        devices.push(options::device(&client, device).await?.id());
    }
    let name = Name::from(args.name);
    let outcome = client.restore_set(name.clone(), &devices).await;
    let set = or_name_others(&client, &name, outcome).await?;
    let noun = if set.devices.len() == 1 { "device" } else { "devices" };
    let place = format!("on {noun} {}", table::list(set.devices.iter().copied()));
    Ok(report("Restored", &set, &place, start)?)
}

fn report(verb: &str, set: &SetSummary, place: &str, start: Instant) -> io::Result<()> {
    let name = table::printable(set.name.as_ref().map_or("", |name| &name.name));
    let (size, elapsed) = (table::size(set.size_bytes), start.elapsed());
    writeln!(io::stdout(), "{verb} {name}: {size}, {place}, in {elapsed:.1?}.")
}
