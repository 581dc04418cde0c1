//! What a check works with: the library, a chip, and streams like the daemon's.

use std::cell::{Cell, OnceCell, RefCell};
use std::fmt::Debug;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use npud_acl::{Acl, Context, Device, DeviceMemory, Pages, Stream, StreamConfig, VisibleDeviceId};
use parking_lot::Mutex;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{self, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::report::Facts;
use crate::{Args, Program};

pub const STAGING_BYTES: usize = 64 << 10;

/// Ends a check as unsupported: the feature is missing, and the daemon works without it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unsupported(pub String);

pub fn unsupported<T>(reason: impl ToString) -> Result<T> {
    Err(Unsupported(reason.to_string()).into())
}

pub trait Optional<T> {
    /// Marks a call that the daemon does not need. If any other call is missing, the check fails.
    fn optional(self) -> Result<T>;
}

impl<T> Optional<T> for npud_acl::Result<T> {
    fn optional(self) -> Result<T> {
        match self {
            Err(error) if error.is_unsupported() => unsupported(error),
            outcome => Ok(outcome?),
        }
    }
}

pub struct Rig<'a> {
    pub args: &'a Args,
    pub program: &'a Program,
    /// This folder is removed after the check.
    pub folder: &'a Path,
    pub facts: RefCell<Facts>,
    acl: OnceCell<Arc<Acl>>,
    warnings: Warnings,
    ignores_failed_releases: Cell<bool>,
}

impl<'a> Rig<'a> {
    pub fn new(args: &'a Args, program: &'a Program, folder: &'a Path) -> Self {
        let warnings = Warnings::default();
        tracing_subscriber::registry().with(warnings.clone()).init();
        let (facts, acl, ignores_failed_releases) = Default::default();
        Self { args, program, folder, facts, acl, warnings, ignores_failed_releases }
    }

    pub fn note(&self, name: &str, value: impl ToString) {
        self.facts.borrow_mut().push((name.to_owned(), value.to_string()));
    }

    /// Starts the library at the first call.
    #[allow(unsafe_code)]
    pub fn load_cann(
        &self,
    ) -> Result<(npud_acl::Functions, std::path::PathBuf), npud_acl::LoadError> {
        // SAFETY: the user installed or named this CANN, and trusts it as much as this program.
        // No other thread calls C code that reads the environment.
        unsafe { npud_acl::load_with_packages(self.args.cann_dir.as_deref()) }
    }

    pub fn acl(&self) -> Result<&Arc<Acl>> {
        if let Some(acl) = self.acl.get() {
            return Ok(acl);
        }
        let functions = if self.args.sim {
            npud_sim::install(npud_sim::Config::from_env()?)?;
            npud_sim::functions()
        } else {
            let advice = "Name CANN's folder with --cann-dir, or try the simulator with --sim";
            let loaded = self.load_cann();
            loaded.map_err(|error| anyhow!("{error}. {advice}"))?.0
        };
        let acl = Acl::init(functions).context("could not start CANN")?;
        Ok(self.acl.get_or_init(|| acl))
    }

    /// The chip with this physical id, or else the first.
    pub fn find(&self, wanted: Option<u32>) -> Result<VisibleDeviceId> {
        let (acl, mut known) = (self.acl()?, Vec::new());
        for device in acl.devices()? {
            let id = acl.physical_id(device)?;
            if wanted.is_none_or(|wanted| wanted == id) {
                return Ok(device);
            }
            known.push(id);
        }
        match wanted {
            Some(id) if !known.is_empty() => bail!("there is no chip {id}; CANN sees {known:?}"),
            _ => bail!("CANN sees no NPU"),
        }
    }

    pub fn chip(&self) -> Result<VisibleDeviceId> {
        self.find(self.args.device)
    }

    /// Opens the chip, and returns its root context, where the daemon keeps memory and modules.
    pub fn open(&self) -> Result<Arc<Context>> {
        self.open_chip(self.chip()?)
    }

    pub fn open_chip(&self, chip: VisibleDeviceId) -> Result<Arc<Context>> {
        Ok(Context::new(&Device::open(self.acl()?, chip)?)?)
    }

    pub fn tolerate_failed_releases(&self) {
        self.ignores_failed_releases.set(true);
    }

    /// Stops the library. Fails if anything could not be released.
    pub fn finish(&self) -> Result<()> {
        let stopped = self.acl.get().map_or(Ok(()), |acl| acl.finalize());
        match self.warnings.0.lock().first() {
            _ if self.ignores_failed_releases.get() => Ok(()),
            Some(warning) => bail!("{warning}"),
            None => Ok(stopped?),
        }
    }
}

/// Collects logged warnings, because a destructor can only log its failure.
#[derive(Clone, Default)]
struct Warnings(Arc<Mutex<Vec<String>>>);

