//! Connections.

use std::ffi::c_char;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;

use ::npud_client::{Client, Device, Notice, Reason, Tls};
use futures_util::StreamExt;

use crate::boundary::arguments::{Output, Text, optional_path, optional_text};
use crate::boundary::error::npud_status::{NPUD_INVALID_ARGUMENT, NPUD_UNAVAILABLE};
use crate::boundary::error::{Error, Result, npud_status, report};
use crate::boundary::handles::{self, Object, call};
use crate::boundary::process::Process;
use crate::boundary::structs::{Growing, StructOutput, read_options};
use crate::boundary::time::{self, within};

/// A connection, which all the handles that were made from it share.
#[derive(Clone)]
pub(crate) struct Session(Arc<Client>);

impl Deref for Session {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.0
    }
}

impl Session {
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub async fn device(&self, device: i32) -> Result<Device> {
        let negative = |_| Error::invalid(format!("`device` is {device}, which is negative"));
        Ok(self.0.device(device.try_into().map_err(negative)?).await?)
    }

    /// Call this after an object's release, with its outcome. The last handle ends a remote lease,
    /// which would otherwise keep its memory for the grace time if the program exits next.
    pub async fn leave(self, released: ::npud_client::Result<()>) -> Result<()> {
        let left = match Arc::into_inner(self.0) {
            Some(client) => client.release_remote().await,
            None => Ok(()),
        };
        Ok(released.and(left)?)
    }
}

/// A connection to the daemon. Its lease lasts until it and all handles made from it are closed.
pub struct npud_client {
    pub(crate) session: Session,
    user: Text,
    daemon_version: Text,
}

impl npud_client {
    fn new(client: Client) -> Self {
        let identity = client.identity();
        let (user, daemon_version) =
            (Text::new(&identity.user), Text::new(&identity.daemon_version));
        Self { session: Session(Arc::new(client)), user, daemon_version }
    }
}

impl Object for npud_client {
    const KIND: &str = "client";

    async fn release(self) -> Result<()> {
        self.session.leave(Ok(())).await
    }
}

/// The PEM files for an address that starts with `tls://`. A field that is NULL is taken from the
/// variable in its comment.
#[repr(C)]
pub struct npud_connect_options {
    pub struct_size: usize,
    /// The CA of the daemon's certificate. `NPUD_TLS_CA`
    pub tls_ca: *const c_char,
    /// `NPUD_TLS_CERT`
    pub tls_cert: *const c_char,
    /// `NPUD_TLS_KEY`
    pub tls_key: *const c_char,
    /// The name in the daemon's certificate, if that is not the address's host. `NPUD_TLS_NAME`
    pub tls_name: *const c_char,
}

// SAFETY: each field is a pointer or a `usize`.
unsafe impl Growing for npud_connect_options {
    const FIRST_SIZE: usize = 40;
}

/// How the daemon saw a client when it connected.
#[repr(C)]
pub struct npud_client_info {
    pub struct_size: usize,
    /// The id for a grant with `NPUD_LEASE`.
    pub lease: u64,
    /// The client's user, as others write it in the `owner` of a name.
    pub user: *const c_char,
    pub daemon_version: *const c_char,
    /// 1 if the daemon has keepers, so that sets and their attachments outlive it.
    pub has_keepers: u64,
}

// SAFETY: each field is an integer or a pointer of 8 bytes.
unsafe impl Growing for npud_client_info {
    const FIRST_SIZE: usize = 40;
}

