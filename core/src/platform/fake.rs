//! A platform for tests. It records every call, fails any on request, and panics on misuse.
//!
//! Its pages are heap memory: they can be read and written, but their protections are only
//! recorded, and nothing in them runs.

mod code;

use std::boxed::Box;
use std::collections::BTreeMap;
use std::string::String;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::vec::Vec;
use std::{ptr, vec};

use super::{
    Access, Addr, Lock, Pages, Platform, PlatformError, RawResult, Records, Span, SpinLock,
};
use crate::platform::wrapper::WrapperResult;

pub use code::{FakeFile, Features};

/// What discarded pages hold, so that a test sees their contents go.
const DISCARDED: u8 = 0xdd;

/// A call that the fake has received.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant is the method of that name")]
pub enum Event {
    Reserve(Span),
    Commit(Span),
    Protect(Span, Access),
    Discard(Span),
    Release(Span),
    SyncInstructionCache(Span),
    SyncCores,
    MapViews(Span),
    MoveViews(Span),
    UnmapViews(Span),
    /// A store under the write switch, at the addresses where it shows.
    Store(Span),
    CallWrapper(Addr, Vec<u8>),
    /// The call of this name failed by request.
    Failed(&'static str),
}

type Script = dyn Fn(Addr, &[u8]) -> Result<Vec<u8>, String> + Send + Sync;

/// The recording platform.
#[derive(Clone)]
pub struct Fake(Arc<Shared>);

impl core::fmt::Debug for Fake {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Fake").field("page_size", &self.0.page_size).finish_non_exhaustive()
    }
}

struct Shared {
    page_size: usize,
    state: Mutex<State>,
    records: SpinLock<Records>,
}

#[derive(Default)]
struct State {
    reservations: BTreeMap<Addr, Reservation>,
    address_space_left: usize,
    events: Vec<Event>,
    /// How many calls succeed before one fails, and its code.
    failure: Option<(usize, i32)>,
    refusal: Option<i32>,
    code: code::State,
    script: Option<Arc<Script>>,
}

struct Reservation {
    span: Span,
    pages: Vec<Page>,
    memory: *mut [u8],
}

// SAFETY: `memory` is a heap block that the reservation owns.
unsafe impl Send for Reservation {}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: `reserve` made it with `Box::into_raw`.
        drop(unsafe { Box::from_raw(self.memory) });
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Page {
    Reserved,
    Committed,
    Protected(Access),
}

impl Fake {
    /// A fake with pages of this size and 64 MiB of address space.
    pub fn with_page_size(page_size: usize) -> Self {
        assert!(page_size.is_power_of_two() && page_size >= super::records::MAX_ALIGN);
        let state = Mutex::new(State { address_space_left: 64 << 20, ..State::default() });
        Self(Arc::new(Shared { page_size, state, records: SpinLock::new(Records::new()) }))
    }

    /// Leaves `len` bytes of address space for further reservations.
    pub fn limit_address_space(&self, len: usize) {
        self.state().address_space_left = len;
    }

    /// Lets `successes` fallible calls through, and fails the next one with `code`.
    pub fn fail_after(&self, successes: usize, code: i32) {
        self.state().failure = Some((successes, code));
    }

    /// Fails every fallible call with `code`.
    pub fn refuse_everything(&self, code: i32) {
        self.state().refusal = Some(code);
    }

    /// Stops injecting failures. Returns whether the one set by
    /// [`fail_after`](Self::fail_after) had yet to happen.
    pub fn recover(&self) -> bool {
        let mut state = self.state();
        state.refusal = None;
        state.failure.take().is_some()
    }

    /// Lets `script` stand in for every wrapper function. `Err` is an out-of-band error.
    pub fn on_call(
        &self,
        script: impl Fn(Addr, &[u8]) -> Result<Vec<u8>, String> + Send + Sync + 'static,
    ) {
        self.state().script = Some(Arc::new(script));
    }

