//! This process's CANN. This crate makes all CANN calls on one dedicated thread, so that the
//! current context of the program's threads never changes.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, OnceLock, Weak, mpsc};
use std::thread;

use npud_acl::{Acl, Context, Device, DeviceMemory, Export, Functions, IpcName};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Framework;
use crate::connection::releases::Releases;
use crate::{Client, Error, Reason, Result, VISIBLE_DEVICES};

const CANN_DIR: &str = "NPUD_CANN_DIR";
const SIM_DIR: &str = "NPUD_SIM_DIR";

type Task = Box<dyn FnOnce(&mut Runtime) + Send>;

#[derive(Default)]
pub struct Runtime {
    acl: Option<Arc<Acl>>,
    /// The simulated host of this process's first daemon. A process can never leave its host.
    simulated_host: Option<PathBuf>,
    /// Contexts by physical id. A chip is open only while this crate has an object on it.
    contexts: HashMap<u32, Weak<Context>>,
    /// The driver gives a process one mapping of a name.
    pub mappings: HashMap<IpcName, Weak<DeviceMemory>>,
    /// The names that this process has made, by the address and the size of their memory.
    pub exports: HashMap<(u64, u64), Weak<OnCannThread<Mutex<Export>>>>,
}

/// The process that has started the thread for CANN's calls.
static STARTER: OnceLock<u32> = OnceLock::new();

/// A fork copies neither CANN's threads nor this crate's.
fn was_started_before_a_fork() -> bool {
    *STARTER.get_or_init(std::process::id) != std::process::id()
}

/// Tasks run in the order they are posted.
fn post(task: impl FnOnce(&mut Runtime) + Send + 'static) {
    if was_started_before_a_fork() {
        // The task's objects belong to the parent, so they must not be dropped here.
        return std::mem::forget(task);
    }
    static TASKS: LazyLock<mpsc::Sender<Task>> = LazyLock::new(|| {
        let (sender, tasks) = mpsc::channel::<Task>();
        // If the thread cannot start, each task is dropped, and `run` reports an error.
        let _ = thread::Builder::new().name("npud-cann".to_owned()).spawn(move || {
            let mut runtime = Runtime::default();
            tasks.into_iter().for_each(|task| task(&mut runtime));
        });
        sender
    });
    let _ = TASKS.send(Box::new(task));
}

pub async fn run<T: Send + 'static>(
    task: impl FnOnce(&mut Runtime) -> Result<T> + Send + 'static,
) -> Result<T> {
    if was_started_before_a_fork() {
        let message = "this process was forked after its parent had begun to use CANN, so it \
                       cannot map device memory; start it as a new program instead";
        return Err(Error::new(Reason::Forked, message));
    }
    let (reply, outcome) = oneshot::channel();
    post(move |runtime| drop(reply.send(task(runtime))));
    outcome.await.unwrap_or_else(|_| Err(failure("the thread for CANN's calls is not running")))
}

/// Waits until CANN has closed or freed the local memory that has been dropped so far. Call this
/// before other code of the process calls `aclFinalize`.
pub async fn local_releases_finished() {
    // Starting the thread here would stop a later forked child from using CANN.
    if STARTER.get().is_some() {
        let _ = run(|_| Ok(())).await;
    }
}

/// Holds CANN objects. Whichever thread drops this, the objects are dropped on CANN's thread.
pub struct OnCannThread<T: Send + 'static>(Option<T>);

impl<T: Send> OnCannThread<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }

    pub fn into_inner(mut self) -> T {
        self.0.take().expect("only taking it empties it")
    }
}

impl<T: Send> std::ops::Deref for OnCannThread<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only taking it empties it")
    }
}

impl<T: Send> Drop for OnCannThread<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take() {
            post(move |_| drop(value));
        }
    }
}

/// Put this after the [`OnCannThread`] fields of a struct. When the struct is dropped, the client's
/// later calls wait until CANN's thread has dropped those fields.
pub struct AwaitedDrop(Arc<Releases>);

impl AwaitedDrop {
    pub fn by(client: &Client) -> Self {
        Self(client.0.dropped.clone())
    }
}

impl Drop for AwaitedDrop {
    fn drop(&mut self) {
        if !was_started_before_a_fork() {
            drop(OnCannThread::new(self.0.begin()));
        }
    }
}

fn failure(message: impl ToString) -> Error {
    Error::new(Reason::LocalCann, message.to_string())
}

impl From<npud_acl::Error> for Error {
    fn from(error: npud_acl::Error) -> Self {
        failure(format_args!("in this process: {error}"))
    }
}

