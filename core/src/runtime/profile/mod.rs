//! The types that a language sees at each bytecode offset.
//!
//! A *place* is a function and a bytecode offset. Each has a [`site`], which holds its
//! [`histogram`]. [`site_map`] finds a site without a lock, and [`table`] makes and forgets them
//! under one.

pub(super) mod histogram;
mod site;
mod site_map;
mod table;
#[cfg(all(test, not(loom)))]
mod tests;

use core::fmt;

use histogram::MAX_ARITY;
pub use histogram::TypeCounts;
use site::Site;
use site_map::SiteMap;
use table::ProfileTable;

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
    site_map: SiteMap<P>,
    table: P::Lock<ProfileTable<P>>,
    keep: Keep,
    platform: P,
}

impl<P: Platform + Lanes> Profiles<P> {
    /// No profiles yet. This allocates nothing.
    pub fn new(platform: &P, keep: Keep) -> Self {
        let (site_map, writer) = SiteMap::new(platform);
        let table = Lock::new(ProfileTable::new(platform, writer));
        Self { site_map, table, keep, platform: platform.clone() }
    }

    /// The profile at `offset` in `function`, if it has been made.
    pub fn get(&self, function: Key, offset: u32) -> Option<Profile<'_, P>> {
        let (site, version) = self.site_map.find((function, offset))?;
        Some(Profile { profiles: self, site, version })
    }

    /// The profile at `offset` in `function`, for tuples of `arity` types. It is made if need be.
    ///
    /// # Errors
    ///
    /// [`ProfileError::Arity`] unless `arity` is 1 to 16, [`ProfileError::OtherArity`], or
    /// [`ProfileError::Platform`] if memory is short.
    pub fn at(
        &self,
        function: Key,
        offset: u32,
        arity: usize,
    ) -> Result<Profile<'_, P>, ProfileError> {
        if !(1..=MAX_ARITY).contains(&arity) {
            return Err(ProfileError::Arity(arity));
        }
        let find_or_add = |table: &mut ProfileTable<P>| match self.get(function, offset) {
            Some(profile) => Ok(profile),
            None => table.add(&self.site_map, (function, offset), arity).map(|site| Profile {
                profiles: self,
                site,
                version: site.version(),
            }),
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
        self.locked(|table| table.forget(key));
    }

    /// How many profiles there are.
    pub fn len(&self) -> usize {
        self.locked(|table| table.len())
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A fork waits for `enter` to return, so a child never finds the lock held.
    fn locked<R>(&self, change: impl FnOnce(&mut ProfileTable<P>) -> R) -> R {
        self.platform.enter(|_| self.table.with(change))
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
    version: u32,
}

impl<P: Platform + Lanes> Profile<'_, P> {
    /// How many tuples a profile names.
    pub const ROWS: usize = histogram::ROWS;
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
        let histogram = self.site.histogram();
        if types.len() != self.arity() {
            histogram.count_overflow();
        } else if !histogram.count_known(types) {
            self.record_unknown(types);
        }
    }

    /// What has been counted so far.
    pub fn read(self) -> TypeCounts {
        let counts = self.site.histogram().read();
        // The site may have been assigned to another place meanwhile.
        if self.is_current() { counts } else { TypeCounts::default() }
    }

    /// Starts again from nothing.
    pub fn clear(self) {
        self.change(|table| table.clear(self.site));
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
        let (site, histogram) = (self.site, self.site.histogram());
        let has_room = histogram.vacant_row().is_some();
        if !has_room && !self.should_replace() {
            histogram.count_overflow();
            return;
        }
        self.change(|table| {
            if histogram.count_known(types) {
                return;
            }
            if !has_room && histogram.vacant_row().is_none() {
                table.evict(site, histogram.coldest_row().0);
            }
            if !histogram.vacant_row().is_some_and(|row| table.add_tuple(site, row, types)) {
                histogram.count_overflow();
            }
        });
    }

    /// Whether a tuple that has no row should evict the rarest. That is so only when the overflow
    /// is a power of two, so that even a megamorphic place seldom takes the lock.
    fn should_replace(self) -> bool {
        let histogram = self.site.histogram();
        let overflow = histogram.overflow();
        self.profiles.keep == Keep::Frequent
            && overflow.is_power_of_two()
            && overflow > histogram.coldest_row().1
    }

    fn change(self, change: impl FnOnce(&mut ProfileTable<P>)) {
        self.profiles.locked(|table| self.is_current().then(|| change(table)));
    }

    #[inline]
    fn is_current(self) -> bool {
        self.site.version() == self.version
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
