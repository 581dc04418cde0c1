//! The CRC-32 of each tensor. Each byte is read once, however many tensors share it.
//!
//! One running CRC covers all of a buffer's tensors. Its values at a tensor's two ends give the CRC
//! of the bytes between them.

use std::sync::Arc;

use crc32fast::Hasher;

use super::manifest::Span;
use crate::bounds::Priority;
use crate::broker::lease::Call;
use crate::device::{Buffer, PIECE_BYTES, ParkedMemory, Scan};
use crate::error::Result;

/// One buffer of a set.
pub enum Source {
    OnChip(Arc<Buffer>),
    Parked(Arc<ParkedMemory>, usize),
}

/// A position at which some tensor starts or ends.
struct Edge {
    position: u64,
    /// Whether the bytes from the previous edge to this one belong to any tensor.
    ends_covered_bytes: bool,
    running_crc: u32,
}

#[derive(Default)]
struct Sweep {
    edges: Vec<Edge>,
    /// The first edge that has no CRC yet.
    next: usize,
    position: u64,
    crc: Hasher,
}

impl Sweep {
    /// Each of `ends` is a position, with 1 if a tensor starts there and -1 if one ends there.
    fn new(mut ends: Vec<(u64, i32)>) -> Self {
        ends.sort_unstable();
        let mut open = 0;
        let edges = ends.chunk_by(|one, other| one.0 == other.0).map(|same| {
            let edge = Edge { position: same[0].0, ends_covered_bytes: open > 0, running_crc: 0 };
            open += same.iter().map(|(_, change)| change).sum::<i32>();
            edge
        });
        Self { edges: edges.collect(), ..Self::default() }
    }

    fn pass_edge(&mut self) {
        let edge = &mut self.edges[self.next];
        edge.running_crc = self.crc.clone().finalize();
        (self.position, self.next) = (edge.position, self.next + 1);
    }

    fn crc_of(&self, span: &Span) -> u32 {
        let running_at = |position| {
            let index = self.edges.partition_point(|edge| edge.position < position);
            self.edges[index].running_crc
        };
        if span.size == 0 {
            return 0;
        }
        // Combining is an exclusive or, so combining with the same prefix again removes it.
        let mut crc = Hasher::new_with_initial(running_at(span.offset));
        crc.combine(&Hasher::new_with_initial_len(running_at(span.offset + span.size), span.size));
        crc.finalize()
    }
}

impl Scan for Sweep {
    fn wanted(&mut self) -> Option<(u64, usize)> {
        if !self.edges.get(self.next)?.ends_covered_bytes {
            self.pass_edge();
        }
        let left = self.edges.last()?.position - self.position;
        Some((self.position, usize::try_from(left).map_or(PIECE_BYTES, |it| it.min(PIECE_BYTES))))
    }

    fn take(&mut self, mut piece: &[u8]) {
        while let Some(edge) = self.edges.get(self.next) {
            let distance = usize::try_from(edge.position - self.position).unwrap_or(usize::MAX);
            let (part, rest) = piece.split_at(distance.min(piece.len()));
            if edge.ends_covered_bytes {
                self.crc.update(part);
            }
            if part.len() < distance {
                self.position += part.len() as u64;
                return;
            }
            self.pass_edge();
            piece = rest;
        }
    }
}

fn plan(spans: &[Span], buffer_count: usize) -> Vec<Sweep> {
    let mut ends = vec![Vec::new(); buffer_count];
    for Span { buffer_index, offset, size } in spans.iter().filter(|span| span.size > 0) {
        ends[*buffer_index as usize].extend([(*offset, 1), (offset + size, -1)]);
    }
    ends.into_iter().map(Sweep::new).collect()
}

fn finish(spans: &[Span], sweeps: &[Sweep]) -> Vec<u32> {
    spans.iter().map(|span| sweeps[span.buffer_index as usize].crc_of(span)).collect()
}

/// Reads the tensors in the caller's turns.
pub async fn compute(call: &Call, spans: Arc<Vec<Span>>, sources: Vec<Source>) -> Result<Vec<u32>> {
    let bytes = spans.len() * 4 * size_of::<Edge>();
    let _memory = call.lease.budget.charge(bytes, Priority::Small.for_size(bytes))?;
    let (owner, planned, count) = (call.owner(), spans.clone(), sources.len());
    let mut sweeps = Vec::new();
    for (sweep, source) in
        owner.run_blocking(move || plan(&planned, count)).await?.into_iter().zip(sources)
    {
        sweeps.push(match source {
            Source::OnChip(buffer) => buffer.scan(owner, sweep).await?,
            Source::Parked(memory, start) => memory.scan(start, owner, sweep).await?,
        });
    }
    owner.run_blocking(move || finish(&spans, &sweeps)).await
}

#[test]
fn tensors_that_overlap_touch_repeat_or_lie_far_apart_get_the_crc_of_their_own_bytes() {
    let mut random = fastrand::Rng::with_seed(17);
    let mut bytes = vec![0; 5 * PIECE_BYTES];
    bytes.chunks_mut(997).for_each(|chunk| chunk[0] = random.u8(..));
    for longest in [1, 600, 2 * PIECE_BYTES] {
        let mut ranges = vec![0..0, 7..8, 8..9, 8..9, bytes.len() - 1..bytes.len()];
        for _ in 0..20 {
            let start = random.usize(..3 * PIECE_BYTES);
            ranges.push(start..start + random.usize(..=longest));
        }
        let span = |it: &std::ops::Range<usize>| Span {
            buffer_index: 0,
            offset: it.start as u64,
            size: it.len() as u64,
        };
        let spans: Vec<_> = ranges.iter().map(span).collect();
        let (mut sweeps, mut read) = (plan(&spans, 1), 0);
        while let Some((offset, length)) = sweeps[0].wanted() {
            sweeps[0].take(&bytes[usize::try_from(offset).unwrap()..][..length]);
            read += length;
        }
        let expected: Vec<_> = ranges.into_iter().map(|it| crc32fast::hash(&bytes[it])).collect();
        assert_eq!(finish(&spans, &sweeps), expected);
        assert!(read <= bytes.len());
    }
}
