//! What the unit tests share: a simulated chip, and callers.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use npud_acl::{Acl, CallBuilder, Device, LaunchPath};

use crate::device::{Function, Host, Launch, OpenChip, WorkOwner};
use crate::quota::{Account, Charge, Payer, Resource};

pub const NEVER: Duration = Duration::from_secs(1 << 30);

/// Each test gets threads of its own, for the one simulated chip of the process.
pub fn host() -> Arc<Host> {
    // The device stays open, because the threads of other tests may still be in its contexts.
    static ACL: LazyLock<(Arc<Acl>, Arc<Device>)> = LazyLock::new(|| {
        npud_sim::install(npud_sim::Config { devices: Some(1), ..Default::default() }).unwrap();
        let acl = Acl::init(npud_sim::functions()).unwrap();
        (acl.clone(), Device::open(&acl, acl.devices().unwrap()[0]).unwrap())
    });
    Arc::new(Host::start(ACL.0.clone(), None).unwrap())
}

pub async fn open(host: &Host) -> Arc<OpenChip> {
    host.chips[0].open(&WorkOwner::new()).await.unwrap()
}

pub struct NoQuota;

impl Payer for NoQuota {
    fn charge(&self, resource: Resource, amount: u64) -> crate::error::Result<Charge> {
        Ok(Arc::new(Account::default()).charge(resource, amount, u64::MAX).unwrap())
    }
}

/// Loads one of the simulator's kernels, and prepares a launch with one null argument.
pub async fn launch(host: &Host, name: &str, timeout: Duration) -> Launch {
    let (object, path) = (npud_sim::kernel_object_naming(&[name]).into(), LaunchPath::HostArgs);
    let charge = NoQuota.charge(Resource::DeviceMemory, 0).unwrap().into();
    let owner = WorkOwner::new();
    let loaded =
        Function::load(&host.chips[0], &owner, (object, String::new()), path, timeout, charge);
    Launch {
        era: None,
        function: loaded.await.unwrap().remove(0),
        call: CallBuilder::new(path, 1, 0).finish(false).unwrap(),
        buffers: Vec::new(),
        kept_pointers: Vec::new(),
        workspace_payer: None,
        timeout,
        has_exact_timeout: false,
        repeat: 1,
        timed: false,
    }
}

/// Waits for another thread or for the simulated device. The paused clock does not move meanwhile.
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(outcome) = attempt() {
            return outcome;
        }
        assert!(start.elapsed() < Duration::from_secs(30), "it never happened");
        std::thread::sleep(Duration::from_micros(200));
    }
}
