//! The process's one connection to the daemon. It is made by the first call that needs it.

use std::ffi::CString;
use std::sync::OnceLock;
use std::time::Instant;

use npud_client::{Client, Tls};
use npud_shim::{Result, failure};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

use crate::chip::Chip;
use crate::codes::OrCode;
use crate::threads;

static SESSION: OnceLock<Session> = OnceLock::new();
static CONNECTING: Mutex<()> = Mutex::new(());

pub struct Session {
    pub client: Client,
    /// The program's devices, in the order of their ids.
    pub chips: Vec<Chip>,
    pub soc_name: Option<CString>,
    pub runtime: Runtime,
}

/// An empty variable counts as unset.
fn setting(name: &str) -> Option<std::ffi::OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// A broken connection fails every stream, so resuming the lease would be of no use.
async fn connect() -> Result<Client> {
    let text = |name| setting(name).map(|value| value.to_string_lossy().into_owned());
    if let Some(address) = text("NPUD_EXEC_PLAIN_TCP") {
        return Client::connect_without_grace(address, None).await.or_code();
    }
    let Some(address) = text("NPUD_ADDRESS") else { return Client::connect().await.or_code() };
    let file =
        |name| setting(name).ok_or_else(|| failure!(INVALID_PARAM, "NPUD_ADDRESS needs {name}"));
    let tls = Tls::from_files(file("NPUD_TLS_CA")?, file("NPUD_TLS_CERT")?, file("NPUD_TLS_KEY")?);
    let tls = text("NPUD_TLS_NAME").into_iter().fold(tls.or_code()?, Tls::with_server_name);
    Client::connect_without_grace(address, Some(&tls)).await.or_code()
}

impl Session {
    pub fn get() -> Result<&'static Self> {
        if let Some(session) = SESSION.get() {
            return Ok(session);
        }
        let _connecting = CONNECTING.lock();
        match SESSION.get() {
            Some(session) => Ok(session),
            None => Self::start().map(|session| SESSION.get_or_init(|| session)),
        }
    }

    /// The chips, if the process has connected.
    pub fn known_chips() -> &'static [Chip] {
        SESSION.get().map_or(&[], |session| &session.chips)
    }

    fn start() -> Result<Self> {
        threads::watch_for_forks();
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("npud-exec")
            .on_thread_start(threads::block_all_signals)
            .enable_all()
            .build()
            .map_err(|error| failure!(RT_RESOURCE_ALLOC_FAIL, "no thread could start: {error}"))?;
        let begin = async {
            let client = connect().await?;
            client.visible_devices().await.or_code().map(|devices| (client, devices))
        };
        let (client, devices) = threads::without_sigpipe(|| threads::block_on(&runtime, begin))?;
        let soc_name = devices.first().and_then(|first| CString::new(&*first.soc_name).ok());
        let chips = (0..).zip(devices).map(|(id, info)| Chip::new(id, &client, info)).collect();
        Ok(Self { client, chips, soc_name, runtime })
    }

    /// The chip with this device id.
    pub fn chip(id: impl Into<i64>) -> Result<&'static Chip> {
        let (id, chips) = (id.into(), &Self::get()?.chips);
        let chip = usize::try_from(id).ok().and_then(|index| chips.get(index));
        chip.ok_or_else(|| failure!(RT_INVALID_DEVICEID, "no device {id} among {}", chips.len()))
    }
}

/// Runs work that uses only streams that exist already.
pub fn wait<T: Send>(work: impl Future<Output = Result<T>> + Send) -> Result<T> {
    threads::block_on(&Session::get()?.runtime, work)
}

/// As [`wait`]. The result is `None` if the deadline has passed.
pub fn wait_until<T: Send>(
    deadline: Option<Instant>,
    work: impl Future<Output = Result<T>> + Send,
) -> Result<Option<T>> {
    match deadline {
        None => wait(work).map(Some),
        Some(end) => {
            wait(async { tokio::time::timeout_at(end.into(), work).await.ok().transpose() })
        }
    }
}

/// Runs any other work. It may write to a TCP connection on the caller's thread.
pub fn call<T: Send>(work: impl Future<Output = Result<T>> + Send) -> Result<T> {
    match Session::get()?.client.identity().uid {
        Some(_) => wait(work),
        None => threads::without_sigpipe(|| wait(work)),
    }
}
