//! `npud devices`

use std::io::{self, Write};

use npud_client::DeviceInfo;
use npud_text::table::{self, or_dash};
use serde_json::{Value, json};

use crate::cli::options::Target;

#[derive(clap::Args)]
#[command(after_help = "\
A chip is closed until its first use, and its memory is known only while it is open. \
USED counts all processes, and NPUD counts only the buffers of the daemon and its keepers.")]
pub struct Args {
    /// Print a JSON array, which also has busy times, core counts, peers and super-pod ids
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Target,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let devices = args.daemon.connect().await?.devices().await?;
    table::print(args.json, devices.iter().map(to_json).collect::<Vec<_>>(), |output, _| {
        let cells = |device: &DeviceInfo| {
            [
                device.id.to_string(),
                product(device),
                device.condition(),
                table::size_or_dash(device.allocated_bytes),
                or_dash(used_bytes(device).map(table::size)),
                or_dash(device.memory.map(|memory| table::size(memory.total_bytes))),
                device.queued_commands.to_string(),
            ]
        };
        let header = ["DEVICE", "PRODUCT", "STATE", "NPUD", "USED", "TOTAL", "QUEUED"];
        if devices.iter().all(|device| device.keeper.is_none()) {
            table::write(output, header, devices.iter().map(cells))?;
        } else {
            let with_keeper = |device| appended(cells(device), keeper_cell(device));
            table::write(output, appended(header, "KEEPER"), devices.iter().map(with_keeper))?;
        }
        write_errors(output, &devices)
    })
}

fn appended<T: Clone>(cells: [T; 7], last: T) -> [T; 8] {
    std::array::from_fn(|index| cells.get(index).unwrap_or(&last).clone())
}

fn keeper_cell(device: &DeviceInfo) -> String {
    match device.keeper.as_ref().map(|keeper| (keeper.bare_tgid, &keeper.error)) {
        Some((Some(pid), _)) => format!("pid {pid}"),
        Some((None, Some(_))) => "unavailable".to_owned(),
        _ => or_dash(None::<String>),
    }
}

pub fn product(device: &DeviceInfo) -> String {
    format!("{}{}", device.soc_name, if device.simulated { " (simulated)" } else { "" })
}

pub fn used_bytes(device: &DeviceInfo) -> Option<u64> {
    device.memory.map(|memory| memory.total_bytes.saturating_sub(memory.free_bytes))
}

pub fn write_errors(output: &mut impl Write, devices: &[DeviceInfo]) -> io::Result<()> {
    for device in devices {
        if let Some((error, (_, age))) =
            device.error.as_ref().zip(table::time_and_age(device.error_time))
        {
            writeln!(output, "{} ago: {}", table::age(age), table::printable(&error.message))?;
        }
        if let Some(error) = device.keeper.as_ref().and_then(|keeper| keeper.error.as_ref()) {
            writeln!(output, "{}", table::printable(&error.message))?;
        }
    }
    Ok(())
}

pub fn to_json(device: &DeviceInfo) -> Value {
    let error = device.error.as_ref().map(|error| {
        let time = table::time_and_age(device.error_time).map(|(time, _)| time);
        json!({"reason": error.reason, "message": error.message, "metadata": error.metadata, "time": time})
    });
    let keeper = device.keeper.as_ref().map(|it| {
        let (version, error) = (it.bare_tgid.map(|_| &it.version), it.error.as_ref().map(|it| &it.message));
        json!({"pid": it.bare_tgid, "version": version, "held_bytes": it.held_bytes, "error": error})
    });
    json!({
        "device": device.id,
        "soc_name": device.soc_name,
        "simulated": device.simulated,
        "state": device.state().word(),
        "open": device.open,
        "drained": device.drained,
        "error": error,
        "allocated_bytes": device.allocated_bytes,
        "free_bytes": device.memory.map(|memory| memory.free_bytes),
        "total_bytes": device.memory.map(|memory| memory.total_bytes),
        "outside_bytes": device.outside_bytes,
        "busy_seconds": device.busy_time.map(|time| table::seconds(Some(time))),
        "queued_commands": device.queued_commands,
        "completed_commands": device.completed_commands,
        "logical_id": device.logical_id,
        "ai_cores": device.ai_cores,
        "vector_cores": device.vector_cores,
        "peers": device.peers,
        "sdid": device.sdid,
        "server_id": device.server_id,
        "super_pod_id": device.super_pod_id,
        "keeper": keeper,
    })
}
