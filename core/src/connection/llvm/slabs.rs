//! Decoding calls into the requests of a slab map, and encoding its answers.
//!
//! After a failed link, LLVM deinitializes a place that it never initialized. That is accepted.

use core::ops::Deref;

use super::request::InPlace;
use crate::collections::List;
use crate::connection::sps::{Encode, Expected, Seq, Status};
use crate::connection::{Call, Reply, ReplyError, Shutdown};
use crate::memory::slab::{ActionPair, Segment, SlabError, Slabs};
use crate::platform::{Addr, Pages, Platform, PlatformError, Span};
use crate::{Errors, Text};

/// A slab map that takes its requests from calls. LLVM's memory services are made of it.
///
/// Each method answers a call whose first argument is the service's instance.
pub struct WrapperSlabs<P: Platform, M: Pages = P>(Slabs<P, M>);

/// Is told of each region that a call asks for.
pub trait LoadObserver<P: Platform> {
    /// A region of these segments is about to be initialized.
    fn will_load(&self, _call: &Call<'_, P>, _segments: &[Segment<'_>]) {}

    /// The region has been initialized, and has this key. Its actions have run.
    fn loaded(&self, _key: Addr, _segments: &[Segment<'_>], _actions: &[ActionPair<'_>]) {}
}

impl<P: Platform> LoadObserver<P> for () {}

impl<P: Platform, M: Pages> WrapperSlabs<P, M> {
    /// The arguments are those of [`SlabMap::with_pages`](crate::memory::slab::SlabMap::with_pages).
    pub fn new(platform: &P, pages: M, range_len: usize) -> Self {
        Self(Slabs::new(platform, pages, range_len))
    }

    /// The slab that holds `addr`.
    pub fn slab_at(&self, addr: Addr) -> Option<Span> {
        self.0.slab_at(addr)
    }

    /// From a `u64` size to an `Expected` of what `describe` makes of the slab.
    pub fn reserve<T: Encode>(
        &self,
        call: Call<'_, P>,
        describe: impl FnOnce(Span) -> T,
    ) -> Reply<P> {
        let len = usize::try_from(call.leading_args_after_instance::<u64>()?).unwrap_or(usize::MAX);
        call.reply(Expected(self.0.reserve::<ReplyError<P>>(len).map(describe)))
    }

    /// Commits the pages that the next slab gets if it has `len` bytes, which are whole pages.
    pub fn prepare_spare(&self, len: usize) -> Option<Span> {
        self.0.prepare_spare(len)
    }

    /// From segments and actions to an `Expected` key.
    pub fn initialize(&self, call: Call<'_, P>, observer: &impl LoadObserver<P>) -> Reply<P> {
        let (segments, actions) = self.request(&call)?;
        call.reply(Expected(self.load(&call, &segments, &actions, observer)))
    }

