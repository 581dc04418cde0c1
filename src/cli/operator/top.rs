//! `npud top`

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use npud_client::{Client, DeviceInfo, ErrorKind, Holder, UserUsage};
use npud_process::StopSignals;
use npud_text::printable_json;
use npud_text::table::{self, or_dash};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::screen::Screen;
use super::{devices, ps, quotas};
use crate::cli::options::Target;
use crate::cli::users::name_or_number;
use crate::quota::Resource;

const BAR_CELLS: u64 = 16;
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(after_help = "\
In a memory bar, # is the daemon's buffers and + is all other memory in use. OUTSIDE is that other \
memory. BUSY is the part of the time with work queued on the chip; a user's BUSY adds up the chips, so it \
can pass 100%. The other columns are those of `npud devices`, `npud quotas` and `npud ps`, plus the commands \
completed per second. Press q to quit.")]
pub struct Args {
    /// How long between updates
    #[arg(long, default_value = "1s", value_name = "TIME", value_parser = parse_interval)]
    interval: Duration,
    /// Print this many updates, one below the other [default for a pipe: no limit]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Print a line of JSON for each update
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Target,
}

fn parse_interval(text: &str) -> Result<Duration> {
    Some(humantime::parse_duration(text)?)
        .filter(|interval| *interval >= Duration::from_millis(100))
        .context("it must be 100ms or more")
}

struct Sample {
    time: Instant,
    devices: Vec<DeviceInfo>,
    holders: Vec<Holder>,
    users: Vec<UserUsage>,
}

pub async fn run(args: Args) -> Result<()> {
    let client = args.daemon.connect().await?;
    if args.count.is_none() && !args.json && io::stdout().is_terminal() {
        return show_live(&args, client).await;
    }
    let mut earlier = None;
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        if earlier.is_some() {
            tokio::time::sleep(args.interval).await;
        }
        let sample = Sample::take(&client).await?;
        let text = if args.json { sample.to_json() } else { sample.to_text(earlier.as_ref())? };
        writeln!(io::stdout(), "{text}")?;
        earlier = Some(sample);
    }
    Ok(())
}

/// Keeps running when the daemon restarts, and always restores the terminal at the end.
async fn show_live(args: &Args, client: Client) -> Result<()> {
    let mut stop = StopSignals::catch()?;
    let mut resize = signal(SignalKind::window_change())?;
    let screen = Screen::enter()?;
    let updates = async {
        let (mut client, mut earlier) = (Some(client), None);
        loop {
            let sample = async {
                let connected = match client.take() {
                    Some(client) => client,
                    None => tokio::time::timeout(REPLY_TIMEOUT, args.daemon.connect()).await??,
                };
                let sample = Sample::take(&connected).await?;
                client = Some(connected);
                anyhow::Ok(sample)
            };
            let sample = sample.await;
            let text = match &sample {
                Ok(sample) => sample.to_text(earlier.as_ref())?,
                Err(error) => format!("{}\nTrying again.", table::printable(&error.to_string())),
            };
            earlier = sample.ok();
            let mut pause = std::pin::pin!(tokio::time::sleep(args.interval));
            loop {
                screen.draw(&text)?;
                tokio::select! { () = &mut pause => break, _ = resize.recv() => {} }
            }
        }
    };
    tokio::select! {
        failure = updates => failure,
        () = screen.quit_key() => Ok(()),
        () = stop.received() => Ok(()),
    }
}

impl Sample {
    async fn take(client: &Client) -> Result<Self> {
        let users = async {
            match client.users().await {
                // An upgrade leaves the older daemon running.
                Err(error) if error.kind() == ErrorKind::Unimplemented => Ok(Vec::new()),
                outcome => outcome,
            }
        };
        let all = async { tokio::try_join!(client.devices(), client.holders(), users) };
        let (devices, holders, users) = tokio::time::timeout(REPLY_TIMEOUT, all)
            .await
            .context("the daemon does not answer")??;
        Ok(Self { time: Instant::now(), devices, holders, users })
    }

    fn to_json(&self) -> String {
        let sample = json!({
            "time": humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string(),
            "devices": self.devices.iter().map(devices::to_json).collect::<Vec<_>>(),
            "holders": self.holders.iter().map(ps::to_json).collect::<Vec<_>>(),
            "users": self.users.iter().map(quotas::to_json).collect::<Vec<_>>(),
        });
        printable_json(&sample.to_string())
    }

    fn device_busy_seconds(&self, id: u32) -> Option<f64> {
        let time = self.devices.iter().find(|it| it.id == id)?.busy_time?;
        Some(table::seconds(Some(time)))
    }

    fn user_busy_seconds(&self, user: &str) -> f64 {
        let times = self.users.iter().filter(|it| it.user == user).flat_map(|it| &it.busy);
        times.map(|it| table::seconds(it.busy_time)).sum()
    }

