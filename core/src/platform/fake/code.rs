//! The fake's second view, write switch, shards and forks.
//!
//! Heap memory cannot be mapped twice, so a store under the switch is copied to the main view.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::thread::{self, ThreadId};

use super::{Event, Fake, Page};
use crate::platform::pages::FETCH_IS_COHERENT;
use crate::platform::{
    Access, Addr, Caller, Lanes, Pages, PlatformError, RuntimePlatform, SecondView, Span, Views,
    WriteSwitch,
};

bitflags::bitflags! {
    /// What the fake host can do. It refuses the rest as not permitted.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Features: u8 {
        /// [`Pages::protect`].
        const PROTECT = 1;
        /// [`SecondView`].
        const SECOND_VIEW = 2;
        /// [`WriteSwitch::can_guard_views`].
        const GUARDED_VIEWS = 4;
        /// [`WriteSwitch::commit_switched`].
        const SWITCHED_PAGES = 8;
        /// [`Pages::fetch_is_coherent`].
        const COHERENT_FETCH = 16;
    }
}

const NOT_PERMITTED: i32 = 1;

/// A memory file of the fake's. Any fork since it was made shares it with another process.
#[derive(Debug)]
pub struct FakeFile {
    forks: usize,
}

pub(super) struct State {
    features: Features,
    caller: Caller,
    /// Who last pretended to be the child of a fork, and how often that happened.
    survivor: Option<ThreadId>,
    generation: u32,
    /// By the address of each page of an alias: the page that it shows in, and its file.
    aliases: BTreeMap<Addr, (Addr, FakeFile)>,
    /// By ticket: what [`WriteSwitch::begin_write`] was given.
    open_writes: BTreeMap<usize, (Span, Option<Views>)>,
}

impl Default for State {
    fn default() -> Self {
        let mut features = Features::all();
        features.set(Features::COHERENT_FETCH, FETCH_IS_COHERENT);
        let (caller, aliases) = (Caller::default(), BTreeMap::new());
        Self {
            features,
            caller,
            survivor: None,
            generation: 0,
            aliases,
            open_writes: BTreeMap::new(),
        }
    }
}

impl State {
    pub(super) fn forget(&mut self, span: Span) {
        let mut open = self.open_writes.values();
        assert!(!open.any(|(written, _)| written.overlaps(span)), "{span} has an open write");
        self.aliases.extract_if(span.start()..span.end(), |_, _| true).for_each(drop);
    }

    fn assert_private(&self, file: &FakeFile) {
        assert_eq!(file.forks, self.caller.forks, "changed a file that another process maps");
    }
}

/// # Safety
///
/// Both spans are reserved, the caller's, equally long, and apart.
unsafe fn copy(from: Span, to: Span) {
    // SAFETY: the caller's promise.
    unsafe { to.start().as_ptr::<u8>().copy_from_nonoverlapping(from.start().as_ptr(), to.len()) }
}

impl Fake {
    /// Changes what the host can do. At first that is everything that this CPU can.
    pub fn set_features(&self, features: Features) {
        self.state().code.features = features;
    }

    /// Puts every caller from now on in `shard`.
    pub fn use_shard(&self, shard: usize) {
        self.state().code.caller.shard = shard % Self::LANES;
    }

    /// Pretends that the process forked: changing any existing memory file now panics, except for
    /// the chunks of open writes.
    pub fn fork(&self) {
        let code = &mut self.state().code;
        code.caller.forks += 1;
        for Views { alias, .. } in code.open_writes.values().filter_map(|&(_, views)| views) {
            let pages = code.aliases.range_mut(alias.start()..alias.end());
            pages.for_each(|(_, (_, file))| file.forks = code.caller.forks);
        }
    }

    /// Like [`fork`](Self::fork), and pretends that this is the child, with no thread but this.
    pub fn fork_into_child(&self) {
        self.fork();
        let code = &mut self.state().code;
        (code.survivor, code.generation) = (Some(thread::current().id()), code.generation + 1);
    }

    pub(super) fn has(&self, feature: Features) -> bool {
        self.state().code.features.contains(feature)
    }

    pub(super) fn require(
        &self,
        feature: Features,
        call: &'static str,
    ) -> Result<(), PlatformError> {
        let refusal = PlatformError::new(call, NOT_PERMITTED, "not a feature of this fake");
        self.has(feature).then_some(()).ok_or(refusal)
    }

    /// Makes the alias show the main view, as a part of `file`.
    fn link(&self, file: &FakeFile, views: Views) {
        // SAFETY: both views are reserved, and the caller's.
        unsafe { copy(views.main, views.alias) };
        let code = &mut self.state().code;
        code.assert_private(file);
        for offset in (0..views.main.len()).step_by(self.page_size()) {
            let [alias, main] = [views.alias, views.main].map(|view| view.split_at(offset).1);
            code.aliases.insert(alias.start(), (main.start(), FakeFile { forks: file.forks }));
        }
    }

    fn zeroed_page(&self, access: Access) -> impl Fn(Page, *mut u8) -> Page {
        assert!(!access.contains(Access::WRITE));
        move |_, bytes| {
            // SAFETY: `change_pages` passes a reserved page of the caller's.
            unsafe { bytes.write_bytes(0, self.page_size()) };
            Page::Protected(access)
        }
    }
}

