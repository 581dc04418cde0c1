//! The options that several subcommands have.

use std::net::SocketAddr;
use std::path::PathBuf;

use npud_client::{Client, Device, Name, SharedUser};

#[derive(clap::Args)]
pub struct Socket {
    /// The daemon's Unix socket
    #[arg(long = "socket", env = "NPUD_SOCKET", default_value = npud_proto::DEFAULT_SOCKET, value_name = "PATH")]
    pub path: PathBuf,
}

/// Where a client finds the daemon.
#[derive(clap::Args)]
pub struct Target {
    #[command(flatten)]
    socket: Socket,
    /// Use the daemon's --plain-tcp address, or a tunnel to it, in place of its socket
    #[arg(long, value_name = "ADDR")]
    plain_tcp: Option<SocketAddr>,
}

impl Target {
    pub async fn connect(&self) -> npud_client::Result<Client> {
        match self.plain_tcp {
            Some(address) => Client::connect_plain_tcp(address).await,
            None => Client::connect_unix(&self.socket.path).await,
        }
    }
}

pub const DEVICE_HELP: &str =
    "The chip: its physical id or, if ASCEND_RT_VISIBLE_DEVICES is set, its place in that list";

pub async fn device(client: &Client, number: u32) -> npud_client::Result<Device> {
    match std::env::var_os(npud_client::VISIBLE_DEVICES) {
        Some(_) => client.device(number).await,
        None => Ok(client.physical_device(number)),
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
    /// The set's owner, as `npud ls` shows it [default: you]
    #[arg(long, value_parser = parse_owner)]
    owner: Option<Name>,
}

const SHARED_USERS: [(SharedUser, &str); 2] =
    [(SharedUser::ContainerRoot, "container-root"), (SharedUser::PlainTcp, "plain-tcp")];

/// Gives a name that has only its owner set.
fn parse_owner(text: &str) -> Result<Name, &'static str> {
    match SHARED_USERS.iter().find(|(_, spelling)| *spelling == text) {
        Some(&(user, _)) => Ok(Name { owner_shared: user.into(), ..Name::default() }),
        None => text
            .parse()
            .map(|uid| Name::default().of_user(uid))
            .map_err(|_| "expected a uid, container-root or plain-tcp"),
    }
}

pub fn owner_of(name: &Name) -> String {
    let shared = SHARED_USERS.iter().find(|(user, _)| *user == name.owner_shared());
    shared.map_or_else(
        || name.owner_uid.unwrap_or_default().to_string(),
        |(_, spelling)| (*spelling).to_owned(),
    )
}

impl From<SetName> for Name {
    fn from(SetName { name, namespace, owner }: SetName) -> Self {
        Self { namespace, name, ..owner.unwrap_or_default() }
    }
}
