//! A slab map behind calls.

use super::request::InPlace;
use crate::Text;
use crate::collections::List;
use crate::connection::sps::{Encode, Expected, Seq, Status};
use crate::connection::{Call, Reply, ReplyError, Shutdown};
use crate::memory::slab::{ActionPair, Segment, Slabs};
use crate::platform::{Addr, Pages, Platform, PlatformError, Span};

/// A slab map that takes its requests from calls. LLVM's memory services are made of it.
///
/// Each method answers a call whose first argument is the service's instance.
pub struct WrapperSlabs<P: Platform, M: Pages = P>(Slabs<P, M>);

impl<P: Platform, M: Pages> WrapperSlabs<P, M> {
    /// The arguments are those of [`SlabMap::with_pages`](crate::memory::slab::SlabMap::with_pages).
    pub fn new(platform: &P, pages: M, range_len: usize) -> Self {
        Self(Slabs::new(platform, pages, range_len))
    }

    /// Where the slabs come from.
    pub fn pages(&self) -> &M {
        &self.0.pages
    }

    /// From a `u64` size to an `Expected` of what `describe` makes of the slab.
    pub fn reserve<T: Encode>(
        &self,
        call: Call<'_, P>,
        describe: impl FnOnce(Span) -> T,
    ) -> Reply<P> {
        let len = usize::try_from(call.args_after_instance::<u64>()?).unwrap_or(usize::MAX);
        call.reply(Expected(self.0.reserve::<ReplyError<P>>(len).map(describe)))
    }

    /// From segments and actions to an `Expected` key.
    pub fn initialize(&self, call: Call<'_, P>) -> Reply<P> {
        let (segments, actions) = self.request(&call)?;
        call.reply(Expected(self.0.initialize(call.router, &segments, &actions)))
    }

    /// From a slab's base, segments without content, and actions to an `Expected` key.
    pub fn initialize_in_place(&self, call: Call<'_, P>) -> Reply<P> {
        let (_base, segments, actions): (Addr, Seq<InPlace>, Seq<ActionPair>) =
            call.args_after_instance()?;
        let segments = self.list(segments.map(|InPlace(segment)| segment))?;
        call.reply(Expected(self.0.initialize(call.router, &segments, &self.list(actions)?)))
    }

    /// LLVM 19 to 21's form of [`initialize`](Self::initialize). It returns no key, accepts an
    /// empty request, and frees the slab after a failure, since the controller then forgets it.
    pub(super) fn finalize(&self, call: Call<'_, P>) -> Reply<P> {
        let (segments, actions) = self.request(&call)?;
        if actions.is_empty() && segments.iter().all(|segment| segment.span.is_empty()) {
            return call.reply(Status::<&str>(Ok(())));
        }
        let outcome = self.0.initialize(call.router, &segments, &actions).map(drop);
        if outcome.is_err() {
            // The first failure is the one to tell of, and may be that there is no such slab.
            let base = segments.iter().map(|segment| segment.span.start()).min();
            let _ = self.0.release(call.router, base.as_slice());
        }
        call.reply(Status(outcome))
    }

    /// From keys to an `Error`.
    pub fn deinitialize(&self, call: Call<'_, P>) -> Reply<P> {
        let keys = self.list(call.args_after_instance::<Seq<Addr>>()?)?;
        call.reply(Status(self.0.deinitialize(call.router, &keys)))
    }

    /// From the bases of slabs to an `Error`.
    pub fn release(&self, call: Call<'_, P>) -> Reply<P> {
        let bases = self.list(call.args_after_instance::<Seq<Addr>>()?)?;
        call.reply(Status(self.0.release(call.router, &bases)))
    }

    /// Frees everything, unless calls that may be running in it are left. Then the memory goes
    /// when this is dropped, and no dealloc action runs.
    pub fn shutdown(&self, shutdown: &Shutdown<'_, P>) -> Result<(), Text<P>> {
        self.0.detach();
        if !shutdown.is_quiet() {
            return Ok(());
        }
        self.0.shutdown(&shutdown.router).map_err(|errors| Text::new(&self.0.platform, errors))
    }

    fn request<'a>(&self, call: &Call<'a, P>) -> Result<Request<'a, P>, ReplyError<P>> {
        let (segments, actions): (Seq<Segment>, Seq<ActionPair>) = call.args_after_instance()?;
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
