//! A broker on two simulated chips. One client holds an object of each kind, and another user holds
//! a buffer. Only this module calls the broker.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use npud::for_fuzzing as daemon;
use npud::for_fuzzing::{
    Allowed, Broker, Call, Chips, Command, Credentials, Error, Host, OpenChip, Policy, Right, Rule,
    Selector, Settings,
};
use npud_acl::{Acl, LaunchPath};
use npud_proto::v1::{self as pb, address::Base, command::Kind};

use crate::{RUNTIME, SCRATCH};

pub const HOST_BUFFER_BYTES: u64 = 300;
const HEAP_BYTES: u64 = 512;
const OTHER_USERS_BYTES: u64 = 1000;
/// This is not zero, because a stray copy from new memory would write zeros.
const OTHER_USERS_FILL: u8 = 0xA5;

/// Each buffer has a different size, so the size identifies the buffer that a command holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KnownBuffer {
    pub size: u64,
    pub chip: u32,
}

pub struct World {
    pub acl: Arc<Acl>,
    broker: Arc<Broker>,
    client: Call,
    other_user: Call,
    pub buffers: Vec<(u64, KnownBuffer)>,
    /// A freed buffer, the other user's, and handles of other kinds.
    pub wrong_handles: Vec<u64>,
    other_users_buffer: u64,
    pub host_buffer: u64,
    pub team: u64,
    /// Each function's handle, with its chip.
    pub functions: Vec<(u64, u32)>,
    pub events: Vec<u64>,
    pub streams: Vec<u64>,
    pub chips: Vec<Arc<OpenChip>>,
}

pub static WORLD: LazyLock<World> = LazyLock::new(|| RUNTIME.block_on(World::new()));

fn start_simulator() -> Arc<Acl> {
    let dir = Some(SCRATCH.path().join("sim"));
    let (devices, memory) = (Some(2), Some(256 << 20));
    npud_sim::install(npud_sim::Config { dir, devices, memory, ..Default::default() }).unwrap();
    Acl::init(npud_sim::functions()).unwrap()
}

fn start_broker(host: Host) -> Arc<Broker> {
    let never = Duration::from_secs(1 << 30);
    let settings = Settings {
        launch_timeout: never,
        launch_path: LaunchPath::best(&npud_sim::functions()),
        profile_dir: None,
        shared_memory: true,
        lease_idle_time: never,
        lease_grace_time: never,
        chip_idle_time: never,
        chip_stuck_time: never,
        parking_limit: None,
        auto_park: false,
        cann_dir: None,
        simulator_dir: Default::default(),
    };
    let rule = Rule {
        selector: Selector { others: true, ..Selector::default() },
        gives: Allowed { rights: vec![Right::Launch], chips: Chips::ALL },
    };
    Broker::start(host, settings, Policy { rights: vec![rule], ..Policy::default() })
}

fn allocation(device: u32, size_bytes: u64) -> pb::AllocateRequest {
    pb::AllocateRequest { device: Some(device), size_bytes, shareable: false }
}

impl World {
    async fn new() -> Self {
        let acl = start_simulator();
        let (host, mut chips) = (Host::start(acl.clone(), None).unwrap(), Vec::new());
        for chip in &host.chips {
            chips.push(chip.open(&chip.side.daemon).await.unwrap());
        }
        let broker = start_broker(host);
        let [client, other_user] = [60_001, 60_002].map(|uid| {
            let (peer, _) =
                broker.accounts.accept(Credentials::local(uid, vec![], std::process::id(), None));
            broker.leases.call(peer, None, Default::default()).unwrap()
        });
        let team = broker.commands.join_team(
            &client,
            pb::JoinTeamRequest {
                name: Some("team".into()),
                pe: Some(0),
                pe_count: 1,
                heap_bytes: HEAP_BYTES,
                device: Some(0),
                timeout: None,
            },
        );
        let team = team.await.unwrap();
        let mut world = Self {
            other_users_buffer: broker
                .memory
                .allocate(&other_user, allocation(0, OTHER_USERS_BYTES))
                .await
                .unwrap(),
            host_buffer: broker
                .memory
                .allocate_host(&client, allocation(0, HOST_BUFFER_BYTES))
                .await
                .unwrap()
                .0,
            buffers: vec![(team.heap, KnownBuffer { size: HEAP_BYTES, chip: 0 })],
            wrong_handles: vec![],
            functions: vec![],
            events: vec![],
            streams: vec![team.stream],
            team: team.team,
            acl,
            broker: broker.clone(),
            client,
            other_user,
            chips,
        };
        let (dst, value) =
            (Some(pb::Address::new(world.other_users_buffer, 0)), OTHER_USERS_FILL.into());
        let fill = pb::FillRequest { dst, size_bytes: OTHER_USERS_BYTES, value, stream: 0 };
        daemon::execute(&world.other_user, Kind::Fill(fill)).await.unwrap();
        world.create_objects(&broker, 0, &[3, 256, 70_000]).await;
        world.create_objects(&broker, 1, &[255]).await;
        let freed = broker.memory.allocate(&world.client, allocation(0, 2000)).await.unwrap();
        broker.memory.free(&world.client, freed).unwrap();
        world.wrong_handles = vec![0, freed, world.other_users_buffer, team.stream, u64::MAX];
        world
    }

