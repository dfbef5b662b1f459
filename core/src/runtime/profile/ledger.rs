//! What the table of profiles keeps under its lock: where each key is mentioned, so that
//! forgetting one visits only those places.

use super::directory::{Directory, Tables};
use super::site::{Place, Site};
use super::tally::{MAX_ARITY, ROWS};
use crate::collections::{Node, Tree};
use crate::platform::{Platform, PlatformError};
use crate::runtime::Key;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Mention {
    /// The key is the function of the site at this bytecode offset.
    Function(u32),
    /// The key is among the types in this row.
    Type(Site, usize),
}

pub(super) struct Ledger<P: Platform> {
    tables: Tables<P>,
    mentions: Tree<(Key, Mention), Site, P>,
    /// The first spare site of each arity, from 1.
    spare: [Option<Site>; MAX_ARITY],
    platform: P,
}

impl<P: Platform> Ledger<P> {
    pub(super) fn new(platform: &P, tables: Tables<P>) -> Self {
        Self { tables, mentions: Tree::new(), spare: [None; _], platform: platform.clone() }
    }

    pub(super) fn len(&self) -> usize {
        self.tables.len()
    }

    /// Makes a site for `place`, which has none.
    pub(super) fn add(
        &mut self,
        directory: &Directory<P>,
        place @ (function, offset): Place,
        arity: usize,
    ) -> Result<Site, PlatformError> {
        directory.reserve(&mut self.tables)?;
        let spare = &mut self.spare[arity - 1];
        let site = match *spare {
            Some(site) => site,
            None => *spare.insert(Site::new(&self.platform, arity)?),
        };
        let mention = Node::new(&self.platform, (function, Mention::Function(offset)), site)?;
        *spare = site.next_spare();
        site.serve(place);
        self.mentions.insert(mention);
        self.tables.insert(place, site);
        Ok(site)
    }

    /// Gives a vacant `row` to `tuple`, unless there is no memory to note that.
    pub(super) fn admit(&mut self, site: Site, row: usize, tuple: &[Key]) -> bool {
        let noted = tuple.iter().try_for_each(|&key| {
            let mention = (key, Mention::Type(site, row));
            if self.mentions.get(mention).is_none() {
                self.mentions.insert(Node::new(&self.platform, mention, site)?);
            }
            Ok::<(), PlatformError>(())
        });
        let is_admitted = noted.is_ok() && site.tally().claim(row, tuple);
        if !is_admitted {
            self.strike(site, row, tuple);
        }
        is_admitted
    }

    pub(super) fn evict(&mut self, site: Site, row: usize) {
        if let Some(tuple) = site.tally().evict(row, |_| true) {
            self.strike(site, row, &tuple);
        }
    }

    pub(super) fn clear(&mut self, site: Site) {
        (0..ROWS).for_each(|row| self.evict(site, row));
        site.tally().clear();
    }

    pub(super) fn forget(&mut self, key: Key) {
        while let Some((found, &site)) = self.mentions.at_or_above((key, Mention::Function(0)))
            && found.0 == key
        {
            self.mentions.remove(found);
            match found.1 {
                Mention::Type(_, row) => self.evict(site, row),
                Mention::Function(offset) => {
                    self.tables.remove((key, offset), site);
                    site.dismiss(self.spare[site.arity() - 1].replace(site));
                    self.clear(site);
                }
            }
        }
    }

    fn strike(&mut self, site: Site, row: usize, tuple: &[Key]) {
        for &key in tuple {
            self.mentions.remove((key, Mention::Type(site, row)));
        }
    }
}

impl<P: Platform> Drop for Ledger<P> {
    #[allow(unsafe_code, reason = "owns the sites")]
    fn drop(&mut self) {
        // Each link is read before the site that holds it is yielded.
        let chain = |first| core::iter::successors(first, |site: &Site| site.next_spare());
        for site in self.tables.sites().chain(self.spare.into_iter().flat_map(chain)) {
            // SAFETY: a site is either serving or spare, and every handle borrows the table.
            unsafe { site.free(&self.platform) };
        }
    }
}
