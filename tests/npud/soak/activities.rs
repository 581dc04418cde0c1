//! What the soak's clients do. Each activity checks every byte that it reads.

use std::cell::Cell;
use std::time::SystemTime;

use fastrand::Rng;
use futures_util::future::LocalBoxFuture;
use npud_client::{
    Buffer, Client, Comparison, Device, Eviction, Grant, Launch, Name, Publication, Result, Signal,
    TeamShape, Transfer, Wait,
};

use super::client::{Transport, report};
use super::{CHIPS, RESET_CHIP, SEATS};
use crate::support::*;

/// On the board each seat has a word that counts its posts, and two slots that it fills in turn.
const POST_BYTES: u64 = 20_000;
const SEAT_BYTES: u64 = 64 + 2 * POST_BYTES;
pub const BOARD_BYTES: u64 = SEATS as u64 * SEAT_BYTES;

pub struct Activity {
    pub name: &'static str,
    pub work: for<'a> fn(&'a mut Worker) -> LocalBoxFuture<'a, Result<()>>,
    pub weight: usize,
    pub is_local_only: bool,
    pub is_in_last_round: bool,
    /// The errors that another client's death, stop or absence may give.
    pub risks: &'static [&'static str],
}

macro_rules! activity {
    ($name:ident, $weight:literal $(, $field:ident: $value:expr)*) => {
        Activity {
            $($field: $value,)*
            ..Activity {
                name: stringify!($name),
                work: |worker| Box::pin(worker.$name()),
                weight: $weight,
                is_local_only: false,
                is_in_last_round: false,
                risks: &[],
            }
        }
    };
}

pub const ACTIVITIES: [Activity; 13] = [
    activity!(copies, 8, is_in_last_round: true),
    activity!(pipeline, 8, is_in_last_round: true),
    activity!(host_buffer, 4),
    activity!(large_transfer, 1),
    activity!(counting, 4),
    activity!(failing_kernel, 4),
    activity!(post, 10, is_in_last_round: true),
    activity!(read_a_post, 10),
    activity!(map_the_board, 4, is_local_only: true, is_in_last_round: true, risks: &["LOCAL_CANN"]),
    activity!(publish, 3, is_local_only: true, risks: &[
        "NAME_TAKEN", "OWNER_SILENT", "IMPORT_REFUSED", "STILL_IN_USE"
    ]),
    activity!(read_a_publication, 5, is_local_only: true, risks: &[
        "UNKNOWN_NAME", "UNKNOWN_HANDLE", "OWNER_GONE", "OWNER_SILENT", "WITHDRAWN", "LOCAL_CANN"
    ]),
    activity!(resident_set, 3),
    activity!(team, 6, risks: &["TEAM_INCOMPLETE", "WAIT_TIMEOUT", "PE_GONE", "PE_TAKEN"]),
];

pub struct Worker {
    pub random: Rng,
    /// The two that the present activity works on.
    pub chips: [u32; 2],
    pub checked_bytes: Cell<u64>,
    client: Client,
    seat: u32,
    board: Buffer,
    publication: Option<Publication>,
}

fn slot(seat: u32, post: i32) -> u64 {
    u64::from(seat) * SEAT_BYTES + 64 + u64::from(post.cast_unsigned() % 2) * POST_BYTES
}

fn post_contents(seat: u32, post: i32) -> Vec<u8> {
    match post {
        0 => vec![0; POST_BYTES.try_into().unwrap()],
        _ => pattern(u64::from(post.cast_unsigned() * SEATS + seat), POST_BYTES),
    }
}

/// For what outlives its activity, and so must tell its contents by itself.
pub fn contents_for(size: u64) -> Vec<u8> {
    pattern(size, size)
}

impl Worker {
    pub async fn new(client: Client, seat: u32, board: u64, random: Rng) -> Result<Self> {
        let (board, checked_bytes) = (client.buffer(board).await?, Cell::new(0));
        Ok(Self { random, chips: [0; 2], checked_bytes, client, seat, board, publication: None })
    }

    pub fn choose_chips(&mut self) {
        self.chips = [(); 2].map(|()| self.random.u32(..CHIPS));
    }

    fn devices(&self) -> [Device; 2] {
        self.chips.map(|chip| self.client.physical_device(chip))
    }

    /// For what others rely on, since they cannot know whether a reset has met it.
    fn lasting_device(&self) -> Device {
        self.client.physical_device(self.seat % RESET_CHIP)
    }

    fn name_of(seat: u32) -> Name {
        Name::new("soak", seat.to_string())
    }

    fn data(&mut self, most: u64) -> (u64, Vec<u8>) {
        let size = (self.random.u64(..most) >> self.random.u32(..8)) + 8;
        (size, pattern(self.random.u64(..1 << 40), size))
    }

