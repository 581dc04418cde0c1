//! How a subcommand finds its daemon and its chip.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::bail;
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use npud_client::{Client, Device, Tls};

/// Where a client finds the daemon.
pub struct Target(Endpoint);

#[derive(clap::Args)]
#[command(next_help_heading = "Finding the daemon")]
struct Endpoint {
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
    /// The private key of your certificate, in PEM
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
        let mut endpoint = Endpoint::from_arg_matches(matches)?;
        if is_flag("socket") && !is_flag("address") {
            endpoint.address = None;
        }
        Ok(Self(endpoint))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|target| *self = target)
    }
}

impl Args for Target {
    fn augment_args(command: Command) -> Command {
        Endpoint::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Endpoint::augment_args_for_update(command)
    }
}

impl Target {
    pub async fn connect(&self) -> anyhow::Result<Client> {
        self.0.connect().await
    }

    /// Names the same daemon to the library of `npud exec`. The program may change its folder.
    pub fn pass_on(&self, program: &mut std::process::Command) -> std::io::Result<()> {
        let Endpoint { socket, address, tls_ca, tls_cert, tls_key, tls_name, plain_tcp } = &self.0;
        let path = |path: Option<&PathBuf>| path.map(std::path::absolute).transpose();
        let text = |text: Option<String>| text.map(PathBuf::from);
        for (variable, value) in [
            ("NPUD_SOCKET", path(Some(socket))?),
            ("NPUD_ADDRESS", text(address.clone())),
            ("NPUD_TLS_CA", path(tls_ca.as_ref())?),
            ("NPUD_TLS_CERT", path(tls_cert.as_ref())?),
            ("NPUD_TLS_KEY", path(tls_key.as_ref())?),
            ("NPUD_TLS_NAME", text(tls_name.clone())),
            ("NPUD_EXEC_PLAIN_TCP", text(plain_tcp.map(|address| address.to_string()))),
        ] {
            match value {
                Some(value) => program.env(variable, value),
                None => program.env_remove(variable),
            };
        }
        Ok(())
    }
}

impl Endpoint {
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
