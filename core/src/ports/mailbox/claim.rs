//! A byte budget for the data that a server's open exchanges buffer, kept like a counting semaphore
//! that never blocks.
//!
//! Bytes are counted when they arrive and not when their length is announced, so a wave that stalls
//! holds only what it has sent. The first 16 KiB of each claim are not counted, so that a wave that
//! uses up the budget cannot make another's short `printf` fail.

use core::sync::atomic::Ordering::Relaxed;

use super::{Exchange, TooLongError};
use crate::sync::AtomicUsize;

/// The bytes of each claim that are not counted: 256 for each of 64 lanes.
const UNCOUNTED: usize = 16 << 10;

/// Bytes that a handler has reserved from the server's [budget](super::Limits::max_buffered).
/// Dropping it releases them. Its first 16 KiB are always granted.
#[derive(Debug)]
pub struct Claim<'a> {
    buffered: Option<&'a AtomicUsize>,
    limit: usize,
    len: usize,
}

impl<'a> Exchange<'a> {
    /// An empty claim, for a handler that keeps a wave's bytes while it waits.
    #[inline]
    pub fn claim(&self) -> Claim<'a> {
        Claim { buffered: self.context.buffered, limit: self.context.limits.max_buffered, len: 0 }
    }
}

impl Claim<'_> {
    /// The most that it could grow by now.
    pub fn room(&self) -> usize {
        let shared =
            self.limit.saturating_sub(self.buffered.map_or(0, |total| total.load(Relaxed)));
        shared.saturating_add(UNCOUNTED.saturating_sub(self.len)).min(usize::MAX - self.len)
    }

    /// Adds `len` bytes, if there is room for them all.
    ///
    /// # Errors
    ///
    /// If there is not. The claim stays as it was.
    pub fn grow(&mut self, len: usize) -> Result<(), TooLongError> {
        if len > self.room() {
            return Err(over_budget(self));
        }
        self.resize(self.len + len);
        Ok(())
    }

    /// Gives `len` bytes back.
    #[inline]
    pub fn shrink(&mut self, len: usize) {
        self.resize(self.len.saturating_sub(len));
    }

    #[inline]
    fn resize(&mut self, len: usize) {
        let [before, after] = [self.len, len].map(|len| len.saturating_sub(UNCOUNTED));
        if after != before
            && let Some(total) = self.buffered
        {
            total.fetch_add(after.wrapping_sub(before), Relaxed);
        }
        self.len = len;
    }
}

/// The error that `claim` gives when it cannot grow.
pub fn over_budget(claim: &Claim<'_>) -> TooLongError {
    TooLongError { limit: claim.limit, is_shared: true }
}

impl Drop for Claim<'_> {
    #[inline]
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(128))]

        #[test]
        fn claims_stay_within_the_limit_and_give_everything_back(
            steps in prop::collection::vec((0..3usize, any::<bool>(), 0..3 * UNCOUNTED), 0..40),
        ) {
            let (buffered, limit) = (&AtomicUsize::new(0), 4 * UNCOUNTED);
            let mut claims = [(); 3].map(|()| Claim { buffered: Some(buffered), limit, len: 0 });
            let counted = |lens: [usize; 3]| -> usize {
                lens.iter().map(|len| len.saturating_sub(UNCOUNTED)).sum()
            };
            let mut lens = [0; 3];
            for (index, grows, len) in steps {
                if grows {
                    let mut wanted = lens;
                    wanted[index] += len;
                    let fits = counted(wanted) <= limit;
                    prop_assert_eq!(claims[index].grow(len).is_ok(), fits);
                    lens = if fits { wanted } else { lens };
                } else {
                    claims[index].shrink(len);
                    lens[index] = lens[index].saturating_sub(len);
                }
                prop_assert_eq!(buffered.load(Relaxed), counted(lens));
            }
            drop(claims);
            prop_assert_eq!(buffered.load(Relaxed), 0);
        }
    }
}
