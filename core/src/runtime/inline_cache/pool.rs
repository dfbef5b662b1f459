//! A function's inline caches of one kind.

use super::{CacheKind, InlineCache};
use crate::collections::List;
use crate::platform::{Addr, RuntimePlatform};
use crate::runtime::{Builder, Function, RuntimeError};

pub(in crate::runtime) struct CachePool<P: RuntimePlatform> {
    kind: CacheKind,
    /// It never grows, so no cache moves.
    caches: List<InlineCache<P>, P>,
    taken: usize,
}

impl<P: RuntimePlatform> Builder<'_, P> {
    /// Gives the function a pool of `count` inline caches of `kind`.
    pub fn cache_pool(&mut self, kind: CacheKind, count: usize) -> Result<(), RuntimeError> {
        let hub = &self.runtime.hub;
        let caches = List::from_fn(hub.platform(), count, |_| InlineCache::new(hub, kind))?;
        Ok(self.extras()?.pools.push(CachePool { kind, caches, taken: 0 })?)
    }

    /// Takes the next cache from the newest pool of `kind` that has one, and gives its address.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::PoolExhausted`] if no pool has one.
    pub fn cache(&mut self, kind: CacheKind) -> Result<Addr, RuntimeError> {
        let mut pools =
            self.function.extras.iter_mut().flat_map(|extras| extras.pools.iter_mut()).rev();
        let pool = pools.find(|pool| pool.kind == kind && pool.taken < pool.caches.len());
        let pool = pool.ok_or(RuntimeError::PoolExhausted(kind.id))?;
        pool.taken += 1;
        Ok(Addr::from_ptr(&pool.caches[pool.taken - 1]))
    }
}

impl<P: RuntimePlatform> Function<P> {
    /// The inline caches that were taken: pool by pool, in the order in which they were.
    pub fn caches(&self) -> impl Iterator<Item = &InlineCache<P>> {
        self.part(|extras| &extras.pools).iter().flat_map(|pool| &pool.caches[..pool.taken])
    }
}
