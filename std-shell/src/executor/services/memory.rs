//! LLVM's memory manager, for a process in which code may have left work behind.
//!
//! Before code goes its exit handlers run. While threads that it started are alive it does not go
//! at all: the controller is told that it has, and it is *kept* until a later request.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use jitport_core::Text;
use jitport_core::connection::sps::{Encode, Status};
use jitport_core::connection::{Call, PublishError, Publisher, Reply, Service, Shutdown};
use jitport_core::internal::executor::names;
use jitport_core::internal::executor::{LoadObserver, WrapperSlabs};
use jitport_core::memory::slab::{DEFAULT_RANGE, Lifetime, Segment};
use jitport_core::platform::{Addr, Pages, Span};

use super::code_pages::CodePages;
use crate::Os;
use crate::diagnostics::log_error;
use crate::executor::program::{self, Loaded, Need, SessionId};
use crate::os::lock;

/// How many look-ups the process has answered.
static LOOK_UPS: AtomicU64 = AtomicU64::new(0);

/// A controller may have begun a link, which it may abandon.
pub(super) fn note_look_up() {
    LOOK_UPS.fetch_add(1, Ordering::Relaxed);
}

/// What a request frees.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unit {
    Region,
    Slab,
}

/// What the controller has freed, and a thread may still use.
struct Kept {
    unit: Unit,
    addr: Addr,
    segments: Vec<Loaded>,
}

/// LLVM's `SimpleExecutorMemoryManager`.
pub(super) struct Manager {
    pub(super) slabs: WrapperSlabs<Os, CodePages<Os>>,
    session: SessionId,
    /// In the order in which they were to go.
    kept: Mutex<Vec<Kept>>,
    /// The key that was deinitialized last, and [`LOOK_UPS`] at that time.
    last_freed: Mutex<(Addr, u64)>,
}

impl Manager {
    pub(super) fn new(session: SessionId) -> Self {
        Self::with_range(session, DEFAULT_RANGE)
    }

    pub(super) fn with_range(session: SessionId, range_len: usize) -> Self {
        let slabs = WrapperSlabs::new(&Os, CodePages(Os), range_len);
        Self { slabs, session, kept: Mutex::default(), last_freed: Mutex::default() }
    }

    pub(super) fn reserve<T: Encode>(
        &self,
        call: Call<'_, Os>,
        describe: impl FnOnce(Span) -> T,
    ) -> Reply<Os> {
        self.free_kept(&call, |_| Need::Likely);
        self.slabs.reserve(call, describe)
    }

    /// From keys or bases to an `Error`.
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
        if program::has_left_work() {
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
            let going = addrs.iter().rev().copied().filter(is_ours);
            let going = going.map(|addr| Kept { unit, addr, segments: segments_of(addr) });
            let going: Vec<_> = going.filter(|kept| !kept.segments.is_empty()).collect();
            // The handlers come first, since they may end the threads.
            program::finish(going.iter().flat_map(|kept| &kept.segments));
            if program::has_threads(self.session) {
                let kept: BTreeSet<_> = going.iter().map(|it| it.addr).collect();
                addrs.retain(|addr| !kept.contains(addr));
                lock(&self.kept).extend(going);
                return call.reply(Status(self.free_now(call, unit, &addrs)));
            }
        }
        self.free_kept(call, |_| Need::Possible);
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
        match unit {
            Unit::Region => self.slabs.end_regions(call, addrs),
            Unit::Slab => self.slabs.end_slabs(call, addrs),
        }
        .map_err(|errors| errors.to_string())
    }

    /// Frees what was kept, unless a thread's need of it is at least what `enough` says.
    fn free_kept(&self, call: &Call<'_, Os>, enough: impl Fn(&Kept) -> Need) {
        let is_free = |kept: &mut Kept| program::need_of(&kept.segments) < enough(kept);
        let free: Vec<_> = lock(&self.kept).extract_if(.., is_free).collect();
        for kept in free {
            // The request that would have heard of a failure was answered long ago.
            self.free_now(call, kept.unit, &[kept.addr]).unwrap_or_else(log_error);
        }
    }
}

impl LoadObserver<Os> for Manager {
    /// A controller that shares out a slab uses the place of a kept region again. If a thread
    /// surely needs that region it stays, and the new one is refused as an overlap.
    fn will_load(&self, call: &Call<'_, Os>, segments: &[Segment<'_>]) {
        let is_wanted = |old: &Loaded| segments.iter().any(|new| new.span().overlaps(old.span));
        self.free_kept(call, |kept| {
            let is_reused = kept.unit == Unit::Region && kept.segments.iter().any(is_wanted);
            if is_reused { Need::Sure } else { Need::Likely }
        });
    }

    fn loaded(&self, key: Addr, segments: &[Segment<'_>]) {
        let standard = segments.iter().filter(|segment| segment.lifetime() == Lifetime::Standard);
        program::note_region(self.session, key, standard.map(Segment::span));
    }
}

impl Service<Os> for Manager {
    fn publish(&self, to: &mut Publisher<'_, Self, Os>) -> Result<(), PublishError<Os>> {
        type Method = fn(&Manager, Call<'_, Os>) -> Reply<Os>;
        let methods: [(&[&str], Method); 6] = [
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