// SAFETY: `while_writable` carries each store over to the main view.
unsafe impl SecondView for Fake {
    type File = FakeFile;

    fn create_file(&self) -> Result<FakeFile, PlatformError> {
        self.require(Features::SECOND_VIEW, "create_file")?;
        let mut state = self.state();
        state.admit("create_file")?;
        Ok(FakeFile { forks: state.code.caller.forks })
    }

    unsafe fn map_views(&self, file: &mut FakeFile, views: Views) -> Result<(), PlatformError> {
        let Views { main, access, .. } = views;
        self.change_pages("map_views", main, Event::MapViews(main), self.zeroed_page(access))?;
        self.link(file, views);
        Ok(())
    }

    unsafe fn move_views(&self, file: &mut FakeFile, views: Views) -> Result<(), PlatformError> {
        self.change_pages("move_views", views.main, Event::MoveViews(views.main), |page, _| {
            assert!(page == Page::Protected(views.access), "move_views: another access");
            page
        })?;
        self.link(file, views);
        Ok(())
    }

    unsafe fn unmap_views(
        &self,
        file: Option<&mut FakeFile>,
        views: Views,
    ) -> Result<(), PlatformError> {
        let event = Event::UnmapViews(views.main);
        self.change_pages("unmap_views", views.main, event, |_, _| Page::Reserved)?;
        let code = &mut self.state().code;
        if file.is_some() {
            let shown = code.aliases.range(views.alias.start()..views.alias.end());
            shown.for_each(|(_, (_, file))| code.assert_private(file));
        }
        code.forget(views.alias);
        Ok(())
    }
}

// SAFETY: the fake's pages can always be written.
unsafe impl WriteSwitch for Fake {
    fn can_guard_views(&self) -> Result<(), PlatformError> {
        self.require(Features::GUARDED_VIEWS, "can_guard_views")
    }

    unsafe fn commit_switched(&self, span: Span, access: Access) -> Result<(), PlatformError> {
        self.require(Features::SWITCHED_PAGES, "commit_switched")?;
        self.change_pages("commit_switched", span, Event::Commit(span), self.zeroed_page(access))
    }

    fn while_writable(&self, span: Span, store: impl FnOnce()) {
        store();
        let mut state = self.state();
        let pages = span.round_out(self.page_size()).unwrap();
        let mut shown = span;
        if let Some((main, _)) = state.code.aliases.get(&pages.start()) {
            let start = main.get() + (span.start().get() - pages.start().get());
            shown = Span::new(Addr::new(start), span.len()).unwrap();
            let files = state.code.aliases.range(pages.start()..pages.end());
            let mapped = files.inspect(|(_, (_, file))| state.code.assert_private(file)).count();
            assert_eq!(mapped * self.page_size(), pages.len(), "{span} is not all mapped");
            // SAFETY: both spans are the caller's, and lie in different reservations.
            unsafe { copy(span, shown) };
        } else {
            let switched = |page: &Page| matches!(page, Page::Protected(_));
            let pages = state.pages(pages, self.page_size());
            assert!(pages.is_some_and(|all| all.iter().all(switched)), "{span} is not switched");
        }
        state.events.push(Event::Store(shown));
    }

    unsafe fn begin_write(&self, span: Span, views: Option<Views>) -> Result<usize, PlatformError> {
        self.while_writable(span, || {});
        let mut state = self.state();
        state.admit("begin_write")?;
        let ticket = state.code.open_writes.last_key_value().map_or(0, |(last, _)| last + 1);
        state.code.open_writes.insert(ticket, (span, views));
        Ok(ticket)
    }

    /// Only now do the stores show in the main view.
    unsafe fn end_write(&self, ticket: usize) {
        let (span, _) = self.state().code.open_writes.remove(&ticket).expect("an open write");
        self.while_writable(span, || {});
    }

    fn for_each_open_write(&self, mut visit: impl FnMut(Span)) {
        let open = self.state().code.open_writes.clone();
        open.into_values().filter_map(|(_, views)| views).for_each(|views| visit(views.main));
    }
}

// SAFETY: `fork` only pretends.
unsafe impl Lanes for Fake {
    const LANES: usize = 3;

    fn enter<R>(&self, operation: impl FnOnce(Caller) -> R) -> R {
        let caller = self.state().code.caller;
        operation(caller)
    }

    fn thread_token(&self) -> usize {
        token_of(thread::current().id())
    }
}

// SAFETY: a test that pretends to be a child lets no other thread use what is then freed.
unsafe impl RuntimePlatform for Fake {
    type ThreadId = ThreadId;

    fn current_thread(&self) -> ThreadId {
        thread::current().id()
    }

    fn was_left_behind(&self, thread: ThreadId) -> bool {
        self.state().code.survivor.is_some_and(|survivor| survivor != thread)
    }

    fn generation(&self) -> u32 {
        self.state().code.generation
    }

    fn token_was_left_behind(&self, token: usize, _generation: u32) -> bool {
        self.state().code.survivor.is_some_and(|survivor| token_of(survivor) != token)
    }
}

fn token_of(thread: ThreadId) -> usize {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(thread) as usize | 1
}
