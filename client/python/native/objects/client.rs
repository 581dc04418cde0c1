//! A connection: its chips, its named objects, and the commands that need no stream.

use std::path::PathBuf;
use std::sync::Arc;

use npud_client::{AttachOptions, DraftOptions, FindOptions};
use npud_client::{DeviceInfo, ErrorKind, Eviction, MemoryKind, StreamOptions, TeamShape, Tls};
use pyo3::prelude::*;

use crate::convert::command::{self, Condition, Place, Signal, Transfer};
use crate::convert::names::{self, Grant, Name, Seconds, duration, variant};
use crate::convert::output::{Output, record};
use crate::convert::span::{self, Array};
use crate::error::{Failure, Result};
use crate::objects::buffer::Buffer;
use crate::objects::launch::{Launch, Module, Tagged, in_seconds};
use crate::objects::local::{Memory, Publication};
use crate::objects::recording::{Recording, recorder};
use crate::objects::set::{
    Draft, ResidentSet, describe_attached, describe_set, describe_verification,
};
use crate::objects::stream::{Event, Stream};
use crate::objects::team::Team;
use crate::runtime::call::Call;
use crate::runtime::session::{Session, Slot};

#[pyclass(frozen, module = "npud._native")]
pub struct Client(pub Slot<npud_client::Client>);

impl Client {
    fn new(client: npud_client::Client) -> Self {
        Self(Session::default().slot("client", client))
    }

    fn connect(
        client: impl Future<Output = npud_client::Result<npud_client::Client>> + Send + 'static,
    ) -> Call {
        Call::new(async { Ok(Self::new(client.await?)) })
    }
}

/// With no address, this uses `NPUD_SOCKET`, or else the default socket.
#[pyfunction]
pub fn connect_unix(address: Option<PathBuf>) -> Call {
    match address {
        Some(socket) => Client::connect(npud_client::Client::connect_unix(socket)),
        None => Client::connect(npud_client::Client::connect()),
    }
}

#[pyfunction]
pub fn connect_plain_tcp(address: &str) -> Result<Call> {
    let invalid = |_| Failure::invalid(format_args!("{address:?} is not IP:PORT"));
    Ok(Client::connect(npud_client::Client::connect_plain_tcp(address.parse().map_err(invalid)?)))
}

#[pyfunction]
pub fn connect_tls(
    address: String,
    ca: PathBuf,
    cert: PathBuf,
    key: PathBuf,
    server_name: Option<String>,
) -> Call {
    Client::connect(async move {
        let tls = server_name.iter().fold(Tls::from_files(ca, cert, key)?, Tls::with_server_name);
        npud_client::Client::connect_tls(address, &tls).await
    })
}

fn describe_device(info: DeviceInfo) -> Output {
    let state = info.state().as_str_name().trim_start_matches("DEVICE_STATE_").to_lowercase();
    let keeper = info.keeper.map(|keeper| {
        let error = keeper.error.map(|error| Failure::Client(error.into()));
        record!(keeper: bare_tgid, version, held_bytes, error = error)
    });
    record!(info: id, soc_name, simulated, allocated_bytes, open, state = state, drained, ai_cores,
        vector_cores, sdid, server_id, super_pod_id, peers, keeper = keeper)
}

#[pymethods]
impl Client {
    /// Also false in a forked child.
    fn is_open(&self) -> bool {
        self.0.get().is_ok()
    }

    fn close(&self) -> Call {
        let closing = self.0.close(async |client| match client.release_remote().await {
            // The lease expired during a network failure.
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        });
        self.0.session().iter().for_each(Session::close);
        closing
    }

    fn reconnect(&self, wait: Seconds) -> Result<Call> {
        self.0.call(async move |client| Ok(Self::new(client.reconnect(wait.0).await?)))
    }

    fn identity(&self) -> Result<Output> {
        let identity = self.0.get()?.identity().clone();
        Ok(
            record!(identity: lease, user, uid, gids, bare_tgid, may_launch, admin, daemon_bare_tgid),
        )
    }

    fn devices(&self) -> Result<Call> {
        self.0.call(async |client| {
            Ok(client.devices().await?.into_iter().map(describe_device).collect::<Vec<_>>())
        })
    }

    fn physical_id(&self, index: u32) -> Result<Call> {
        self.0.call(async move |client| Ok(client.device(index).await?.id()))
    }

    fn device_info(&self, device: u32) -> Result<Call> {
        self.0.call(async move |client| {
            Ok(describe_device(client.physical_device(device).info().await?))
        })
    }

