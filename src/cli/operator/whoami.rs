//! `npud whoami`

use std::io::Write;

use npud_client::Identity;
use npud_text::table;
use serde_json::json;

use super::quotas;
use crate::cli::options::Target;
use crate::cli::users::stated;

#[derive(clap::Args)]
pub struct Args {
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Target,
}

/// Also returns why the daemon gives the caller no lease, if it does not.
async fn identify(daemon: &Target) -> anyhow::Result<(Identity, Option<String>)> {
    let error = match daemon.connect().await {
        Ok(client) => return Ok((client.who_am_i().await?, None)),
        Err(error) => error,
    };
    match error.downcast_ref().and_then(npud_client::Error::caller) {
        Some(identity) => Ok((identity.clone(), Some(error.to_string()))),
        None => Err(error),
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (identity, refusal) = identify(&args.daemon).await?;
    let Identity { user, user_name, gids, rights, quotas, certificate_expiry_time, .. } = identity;
    let rights = rights.iter().map(|chip| {
        let held = [("use", true), ("launch", chip.may_launch), ("admin", chip.admin)];
        (chip.device, held.iter().filter(|it| it.1).map(|it| it.0).collect::<Vec<_>>())
    });
    let devices = rights.clone().map(|(device, held)| json!({"device": device, "rights": held}));
    let expiry = table::time_and_age(certificate_expiry_time).map(|(time, _)| time);
    let report = json!({
        "user": user,
        "user_name": stated(&user_name),
        "devices": devices.collect::<Vec<_>>(),
        "quotas": quotas::quotas_to_json(&quotas),
        "certificate_expiry_time": expiry,
        "refusal": refusal,
    });
    table::print(args.json, report, |output, _| {
        let name = stated(&user_name).map(|name| format!(" ({name})")).unwrap_or_default();
        writeln!(output, "You are user {}.", table::printable(&format!("{user}{name}")))?;
        expiry.map_or(Ok(()), |time| writeln!(output, "Your certificate expires at {time}."))?;
        if rights.len() == 0 {
            let groups = table::list(gids.iter().copied());
            writeln!(
                output,
                "You have no rights on any chip. Ask the operator for a [[rights]] rule that names \
                 you, or one of your groups (gids: {groups})."
            )?;
        } else {
            let refusal = refusal.map(|refusal| table::printable(&refusal));
            refusal.map_or(Ok(()), |it| writeln!(output, "You get no new lease: {it}."))?;
            writeln!(output)?;
            let rows = rights.map(|(device, rights)| [device.to_string(), rights.join(", ")]);
            table::write(output, ["DEVICE", "RIGHTS"], rows)?;
        }
        writeln!(output)?;
        table::write(output, ["QUOTA", "USED", "LIMIT"], quotas.iter().map(quotas::cells))
    })
}
