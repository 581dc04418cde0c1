//! `npud kill`

use std::io::{self, Write};

use crate::cli::options::Target;

#[derive(clap::Args)]
#[command(after_help = "\
The lease's process gets no signal, but its later calls fail. An attached buffer stays until the \
attaching process detaches or ends. Resident sets stay too. Only an admin can end another user's lease.")]
pub struct Args {
    /// The lease, as `npud ps` shows it
    lease: u64,
    #[command(flatten)]
    daemon: Target,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    args.daemon.connect().await?.end_lease(args.lease).await?;
    Ok(writeln!(io::stdout(), "Ended lease {}.", args.lease)?)
}