    /// The busy part of the time since `earlier`, for work that can be on this many `chips`.
    fn busy_share(
        &self,
        earlier: Option<&Self>,
        chips: usize,
        seconds: impl Fn(&Self) -> Option<f64>,
    ) -> String {
        or_dash(earlier.and_then(|earlier| {
            let share =
                (seconds(self)? - seconds(earlier)?) / (self.time - earlier.time).as_secs_f64();
            // The daemon reads its clock at another moment than this process does.
            Some(format!("{:.0}%", 100.0 * share.clamp(0.0, chips as f64).abs()))
        }))
    }

    fn write_users(&self, text: &mut Vec<u8>, earlier: Option<&Self>) -> io::Result<()> {
        if self.users.is_empty() {
            return Ok(());
        }
        let present = self.users.iter().filter(|user| !user.quotas.is_empty());
        let rows = present.map(|UserUsage { user, user_name, quotas, .. }| {
            let quota = |resource: Resource| {
                or_dash(quotas.iter().find(|it| it.resource == resource.name()).map(|quota| {
                    let [_, used, limit] = quotas::cells(quota);
                    if quota.limit.is_some() { format!("{used} of {limit}") } else { used }
                }))
            };
            let busy = |sample: &Self| Some(sample.user_busy_seconds(user));
            [
                name_or_number(user_name, user),
                self.busy_share(earlier, self.devices.len(), busy),
                quota(Resource::DeviceMemory),
                quota(Resource::Streams),
                quota(Resource::Sets),
            ]
        });
        table::write(text, ["USER", "BUSY", "DEVICE-MEMORY", "STREAMS", "SETS"], rows)?;
        writeln!(text)
    }

    fn to_text(&self, earlier: Option<&Self>) -> io::Result<String> {
        let rate = |now: u64, before: &dyn Fn(&Self) -> Option<u64>| {
            or_dash(earlier.map(|earlier| {
                let completed = now.saturating_sub(before(earlier).unwrap_or(0));
                format!("{:.0}", completed as f64 / (self.time - earlier.time).as_secs_f64())
            }))
        };
        let mut text = Vec::new();
        let product = self.devices.first().map(devices::product).unwrap_or_default();
        let held = table::size(self.devices.iter().map(|device| device.allocated_bytes).sum());
        let product = table::printable(&product);
        writeln!(text, "npud: {} x {product}, {held} held\n", self.devices.len())?;

        let rows = self.devices.iter().map(|device| {
            let before = |earlier: &Self| {
                earlier.devices.iter().find(|it| it.id == device.id).map(|it| it.completed_commands)
            };
            [
                device.id.to_string(),
                device.condition(),
                bar(device),
                table::size_or_dash(device.allocated_bytes),
                or_dash(device.outside_bytes.map(table::size)),
                or_dash(devices::used_bytes(device).map(table::size)),
                or_dash(device.memory.map(|memory| table::size(memory.total_bytes))),
                self.busy_share(earlier, 1, |sample| sample.device_busy_seconds(device.id)),
                device.queued_commands.to_string(),
                rate(device.completed_commands, &before),
            ]
        });
        let header = [
            "DEVICE", "STATE", "MEMORY", "NPUD", "OUTSIDE", "USED", "TOTAL", "BUSY", "QUEUED",
            "CMD/S",
        ];
        table::write(&mut text, header, rows)?;
        devices::write_errors(&mut text, &self.devices)?;
        writeln!(text)?;
        self.write_users(&mut text, earlier)?;

        let completed_before: std::collections::HashMap<_, _> = earlier
            .iter()
            .flat_map(|earlier| &earlier.holders)
            .map(|holder| (holder.lease, holder.completed_commands))
            .collect();
        let rows = self.holders.iter().map(|holder| {
            [
                ps::lease(holder),
                ps::user(holder),
                ps::pid(holder),
                table::list(holder.usage.iter().map(|usage| usage.device)),
                table::size_or_dash(ps::total(holder, |usage| usage.held_bytes)),
                holder.queued_commands.to_string(),
                rate(holder.completed_commands, &|_| completed_before.get(&holder.lease).copied()),
                ps::command(holder),
            ]
        });
        let header = ["LEASE", "USER", "PID", "DEVICES", "HELD", "QUEUED", "CMD/S", "COMMAND"];
        table::write(&mut text, header, rows)?;
        Ok(String::from_utf8_lossy(&text).into_owned())
    }
}

fn bar(device: &DeviceInfo) -> String {
    let total = device.memory.map_or(0, |memory| memory.total_bytes);
    let Some(used) = devices::used_bytes(device).filter(|_| total > 0) else {
        return "-".to_owned();
    };
    let cell = |index| match index * total / BAR_CELLS {
        start if start < device.allocated_bytes => '#',
        start if start < used => '+',
        _ => '.',
    };
    (0..BAR_CELLS).map(cell).collect()
}
