//! The options that several subcommands have.

use std::path::PathBuf;

use npud_client::{Client, Name};

#[derive(clap::Args)]
pub struct Socket {
    /// The daemon's Unix socket
    #[arg(long = "socket", env = "NPUD_SOCKET", default_value = npud_proto::DEFAULT_SOCKET, value_name = "PATH")]
    pub path: PathBuf,
}

impl Socket {
    pub async fn connect(&self) -> npud_client::Result<Client> {
        Client::connect_unix(&self.path).await
    }
}

/// Names an existing resident set.
#[derive(clap::Args)]
pub struct SetName {
    /// The set's name
    name: String,
    /// The set's namespace
    #[arg(long, default_value = "default")]
    namespace: String,
    /// The uid of the set's owner [default: yours]
    #[arg(long, value_name = "UID")]
    owner: Option<u32>,
}

impl From<SetName> for Name {
    fn from(SetName { name, namespace, owner }: SetName) -> Self {
        Self { namespace, name, owner_uid: owner }
    }
}
