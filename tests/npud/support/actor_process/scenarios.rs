//! SHMEM's scenarios, which each PE runs in a separate process. The expected values are those
//! of Ascend SHMEM's unit tests and of OpenSHMEM's examples.

use std::fmt::Debug;

use npud_client::{
    Bits, Client, Comparison, Element, ErrorKind, Mapping, Quorum, Result, Signal, Source,
    Symmetric, Team, Transfer,
};

use crate::support::{MIB, assert_same, pattern, refusal};

pub async fn play(scenario: &str, client: &Client, team: &Team) -> Result<()> {
    let pe = Pe { team, client, me: team.pe(), count: team.pe_count() };
    match scenario {
        "signal-rings" => pe.signal_rings().await,
        "typed-puts" => pe.typed_puts().await,
        "puts-on-a-stream" => pe.puts_on_a_stream().await,
        "heap" => pe.heap().await,
        "put-signal-ring" => pe.put_signal_ring().await,
        "quiet" => pe.quiet().await,
        "fence" => pe.fence().await,
        "barrier" => pe.barrier().await,
        "wait-any" => pe.wait_any().await,
        "polled-mapping" => pe.polled_mapping().await,
        "allocate-word" => team.allocate::<i32>(1).await.map(drop),
        _ => panic!("unknown scenario {scenario}"),
    }
}

struct Pe<'a> {
    team: &'a Team,
    client: &'a Client,
    me: u32,
    count: u32,
}