    fn memory(&self, device: u32, kind: &str) -> Result<Call> {
        let kind = variant("MEMORY_KIND", kind, MemoryKind::from_str_name)?;
        self.0.call(async move |client| {
            let memory = client.physical_device(device).memory(kind).await?;
            Ok((memory.free_bytes, memory.total_bytes))
        })
    }

    fn allocate(&self, device: u32, size: u64, shareable: bool) -> Result<Call> {
        self.0.make(async move |client, session| {
            let device = client.physical_device(device);
            let buffer = match shareable {
                true => device.allocate_shareable(size).await,
                false => device.allocate(size).await,
            };
            Ok(Buffer::new(&session, buffer?))
        })
    }

    fn buffer(&self, handle: u64) -> Result<Call> {
        self.0.make(async move |client, session| {
            Ok(Buffer::new(&session, client.buffer(handle).await?))
        })
    }

    fn lookup(&self, name: Name, wait: Option<Seconds>) -> Result<Call> {
        self.0.make(async move |client, session| {
            Ok(Buffer::new(&session, client.lookup(name.0, duration(wait)).await?))
        })
    }

    fn import_buffer(&self, device: u32, ipc_name: Vec<u8>, size: u64) -> Result<Call> {
        self.0.make(async move |client, session| {
            Ok(Buffer::new(&session, client.physical_device(device).import(ipc_name, size).await?))
        })
    }

    fn allocate_local(&self, device: u32, size: u64) -> Result<Call> {
        self.0.make(async move |client, session| {
            let memory = client.physical_device(device).allocate_local(size).await?;
            Ok(Memory::own(&session, memory, None))
        })
    }

    fn borrow_local(
        &self,
        device: u32,
        address: u64,
        size: u64,
        owner: Py<PyAny>,
        is_tensor: bool,
    ) -> Result<Call> {
        self.0.make(async move |client, session| {
            let memory =
                span::borrow(&client.physical_device(device), address, size, is_tensor).await?;
            Ok(Memory::own(&session, memory, Some(owner)))
        })
    }

    fn publish(
        &self,
        memory: &Memory,
        name: Option<Name>,
        grants: Vec<Grant>,
        expose_pages: bool,
    ) -> Result<Call> {
        let (region, name) = (memory.region()?, name.map(|name| name.0));
        self.0.make(|client, session| {
            Publication::of(client, session, region, name, names::grants(grants), expose_pages)
        })
    }

    fn create_stream(
        &self,
        device: u32,
        priority: u32,
        fast_launch: bool,
        fast_sync: bool,
    ) -> Result<Call> {
        let options = StreamOptions { priority, fast_launch, fast_sync };
        self.0.make(async move |client, session| {
            let stream = client.physical_device(device).create_stream_with(options).await?;
            Ok(Stream(session.slot("stream", stream)))
        })
    }

    fn create_event(&self, device: u32) -> Result<Call> {
        self.0.make(async move |client, session| {
            Ok(Event(session.slot("event", client.physical_device(device).create_event().await?)))
        })
    }

    fn load_module(&self, device: u32, object: Array, sidecar: Option<String>) -> Result<Call> {
        self.0.make(async move |client, session| {
            let device = client.physical_device(device);
            let module = device.load_module(object.lend(), sidecar.as_deref()).await?;
            Ok(Module(session.slot("module", module)))
        })
    }

    fn join_team(
        &self,
        device: u32,
        name: Name,
        pe: u32,
        pe_count: u32,
        heap_bytes: u64,
        timeout: Seconds,
    ) -> Result<Call> {
        let shape = TeamShape { pe_count, heap_bytes };
        self.0.make(async move |client, session| {
            let device = client.physical_device(device);
            Ok(Team::new(&session, device.join_team(name.0, pe, shape, timeout.0).await?))
        })
    }

    fn begin_set(
        &self,
        name: Name,
        wait: Option<Seconds>,
        fingerprint: String,
        replace: bool,
    ) -> Result<Call> {
        let wait = duration(wait);
        self.0.make(async move |client, session| {
            let draft = match replace || !fingerprint.is_empty() {
                true => {
                    client.begin_set(name.0, DraftOptions { fingerprint, replace, wait }).await?
                }
                // An older daemon has only this call.
                false => Some(client.create_set(name.0, wait).await?),
            };
            Ok(draft.map(|draft| Draft::new(&session, draft)))
        })
    }

