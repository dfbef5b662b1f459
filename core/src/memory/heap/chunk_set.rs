//! Sets of chunks, and the search for a run of them.

use super::geometry::{Alignment, Run};
use crate::collections::List;
use crate::platform::{Platform, PlatformError};

const BITS: usize = usize::BITS as usize;

/// One bit for each chunk of a range.
pub(super) struct ChunkSet<P: Platform> {
    words: List<usize, P>,
    len: usize,
}

impl<P: Platform> ChunkSet<P> {
    pub(super) fn empty(platform: &P, chunks: usize) -> Result<Self, PlatformError> {
        Ok(Self { words: List::from_fn(platform, chunks.div_ceil(BITS), |_| 0)?, len: 0 })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn word(&self, index: usize) -> usize {
        self.words[index]
    }

    pub(super) fn contains(&self, chunk: usize) -> bool {
        self.words[chunk / BITS] >> (chunk % BITS) & 1 != 0
    }

    pub(super) fn insert(&mut self, run: Run) {
        self.len += run.len();
        self.flip(run, false);
    }

    pub(super) fn remove(&mut self, run: Run) {
        self.len -= run.len();
        self.flip(run, true);
    }

    /// The first unbroken run of members inside `within`.
    pub(super) fn first_run(&self, within: Run) -> Option<Run> {
        let start = first_set(|index| self.word(index), within.clone())?;
        Some(start..first_set(|index| !self.word(index), start..within.end).unwrap_or(within.end))
    }

    /// The last unbroken run of members, cut to its last `most` chunks.
    pub(super) fn last_run(&self, most: usize) -> Option<Run> {
        let index = self.words.iter().rposition(|&word| word != 0)?;
        let end = index * BITS + self.word(index).ilog2() as usize + 1;
        let len = (0..end).rev().take(most).take_while(|&chunk| self.contains(chunk)).count();
        (len > 0).then(|| end - len..end)
    }

    fn flip(&mut self, run: Run, were_members: bool) {
        for chunk in run {
            debug_assert_eq!(self.contains(chunk), were_members);
            self.words[chunk / BITS] ^= 1 << (chunk % BITS);
        }
    }
}

/// The lowest aligned run of `len` set bits inside `within`, in the bitmap that `word` reads.
pub(super) fn find_run(
    word: impl Fn(usize) -> usize,
    mut within: Run,
    len: usize,
    alignment: Alignment,
) -> Option<Run> {
    loop {
        let start = alignment.round_up(first_set(&word, within.clone())?);
        let run = start..start.checked_add(len).filter(|&end| end <= within.end)?;
        match first_set(|index| !word(index), run.clone()) {
            Some(obstacle) => within.start = obstacle,
            None => return Some(run),
        }
    }
}

fn first_set(word: impl Fn(usize) -> usize, within: Run) -> Option<usize> {
    let mut bit = within.start;
    while bit < within.end {
        match word(bit / BITS) >> (bit % BITS) {
            0 => bit += BITS - bit % BITS,
            rest => {
                return Some(bit + rest.trailing_zeros() as usize).filter(|&bit| bit < within.end);
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::platform::fake::Fake;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn the_search_agrees_with_trying_every_start(
            members in prop::collection::vec(prop::bool::weighted(0.9), 200),
            (start, end) in (0..200usize, 0..=200usize),
            (len, shift, origin) in (1..20usize, 0..6u32, 0..64usize),
        ) {
            let mut set = ChunkSet::empty(&Fake::with_page_size(256), 200).unwrap();
            (0..200).filter(|&chunk| members[chunk]).for_each(|chunk| set.insert(chunk..chunk + 1));
            let alignment = Alignment { unit: 1 << shift, origin };
            let expected = (start..end).map(|first| first..first + len).find(|run| {
                (origin + run.start).is_multiple_of(alignment.unit)
                    && run.end <= end
                    && !members[run.clone()].contains(&false)
            });
            let found = find_run(|index| set.word(index), start..end, len, alignment);
            prop_assert_eq!(found, expected);
        }
    }
}
