//! `npud quotas`

use npud_client::{Quota, UserUsage};
use npud_text::table;
use serde_json::{Value, json};

use crate::cli::options::Target;
use crate::cli::users::{name_or_number, stated};
use crate::quota::Resource;

#[derive(clap::Args)]
#[command(after_help = "\
The table has each user who has a connection, a lease or a resident set, and leaves out a quota that has \
no limit and no use. Only an admin of every chip sees other users.")]
pub struct Args {
    /// Print a JSON array, which also has each user's busy time
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Target,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let users = args.daemon.connect().await?.users().await?;
    table::print(args.json, users.iter().map(to_json).collect::<Vec<_>>(), |output, _| {
        let rows = users.iter().flat_map(|user| {
            let shown = user.quotas.iter().filter(|it| it.used > 0 || it.limit.is_some());
            shown.map(|quota| {
                let [resource, used, limit] = cells(quota);
                [name_or_number(&user.user_name, &user.user), resource, used, limit]
            })
        });
        table::write(output, ["USER", "QUOTA", "USED", "LIMIT"], rows)
    })
}

/// The quota's name, its use and its limit.
pub fn cells(quota: &Quota) -> [String; 3] {
    let resource = Resource::ALL.into_iter().find(|it| it.name() == quota.resource);
    let amount = |amount: u64| resource.map_or(amount.to_string(), |it| it.spell(amount));
    [quota.resource.clone(), amount(quota.used), quota.limit.map_or("none".to_owned(), amount)]
}

pub fn quotas_to_json(quotas: &[Quota]) -> Value {
    quotas
        .iter()
        .map(|it| json!({"resource": it.resource, "used": it.used, "limit": it.limit}))
        .collect()
}

pub fn to_json(user: &UserUsage) -> Value {
    let busy = user
        .busy
        .iter()
        .map(|it| json!({"device": it.device, "busy_seconds": table::seconds(it.busy_time)}));
    json!({
        "user": user.user,
        "user_name": stated(&user.user_name),
        "quotas": quotas_to_json(&user.quotas),
        "busy": busy.collect::<Vec<_>>(),
    })
}
