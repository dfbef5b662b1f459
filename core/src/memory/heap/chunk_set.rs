//! Sets of chunks, and the search for a run of them.

use core::sync::atomic::Ordering::{Acquire, Release};

use super::geometry::{Alignment, Run};
use crate::collections::List;
use crate::platform::{Platform, PlatformError};
use crate::sync::AtomicUsize;

const BITS: usize = usize::BITS as usize;

/// One bit for each chunk of a range, up to the highest that it has had to hold.
pub(super) struct ChunkSet<P: Platform> {
    words: List<usize, P>,
    len: usize,
}

impl<P: Platform> ChunkSet<P> {
    pub(super) fn empty(platform: &P) -> Self {
        Self { words: List::new(platform), len: 0 }
    }

    /// Makes room for the chunks below `end`.
    pub(super) fn reserve(&mut self, end: usize) -> Result<(), PlatformError> {
        let missing = end.div_ceil(BITS).saturating_sub(self.words.len());
        self.words.reserve(missing)?;
        (0..missing).try_for_each(|_| self.words.push(0))
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn word(&self, index: usize) -> usize {
        self.words.get(index).copied().unwrap_or(0)
    }

    pub(super) fn contains(&self, chunk: usize) -> bool {
        self.word(chunk / BITS) >> (chunk % BITS) & 1 != 0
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
        first_run(|index| self.word(index), within)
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

/// One bit for each chunk, or for each arena, which any thread may use without a lock. A thread that
/// sees a change also sees what came before it.
pub(super) struct Flags<P: Platform>(List<AtomicUsize, P>);

impl<P: Platform> Flags<P> {
    pub(super) fn clear(platform: &P, len: usize) -> Result<Self, PlatformError> {
        List::from_fn(platform, len.div_ceil(BITS), |_| AtomicUsize::new(0)).map(Self)
    }

    #[inline]
    pub(super) fn word(&self, index: usize) -> usize {
        self.0[index].load(Acquire)
    }

    #[inline]
    pub(super) fn contains(&self, chunk: usize) -> bool {
        self.word(chunk / BITS) >> (chunk % BITS) & 1 != 0
    }

    pub(super) fn first_in(&self, run: Run) -> Option<usize> {
        first_set(|index| self.word(index), run)
    }

    #[inline(never)]
    pub(super) fn any_of(&self, mut run: Run) -> bool {
        run.any(|chunk| self.contains(chunk))
    }

    pub(super) fn insert(&self, run: Run) {
        masks(run).for_each(|(index, mask)| _ = self.0[index].fetch_or(mask, Release));
    }

    /// Returns how many of them were set.
    pub(super) fn remove(&self, run: Run) -> usize {
        let clear = |(index, mask): (usize, usize)| self.0[index].fetch_and(!mask, Release) & mask;
        masks(run).map(clear).map(|was| was.count_ones() as usize).sum()
    }
}

/// The index of each word that has bits of `run`, and those bits.
fn masks(Run { start, end }: Run) -> impl Iterator<Item = (usize, usize)> {
    (start / BITS..end.div_ceil(BITS)).map(move |index| {
        let (below, above) =
            (start.saturating_sub(index * BITS), ((index + 1) * BITS).saturating_sub(end));
        (index, usize::MAX << below & usize::MAX >> above)
    })
}

/// The first unbroken run of set bits inside `within`, in the bitmap that `word` reads.
pub(super) fn first_run(word: impl Fn(usize) -> usize, within: Run) -> Option<Run> {
    let start = first_set(&word, within.clone())?;
    Some(start..first_set(|index| !word(index), start..within.end).unwrap_or(within.end))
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
            let mut set = ChunkSet::empty(&Fake::with_page_size(256));
            set.reserve(200).unwrap();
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

        #[test]
        fn flags_change_in_their_run_and_nowhere_else(
            changes in prop::collection::vec((0..200usize, 0..140usize, any::<bool>()), 8),
        ) {
            let flags = Flags::clear(&Fake::with_page_size(256), 200).unwrap();
            let mut expected = [false; 200];
            for (start, len, value) in changes {
                let run = start..(start + len).min(200);
                if value {
                    flags.insert(run.clone());
                } else {
                    let set = expected[run.clone()].iter().filter(|&&flag| flag).count();
                    prop_assert_eq!(flags.remove(run.clone()), set);
                }
                expected[run].fill(value);
                prop_assert!((0..200).map(|chunk| flags.contains(chunk)).eq(expected));
            }
        }
    }
}
