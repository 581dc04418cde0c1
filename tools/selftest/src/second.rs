//! The second process of a check. Requests go over a socket, because CANN may log to stdout.

use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use npud_acl::{Context, DeviceMemory, Export, IpcName, Pages};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::child;
use crate::rig::{self, Rig};

pub const ROLE: &str = "second process";

#[derive(Serialize, Deserialize)]
pub enum Request {
    PhysicalIds,
    BareTgid,
    Import {
        name: Vec<u8>,
        size: u64,
    },
    /// Returns the IPC name of new memory that starts with `data`. `chip` is a physical id.
    Export {
        chip: u32,
        size: u64,
        data: Vec<u8>,
    },
    Allow {
        tgid: u32,
    },
    /// Reads the import, or else the exported memory.
    Read {
        size: usize,
    },
    /// As `Read`, but through a copy within the chip, which uses this process's own mapping.
    ReadByTask {
        size: usize,
    },
    Write {
        data: Vec<u8>,
    },
    Close,
}

/// An error from CANN in the second process.
#[derive(Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub code: Option<i32>,
    pub text: String,
}

pub struct Second {
    process: Child,
    socket: BufReader<UnixStream>,
    was_killed: bool,
}

impl Second {
    pub fn start(rig: &Rig) -> Result<Self> {
        Self::start_with(rig, &[])
    }

    pub fn start_with(rig: &Rig, variables: &[(&str, &str)]) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = child::command(ROLE, rig.folder)?;
        let process =
            command.envs(variables.iter().copied()).stdin(OwnedFd::from(theirs)).spawn()?;
        Ok(Self { process, socket: BufReader::new(ours), was_killed: false })
    }

    /// The outer error means that the process has ended.
    pub fn try_ask<T: DeserializeOwned>(&mut self, request: Request) -> Result<Result<T, Refusal>> {
        let mut line = String::new();
        let asked = writeln!(self.socket.get_ref(), "{}", json!(request));
        if asked.and_then(|()| self.socket.read_line(&mut line)).unwrap_or(0) == 0 {
            anyhow::bail!("the second process ended, with {}", self.process.wait()?);
        }
        Ok(serde_json::from_str(&line)?)
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: Request) -> Result<T> {
        let answer = self.try_ask(request)?;
        answer.map_err(|refusal| anyhow::anyhow!("in the second process: {}", refusal.text))
    }

    pub fn kill(mut self) -> Result<()> {
        self.was_killed = true;
        self.process.kill()?;
        Ok(self.process.wait().map(drop)?)
    }
}

impl Drop for Second {
    fn drop(&mut self) {
        let _ = self.socket.get_ref().shutdown(Shutdown::Both);
        match self.process.wait() {
            Ok(status) if !status.success() && !self.was_killed => {
                tracing::warn!(%status, "the second process did not end cleanly");
            }
            _ => {}
        }
    }
}

/// The fields drop in the order that the driver needs.
#[derive(Default)]
struct Resources {
    export: Option<(Export, Arc<DeviceMemory>)>,
    import: Option<DeviceMemory>,
    root: Option<Arc<Context>>,
}

/// Answers requests until the check's process closes the socket.
pub fn serve(rig: &Rig) -> Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut resources = Resources::default();
    for line in BufReader::new(&socket).lines() {
        let answer =
            resources.answer(rig, serde_json::from_str(&line?)?).map_err(|error| Refusal {
                code: error.downcast_ref().and_then(npud_acl::Error::code),
                text: format!("{error:#}"),
            });
        writeln!(&socket, "{}", json!(answer))?;
    }
    Ok(())
}

impl Resources {
    fn root(&mut self, rig: &Rig) -> Result<Arc<Context>> {
        let root = self.root.take().map_or_else(|| rig.open(), Ok)?;
        Ok(self.root.insert(root).clone())
    }

    fn memory(&self) -> Result<&DeviceMemory> {
        let exported = self.export.as_ref().map(|(_, memory)| &**memory);
        self.import.as_ref().or(exported).context("nothing is imported or exported")
    }

    fn answer(&mut self, rig: &Rig, request: Request) -> Result<Value> {
        let acl = rig.acl()?;
        Ok(match request {
            Request::PhysicalIds => {
                let ids = acl.devices()?.into_iter().map(|device| acl.physical_id(device));
                json!(ids.collect::<Result<Vec<_>, _>>()?)
            }
            Request::BareTgid => json!(acl.bare_tgid()?),
            Request::Import { name, size } => {
                let root = self.root(rig)?;
                self.import = Some(DeviceMemory::import(&root, &IpcName::new(&name)?, size)?);
                Value::Null
            }
            Request::Export { chip, size, data } => {
                let root = self.root.insert(rig.open_chip(rig.find(Some(chip))?)?);
                let memory = Arc::new(DeviceMemory::allocate(root, size, Pages::Whole)?);
                memory.write(0, &data)?;
                let (export, _) = self.export.insert((Export::new(&memory)?, memory));
                json!(export.name().as_bytes())
            }
            Request::Allow { tgid } => {
                json!(self.export.as_ref().context("nothing is exported")?.0.allow(tgid)?)
            }
            Request::Read { size } => json!(rig::read(self.memory()?, 0, size)?),
            Request::ReadByTask { size } => {
                json!(rig::read_by_task(&self.root(rig)?, self.memory()?, size)?)
            }
            Request::Write { data } => json!(self.memory()?.write(0, &data)?),
            Request::Close => json!(self.import.take().map(drop)),
        })
    }
}