    /// The calls since this was last asked.
    pub fn take_events(&self) -> Vec<Event> {
        core::mem::take(&mut self.state().events)
    }

    /// The access of the page at `addr`, if it is committed.
    pub fn access_at(&self, addr: Addr) -> Option<Access> {
        let page = Span::new(addr, 1)?.round_out(self.0.page_size)?;
        match self.state().pages(page, self.0.page_size)?[0] {
            Page::Reserved => None,
            Page::Committed => Some(Access::READ_WRITE),
            Page::Protected(access) => Some(access),
        }
    }

    /// A copy of the bytes of `span`, which must be reserved.
    pub fn read(&self, span: Span) -> Vec<u8> {
        let mut state = self.state();
        let pages = span.round_out(self.0.page_size).unwrap();
        assert!(state.pages(pages, self.0.page_size).is_some(), "{span} is not reserved");
        // SAFETY: the span lies in a heap block, which the lock keeps alive.
        unsafe { core::slice::from_raw_parts(span.start().as_ptr(), span.len()) }.to_vec()
    }

    /// How many small records of the core's are allocated.
    pub fn live_records(&self) -> usize {
        self.0.records.with(|all| all.live_blocks)
    }

    /// Panics if a reservation or a record of the core's is still held.
    #[track_caller]
    pub fn assert_nothing_held(&self) {
        let (blocks, class_bytes) = self.0.records.with(|all| (all.live_blocks, all.class_bytes));
        let reserved: usize = self.state().reservations.values().map(|one| one.span.len()).sum();
        assert_eq!(blocks, 0, "records are still allocated");
        assert_eq!(reserved - class_bytes, 0, "bytes are still reserved");
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Checks `span`, gives the injected failure its chance, and applies `change` to each page.
    fn change_pages(
        &self,
        call: &'static str,
        span: Span,
        event: Event,
        change: impl Fn(Page, *mut u8) -> Page,
    ) -> Result<(), PlatformError> {
        let (mut state, page_size) = (self.state(), self.0.page_size);
        assert_eq!(span.round_in(page_size), Some(span), "{call}: not whole pages");
        assert!(state.pages(span, page_size).is_some(), "{call}: {span} is not reserved");
        state.admit(call)?;
        for (index, page) in state.pages(span, page_size).into_iter().flatten().enumerate() {
            *page = change(*page, span.split_at(index * page_size).1.start().as_ptr());
        }
        state.events.push(event);
        Ok(())
    }
}

impl State {
    fn admit(&mut self, call: &'static str) -> Result<(), PlatformError> {
        let injected = match self.failure.take() {
            Some((0, code)) => Some(code),
            later => {
                self.failure = later.map(|(successes, code)| (successes - 1, code));
                self.refusal
            }
        };
        self.events.extend(injected.map(|_| Event::Failed(call)));
        injected.map_or(Ok(()), |code| Err(PlatformError::new(call, code, "injected")))
    }

    fn pages(&mut self, span: Span, page_size: usize) -> Option<&mut [Page]> {
        let (base, reservation) = self.reservations.range_mut(..=span.start()).next_back()?;
        let first = (span.start().get() - base.get()) as usize / page_size;
        let covered = reservation.span.covers(span);
        covered.then(|| &mut reservation.pages[first..][..span.len() / page_size])
    }
}

// SAFETY: each reservation is a heap block of its own.
unsafe impl Pages for Fake {
    fn page_size(&self) -> usize {
        self.0.page_size
    }

