//! The memory that a server's open exchanges hold between them.
//!
//! Bytes count when they come and not when they are announced, so a wave that stalls holds only what
//! it has sent. And the first few are not counted, so that no wave can make a short `printf` fail.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use super::{Exchange, TooLongError};

/// The bytes of each claim that are not counted: 256 for each of 64 lanes.
const UNCOUNTED: usize = 16 << 10;

/// A handler's share of the bytes that [may be buffered](super::Limits::max_buffered), which is given
/// back when this is dropped. Its first 16 KiB are always granted.
#[derive(Debug)]
pub struct Claim<'a> {
    buffered: &'a AtomicUsize,
    limit: usize,
    len: usize,
}

impl<'a> Exchange<'a> {
    /// An empty claim, for a handler that keeps a wave's bytes while it waits.
    #[inline]
    pub fn claim(&self) -> Claim<'a> {
        Claim { buffered: self.link.buffered, limit: self.link.limits.max_buffered, len: 0 }
    }
}

impl Claim<'_> {
    /// The most that it could grow by now.
    pub fn room(&self) -> usize {
        let shared = self.limit.saturating_sub(self.buffered.load(Relaxed));
        shared.saturating_add(UNCOUNTED.saturating_sub(self.len)).min(usize::MAX - self.len)
    }

    /// Adds `len` bytes, if there is room for them all.
    ///
    /// # Errors
    ///
    /// If there is not. The claim stays as it was.
    pub fn grow(&mut self, len: usize) -> Result<(), TooLongError> {
        if len > self.room() {
            return Err(self.refusal());
        }
        self.resize(self.len + len);
        Ok(())
    }

    /// The error with which it refuses to grow.
    #[doc(hidden)] // For the shell's C library.
    pub fn refusal(&self) -> TooLongError {
        TooLongError { limit: self.limit, is_shared: true }
    }

    /// Gives `len` bytes back.
    #[inline]
    pub fn shrink(&mut self, len: usize) {
        self.resize(self.len.saturating_sub(len));
    }

    #[inline]
    fn resize(&mut self, len: usize) {
        let [before, after] = [self.len, len].map(|len| len.saturating_sub(UNCOUNTED));
        if after != before {
            self.buffered.fetch_add(after.wrapping_sub(before), Relaxed);
        }
        self.len = len;
    }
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
            let mut claims = [(); 3].map(|()| Claim { buffered, limit, len: 0 });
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