fn bad_address(message: String) -> Error {
    Error::new(NPUD_INVALID_ARGUMENT, Reason::BadAddress, message)
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

struct TlsFiles {
    ca: Option<PathBuf>,
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
    name: Option<String>,
}

impl TlsFiles {
    fn are_given(&self) -> bool {
        self.ca.is_some() || self.cert.is_some() || self.key.is_some() || self.name.is_some()
    }

    fn load(self) -> Result<Tls> {
        let file = |given: Option<PathBuf>, field: &str| {
            let name = format!("NPUD_{}", field.to_uppercase());
            given.or_else(|| variable(&name)).ok_or_else(|| {
                bad_address(format!("a TLS address needs the option `{field}`, or else {name}"))
            })
        };
        let (ca, cert) = (file(self.ca, "tls_ca")?, file(self.cert, "tls_cert")?);
        let tls = Tls::from_files(ca, cert, file(self.key, "tls_key")?)?;
        let name = self.name.or_else(|| Some(variable("NPUD_TLS_NAME")?.display().to_string()));
        Ok(name.into_iter().fold(tls, Tls::with_server_name))
    }
}

async fn connect(address: Option<PathBuf>, tls: TlsFiles) -> Result<Client> {
    let text = address.as_ref().and_then(|address| address.to_str()).unwrap_or_default();
    let looks_remote = !text.contains('/')
        && text.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    Ok(match (text.split_once("://"), &address) {
        (Some(("tls", rest)), _) => Client::connect_tls(rest, &tls.load()?).await?,
        _ if tls.are_given() => {
            let message = format!("the options are for TLS, but {text:?} is not tls://HOST:PORT");
            return Err(bad_address(message));
        }
        (Some(("tcp", rest)), _) => {
            let invalid = |_| bad_address(format!("{text:?} is not tcp://IP:PORT"));
            Client::connect_plain_tcp(rest.parse().map_err(invalid)?).await?
        }
        (Some(("unix", path)), _) if !path.is_empty() => Client::connect_unix(path).await?,
        (None, None) => Client::connect().await?,
        (None, Some(path)) if path.exists() || !(looks_remote || path.as_os_str().is_empty()) => {
            Client::connect_unix(path).await?
        }
        _ => {
            let message =
                format!("{text:?} is not a socket's path, tls://HOST:PORT or tcp://IP:PORT");
            return Err(bad_address(message));
        }
    })
}

/// Connects to the daemon. This does not start CANN.
///
/// `address` is a socket's path, `tls://HOST:PORT`, or `tcp://IP:PORT` for `--plain-tcp`. NULL
/// means `NPUD_SOCKET`, or else the service's socket. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_connect(
    address: *const c_char,
    options: *const npud_connect_options,
    client: *mut *mut npud_client,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let (output, address, tls) = unsafe {
            let (output, options) = (Output::for_handle(client, "client")?, read_options(options)?);
            let tls = TlsFiles {
                ca: optional_path(options.tls_ca),
                cert: optional_path(options.tls_cert),
                key: optional_path(options.tls_key),
                name: optional_text(options.tls_name, "tls_name")?,
            };
            (output, optional_path(address), tls)
        };
        output.write_handle(npud_client::new(Process::current()?.run(connect(address, tls))?))
    })
}

/// Makes a second client for the same address, for use after the daemon has restarted. It tries
/// for as long as `wait_ms`. The old client must still be closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_reconnect(
    client: *mut npud_client,
    wait_ms: i64,
    new_client: *mut *mut npud_client,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let output = unsafe { Output::for_handle(new_client, "new_client") }?;
        let wait = time::wait(wait_ms)?.unwrap_or_default();
        let new = call(client, async move |client| Ok(client.session.reconnect(wait).await?))?;
        output.write_handle(npud_client::new(new))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_client_get_info(
    client: *mut npud_client,
    info: *mut npud_client_info,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let output = unsafe { StructOutput::new(info, "info") }?;
        let client = handles::get(client)?;
        output.write(npud_client_info {
            struct_size: 0,
            lease: client.session.identity().lease,
            user: client.user.as_ptr(),
            daemon_version: client.daemon_version.as_ptr(),
            has_keepers: client.session.identity().has_keepers.into(),
        });
        Ok(())
    })
}

/// Waits for the end of the client's lease, and then returns `NPUD_UNAVAILABLE` with the cause.
/// It returns `NPUD_OK` if the lease still exists after `timeout_ms`.
#[unsafe(no_mangle)]
pub extern "C" fn npud_client_watch(client: *mut npud_client, timeout_ms: i64) -> npud_status {
    report(|| {
        let timeout = time::timeout(timeout_ms, "timeout_ms")?;
        call(client, async move |client| {
            let mut ends = client.session.notices().filter_map(|notice| {
                std::future::ready(match notice {
                    Notice::Disconnected { cause } => Some(Error::from(cause)),
                    _ => None,
                })
            });
            let Some(mut error) = within(timeout, ends.next()).await.flatten() else {
                return Ok(());
            };
            error.status = NPUD_UNAVAILABLE;
            Err(error)
        })
    })
}

/// Closes the client. The handles that were made from it stay usable.
#[unsafe(no_mangle)]
pub extern "C" fn npud_client_close(client: *mut npud_client) -> npud_status {
    handles::close(client)
}