    #[track_caller]
    fn check(&self, seen: &[u8], expected: &[u8]) {
        assert_same(seen, expected, format_args!("seat {} on chips {:?}", self.seat, self.chips));
        self.checked_bytes.set(self.checked_bytes.get() + seen.len() as u64);
    }

    async fn copies(&mut self) -> Result<()> {
        let ([near, far], (size, data)) = (self.devices(), self.data(MIB));
        let offset = self.random.usize(..130);
        let (src, dst) = (near.allocate(size).await?, far.allocate(size + offset as u64).await?);
        src.write(0, data.clone()).await?;
        self.client.copy(&[Transfer::new(dst.at(offset as u64), &src, size)]).await?;
        self.check(&dst.read(0, dst.size()).await?, &[vec![0; offset], data].concat());
        Ok(())
    }

    async fn pipeline(&mut self) -> Result<()> {
        let ([device, _], (size, _)) = (self.devices(), self.data(200_000));
        let object = npud_sim::kernel_object_naming(&["copy_bytes"]);
        let copy = device.load_module(object, None).await?.function("copy_bytes")?;
        let (src, dst) = (device.allocate(size).await?, device.allocate(size).await?);
        let (stream, event) = (device.create_stream().await?, device.create_event().await?);
        report(if stream.uses_ring() { "streams on rings" } else { "streams on Submit" }, 1);
        let (mut data, mut reads) = (pattern(self.random.u64(..1 << 40), size), Vec::new());
        for round in 0..4 {
            data.rotate_left(1);
            stream.write(&src, data.clone()).await?;
            stream.launch(Launch::new(&copy, 1).args([&dst, &src]).arg(size)).await?;
            stream.fill(&dst, 1, round).await?;
            stream.record(&event).await?;
            reads.push((stream.read(&dst, size).await?, [&[round], &data[1..]].concat()));
        }
        // What completed before a failure must be right too.
        let outcome = stream.synchronize().await;
        for (read, expected) in reads {
            match read.await {
                Ok(seen) => self.check(&seen, &expected),
                Err(error) => return outcome.and(Err(error)),
            }
        }
        outcome.and(event.wait(None).await)
    }

    async fn host_buffer(&mut self) -> Result<()> {
        let ([near, far], (size, data)) = (self.devices(), self.data(MIB));
        let (mut host, buffer) = (near.allocate_host(size).await?, far.allocate(size).await?);
        host.copy_from_slice(&data);
        buffer.write_from(0, &host).await?;
        host.fill(0);
        self.check(&buffer.read_into(0, host).await?, &data);
        Ok(())
    }

    /// Large enough for the client's staging, or for a remote one's second connection.
    async fn large_transfer(&mut self) -> Result<()> {
        let least = if Transport::of(self.seat) == Transport::Ring { 16 * MIB } else { 2 * MIB };
        let size = least + self.random.u64(1..MIB);
        let (buffer, data) = (self.devices()[0].allocate(size).await?, contents_for(size));
        buffer.write(0, data.clone()).await?;
        self.check(&buffer.read(0, size).await?, &data);
        Ok(())
    }

    async fn counting(&mut self) -> Result<()> {
        let [near, far] = self.devices();
        let (word, stream) = (near.allocate(4).await?, far.create_stream().await?);
        let add = async {
            for addend in 1..=8 {
                stream.signal(Signal::add(&word, addend)).await?;
            }
            stream.synchronize().await
        };
        let (sum, ()) =
            tokio::try_join!(self.client.wait(Wait::until(&word, Comparison::Ge, 36)), add)?;
        self.check(&sum.to_le_bytes(), &36_i32.to_le_bytes());
        Ok(())
    }

    /// It lasts a while, so that kills and stops meet hung kernels.
    async fn failing_kernel(&mut self) -> Result<()> {
        let [device, _] = self.devices();
        let (name, reason) =
            self.random.choice([("fault", "DEVICE_FAULT"), ("hang", "KERNEL_TIMEOUT")]).unwrap();
        let module = device.load_module(npud_sim::kernel_object_naming(&[name]), None).await?;
        let (word, stream) = (device.allocate(4).await?, device.create_stream().await?);
        let timeout = millis(if name == "hang" { self.random.u64(1..300) } else { 60_000 });
        stream.launch(Launch::new(&module.function(name)?, 1).arg(&word).timeout(timeout)).await?;
        let error = stream.signal(Signal::set(&word, 1)).await.and(stream.synchronize().await);
        let error = error.expect_err("the kernel cannot succeed");
        if error.reason() != reason {
            return Err(error);
        }
        stream.acknowledge();
        self.check(&stream.read(&word, 4).await?.await?, &[0; 4]);
        Ok(())
    }

