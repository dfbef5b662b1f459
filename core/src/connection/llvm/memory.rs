//! LLVM's memory manager.

use super::{WrapperSlabs, names};
use crate::Text;
use crate::connection::{PublishError, Publisher, Service, Shutdown};
use crate::platform::{Pages, Platform, Span};

/// The service through which a controller loads code: LLVM's `SimpleExecutorMemoryManager`.
pub struct MemoryManager<P: Platform, M: Pages = P>(WrapperSlabs<P, M>);

impl<P: Platform, M: Pages> MemoryManager<P, M> {
    /// The arguments are those of [`SlabMap::with_pages`](crate::memory::SlabMap::with_pages).
    pub fn new(platform: &P, pages: M, range_len: usize) -> Self {
        Self(WrapperSlabs::new(platform, pages, range_len))
    }
}

impl<P: Platform, M: Pages + Send + Sync + 'static> Service<P> for MemoryManager<P, M> {
    fn publish(&self, to: &mut Publisher<'_, Self, P>) -> Result<(), PublishError<P>> {
        for era in 0..names::MEMORY_INSTANCE.len() {
            to.instance(names::MEMORY_INSTANCE[era])?;
            to.function(names::RESERVE[era], |this, call| this.0.reserve(call, Span::start))?;
            to.function(names::INITIALIZE[era], |this, call| this.0.initialize(call))?;
            to.function(names::DEINITIALIZE[era], |this, call| this.0.deinitialize(call))?;
            to.function(names::RELEASE[era], |this, call| this.0.release(call))?;
        }
        to.function(names::FINALIZE, |this, call| this.0.finalize(call))?;
        to.function(names::DEALLOCATE, |this, call| this.0.release(call))
    }

    fn shutdown(&self, shutdown: &Shutdown<'_, P>) -> Result<(), Text<P>> {
        self.0.shutdown(shutdown)
    }
}