impl Pe<'_> {
    fn next(&self) -> u32 {
        (self.me + 1) % self.count
    }

    /// Allocates a word, and returns once every PE has written its initial value.
    async fn word(&self, value: i32) -> Result<Symmetric<i32>> {
        let word = self.team.allocate(1).await?;
        self.team.put(self.me, word, &[value]).await?;
        self.team.barrier().await?;
        Ok(word)
    }

    async fn signal_rings(&self) -> Result<()> {
        use Comparison::*;
        let (team, me, next) = (self.team, self.me.cast_signed(), self.next());
        let word = self.word(0).await?;
        team.signal_nbi(Signal::set(team.at(next, word), next.cast_signed() + 1)).await?;
        assert_eq!(team.wait_until(word, Eq, me + 1).await?, me + 1);
        let word = self.word(me).await?;
        team.signal_nbi(Signal::add(team.at(next, word), 10)).await?;
        assert_eq!(team.wait_until(word, Eq, me + 10).await?, me + 10);

        // Each PE waits before it sends, so PE 0's initial value starts the round.
        let rings = [
            (Ne, 0, [100, 0], 10, 1),
            (Gt, 10, [20, 0], 11, 1),
            (Ge, 10, [10, 0], 10, 1),
            (Lt, 500, [400, 600], 499, -1),
            (Le, 500, [500, 600], 500, -1),
        ];
        for (comparison, bound, starts, base, step) in rings {
            let word = self.word(starts[usize::from(me != 0)]).await?;
            team.wait_until_nbi(word, comparison, bound).await?;
            team.signal_nbi(Signal::set(team.at(next, word), base + step * me)).await?;
            team.barrier().await?;
            let previous = (me - 1).rem_euclid(self.count.cast_signed());
            assert_eq!(team.fetch(self.me, word).await?, base + step * previous, "{comparison:?}");
            assert!(team.test(word, comparison, bound).await?);
        }
        Ok(())
    }

    async fn typed_puts(&self) -> Result<()> {
        macro_rules! numbers {
            ($($type:ty),*) => { $(self.typed_put::<$type>(|value| value.to_string().parse().unwrap()).await?;)* };
        }
        numbers!(f32, f64, i8, i16, i32, i64, u8, u16, u32, u64);
        macro_rules! sizes {
            ($($bytes:literal),*) => { $(self.typed_put::<Bits<$bytes>>(|value| [value.cast_unsigned(); $bytes]).await?;)* };
        }
        sizes!(1, 2, 4, 8, 16);
        Ok(())
    }

    async fn typed_put<T: Element + PartialEq + Debug>(
        &self,
        convert: impl Fn(i8) -> T,
    ) -> Result<()> {
        let (team, values) = (self.team, (1..=16).map(convert).collect::<Vec<T>>());
        // The source is an ordinary allocation.
        let source = self
            .client
            .physical_device(team.heap().device())
            .allocate(size_of_val(&values[..]) as u64)
            .await?;
        source.write(0, bytemuck::cast_slice(&values).to_vec()).await?;
        for blocking in [true, false] {
            let (data, word) = (team.allocate::<T>(17).await?, team.allocate::<i32>(1).await?);
            let (src, signal) =
                (Source::Device(source.at(0), 16), Signal::set(team.at(self.me, word), 6));
            if blocking {
                team.put_signal(self.me, data, src, signal).await?;
                assert_eq!(team.fetch(self.me, word).await?, 6);
            } else {
                team.put_signal_nbi(self.me, data, src, signal).await?;
            }
            team.wait_until(word, Comparison::Eq, 6).await?;
            assert_eq!(team.get(self.me, data).await?, [&values[..], &[T::zeroed()]].concat());
        }
        Ok(())
    }

    async fn puts_on_a_stream(&self) -> Result<()> {
        let stream = self.client.physical_device(self.team.heap().device()).create_stream().await?;
        let (team, me) = (self.team.on_stream(&stream), u64::from(self.me));
        let bytes = team.allocate::<u8>(16 * u64::from(self.count)).await?;
        for pe in 0..self.count {
            team.put_nbi(pe, bytes.slice(16 * me..), &[u8::try_from(me + 10).unwrap(); 16]).await?;
        }
        team.barrier_nbi().await?;
        let expected: Vec<u8> =
            (0..bytes.len()).map(|index| u8::try_from(index / 16 + 10).unwrap()).collect();
        assert_eq!(team.get(self.me, bytes).await?, expected);
        Ok(())
    }

    /// This scenario expects an empty heap of 4 MiB.
    async fn heap(&self) -> Result<()> {
        let team = self.team;
        refusal(team.allocate::<u8>(0).await, ErrorKind::InvalidArgument, "INVALID_FIELD");
        refusal(
            team.allocate_aligned::<u8>(8, 17).await,
            ErrorKind::InvalidArgument,
            "INVALID_FIELD",
        );
        refusal(
            team.allocate::<u64>(u64::MAX / 2).await,
            ErrorKind::ResourceExhausted,
            "HEAP_FULL",
        );
        let unequal = team.allocate::<u8>(if self.me == self.count - 1 { 65 } else { 64 }).await;
        refusal(unequal, ErrorKind::FailedPrecondition, "COLLECTIVE_MISMATCH");
        let mut blocks = Vec::new();
        for index in 0..4 {
            blocks.push(team.allocate::<u8>(MIB).await?);
            assert_eq!(blocks.last().unwrap().offset(), index * MIB);
        }
        team.put(self.next(), blocks[2], &[7; 8]).await?;
        team.free(blocks[1]).await?;
        team.free(blocks[3]).await?;
        refusal(team.free(blocks[1]).await, ErrorKind::NotFound, "UNKNOWN_BLOCK");
        refusal(team.free(blocks[2].slice(64..)).await, ErrorKind::NotFound, "UNKNOWN_BLOCK");
        refusal(team.allocate::<u8>(2 * MIB).await, ErrorKind::ResourceExhausted, "HEAP_FULL");
        team.free(blocks[2]).await?;
        let large = team.allocate::<u8>(3 * MIB).await?;
        assert!(team.get(self.me, large).await?.iter().all(|&byte| byte == 0));
        team.free(large).await?;
        team.free(blocks[0]).await
    }

    async fn put_signal_ring(&self) -> Result<()> {
        let team = self.team;
        let (data, word) = (team.allocate::<u64>(2048).await?, team.allocate::<i32>(1).await?);
        let message: Vec<u64> = (1..=2048).map(|index| index * 0x0101_0101_0101).collect();
        let signal = Signal::set(team.at(self.next(), word), 1);
        if self.me == 0 {
            team.put_signal(self.next(), data, &message, signal).await?;
        }
        team.wait_until(word, Comparison::Eq, 1).await?;
        if self.me != 0 {
            team.put_signal(self.next(), data, data, signal).await?;
        }
        assert_eq!(team.get(self.me, data).await?, message);
        Ok(())
    }

    /// With two PEs, PE 0 also acts as PE 2.
    async fn quiet(&self) -> Result<()> {
        let team = self.team;
        let (array, scalar, fetched) = (
            team.allocate::<i64>(3).await?,
            team.allocate::<i32>(1).await?,
            team.allocate::<i64>(3).await?,
        );
        if self.me == 0 {
            team.put_nbi(1, array, &[1, 2, 3]).await?;
            team.put_nbi(2 % self.count, scalar, &[90]).await?;
            team.quiet().await?;
            assert_eq!(team.fetch(2 % self.count, scalar).await?, 90);
            team.get_into(fetched, 1, array).await?;
            assert_eq!(team.get(0, fetched).await?, [1, 2, 3]);
        }
        Ok(())
    }

    async fn fence(&self) -> Result<()> {
        let (team, targets, values) =
            (self.team, 1..self.count.min(3), (1..=10).collect::<Vec<i64>>());
        let (array, flag) = (team.allocate::<i64>(10).await?, team.allocate::<i32>(1).await?);
        if self.me == 0 {
            for pe in targets.clone() {
                team.put_nbi(pe, array, &values).await?;
            }
            team.fence().await?;
            for pe in targets {
                team.put_nbi(pe, flag, &[99]).await?;
            }
        } else if targets.contains(&self.me) {
            team.wait_until(flag, Comparison::Eq, 99).await?;
            assert_eq!(team.get(self.me, array).await?, values);
        }
        Ok(())
    }

    async fn barrier(&self) -> Result<()> {
        let x = self.word(1010).await?;
        self.team.put_nbi(self.next(), x, &[4]).await?;
        self.team.barrier().await?;
        assert_eq!(self.team.fetch(self.me, x).await?, 4);
        Ok(())
    }

    async fn wait_any(&self) -> Result<()> {
        let (team, me, count) = (self.team, u64::from(self.me), u64::from(self.count));
        let (data, flags) =
            (team.allocate::<u64>(100 * count).await?, team.allocate::<i32>(count).await?);
        let mine: Vec<u64> = (100 * me..100 * me + 100).collect();
        for pe in 0..self.count {
            team.put_nbi(pe, data.slice(100 * me..), &mine).await?;
            team.signal_nbi(Signal::set(team.at(pe, flags.element(me)), 1)).await?;
        }
        let (mut awaited, mut sum): (Vec<u64>, u64) = ((0..count).collect(), 0);
        while !awaited.is_empty() {
            let conditions: Vec<_> = awaited
                .iter()
                .map(|&pe| team.until(flags.element(pe), Comparison::Ne, 0))
                .collect();
            let sender = awaited
                .remove(self.client.wait_many(Quorum::Any, &conditions).await?[0].index as usize);
            sum += team
                .get(self.me, data.slice(100 * sender..100 * sender + 100))
                .await?
                .iter()
                .sum::<u64>();
        }
        assert_eq!(sum, (100 * count - 1) * (100 * count) / 2);
        Ok(())
    }

    /// PE 0 sends to each of the others, which watch their own mappings and never ask the daemon.
    async fn polled_mapping(&self) -> Result<()> {
        const SIZE: u64 = 20 * MIB;
        const PIECES: u64 = 32_768;
        let team = self.team;
        let (data, word) = (team.allocate::<u8>(SIZE).await?, team.allocate::<i32>(1).await?);
        let mapping = team.heap().attach().await?;
        for (round, size) in (1..).zip([SIZE, PIECES * 64, PIECES * 16, 5 * MIB]) {
            let expected = pattern(u64::try_from(round).unwrap(), size);
            if self.me == 0 {
                mapping.write(data.offset(), expected.clone()).await?;
            }
            team.barrier().await?;
            for pe in (1..self.count).filter(|_| self.me == 0) {
                let signal = Signal::add(team.at(pe, word), 1);
                let place = |pe, offset| team.at(pe, data.slice(offset..));
                match round {
                    1 => {
                        team.put_nbi(pe, data, data.slice(..SIZE - 1)).await?;
                        team.put_signal_nbi(
                            pe,
                            data.slice(SIZE - 1..),
                            data.slice(SIZE - 1..),
                            signal,
                        )
                        .await?;
                    }
                    2 => {
                        let pieces: Vec<_> = (0..size)
                            .step_by(64)
                            .map(|at| Transfer::new(place(pe, at), place(0, at), 64))
                            .collect();
                        team.stream().put_signal(&pieces, signal).await?;
                    }
                    3 => {
                        let pieces = (0..).step_by(16).zip(expected.chunks(16));
                        let pieces: Vec<_> = pieces
                            .map(|(at, piece)| Transfer::from_host(place(pe, at), piece.to_vec()))
                            .collect();
                        team.stream().put_signal(&pieces, signal).await?;
                    }
                    _ => team.put_signal_nbi(pe, data, &expected, signal).await?,
                }
            }
            if self.me != 0 {
                assert_data_precedes_signal(&mapping, word, round, data, &expected).await?;
            }
            team.barrier().await?;
        }
        mapping.detach().await
    }
}

async fn assert_data_precedes_signal(
    mapping: &Mapping,
    word: Symmetric<i32>,
    round: i32,
    data: Symmetric<u8>,
    expected: &[u8],
) -> Result<()> {
    while mapping.read(word.offset(), 4).await? != round.to_le_bytes() {}
    // Read the last bytes first, because they are the most likely to arrive late.
    let tail = expected.len() - 4096;
    assert_same(&mapping.read(data.offset() + tail as u64, 4096).await?, &expected[tail..], round);
    assert_same(&mapping.read(data.offset(), expected.len() as u64).await?, expected, round);
    Ok(())
}