    fn reserve(&self, len: usize) -> Result<Span, PlatformError> {
        let (mut state, page_size) = (self.state(), self.0.page_size);
        assert!(len > 0 && len.is_multiple_of(page_size), "reserve: {len} is not whole pages");
        state.admit("reserve")?;
        state.address_space_left = state.address_space_left.checked_sub(len).ok_or(
            PlatformError::new("reserve", PlatformError::OUT_OF_MEMORY, "no address space is left"),
        )?;
        let memory = Box::into_raw(vec![0u8; len + page_size].into_boxed_slice());
        let block = Span::new(Addr::from_ptr(memory), memory.len()).unwrap();
        let span = block.round_in(page_size).unwrap().split_at(len).0;
        let pages = vec![Page::Reserved; len / page_size];
        state.reservations.insert(span.start(), Reservation { span, pages, memory });
        state.events.push(Event::Reserve(span));
        Ok(span)
    }

    unsafe fn commit(&self, span: Span) -> Result<(), PlatformError> {
        self.change_pages("commit", span, Event::Commit(span), |_, bytes| {
            // SAFETY: the page is reserved, and the caller's.
            unsafe { ptr::write_bytes(bytes, 0, self.0.page_size) };
            Page::Committed
        })
    }

    unsafe fn protect(&self, span: Span, access: Access) -> Result<(), PlatformError> {
        self.require(Features::PROTECT, "protect")?;
        self.change_pages("protect", span, Event::Protect(span, access), |page, _| {
            assert!(page != Page::Reserved, "protect: {span} is not committed");
            Page::Protected(access)
        })
    }

    unsafe fn discard(&self, span: Span) -> Result<(), PlatformError> {
        self.change_pages("discard", span, Event::Discard(span), |_, bytes| {
            // SAFETY: the page is reserved, and the caller's.
            unsafe { ptr::write_bytes(bytes, DISCARDED, self.0.page_size) };
            Page::Reserved
        })
    }

    unsafe fn release(&self, span: Span) -> Result<(), PlatformError> {
        self.change_pages("release", span, Event::Release(span), |page, _| page)?;
        let mut state = self.state();
        let released = state.reservations.remove(&span.start());
        assert_eq!(released.map(|one| one.span), Some(span), "release: not a whole reservation");
        state.address_space_left += span.len();
        state.code.forget(span);
        Ok(())
    }

    fn fetch_is_coherent(&self) -> bool {
        self.has(Features::COHERENT_FETCH)
    }

    unsafe fn sync_instruction_cache(&self, span: Span) {
        self.state().events.push(Event::SyncInstructionCache(span));
    }

    fn sync_cores(&self) -> Result<(), PlatformError> {
        let mut state = self.state();
        state.admit("sync_cores")?;
        state.events.push(Event::SyncCores);
        Ok(())
    }

    /// Only pages that [`Pages::protect`] has set count, which keeps the core's own records out
    /// of a fuzzer's reach. Any address but zero may be called, since the script answers.
    fn permits(&self, span: Span, access: Access) -> bool {
        if span.is_empty() || access == Access::EXECUTE {
            return span.is_empty() || !span.start().is_null();
        }
        let allows = |page: &Page| matches!(page, Page::Protected(set) if set.contains(access));
        let mut state = self.state();
        span.round_out(self.0.page_size)
            .and_then(|span| state.pages(span, self.0.page_size))
            .is_some_and(|pages| pages.iter().all(allows))
    }
}

// SAFETY: clones share one `Shared`, which holds this fake's own `Records`.
unsafe impl Platform for Fake {
    type Lock<T: Send> = SpinLock<T>;

    unsafe fn records(&self) -> &SpinLock<Records> {
        &self.0.records
    }

    unsafe fn call_wrapper(&self, function: Addr, args: &[u8]) -> RawResult {
        let script = {
            let mut state = self.state();
            state.events.push(Event::CallWrapper(function, args.to_vec()));
            state.script.clone().expect("a wrapper was called before `on_call`")
        };
        match script(function, args) {
            Ok(bytes) => WrapperResult::new(self, &bytes),
            Err(message) => WrapperResult::out_of_band(self, message.as_bytes()),
        }
        .map_or(RawResult::EMPTY, WrapperResult::into_raw)
    }
}