impl Runtime {
    fn acl(&mut self, client: &Client) -> Result<Arc<Acl>> {
        if let Some(acl) = &self.acl {
            return Ok(acl.clone());
        }
        let framework = Framework::registered();
        let loaded = framework.find_loaded.and_then(|find| find());
        let has_loaded_simulator = loaded
            .as_ref()
            .is_some_and(|cann| cann.presence().any(|it| it == ("npudSimulated", true)));
        if has_loaded_simulator || framework.simulator.is_some() {
            let Some(host) = named_folder(SIM_DIR) else {
                let place = framework.simulator.map(|folder| format!(" in {}", folder.display()));
                return Err(failure(format_args!(
                    "this process has the simulator{} as its CANN, so {SIM_DIR} must name the \
                     daemon's simulated host before the process starts",
                    place.unwrap_or_default()
                )));
            };
            self.simulated_host = Some(real_path(&host));
        }
        let folder = framework.simulator.clone().or_else(|| named_folder(CANN_DIR));
        let functions = match (loaded, folder, simulator_dir(client)) {
            (Some(functions), ..) => functions,
            (None, None, Some(dir)) => {
                let functions = join_simulator(dir)?;
                self.simulated_host = named_folder(SIM_DIR).is_none().then(|| real_path(dir));
                functions
            }
            (None, folder, _) => {
                let advice =
                    |error| failure(format_args!("{error}. Name its folder in {CANN_DIR}"));
                #[allow(unsafe_code)]
                // SAFETY: the user installed or named this CANN, and trusts it as much as this program.
                let loaded = unsafe { npud_acl::load(folder.as_deref()) };
                loaded.map_err(advice)?.0
            }
        };
        let config = framework.config_for(&functions);
        Ok(self.acl.insert(Acl::init_with(functions, config.as_deref())?).clone())
    }

    /// A context on the chip with the physical id `device`.
    pub fn context(&mut self, client: &Client, device: u32) -> Result<Arc<Context>> {
        let acl = self.acl(client)?;
        if let (Some(joined), Some(wanted)) = (&self.simulated_host, simulator_dir(client))
            && *joined != real_path(wanted)
        {
            let (joined, wanted) = (joined.display(), wanted.display());
            return Err(failure(format_args!(
                "this process has joined the simulated host {joined}, so it cannot map memory of \
                 the host {wanted} too; use another process"
            )));
        }
        if let Some(context) = self.contexts.get(&device).and_then(Weak::upgrade) {
            return Ok(context);
        }
        let visible_id = acl
            .devices()?
            .into_iter()
            .find(|&visible_id| acl.physical_id(visible_id).is_ok_and(|id| id == device));
        let visible_id = visible_id.ok_or_else(|| {
            failure(format_args!("this process cannot see chip {device}; check {VISIBLE_DEVICES} and its container's devices"))
        })?;
        let context = Context::new(&Device::open(&acl, visible_id)?)?;
        self.contexts.insert(device, Arc::downgrade(&context));
        Ok(context)
    }
}

/// An empty variable counts as unset.
fn named_folder(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

fn simulator_dir(client: &Client) -> Option<&Path> {
    Some(&client.identity().simulator_dir)
        .filter(|dir| !dir.is_empty())
        .map(|dir| Path::new(OsStr::from_bytes(dir)))
}

fn real_path(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

/// Joins the simulated host in a folder, and gives the simulator's functions.
pub type JoinSimulator = fn(&Path) -> std::result::Result<Functions, String>;

static SIMULATOR: OnceLock<JoinSimulator> = OnceLock::new();

/// Does what the feature `sim` does, for a program that links `npud-sim` itself:
/// `use_simulator(npud_sim::join)`.
pub fn use_simulator(join: JoinSimulator) {
    SIMULATOR.get_or_init(|| join);
}

fn join_simulator(daemons_dir: &Path) -> Result<Functions> {
    #[cfg(feature = "sim")]
    use_simulator(npud_sim::join);
    let join = SIMULATOR.get().ok_or_else(|| {
        failure("the daemon's chips are simulated; build npud-client with its feature `sim`")
    })?;
    join(daemons_dir).map_err(failure)
}

/// The physical id of each of this process's devices, if it has a CANN of its own.
pub async fn physical_ids(client: &Client) -> Option<Vec<u32>> {
    if simulator_dir(client).is_some() || client.identity().uid.is_none() {
        return None;
    }
    let client = client.clone();
    let ids = run(move |runtime| {
        let acl = runtime.acl(&client)?;
        acl.devices()?.into_iter().map(|visible_id| Ok(acl.physical_id(visible_id)?)).collect()
    });
    ids.await.ok()
}
