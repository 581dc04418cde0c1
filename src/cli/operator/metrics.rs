//! `npud metrics`

use std::io::{self, Write};

use crate::cli::options::Target;

pub async fn run(daemon: Target) -> anyhow::Result<()> {
    let text = daemon.connect().await?.metrics().await?;
    Ok(io::stdout().write_all(text.as_bytes())?)
}
