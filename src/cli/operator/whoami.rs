//! `npud whoami`

use std::io::Write;

use npud_client::{Identity, Quota};
use npud_text::table;
use serde_json::json;

use crate::cli::options::Target;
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
    let devices = rights.clone().map(|(device, held)| json!({"device": device, "rights": held}));
    let limits = quotas
        .iter()
        .map(|it| json!({"resource": it.resource, "used": it.used, "limit": it.limit}));
    let (devices, limits): (Vec<_>, Vec<_>) = (devices.collect(), limits.collect());
    let report = json!({"user": user, "devices": devices, "quotas": limits});
    table::print(args.json, report, |output, _| {
        writeln!(output, "You are user {}.\n", table::printable(&user))?;
        let rows = rights.map(|(device, rights)| [device.to_string(), rights.join(", ")]);
        table::write(output, ["DEVICE", "RIGHTS"], rows)?;
        writeln!(output)?;
        table::write(output, ["QUOTA", "USED", "LIMIT"], quotas.iter().map(cells))
    })
}

fn cells(quota: &Quota) -> [String; 3] {
    let resource = Resource::ALL.into_iter().find(|it| it.name() == quota.resource);
    let amount = |amount: u64| resource.map_or(amount.to_string(), |it| it.spell(amount));
    [quota.resource.clone(), amount(quota.used), quota.limit.map_or("none".to_owned(), amount)]
}