    async fn post(&mut self) -> Result<()> {
        let word = self.board.at(u64::from(self.seat) * SEAT_BYTES);
        let (post, buffer) =
            (self.client.fetch(word).await? + 1, self.devices()[0].allocate(POST_BYTES).await?);
        buffer.write(0, post_contents(self.seat, post)).await?;
        let put = Transfer::new(self.board.at(slot(self.seat, post)), &buffer, POST_BYTES);
        self.client.put_signal(&[put], Signal::set(word, post)).await
    }

    /// Whoever sees a post's number sees its bytes, whatever has become of its writer.
    async fn read_post_with(
        &self,
        seat: u32,
        read: impl AsyncFn(u64, u64) -> Result<Vec<u8>>,
    ) -> Result<()> {
        let word = self.board.at(u64::from(seat) * SEAT_BYTES);
        let post = self.client.fetch(word).await?;
        let seen = read(slot(seat, post), POST_BYTES).await?;
        // Otherwise the writer may have begun to use the slot again.
        if self.client.fetch(word).await? == post {
            self.check(&seen, &post_contents(seat, post));
        }
        Ok(())
    }

    async fn read_a_post(&mut self) -> Result<()> {
        let seat = self.random.u32(..SEATS);
        self.read_post_with(seat, async |at, size| Ok(self.board.read(at, size).await?.into()))
            .await
    }

    async fn map_the_board(&mut self) -> Result<()> {
        let (seat, mapping) = (self.random.u32(..SEATS), self.board.attach().await?);
        self.read_post_with(seat, async |at, size| mapping.read(at, size).await).await?;
        mapping.detach().await
    }

    async fn publish(&mut self) -> Result<()> {
        if let Some(old) = &mut self.publication {
            old.withdraw(Some(millis(500))).await?;
        }
        let (device, size) = (self.lasting_device(), self.random.u64(1..100_000));
        let memory = device.allocate_local(size).await?;
        memory.write(0, contents_for(memory.size())).await?;
        let (name, grants) = (Self::name_of(self.seat), vec![Grant::attach_by_user(own_uid())]);
        self.publication = None;
        self.publication = Some(device.publish(memory, Some(name), grants).await?);
        Ok(())
    }

    async fn read_a_publication(&mut self) -> Result<()> {
        let owners: Vec<_> = (0..SEATS).filter(|&seat| Transport::of(seat).is_local()).collect();
        let owner =
            self.random.choice(owners.iter().filter(|&&it| it != self.seat).collect::<Vec<_>>());
        let buffer = self.client.lookup(Self::name_of(*owner.unwrap()), None).await?;
        let (size, expected) = (buffer.size(), contents_for(buffer.size()));
        self.check(&buffer.read(0, size).await?, &expected);
        self.check(&buffer.attach().await?.read(0, size).await?, &expected);
        Ok(())
    }

    /// Checks and evicts the seat's set, which may be that of a client that was killed.
    async fn evict(&self) -> Result<()> {
        match self.client.lookup_set(Self::name_of(self.seat), None).await {
            Err(error) if error.reason() == "UNKNOWN_NAME" => Ok(()),
            set => {
                let buffer = &set?.buffers[0];
                self.check(&buffer.read(0, buffer.size()).await?, &contents_for(buffer.size()));
                self.client.evict_set(Self::name_of(self.seat), Eviction::Force).await
            }
        }
    }

    async fn resident_set(&mut self) -> Result<()> {
        self.evict().await?;
        let size = self.random.u64(1..100_000);
        let buffer = self.lasting_device().allocate_shareable(size).await?;
        buffer.write(0, contents_for(size)).await?;
        let mut draft = self.client.create_set(Self::name_of(self.seat), None).await?;
        draft.add_buffer(&buffer).await?;
        draft.commit(Default::default(), Vec::new()).await
    }

    /// With the next seat, if that happens to try at about the same time.
    async fn team(&mut self) -> Result<()> {
        let (pe, shape) = (self.seat % 2, TeamShape { pe_count: 2, heap_bytes: MIB });
        let period = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() / 4;
        let name = format!("team{}-{period}", self.seat / 2);
        let team = self.lasting_device().join_team(&*name, pe, shape, millis(2000)).await?;
        let team = team.with_timeout(millis(5000));
        let (data, word) = (team.allocate::<u8>(POST_BYTES).await?, team.allocate::<i32>(1).await?);
        let sent = |pe| pattern(period + u64::from(pe), POST_BYTES);
        team.put_signal(1 - pe, data, &sent(pe), Signal::add(team.at(1 - pe, word), 1)).await?;
        team.wait_until(word, Comparison::Eq, 1).await?;
        self.check(&team.get(pe, data).await?, &sent(1 - pe));
        team.finalize().await
    }

    pub async fn leave(self) -> Result<()> {
        self.evict().await?;
        self.client.release_remote().await
    }
}
