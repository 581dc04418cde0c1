//! A best-fit allocator of address ranges.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub(crate) struct FreeRanges {
    end_by_start: BTreeMap<usize, usize>,
    /// (length, start)
    by_length: BTreeSet<(usize, usize)>,
}

impl FreeRanges {
    pub fn new(all: Range<usize>) -> Self {
        let mut ranges = Self { end_by_start: BTreeMap::new(), by_length: BTreeSet::new() };
        ranges.insert(all);
        ranges
    }

    pub fn take(&mut self, len: usize, align: usize) -> Option<usize> {
        // The tightest range may fail for its alignment; one that is `align` longer cannot.
        let (free, start) = [len, len + align].into_iter().find_map(|at_least| {
            let &(length, first) = self.by_length.range((at_least, 0)..).next()?;
            let (free, start) = (first..first + length, first.next_multiple_of(align));
            (start + len <= free.end).then_some((free, start))
        })?;
        self.remove(free.clone());
        self.insert(free.start..start);
        self.insert(start + len..free.end);
        Some(start)
    }

    pub fn give_back(&mut self, mut range: Range<usize>) {
        if let Some((&start, &end)) = self.end_by_start.range(..range.start).next_back()
            && end == range.start
        {
            self.remove(start..end);
            range.start = start;
        }
        if let Some(&end) = self.end_by_start.get(&range.end) {
            self.remove(range.end..end);
            range.end = end;
        }
        self.insert(range);
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.end_by_start.insert(range.start, range.end);
            self.by_length.insert((range.len(), range.start));
        }
    }

    fn remove(&mut self, range: Range<usize>) {
        self.end_by_start.remove(&range.start);
        self.by_length.remove(&(range.len(), range.start));
    }
}
