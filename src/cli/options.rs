//! The options that several subcommands have.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{anyhow, bail};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use npud_client::{Client, Device, Name, SharedUser, Tls};

/// Under socket activation a connection succeeds whether or not the daemon ever starts. The doctor
/// gives up sooner, with its own advice.
const CONNECT_TIME: Duration = Duration::from_secs(15);

/// Where a client finds the daemon.
pub struct Target(Ways);

#[derive(clap::Args)]
#[command(next_help_heading = "Finding the daemon")]
struct Ways {
    /// The daemon's Unix socket
    #[arg(long, env = "NPUD_SOCKET", default_value = npud_proto::DEFAULT_SOCKET, value_name = "PATH")]
    socket: PathBuf,
    /// Use the daemon's --listen address in place of its socket, with mutual TLS
    #[arg(long, env = "NPUD_ADDRESS", value_name = "HOST:PORT")]
    address: Option<String>,
    /// The CA of the daemon's certificate, in PEM
    #[arg(long, env = "NPUD_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Your certificate, in PEM
    #[arg(long, env = "NPUD_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, env = "NPUD_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// The name in the daemon's certificate [default: the address's host]
    #[arg(long, env = "NPUD_TLS_NAME", value_name = "NAME")]
    tls_name: Option<String>,
    /// Use the daemon's --plain-tcp address, or a tunnel to it, in place of its socket
    #[arg(long, value_name = "ADDR")]
    plain_tcp: Option<SocketAddr>,
}

impl FromArgMatches for Target {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_flag = |id| matches.value_source(id) == Some(ValueSource::CommandLine);
        let mut ways = Ways::from_arg_matches(matches)?;
        if is_flag("socket") && !is_flag("address") {
            ways.address = None;
        }
        Ok(Self(ways))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|target| *self = target)
    }
}

impl Args for Target {
    fn augment_args(command: Command) -> Command {
        Ways::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Ways::augment_args_for_update(command)
    }
}

impl Target {
    pub async fn connect(&self) -> anyhow::Result<Client> {
        tokio::time::timeout(CONNECT_TIME, self.0.connect()).await.map_err(|_| {
            anyhow!(
                "the daemon did not answer within {CONNECT_TIME:?}; see `systemctl status npud` \
                 on its host"
            )
        })?
    }
}

impl Ways {
    async fn connect(&self) -> anyhow::Result<Client> {
        if let Some(address) = self.plain_tcp {
            return Ok(Client::connect_plain_tcp(address).await?);
        }
        let Some(address) = &self.address else {
            return Ok(Client::connect_unix(&self.socket).await?);
        };
        let (Some(ca), Some(cert), Some(key)) = (&self.tls_ca, &self.tls_cert, &self.tls_key)
        else {
            bail!("--address, or NPUD_ADDRESS, needs --tls-ca, --tls-cert and --tls-key");
        };
        let tls = self.tls_name.iter().fold(Tls::from_files(ca, cert, key)?, Tls::with_server_name);
        Ok(Client::connect_tls(address, &tls).await?)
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
    if let Some(name) = text.strip_prefix("cert:").filter(|name| !name.is_empty()) {
        return Ok(Name { owner_certificate: name.to_owned(), ..Name::default() });
    }
    match SHARED_USERS.iter().find(|(_, spelling)| *spelling == text) {
        Some(&(user, _)) => Ok(Name { owner_shared: user.into(), ..Name::default() }),
        None => text
            .parse()
            .map(|uid| Name::default().of_user(uid))
            .map_err(|_| "expected a uid, cert:NAME, container-root or plain-tcp"),
    }
}

pub fn owner_of(name: &Name) -> String {
    if !name.owner_certificate.is_empty() {
        return format!("cert:{}", name.owner_certificate);
    }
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
