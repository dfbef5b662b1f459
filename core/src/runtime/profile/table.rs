//! The part of [`Profiles`](super::Profiles) that is under its lock: the sites, and an inverted
//! index from each key to where it occurs, so that forgetting a key visits only those sites.

use super::histogram::{MAX_ARITY, ROWS};
use super::site::{Place, Site};
use super::site_map::{SiteMap, SiteMapWriter};
use crate::collections::{Node, Tree};
use crate::platform::{Platform, PlatformError};
use crate::runtime::Key;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Occurrence {
    /// The key is the function of the site at this bytecode offset.
    Function(u32),
    /// The key is among the types in this row.
    Type(Site, usize),
}

pub(super) struct ProfileTable<P: Platform> {
    writer: SiteMapWriter<P>,
    occurrences: Tree<(Key, Occurrence), Site, P>,
    /// A free list of sites for each arity, from 1.
    free: [Option<Site>; MAX_ARITY],
    platform: P,
}

impl<P: Platform> ProfileTable<P> {
    pub(super) fn new(platform: &P, writer: SiteMapWriter<P>) -> Self {
        Self { writer, occurrences: Tree::new(), free: [None; _], platform: platform.clone() }
    }

    pub(super) fn len(&self) -> usize {
        self.writer.len()
    }

    /// Makes a site for `place`, which has none.
    pub(super) fn add(
        &mut self,
        site_map: &SiteMap<P>,
        place @ (function, offset): Place,
        arity: usize,
    ) -> Result<Site, PlatformError> {
        site_map.reserve(&mut self.writer)?;
        let free = &mut self.free[arity - 1];
        let site = match *free {
            Some(site) => site,
            None => *free.insert(Site::new(&self.platform, arity)?),
        };
        let occurrence = Node::new(&self.platform, (function, Occurrence::Function(offset)), site)?;
        *free = site.next_free();
        site.assign(place);
        self.occurrences.insert(occurrence);
        self.writer.insert(place, site);
        Ok(site)
    }

    /// Gives a vacant `row` to `tuple`, unless there is no memory to index its types.
    pub(super) fn add_tuple(&mut self, site: Site, row: usize, tuple: &[Key]) -> bool {
        let noted = tuple.iter().try_for_each(|&key| {
            let occurrence = (key, Occurrence::Type(site, row));
            if self.occurrences.get(occurrence).is_none() {
                self.occurrences.insert(Node::new(&self.platform, occurrence, site)?);
            }
            Ok::<(), PlatformError>(())
        });
        let is_added = noted.is_ok() && site.histogram().claim(row, tuple);
        if !is_added {
            self.remove_occurrences(site, row, tuple);
        }
        is_added
    }

    pub(super) fn evict(&mut self, site: Site, row: usize) {
        if let Some(tuple) = site.histogram().evict(row, |_| true) {
            self.remove_occurrences(site, row, &tuple);
        }
    }

    pub(super) fn clear(&mut self, site: Site) {
        (0..ROWS).for_each(|row| self.evict(site, row));
        site.histogram().clear();
    }

    pub(super) fn forget(&mut self, key: Key) {
        while let Some((found, &site)) =
            self.occurrences.at_or_above((key, Occurrence::Function(0)))
            && found.0 == key
        {
            self.occurrences.remove(found);
            match found.1 {
                Occurrence::Type(_, row) => self.evict(site, row),
                Occurrence::Function(offset) => {
                    self.writer.remove((key, offset), site);
                    site.unassign(self.free[site.arity() - 1].replace(site));
                    self.clear(site);
                }
            }
        }
    }

    fn remove_occurrences(&mut self, site: Site, row: usize, tuple: &[Key]) {
        for &key in tuple {
            self.occurrences.remove((key, Occurrence::Type(site, row)));
        }
    }
}

impl<P: Platform> Drop for ProfileTable<P> {
    #[allow(unsafe_code, reason = "owns the sites")]
    fn drop(&mut self) {
        // `successors` reads a site's link before it yields the site, so freeing that is safe.
        let chain = |first| core::iter::successors(first, |site: &Site| site.next_free());
        for site in self.writer.sites().chain(self.free.into_iter().flat_map(chain)) {
            // SAFETY: a site is either assigned or free, and every handle borrows the table.
            unsafe { site.free(&self.platform) };
        }
    }
}