    async fn create_objects(&mut self, broker: &Broker, chip: u32, sizes: &[u64]) {
        let (client, device) = (&self.client, Some(chip));
        for &size in sizes {
            let handle = broker.memory.allocate(client, allocation(chip, size)).await.unwrap();
            self.buffers.push((handle, KnownBuffer { size, chip }));
        }
        // None of these kernels writes through its arguments. Nothing would confine such a write.
        let binary = npud_sim::kernel_object_naming(&["nop", "fault", "twinless_mix_aic"]).into();
        let request = pb::LoadModuleRequest { device, binary, sidecar_json: String::new() };
        let module = broker.kernels.load(client, request).await.unwrap();
        self.functions.extend(module.functions.iter().map(|it| (it.function, chip)));
        self.events.push(
            broker.commands.create_event(client, pb::CreateEventRequest { device }).await.unwrap(),
        );
        let request = pb::CreateStreamRequest { device, ..Default::default() };
        self.streams.push(broker.commands.create_stream(client, request).await.unwrap());
    }

    /// The buffer and offset that `address` names, if the client may reach `size` bytes there.
    pub fn locate(&self, address: Option<pb::Address>, size: u64) -> Option<(KnownBuffer, u64)> {
        let pb::Address { base, offset_bytes: offset } = address?;
        let &(_, buffer) = match base? {
            Base::Buffer(handle) => self.buffers.iter().find(|(known, _)| *known == handle)?,
            Base::Heap(heap) if heap.team == self.team && heap.pe == 0 => &self.buffers[0],
            Base::Heap(_) => return None,
        };
        (u128::from(offset) + u128::from(size) <= buffer.size.into()).then_some((buffer, offset))
    }

    pub fn resolve(&self, command: Kind, stream_chip: Option<&OpenChip>) -> Result<Command, Error> {
        daemon::resolve(&self.client, command, stream_chip)
    }

    /// Returns the bytes that the command read.
    pub async fn execute(&self, command: Kind) -> Result<bytes::Bytes, Error> {
        Ok(daemon::execute(&self.client, command).await?.into_data())
    }

    pub async fn record(&self, request: pb::CreateRecordingRequest) -> Result<u64, Error> {
        let request = daemon::Split::decode(prost::Message::encode_to_vec(&request).into())?;
        self.broker.commands.create_recording(&self.client, request).await
    }

    pub fn destroy_recording(&self, recording: u64) {
        daemon::destroy_recording(&self.client, recording).unwrap();
    }

    pub async fn cancel_and_acknowledge(&self, stream: u64) {
        daemon::cancel_stream(&self.client, stream).await.unwrap();
        daemon::acknowledge(&self.client, stream).await.unwrap();
    }

    pub async fn check_no_damage(&self) {
        let base = Some(Base::Buffer(self.other_users_buffer));
        let src = Some(pb::Address { base, offset_bytes: 0 });
        let read = Kind::Read(pb::ReadRequest { src, size_bytes: OTHER_USERS_BYTES, stream: 0 });
        let data = daemon::execute(&self.other_user, read).await.unwrap().into_data();
        assert!(
            data.iter().all(|&byte| byte == OTHER_USERS_FILL),
            "the other user's buffer has changed"
        );
        assert_eq!(npud_sim::inspect::violations(&SCRATCH.path().join("sim")).unwrap(), [""; 0]);
    }
}
