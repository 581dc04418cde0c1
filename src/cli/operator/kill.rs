//! `npud kill`

use std::io::{self, Write};

use anyhow::anyhow;
use npud_client::{Client, Holder, HolderKind, Reason};

use crate::cli::options::Target;

/// Linux gives no larger pid, and a lease is a random 64-bit number.
const LARGEST_PID: u64 = 1 << 22;
const TAKES_A_LEASE: &str = "`npud kill` takes a lease, from the LEASE column of `npud ps`";

#[derive(clap::Args)]
#[command(after_help = "\
The lease's process gets no signal, but its later calls fail. An attached buffer stays until the \
attaching process detaches or ends. Resident sets stay too. Only an admin can end another user's lease.")]
pub struct Args {
    /// The lease, as `npud ps` shows it
    #[arg(value_parser = parse_lease)]
    lease: u64,
    #[command(flatten)]
    daemon: Target,
}

fn parse_lease(text: &str) -> Result<u64, String> {
    text.parse().map_err(|_| format!("{TAKES_A_LEASE}. To remove a resident set, use `npud evict`"))
}

pub async fn run(Args { lease, daemon }: Args) -> anyhow::Result<()> {
    let client = daemon.connect().await?;
    match client.end_lease(lease).await {
        Ok(()) => Ok(writeln!(io::stdout(), "Ended lease {lease}.")?),
        Err(error)
            if lease <= LARGEST_PID && error.known_reason() == Some(Reason::UnknownLease) =>
        {
            Err(anyhow!("{TAKES_A_LEASE}, and not a pid. {}", describe_pid(&client, lease).await?))
        }
        Err(error) => Err(error.into()),
    }
}

async fn describe_pid(client: &Client, pid: u64) -> anyhow::Result<String> {
    let is_its_lease = |holder: &&Holder| {
        holder.kind() == HolderKind::Lease
            && holder.process.as_ref().is_some_and(|process| u64::from(process.pid) == pid)
    };
    let holders = client.holders().await?;
    let commands =
        holders.iter().filter(is_its_lease).map(|it| format!("`npud kill {}`", it.lease));
    Ok(match &commands.collect::<Vec<_>>()[..] {
        [] => format!("You can see no lease of a process {pid}"),
        commands => format!("For process {pid}, run {}", commands.join(" and ")),
    })
}
