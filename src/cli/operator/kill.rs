//! `npud kill`

use std::io::{self, Write};

use crate::cli::options::Target;

#[derive(clap::Args)]
#[command(after_help = "\
The lease's process gets no signal; its later calls fail. A buffer that a process has attached stays \
until that detaches or ends, and resident sets stay too. Another user's lease takes an admin.")]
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
