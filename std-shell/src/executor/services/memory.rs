//! LLVM's memory manager, for a process in which code may have exit handlers and threads.
//!
//! Before code is freed, its exit handlers run. While threads that it started are alive, freeing is
//! deferred: the controller is told that it has succeeded, and a later request carries it out.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use jitport_core::Text;
use jitport_core::connection::sps::{Encode, Status};
use jitport_core::connection::{Call, PublishError, Publisher, Reply, Service, Shutdown};
use jitport_core::internal::executor::{LoadObserver, WrapperSlabs, create, names};
use jitport_core::memory::slab::{ActionPair, Lifetime, Segment};
use jitport_core::platform::{Addr, Pages, Span};
use rustix::mm::{Advice, madvise};

use super::code_pages::CodePages;
use super::{after_reply, postponed};
use crate::Os;
use crate::diagnostics::log_error;
use crate::executor::program::{self, LoadedSegment, Need, SessionId};
use crate::executor::recovery;
use crate::os::lock;

/// The page work for a slab up to this length is brief enough to be done between two calls.
const SMALL_SLAB: usize = 64 << 10;

/// How many look-ups the process has answered.
static LOOK_UPS: AtomicU64 = AtomicU64::new(0);

/// A look-up means that a link has begun, which may fail: see [`Manager::is_abandoned`].
pub(super) fn note_look_up() {
    LOOK_UPS.fetch_add(1, Ordering::Relaxed);
}

/// What a request frees.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unit {
    Region,
    Slab,
}

/// Memory that the controller has freed, and that a thread may still use.
struct DeferredFree {
    unit: Unit,
    addr: Addr,
    segments: Vec<LoadedSegment>,
}

/// LLVM's `SimpleExecutorMemoryManager`.
pub(super) struct Manager {
    pub(super) slabs: Arc<WrapperSlabs<Os, CodePages>>,
    session: SessionId,
    /// In the order in which they are to be freed.
    deferred: Mutex<Vec<DeferredFree>>,
    /// The key that was deinitialized last, and [`LOOK_UPS`] at that time. Freeing that key again
    /// with no link in between is a double free, which must not pass for an abandoned link.
    last_freed: Mutex<(Addr, u64)>,
    last_reserved_len: AtomicUsize,
}

impl Manager {
    pub(super) fn new(session: SessionId, range_len: usize) -> Self {
        let slabs = Arc::new(WrapperSlabs::new(&Os, CodePages, range_len));
        let (deferred, last_freed, last_reserved_len) = Default::default();
        Self { slabs, session, deferred, last_freed, last_reserved_len }
    }

    pub(super) fn reserve<T: Encode>(
        &self,
        call: Call<'_, Os>,
        describe: impl FnOnce(Span) -> T,
    ) -> Reply<Os> {
        self.free_deferred(&call, |_| Need::Likely);
        postponed::catch_up();
        self.slabs.reserve(call, |slab| {
            self.prepare_next(slab.len());
            describe(slab)
        })
    }

    /// After two small slabs of one length, gets a third ready while the controller is linking.
    fn prepare_next(&self, len: usize) {
        let is_repeated = self.last_reserved_len.swap(len, Ordering::Relaxed) == len;
        if is_repeated && (1..=SMALL_SLAB).contains(&len) && after_reply::is_possible() {
            let slabs = Arc::clone(&self.slabs);
            after_reply::add(move || {
                let Some(next) = slabs.prepare_spare(len) else { return };
                // SAFETY: this changes no contents. It only takes the page faults early.
                let _ = unsafe { madvise(next.start().as_ptr(), len, Advice::LinuxPopulateWrite) };
            });
        }
    }

    /// Frees the regions or slabs that the call lists, and replies with an `Error`.
    pub(super) fn free(&self, call: Call<'_, Os>, unit: Unit) -> Reply<Os> {
        self.free_listed(&call, unit, &self.slabs.addresses(&call)?)
    }

    pub(super) fn free_listed(&self, call: &Call<'_, Os>, unit: Unit, all: &[Addr]) -> Reply<Os> {
        let mut addrs = all.to_vec();
        if unit == Unit::Region {
            let look_ups = LOOK_UPS.load(Ordering::Relaxed);
            let mut last_freed = lock(&self.last_freed);
            addrs.retain(|&key| *last_freed == (key, look_ups) || !self.is_abandoned(key));
            *last_freed = addrs.first().map_or(*last_freed, |&key| (key, look_ups));
        }
        if program::needs_cleanup() {
            let segments_of = |addr| match unit {
                Unit::Region => program::segments_of_region(addr),
                Unit::Slab => {
                    self.slabs.slab_at(addr).map(program::segments_in).unwrap_or_default()
                }
            };
            let is_ours = |&addr: &Addr| {
                self.slabs
                    .slab_at(addr)
                    .is_some_and(|it| unit == Unit::Region || it.start() == addr)
            };
            let freed = addrs.iter().rev().copied().filter(is_ours);
            let freed = freed.map(|addr| DeferredFree { unit, addr, segments: segments_of(addr) });
            let freed: Vec<_> = freed.filter(|deferred| !deferred.segments.is_empty()).collect();
            // The handlers come first, since they may end the threads.
            program::finish(freed.iter().flat_map(|deferred| &deferred.segments));
            if program::has_threads(self.session) {
                let deferred: BTreeSet<_> = freed.iter().map(|it| it.addr).collect();
                addrs.retain(|addr| !deferred.contains(addr));
                lock(&self.deferred).extend(freed);
                return call.reply(Status(self.free_now(call, unit, &addrs)));
            }
        }
        self.free_deferred(call, |_| Need::Possible);
        call.reply(Status(self.free_now(call, unit, &addrs)))
    }

