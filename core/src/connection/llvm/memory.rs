//! LLVM's memory manager.

use super::{Method, WrapperSlabs, create, names, publish_methods};
use crate::Text;
use crate::connection::{PublishError, Publisher, Service, Shutdown};
use crate::platform::{Pages, Platform, Span};

/// The service through which a controller loads code: LLVM's `SimpleExecutorMemoryManager`.
pub struct MemoryManager<P: Platform, M: Pages = P>(WrapperSlabs<P, M>);

impl<P: Platform, M: Pages> MemoryManager<P, M> {
    /// The arguments are those of [`SlabMap::with_pages`](crate::memory::slab::SlabMap::with_pages).
    pub fn new(platform: &P, pages: M, range_len: usize) -> Self {
        Self(WrapperSlabs::new(platform, pages, range_len))
    }
}

impl<P: Platform, M: Pages + Send + Sync + 'static> Service<P> for MemoryManager<P, M> {
    fn publish(&self, to: &mut Publisher<'_, Self, P>) -> Result<(), PublishError<P>> {
        let methods: &[(&[&str], Method<Self, P>)] = const {
            &[
                (&[names::CREATE_MEMORY_MANAGER], |_, call| create(call)),
                (&names::RESERVE, |this, call| this.0.reserve(call, Span::start)),
                (&names::INITIALIZE, |this, call| this.0.initialize(call, &())),
                (&names::DEINITIALIZE, |this, call| this.0.deinitialize(call)),
                (&names::RELEASE, |this, call| this.0.release(call)),
                (&[names::FINALIZE], |this, call| this.0.finalize(call, &())),
                (&[names::DEALLOCATE], |this, call| this.0.release(call)),
            ]
        };
        publish_methods(to, &names::MEMORY_INSTANCE, methods)
    }

    fn shutdown(&self, shutdown: &Shutdown<'_, P>) -> Result<(), Text<P>> {
        self.0.shutdown(shutdown)
    }
}