    fn find_set(
        &self,
        name: Name,
        wait: Option<Seconds>,
        fingerprint: Option<String>,
        leave_parked: bool,
    ) -> Result<Call> {
        let options = FindOptions { wait: duration(wait), fingerprint, leave_parked };
        self.0.make(async move |client, session| {
            let set = client.find_set(name.0, options).await?;
            Ok(ResidentSet(session.slot("set", Arc::new(set))))
        })
    }

    fn attach_set(
        &self,
        name: Name,
        wait: Option<Seconds>,
        fingerprint: Option<String>,
        accept_changed: bool,
    ) -> Result<Call> {
        let options = AttachOptions { wait: duration(wait), fingerprint, accept_changed };
        self.0.make(async move |client, session| {
            let (set, attached) = client.attach_set(name.0, options).await?;
            let set = ResidentSet(session.slot("set", Arc::new(set)));
            Ok((set, describe_attached(&session, attached)))
        })
    }

    fn verify_set(&self, name: Name, accept: bool) -> Result<Call> {
        self.0.call(async move |client| {
            Ok(describe_verification(match accept {
                true => client.accept_set_changes(name.0).await,
                false => client.verify_set(name.0).await,
            }?))
        })
    }

    fn park_set(&self, name: Name) -> Result<Call> {
        self.0.call(async move |client| Ok(describe_set(client.park_set(name.0).await?)))
    }

    fn restore_set(&self, name: Name, devices: Vec<u32>) -> Result<Call> {
        self.0
            .call(async move |client| Ok(describe_set(client.restore_set(name.0, &devices).await?)))
    }

    fn sets(&self, namespace: Option<String>) -> Result<Call> {
        self.0.call(async move |client| {
            let sets = client.sets(namespace.as_deref()).await?;
            Ok(sets.into_iter().map(describe_set).collect::<Vec<_>>())
        })
    }

    fn evict_set(&self, name: Name, force: bool, timeout: Option<Seconds>) -> Result<Call> {
        let eviction = if force { Eviction::Force } else { Eviction::Wait(duration(timeout)) };
        self.0.call(async move |client| Ok(client.evict_set(name.0, eviction).await?))
    }

    fn copy(&self, transfers: Vec<Transfer>, signal: Option<Signal>) -> Result<Call> {
        self.0.call(async move |client| {
            let transfers = command::transfers(&transfers);
            Ok(match &signal {
                Some(signal) => client.put_signal(&transfers, signal.get()).await,
                None => client.copy(&transfers).await,
            }?)
        })
    }

    fn launch(&self, launch: Launch) -> Result<Call> {
        self.0.call(async move |client| Ok(client.launch(launch.0).await?))
    }

    fn record(&self, device: u32, steps: Vec<(String, Bound<'_, PyAny>)>) -> PyResult<Call> {
        let steps = recorder(steps)?;
        Ok(self.0.make(async move |client, session| {
            let recording = client.physical_device(device).record(steps).await?;
            Ok(Recording(session.slot("recording", recording)))
        })?)
    }

    fn replay(&self, recording: &Recording, values: Vec<Tagged>) -> Result<Call> {
        let (recording, values) = recording.with_values(values)?;
        self.0.call(async move |client| Ok(client.replay(&recording, values).await?))
    }

    fn time(&self, launch: Launch) -> Result<Call> {
        self.0.call(async move |client| Ok(in_seconds(client.time(launch.0).await?)))
    }

    fn signal(&self, signal: Signal) -> Result<Call> {
        self.0.call(async move |client| Ok(client.signal(signal.get()).await?))
    }

    fn wait(&self, condition: Condition, timeout: Option<Seconds>) -> Result<Call> {
        self.0.call(async move |client| Ok(client.wait(condition.get(timeout)).await?))
    }

    fn wait_many(
        &self,
        conditions: Vec<Condition>,
        all: bool,
        timeout: Option<Seconds>,
    ) -> Result<Call> {
        self.0.call(async move |client| {
            let waits = command::waits(&conditions, timeout);
            Ok(command::by_index(client.wait_many(command::quorum(all), &waits).await?))
        })
    }

    fn test(&self, conditions: Vec<Condition>) -> Result<Call> {
        self.0.call(async move |client| {
            Ok(command::by_index(client.test(&command::waits(&conditions, None)).await?))
        })
    }

    fn fetch(&self, word: Place) -> Result<Call> {
        self.0.call(async move |client| Ok(client.fetch(word.address()).await?))
    }
}
