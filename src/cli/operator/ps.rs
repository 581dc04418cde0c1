//! `npud ps`

use std::io::Write;

use console::{Term, truncate_str};
use npud_client::{Holder, HolderKind, Usage};
use npud_text::table::{self, or_dash};
use serde_json::{Value, json};

use crate::cli::options::Target;
use crate::cli::users::{name_or_number, stated};

/// Docker shortens container ids to this length.
const CONTAINER_ID_DIGITS: usize = 12;
const SHORTEST_COMMAND: usize = 20;

#[derive(clap::Args)]
#[command(after_help = "\
HELD is the memory that would be freed if that holder ended. ATTACHED is the memory that its process \
has mapped, from any holder. PID is the pid on the host. Only an admin sees other users.")]
pub struct Args {
    /// Show only this chip, by its physical id
    #[arg(long, value_name = "N")]
    device: Option<u32>,
    /// Print a JSON array, which also has the usage of each chip, and full command lines
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Target,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let client = args.daemon.connect().await?;
    let mut holders = client.holders().await?;
    if let Some(device) = args.device {
        client.physical_device(device).info().await?;
        holders.retain_mut(|holder| {
            holder.usage.retain(|usage| usage.device == device);
            !holder.usage.is_empty()
        });
    }
    table::print(args.json, holders.iter().map(to_json).collect::<Vec<_>>(), |output, _| {
        let cells = |holder: &Holder| {
            [
                lease(holder),
                user(holder),
                pid(holder),
                container(holder),
                table::list(holder.usage.iter().map(|usage| usage.device)),
                table::size_or_dash(total(holder, |usage| usage.held_bytes)),
                table::size_or_dash(total(holder, |usage| usage.attached_bytes)),
                or_dash(table::time_and_age(holder.start_time).map(|(_, age)| table::age(age))),
                command(holder),
            ]
        };
        let header =
            ["LEASE", "USER", "PID", "CONTAINER", "DEVICES", "HELD", "ATTACHED", "AGE", "COMMAND"];
        let mut text = Vec::new();
        table::write(&mut text, header, holders.iter().map(cells))?;
        let width = Term::stdout().size_checked().map_or(usize::MAX, |(_, width)| width.into());
        output.write_all(fitted(&String::from_utf8_lossy(&text), width).as_bytes())
    })
}

/// Truncates the commands to `width`. If too little would remain, each command gets its own line.
fn fitted(table: &str, width: usize) -> String {
    let start = table.find("COMMAND").unwrap_or(0);
    let mut fitted = String::new();
    for (index, line) in table.lines().enumerate() {
        if start + SHORTEST_COMMAND <= width {
            fitted += &truncate_str(line, width, "…");
        } else {
            let figures = truncate_str(line, start, "");
            fitted += figures.trim_end();
            if index > 0 {
                let command = format!("  {}", &line[figures.len()..]);
                fitted += &format!("\n{}", truncate_str(&command, width, "…"));
            }
        }
        fitted.push('\n');
    }
    fitted
}

pub fn total(holder: &Holder, part: impl Fn(&Usage) -> u64) -> u64 {
    holder.usage.iter().map(part).sum()
}

pub fn lease(holder: &Holder) -> String {
    match holder.kind() {
        HolderKind::Lease => holder.lease.to_string(),
        HolderKind::Work if holder.lease != 0 => format!("(work of {})", holder.lease),
        kind => format!("({})", kind.word()),
    }
}

pub fn user(holder: &Holder) -> String {
    name_or_number(&holder.user_name, &holder.user)
}

pub fn pid(holder: &Holder) -> String {
    or_dash(holder.process.as_ref().map(|process| process.pid))
}

fn container(holder: &Holder) -> String {
    let id = holder.process.as_ref().map(|process| &process.container).filter(|id| !id.is_empty());
    or_dash(id.map(|id| id.chars().take(CONTAINER_ID_DIGITS).collect::<String>()))
}

pub fn command(holder: &Holder) -> String {
    match (&holder.process, holder.kind()) {
        (Some(process), _) => process.command.clone(),
        (None, HolderKind::Set) => match &holder.keeper_bare_tgids[..] {
            [] => holder.name.clone(),
            pids => format!("{} (keeper {})", holder.name, table::list(pids.iter().copied())),
        },
        (None, HolderKind::Work) => "workspaces, and freed buffers under queued work".to_owned(),
        (None, HolderKind::Importer) => "a process on another server".to_owned(),
        (None, _) if !holder.address.is_empty() => format!("remote, from {}", holder.address),
        (None, _) => "calls that name no lease".to_owned(),
    }
}

pub fn to_json(holder: &Holder) -> Value {
    let usage = |usage: &Usage| {
        json!({
            "device": usage.device,
            "held_bytes": usage.held_bytes,
            "attached_bytes": usage.attached_bytes,
            "published_bytes": usage.published_bytes,
            "streams": usage.streams,
        })
    };
    let process = holder.process.as_ref();
    json!({
        "kind": holder.kind().word(),
        // A string, as in protobuf's JSON, because many readers keep only 53 bits of a number.
        "lease": (holder.lease != 0).then(|| holder.lease.to_string()),
        "name": stated(&holder.name),
        "user": stated(&holder.user),
        "user_name": stated(&holder.user_name),
        "address": stated(&holder.address),
        "pid": process.map(|process| process.pid),
        "command": process.map(|process| &process.command),
        "container": process.and_then(|process| stated(&process.container)),
        "cgroup": process.map(|process| &process.cgroup),
        "start_time": table::time_and_age(holder.start_time).map(|(time, _)| time),
        "held_bytes": total(holder, |usage| usage.held_bytes),
        "attached_bytes": total(holder, |usage| usage.attached_bytes),
        "keeper_pids": holder.keeper_bare_tgids,
        "handles": holder.handles,
        "queued_commands": holder.queued_commands,
        "completed_commands": holder.completed_commands,
        "usage": holder.usage.iter().map(usage).collect::<Vec<_>>(),
    })
}

#[test]
fn a_narrow_terminal_gives_each_command_a_line() {
    let table = "USER  COMMAND\n模型  python serve.py --model qwen\n";
    assert_eq!(fitted(table, 80), table);
    assert_eq!(fitted(table, 26), "USER  COMMAND\n模型  python serve.py --m…\n");
    assert_eq!(fitted(table, 20), "USER\n模型\n  python serve.py -…\n");
}
