//! `npud whoami`

use std::io::{self, Write};

use npud_client::Identity;
use serde_json::json;

use super::options::Target;
use super::table;
use crate::quota::Resource;

#[derive(clap::Args)]
pub struct Args {
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Target,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let Identity { user, rights, quotas, .. } = args.daemon.connect().await?.who_am_i().await?;
    let rights = rights.iter().map(|chip| {
        let held = [("use", true), ("launch", chip.may_launch), ("admin", chip.admin)];
        (chip.device, held.iter().filter(|it| it.1).map(|it| it.0).collect::<Vec<_>>())
    });
    let mut output = io::stdout().lock();
    if args.json {
        let devices = rights.map(|(device, rights)| json!({ "device": device, "rights": rights }));
        let quotas = quotas
            .iter()
            .map(|it| json!({ "resource": it.resource, "used": it.used, "limit": it.limit }));
        let (devices, quotas): (Vec<_>, Vec<_>) = (devices.collect(), quotas.collect());
        let all = json!({ "user": user, "devices": devices, "quotas": quotas });
        return Ok(writeln!(output, "{all:#}")?);
    }
    writeln!(output, "You are user {}.\n", table::printable(&user))?;
    let rows = rights.map(|(device, rights)| [device.to_string(), rights.join(", ")]);
    table::write(&mut output, ["DEVICE", "RIGHTS"], rows)?;
    writeln!(output)?;
    let rows = quotas.iter().map(|quota| {
        let is_bytes = Resource::ALL.iter().any(|it| it.is_bytes() && it.name() == quota.resource);
        let amount = |amount: u64| if is_bytes { table::size(amount) } else { amount.to_string() };
        [quota.resource.clone(), amount(quota.used), quota.limit.map_or("none".to_owned(), amount)]
    });
    Ok(table::write(&mut output, ["QUOTA", "USED", "LIMIT"], rows)?)
}
