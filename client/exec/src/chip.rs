//! One of the program's devices, and what the process keeps for it while it is open.

use std::collections::BTreeSet;

use npud_client::{
    AskCannRequest, AskCannResponse, Buffer, CannQuestion, Client, Device, DeviceInfo,
};
use npud_shim::{Result, ensure, failure};
use parking_lot::Mutex;

use crate::codes::OrCode;
use crate::context::Users;
use crate::event::SpareEvents;
use crate::kernel::module::LoadedModules;
use crate::memory::device::allocate_on;
use crate::session::{Session, call};

/// The size of the memory in which a kernel notes an overflow.
const OVERFLOW_BYTES: usize = 512;

pub struct Chip {
    /// The id by which the program names it.
    pub id: i32,
    pub device: Device,
    pub info: DeviceInfo,
    /// This lock is held while the chip opens or closes.
    pub users: Mutex<Users>,
    pub modules: Mutex<LoadedModules>,
    pub spare_events: Mutex<SpareEvents>,
    pub stream_ids: Mutex<BTreeSet<i32>>,
    settings: Mutex<Settings>,
    addresses: Mutex<Addresses>,
}

#[derive(Default)]
struct Settings {
    /// The devices whose memory this one may access.
    peers: BTreeSet<i32>,
    /// The limits on cube cores and on vector cores, which only the program's own libraries read.
    core_limits: [Option<u32>; 2],
}

#[derive(Default)]
struct Addresses {
    sync: Option<usize>,
    overflow: Option<(usize, Buffer)>,
}

pub fn question(question: CannQuestion, key: i32) -> AskCannRequest {
    AskCannRequest { question: question.into(), key, ..Default::default() }
}

impl Chip {
    pub fn new(id: i32, client: &Client, info: DeviceInfo) -> Self {
        let (users, modules, spare_events, stream_ids, settings, addresses) = Default::default();
        let device = client.physical_device(info.id);
        Self { id, device, info, users, modules, spare_events, stream_ids, settings, addresses }
    }

    pub fn ask(&self, question: AskCannRequest) -> Result<AskCannResponse> {
        call(async { self.device.ask_cann(question).await.or_code() })
    }

    /// Asks a question whose answer is `N` numbers.
    pub fn numbers<T: TryFrom<i64>, const N: usize>(
        &self,
        question: AskCannRequest,
    ) -> Result<[T; N]> {
        let numbers = self.ask(question)?.numbers.into_iter().filter_map(|it| T::try_from(it).ok());
        let numbers = numbers.collect::<Vec<_>>().try_into();
        numbers.map_err(|_| failure!(RT_INTERNAL_ERROR, "the daemon's answer has the wrong form"))
    }

    pub fn number<T: TryFrom<i64>>(&self, question: AskCannRequest) -> Result<T> {
        self.numbers(question).map(|[number]| number)
    }

    pub fn sync_address(&self) -> Result<usize> {
        let mut addresses = self.addresses.lock();
        let known = addresses.sync.map(Ok);
        let address =
            known.unwrap_or_else(|| self.number(question(CannQuestion::SyncAddress, 0)))?;
        Ok(*addresses.sync.insert(address))
    }

    /// CANN appends an overflow address to an argument handle, but does not tell the daemon its own.
    pub fn overflow_address(&self) -> Result<usize> {
        let mut addresses = self.addresses.lock();
        match &addresses.overflow {
            Some((address, _)) => Ok(*address),
            None => Ok(addresses.overflow.insert(allocate_on(self, OVERFLOW_BYTES)?).0),
        }
    }

    /// The daemon may have closed the chip while this process did not hold it open.
    pub fn note_opened(&self) -> Result {
        self.addresses.lock().sync = None;
        let reaching = Session::known_chips().iter().filter(|other| other.reaches(self));
        reaching.filter(|other| other.id != self.id).try_for_each(|other| other.link_to(self))
    }

    pub fn note_closed(&self) {
        *self.modules.lock() = LoadedModules::default();
        *self.spare_events.lock() = SpareEvents::default();
        *self.addresses.lock() = Addresses::default();
        *self.settings.lock() = Settings::default();
        Session::known_chips()
            .iter()
            .for_each(|other| _ = other.settings.lock().peers.remove(&self.id));
    }

    pub fn reaches(&self, other: &Self) -> bool {
        self.id == other.id || self.settings.lock().peers.contains(&other.id)
    }

    pub fn check_reaches(&self, other: &Self) -> Result {
        let (from, to) = (self.id, other.id);
        ensure!(
            self.reaches(other),
            RT_DRV_INTERNAL_ERROR,
            "peer access from device {from} to device {to} is not enabled"
        );
        Ok(())
    }

    fn link_to(&self, peer: &Self) -> Result {
        call(async { self.device.enable_peer_access(&peer.device).await.or_code() })
    }

    /// The daemon's link serves other programs too, so disabling access does not end it.
    pub fn set_peer_access(&self, peer: &Self, is_enabled: bool) -> Result {
        ensure!(self.id != peer.id, INVALID_PARAM, "a device is not its own peer");
        if is_enabled {
            self.link_to(peer)?;
            self.settings.lock().peers.insert(peer.id);
        } else {
            self.settings.lock().peers.remove(&peer.id);
        }
        Ok(())
    }

    /// Kind 0 is cube cores, and kind 1 is vector cores.
    fn cores(&self, kind: u32) -> Result<u32> {
        ensure!(kind <= 1, RT_PARAM_INVALID, "{kind} is not a kind of core");
        let cores = [self.info.ai_cores, self.info.vector_cores][kind as usize];
        cores
            .ok_or_else(|| failure!(RT_FEATURE_NOT_SUPPORT, "the driver does not count such cores"))
    }

    fn with_core_limits<T>(&self, action: impl FnOnce(&mut [Option<u32>; 2]) -> T) -> Result<T> {
        ensure!(self.users.lock().is_open(), RT_CONTEXT_NULL, "device {} is not set", self.id);
        Ok(action(&mut self.settings.lock().core_limits))
    }

    pub fn core_limit(&self, kind: u32) -> Result<u32> {
        let cores = self.cores(kind)?;
        self.with_core_limits(|limits| limits[kind as usize].unwrap_or(cores))
    }

    pub fn set_core_limit(&self, kind: u32, limit: u32) -> Result {
        let cores = self.cores(kind)?;
        ensure!(limit <= cores, RT_PARAM_INVALID, "the device has {cores} such cores, not {limit}");
        self.with_core_limits(|limits| limits[kind as usize] = Some(limit))
    }

    pub fn reset_core_limits(&self) -> Result {
        self.with_core_limits(|limits| *limits = [None; 2])
    }
}