    /// When a link fails, LLVM's managers that share out a slab free the place that they had chosen
    /// for it, although they never initialized a region there.
    pub(super) fn is_abandoned(&self, addr: Addr) -> bool {
        addr.get().is_multiple_of(Os.page_size() as u64)
            && program::segment_at(addr).is_none()
            && self.slabs.slab_at(addr).is_some()
    }

    fn free_now(&self, call: &Call<'_, Os>, unit: Unit, addrs: &[Addr]) -> Result<(), String> {
        let is_small = |base| self.slabs.slab_at(base).is_some_and(|it| it.len() <= SMALL_SLAB);
        let is_small_slab = matches!((unit, addrs), (Unit::Slab, &[base]) if is_small(base));
        postponed::during_free(is_small_slab, || match unit {
            Unit::Region => self.slabs.end_regions(call, addrs),
            Unit::Slab => self.slabs.end_slabs(call, addrs),
        })
        .map_err(|errors| errors.to_string())
    }

    /// Carries out each deferred free, unless a thread's need of that memory reaches `enough`.
    fn free_deferred(&self, call: &Call<'_, Os>, enough: impl Fn(&DeferredFree) -> Need) {
        let is_free =
            |deferred: &mut DeferredFree| program::need_of(&deferred.segments) < enough(deferred);
        let free: Vec<_> = lock(&self.deferred).extract_if(.., is_free).collect();
        for deferred in free {
            // The request that asked for this has been answered, so a failure is only logged.
            self.free_now(call, deferred.unit, &[deferred.addr]).unwrap_or_else(log_error);
        }
    }
}

impl LoadObserver<Os> for Manager {
    /// A controller that shares out a slab uses the place of a deferred region again. If a thread
    /// surely needs that region it stays, and the new one is refused as an overlap.
    fn will_load(&self, call: &Call<'_, Os>, segments: &[Segment<'_>]) {
        let is_wanted =
            |old: &LoadedSegment| segments.iter().any(|new| new.span().overlaps(old.span));
        self.free_deferred(call, |deferred| {
            let is_reused =
                deferred.unit == Unit::Region && deferred.segments.iter().any(is_wanted);
            if is_reused { Need::Sure } else { Need::Likely }
        });
        postponed::catch_up();
    }

    fn loaded(&self, key: Addr, segments: &[Segment<'_>], actions: &[ActionPair<'_>]) {
        recovery::adopt_initializers(segments, actions);
        let standard = segments.iter().filter(|segment| segment.lifetime() == Lifetime::Standard);
        program::note_region(self.session, key, standard.map(Segment::span));
    }
}

impl Service<Os> for Manager {
    fn publish(&self, to: &mut Publisher<'_, Self, Os>) -> Result<(), PublishError<Os>> {
        type Method = fn(&Manager, Call<'_, Os>) -> Reply<Os>;
        let methods: [(&[&str], Method); 7] = [
            (&[names::CREATE_MEMORY_MANAGER], |_, call| create(call)),
            (&names::RESERVE, |this, call| this.reserve(call, Span::start)),
            (&names::INITIALIZE, |this, call| this.slabs.initialize(call, this)),
            (&names::DEINITIALIZE, |this, call| this.free(call, Unit::Region)),
            (&names::RELEASE, |this, call| this.free(call, Unit::Slab)),
            (&[names::FINALIZE], |this, call| this.slabs.finalize(call, this)),
            (&[names::DEALLOCATE], |this, call| this.free(call, Unit::Slab)),
        ];
        names::MEMORY_INSTANCE.iter().try_for_each(|name| to.instance(name))?;
        methods.into_iter().try_for_each(|(names, method)| {
            names.iter().try_for_each(|name| to.function(name, method))
        })
    }

    fn shutdown(&self, shutdown: &Shutdown<'_, Os>) -> Result<(), Text<Os>> {
        if program::has_threads(self.session) {
            self.slabs.detach();
            return Ok(());
        }
        self.slabs.shutdown(shutdown)
    }
}
