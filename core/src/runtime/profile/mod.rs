//! The types that a language sees at each bytecode offset.

mod directory;
mod ledger;
mod site;
pub(super) mod tally;
#[cfg(all(test, not(loom)))]
mod tests;

use core::fmt;

use directory::Directory;
use ledger::Ledger;
use site::Site;
use tally::MAX_ARITY;
pub use tally::TypeCounts;

use super::Key;
use crate::platform::{Addr, Lanes, Lock, Platform, PlatformError};

/// Which types a full profile names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Keep {
    /// The first four that it saw.
    #[default]
    First,
    /// Each time that the overflow doubles, the type that made it do so replaces the rarest, if
    /// the overflow is larger than that one's count. So a type that turns hot late is named.
    Frequent,
}

/// Why there is no profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ProfileError {
    /// No tuple has this many types.
    #[error("a profile counts tuples of 1 to {MAX_ARITY} types, not {0}")]
    Arity(usize),
    /// The place has a profile of another arity.
    #[error("this place has a profile for tuples of {existing} types, not {wanted}")]
    #[non_exhaustive]
    OtherArity {
        /// The arity that it has.
        existing: usize,
        /// The arity that was asked for.
        wanted: usize,
    },
    /// There was no memory for it.
    #[error(transparent)]
    Platform(#[from] PlatformError),
}

/// Type profiles, by function and bytecode offset, for any number of threads.
///
/// Keys are weak: none is retained, so [`forget`](Self::forget) each before its object goes.
/// Finding a profile, reading it, and recording a type that it already names take no lock.
pub struct Profiles<P: Platform> {
    directory: Directory<P>,
    ledger: P::Lock<Ledger<P>>,
    keep: Keep,
    platform: P,
}

impl<P: Platform + Lanes> Profiles<P> {
    /// No profiles yet. This allocates nothing.
    pub fn new(platform: &P, keep: Keep) -> Self {
        let (directory, tables) = Directory::new(platform);
        let ledger = Lock::new(Ledger::new(platform, tables));
        Self { directory, ledger, keep, platform: platform.clone() }
    }

    /// The profile at `offset` in `function`, if it has been made.
    pub fn get(&self, function: Key, offset: u32) -> Option<Profile<'_, P>> {
        let (site, generation) = self.directory.find((function, offset))?;
        Some(Profile { profiles: self, site, generation })
    }

    /// The profile at `offset` in `function`, for tuples of `arity` types. It is made if need be.
    ///
    /// # Errors
    ///
    /// [`ProfileError::Arity`] unless `arity` is 1 to 16, [`ProfileError::OtherArity`], or a want
    /// of memory.
    pub fn at(
        &self,
        function: Key,
        offset: u32,
        arity: usize,
    ) -> Result<Profile<'_, P>, ProfileError> {
        if !(1..=MAX_ARITY).contains(&arity) {
            return Err(ProfileError::Arity(arity));
        }
        let find_or_add =
            |ledger: &mut Ledger<P>| match self.get(function, offset) {
                Some(profile) => Ok(profile),
                None => ledger
                    .add(&self.directory, (function, offset), arity)
                    .map(|site| Profile { profiles: self, site, generation: site.generation() }),
            };
        let found = self.get(function, offset);
        let profile = found.map_or_else(|| self.locked(find_or_add), Ok)?;
        match profile.arity() {
            existing if existing == arity => Ok(profile),
            existing => Err(ProfileError::OtherArity { existing, wanted: arity }),
        }
    }

    /// Drops the profiles of the function `key`, and turns the hits of every tuple that has the
    /// type `key` into overflow. It allocates nothing, and visits only those profiles.
    pub fn forget(&self, key: Key) {
        self.locked(|ledger| ledger.forget(key));
    }

    /// How many profiles there are.
    pub fn len(&self) -> usize {
        self.locked(|ledger| ledger.len())
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A child of `fork` never finds the lock held, since no fork happens inside `enter`.
    fn locked<R>(&self, change: impl FnOnce(&mut Ledger<P>) -> R) -> R {
        self.platform.enter(|_| self.ledger.with(change))
    }
}

impl<P: Platform> fmt::Debug for Profiles<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profiles").field("keep", &self.keep).finish_non_exhaustive()
    }
}

/// The profile of one place. Keep it beside the bytecode, and recording needs no search.
///
/// Once its function is forgotten it records nothing and reads as empty.
pub struct Profile<'profiles, P: Platform> {
    profiles: &'profiles Profiles<P>,
    site: Site,
    generation: u32,
}

impl<P: Platform + Lanes> Profile<'_, P> {
    /// How many tuples a profile names.
    pub const ROWS: usize = tally::ROWS;
    /// Where the rows' tuples are, from [`addr`](Self::addr): one after another, a word to a type.
    /// A vacant row begins with zero.
    pub const TYPES_OFFSET: usize = site::TYPES_OFFSET;
    /// Where the rows' counts are: a `u32` each.
    pub const COUNTS_OFFSET: usize = site::COUNTS_OFFSET;
    /// Where the overflow count is: a `u32`.
    pub const OVERFLOW_OFFSET: usize = site::OVERFLOW_OFFSET;

    /// Counts a hit for `types`. A tuple of another arity counts as overflow.
    #[inline]
    pub fn record(self, types: &[Key]) {
        if !self.is_current() {
            return;
        }
        let tally = self.site.tally();
        if types.len() != self.arity() {
            tally.count_overflow();
        } else if !tally.count_known(types) {
            self.record_unknown(types);
        }
    }

    /// What has been counted so far.
    pub fn read(self) -> TypeCounts {
        let counts = self.site.tally().read();
        // The site may have begun to serve another place meanwhile.
        if self.is_current() { counts } else { TypeCounts::default() }
    }

    /// Starts again from nothing.
    pub fn clear(self) {
        self.change(|ledger| ledger.clear(self.site));
    }

    /// How many types are in each of its tuples.
    #[inline]
    pub fn arity(self) -> usize {
        self.site.arity()
    }

    /// Where machine code finds the profile, until its function is forgotten. Code may compare the
    /// types and raise the counts; for a tuple that is not there it calls [`record`](Self::record).
    pub fn addr(self) -> Addr {
        Addr::from_ptr(self.site.as_ptr())
    }

    fn record_unknown(self, types: &[Key]) {
        let (site, tally) = (self.site, self.site.tally());
        let has_room = tally.vacant_row().is_some();
        if !has_room && !self.should_replace() {
            tally.count_overflow();
            return;
        }
        self.change(|ledger| {
            if tally.count_known(types) {
                return;
            }
            if !has_room && tally.vacant_row().is_none() {
                ledger.evict(site, tally.coldest_row().0);
            }
            if !tally.vacant_row().is_some_and(|row| ledger.admit(site, row, types)) {
                tally.count_overflow();
            }
        });
    }

    /// True only at powers of two, so that even a megamorphic place takes the lock rarely.
    fn should_replace(self) -> bool {
        let tally = self.site.tally();
        let overflow = tally.overflow();
        self.profiles.keep == Keep::Frequent
            && overflow.is_power_of_two()
            && overflow > tally.coldest_row().1
    }

    fn change(self, change: impl FnOnce(&mut Ledger<P>)) {
        self.profiles.locked(|ledger| self.is_current().then(|| change(ledger)));
    }

    #[inline]
    fn is_current(self) -> bool {
        self.site.generation() == self.generation
    }
}

impl<P: Platform> Clone for Profile<'_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P: Platform> Copy for Profile<'_, P> {}

impl<P: Platform + Lanes> fmt::Debug for Profile<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Profile").field(&self.read()).finish()
    }
}