impl<S: Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &Event<'_>, _: layer::Context<'_, S>) {
        if *event.metadata().level() <= Level::WARN {
            let mut fields = Vec::new();
            event.record(&mut |_: &Field, value: &dyn Debug| fields.push(format!("{value:?}")));
            self.0.lock().push(fields.join(": "));
        }
    }
}

/// A stream in its own context. It keeps running after a fault.
pub fn plain_stream(root: &Context, config: StreamConfig) -> Result<Stream> {
    let mut stream = Stream::new(&Context::new(root.device())?, config)?;
    stream.allocate_staging(STAGING_BYTES)?;
    Ok(stream)
}

/// A stream like the daemon's. It stops at a fault, if the chip supports that.
pub fn stream(root: &Context) -> Result<Stream> {
    let mut stream = plain_stream(root, StreamConfig::default())?;
    match stream.stop_on_failure() {
        Err(error) if !error.is_unsupported() => Err(error.into()),
        _ => Ok(stream),
    }
}

/// Waits as the daemon does, by polling.
pub fn until(mut is_complete: impl FnMut() -> npud_acl::Result<bool>) -> npud_acl::Result<()> {
    while !is_complete()? {
        std::thread::sleep(std::time::Duration::from_micros(50));
    }
    Ok(())
}

pub fn drain(stream: &mut Stream) -> npud_acl::Result<()> {
    until(|| stream.poll())
}

/// Bytes that differ from place to place, and from seed to seed.
pub fn pattern(seed: u8, size: usize) -> Vec<u8> {
    (1..=251_u8).cycle().take(size).map(|byte| byte.wrapping_mul(seed | 1) ^ seed).collect()
}

pub fn memory_with(root: &Arc<Context>, data: &[u8]) -> Result<DeviceMemory> {
    pages_with(root, data, Pages::Any)
}

pub fn pages_with(root: &Arc<Context>, data: &[u8], pages: Pages) -> Result<DeviceMemory> {
    let memory = DeviceMemory::allocate(root, data.len() as u64, pages)?;
    memory.write(0, data)?;
    Ok(memory)
}

pub fn read(memory: &DeviceMemory, offset: u64, size: usize) -> npud_acl::Result<Vec<u8>> {
    let mut data = vec![0; size];
    memory.read(offset, &mut data).map(|()| data)
}

/// Reads the start of `memory` through a copy within the chip. For an import, only such a task uses
/// the importer's own mapping. The driver sends a host copy through the exporter's mapping.
pub fn read_by_task(root: &Arc<Context>, memory: &DeviceMemory, size: usize) -> Result<Vec<u8>> {
    let (own, mut stream) = (memory_with(root, &vec![0; size])?, stream(root)?);
    stream.copy(own.range(0, size as u64)?, memory.range(0, size as u64)?)?;
    drain(&mut stream)?;
    Ok(read(&own, 0, size)?)
}

pub fn same(what: &str, seen: &[u8], expected: &[u8]) -> Result<()> {
    ensure!(seen.len() == expected.len(), "{what}: {} bytes, not {}", seen.len(), expected.len());
    match seen.iter().zip(expected).position(|(seen, expected)| seen != expected) {
        Some(at) => bail!("{what}: byte {at} is {:#04x}, not {:#04x}", seen[at], expected[at]),
        None => Ok(()),
    }
}

/// Compares the start of `memory`, by a synchronous copy.
pub fn expect_bytes(what: &str, memory: &DeviceMemory, expected: &[u8]) -> Result<()> {
    same(what, &read(memory, 0, expected.len())?, expected)
}

/// Copies that keep a stream busy for a while, with no kernel.
pub struct Backlog(DeviceMemory);

impl Backlog {
    const PIECE: u64 = 16 << 20;

    pub fn new(root: &Arc<Context>) -> Result<Self> {
        Ok(Self(DeviceMemory::allocate(root, 2 * Self::PIECE, Pages::Any)?))
    }

    pub fn queue(&self, stream: &mut Stream, copies: usize) -> Result<()> {
        let (dst, src) = (self.0.range(0, Self::PIECE)?, self.0.range(Self::PIECE, Self::PIECE)?);
        Ok((0..copies).try_for_each(|_| stream.copy(dst, src))?)
    }

    /// Checks that `calls` do not wait for their stream. Repeats them behind more and more queued
    /// work, until they return while the stream is still busy. Then drains the stream.
    pub fn check_asynchronous(
        &self,
        what: &str,
        stream: &mut Stream,
        mut calls: impl FnMut(&mut Stream) -> Result<()>,
    ) -> Result<()> {
        for copies in [1, 4, 16, 64, 256] {
            self.queue(stream, copies)?;
            calls(stream)?;
            if !stream.poll()? {
                return Ok(drain(stream)?);
            }
        }
        bail!("{what} returned only when the stream had finished, in each of 5 tries")
    }
}