    /// From a slab's base, segments without content, and actions to an `Expected` key. `content`
    /// has the bytes that the controller wrote for a segment.
    pub fn initialize_from<'a>(
        &self,
        call: Call<'_, P>,
        observer: &impl LoadObserver<P>,
        content: impl Fn(Span) -> &'a [u8],
    ) -> Reply<P> {
        let (_base, segments, actions): (Addr, Seq<InPlace>, Seq<ActionPair>) =
            call.leading_args_after_instance()?;
        let filled = |InPlace(it)| Segment { content: Some(content(it.span)), ..it };
        let (segments, actions) = (self.list(segments.map(filled))?, self.list(actions)?);
        call.reply(Expected(self.load(&call, &segments, &actions, observer)))
    }

    fn load(
        &self,
        call: &Call<'_, P>,
        segments: &[Segment<'_>],
        actions: &[ActionPair<'_>],
        observer: &impl LoadObserver<P>,
    ) -> Result<Addr, Failures<P>> {
        observer.will_load(call, segments);
        let loaded = self.0.initialize(call.router, segments, actions);
        loaded.inspect(|&key| observer.loaded(key, segments, actions))
    }

    /// LLVM 19 to 21's form of [`initialize`](Self::initialize). It returns no key, accepts an
    /// empty request, and frees the slab after a failure, since the controller then forgets it.
    pub fn finalize(&self, call: Call<'_, P>, observer: &impl LoadObserver<P>) -> Reply<P> {
        let (segments, actions) = self.request(&call)?;
        if actions.is_empty() && segments.iter().all(|segment| segment.span.is_empty()) {
            return call.reply(Status::<&str>(Ok(())));
        }
        let outcome = self.load(&call, &segments, &actions, observer).map(drop);
        if outcome.is_err() {
            // The first failure is the one to report, and may be that there is no such slab.
            let base = segments.iter().map(|segment| segment.span.start()).min();
            let _ = self.0.release(call.router, base.as_slice());
        }
        call.reply(Status(outcome))
    }

    /// From keys to an `Error`.
    ///
    /// When a link fails, LLVM frees the pages that it had chosen in a slab, although it never
    /// initialized a region there. That is accepted, so that only the link's own error is shown.
    pub(super) fn deinitialize(&self, call: Call<'_, P>) -> Reply<P> {
        let is_from_failed_link = |error: &SlabError<_>| {
            matches!(*error, SlabError::UnknownRegion(key) if self.slab_at(key).is_some()
                && key.get() & (call.platform().page_size() as u64 - 1) == 0)
        };
        call.reply(Status(match self.end_regions(&call, &self.addresses(&call)?) {
            Err(errors) if errors.lost() == 0 && errors.iter().all(is_from_failed_link) => Ok(()),
            outcome => outcome,
        }))
    }

    /// From the bases of slabs to an `Error`.
    pub(super) fn release(&self, call: Call<'_, P>) -> Reply<P> {
        call.reply(Status(self.end_slabs(&call, &self.addresses(&call)?)))
    }

    /// The keys or bases that a call lists.
    pub fn addresses(
        &self,
        call: &Call<'_, P>,
    ) -> Result<impl Deref<Target = [Addr]>, ReplyError<P>> {
        Ok(self.list(call.leading_args_after_instance::<Seq<Addr>>()?)?)
    }

    /// Deinitializes regions. Their actions run as part of `call`.
    pub fn end_regions(&self, call: &Call<'_, P>, keys: &[Addr]) -> Result<(), Failures<P>> {
        self.0.deinitialize(call.router, keys)
    }

    /// Releases slabs. Their actions run as part of `call`.
    pub fn end_slabs(&self, call: &Call<'_, P>, bases: &[Addr]) -> Result<(), Failures<P>> {
        self.0.release(call.router, bases)
    }

    /// Refuses every later request. The memory goes when this is dropped, and no action runs.
    pub fn detach(&self) {
        self.0.detach();
    }

    /// Frees everything, unless calls that may be running in it are left. Then it only
    /// [detaches](Self::detach).
    pub fn shutdown(&self, shutdown: &Shutdown<'_, P>) -> Result<(), Text<P>> {
        self.0.detach();
        if !shutdown.is_quiet() {
            return Ok(());
        }
        self.0.shutdown(&shutdown.router).map_err(|errors| Text::new(&self.0.platform, errors))
    }

    fn request<'a>(&self, call: &Call<'a, P>) -> Result<Request<'a, P>, ReplyError<P>> {
        let (segments, actions): (Seq<Segment>, Seq<ActionPair>) =
            call.leading_args_after_instance()?;
        Ok((self.list(segments)?, self.list(actions)?))
    }

    fn list<T>(
        &self,
        items: impl ExactSizeIterator<Item = T>,
    ) -> Result<List<T, P>, PlatformError> {
        let mut list = List::new(&self.0.platform);
        list.reserve(items.len())?;
        items.into_iter().try_for_each(|item| list.push(item))?;
        Ok(list)
    }
}

type Request<'a, P> = (List<Segment<'a>, P>, List<ActionPair<'a>, P>);
type Failures<P> = Errors<SlabError<ReplyError<P>>, P>;
