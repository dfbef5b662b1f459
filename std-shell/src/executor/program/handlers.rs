//! What programs have registered with the C library, to be run or undone before their code is freed.
//!
//! The C library cannot remove a single exit handler. So the handlers are kept here, and the C
//! library gets a trampoline with each handler's id, which does nothing if that handler has already
//! run. A call of `exit` thus runs them in the native order, among those of shared libraries.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use jitport_core::platform::{Addr, Span};

use super::{SessionId, streams, with_current_call};
use crate::executor::barrier::stop_cpp_exceptions;
use crate::fork_locks::locked;

unsafe extern "C" {
    /// glibc calls `function` with `argument` and the exit status.
    pub(super) fn __cxa_atexit(function: *const (), argument: *mut c_void, dso: *const u8)
    -> c_int;
    pub(super) fn __cxa_finalize(library: *const u8);
}

/// When a handler is due. If several kinds are due at once, those listed later run first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    /// When its memory is freed. It removes a registration, and runs none of the program's code.
    Undo,
    /// At the program's end.
    Exit,
    /// A destructor of a thread-local variable on a thread that is neither a worker nor the
    /// program's: when that thread ends, or before the code is freed.
    ForeignThreadLocal,
    /// The same on a worker, which plays the part of the main thread: at the program's end.
    ThreadLocal,
}

pub(super) struct Handler {
    pub(super) kind: Kind,
    pub(super) session: SessionId,
    /// The `__dso_handle` of the code that registered it, or null.
    pub(super) library: Addr,
    /// It is due before the memory at any of these addresses, or at `library`, is freed.
    pub(super) needs: [Addr; 3],
    pub(super) id: u64,
    pub(super) work: Box<dyn FnOnce() + Send>,
}

impl Handler {
    fn run(self) {
        stop_cpp_exceptions(self.work);
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = Addr> + use<> {
        self.needs.into_iter().chain([self.library]).filter(|addr| !addr.is_null())
    }
}

struct Registry {
    handlers: BTreeMap<u64, Handler>,
    by_address: BTreeSet<(Addr, u64)>,
    /// How many handlers are due at an exit.
    due_at_exit: usize,
    /// How many ids the C library holds, including those of handlers that have run.
    in_libc: usize,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    handlers: BTreeMap::new(),
    by_address: BTreeSet::new(),
    due_at_exit: 0,
    in_libc: 0,
});

/// Its address is the `__dso_handle` under which the trampolines are registered.
static DSO_HANDLE: u8 = 0;

pub(super) const FIRST_ID: u64 = 1;
static NEXT_ID: AtomicU64 = AtomicU64::new(FIRST_ID);

thread_local! {
    /// What `main` returned or `exit` was given, for the handlers of `on_exit`.
    pub(super) static STATUS: Cell<c_int> = const { Cell::new(0) };
    static IS_EXITING: Cell<bool> = const { Cell::new(false) };
    static IS_PURGING: Cell<bool> = const { Cell::new(false) };
}

impl Kind {
    fn is_due_at_exit(self) -> bool {
        matches!(self, Self::Exit | Self::ThreadLocal)
    }
}

impl Registry {
    fn remove(&mut self, id: u64) -> Option<Handler> {
        let handler = self.handlers.remove(&id)?;
        handler.addresses().for_each(|addr| _ = self.by_address.remove(&(addr, id)));
        self.due_at_exit -= usize::from(handler.kind.is_due_at_exit());
        Some(handler)
    }

    fn within(&self, span: Span) -> impl Iterator<Item = &Handler> {
        self.by_address.range((span.start(), 0)..(span.end(), 0)).map(|(_, id)| &self.handlers[id])
    }
}

pub(super) fn next_id() -> u64 {
    NEXT_ID.load(Ordering::Relaxed)
}

/// Returns the new handler's id.
pub(super) fn add(
    session: SessionId,
    kind: Kind,
    library: Addr,
    needs: [Addr; 3],
    work: impl FnOnce() + Send + 'static,
) -> u64 {
    let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
    let handler = Handler { kind, session, library, needs, id, work: Box::new(work) };
    locked(&REGISTRY, |registry| {
        registry.by_address.extend(handler.addresses().map(|addr| (addr, id)));
        registry.handlers.insert(id, handler);
        registry.due_at_exit += usize::from(kind.is_due_at_exit());
        registry.in_libc += usize::from(kind.is_due_at_exit());
    });
    if kind.is_due_at_exit() {
        register_trampoline(id);
    }
    id
}

/// Removes a handler without running it.
pub(super) fn remove(id: u64) -> Option<Handler> {
    locked(&REGISTRY, |registry| registry.remove(id))
}

/// Runs a handler, unless it has run.
pub(super) fn run_one(id: u64) {
    remove(id).into_iter().for_each(Handler::run);
}

/// Runs the handlers for which `is_due` holds, in the order of a program's end.
pub(super) fn run(is_due: impl Fn(&Handler) -> bool) {
    run_found(|registry| registry.handlers.values().filter(|it| is_due(it)).map(rank).collect());
}

/// Runs the handlers that need memory in `spans`.
pub(super) fn run_within(spans: impl Iterator<Item = Span> + Clone) {
    run_found(|registry| spans.clone().flat_map(|span| registry.within(span)).map(rank).collect());
}

fn rank(handler: &Handler) -> (Kind, u64) {
    (handler.kind, handler.id)
}

fn run_found(find: impl Fn(&Registry) -> BTreeSet<(Kind, u64)>) {
    let (mut due, mut searched_up_to) = (BTreeSet::new(), None);
    loop {
        // A handler may register another, which must run next, so the search is repeated.
        if searched_up_to != Some(next_id()) {
            searched_up_to = Some(next_id());
            due = locked(&REGISTRY, |registry| find(registry));
        }
        match due.pop_last() {
            Some((kind, id)) if kind != Kind::Undo => run_one(id),
            _ => return purge_libc(),
        }
    }
}

/// Removes the handlers that need memory in `span`. Some of the program's memory may be freed
/// already, so only those of [`Kind::Undo`] run.
pub(super) fn undo_within(span: Span) {
    if next_id() == FIRST_ID {
        return;
    }
    let handlers: Vec<_> = locked(&REGISTRY, |registry| {
        let ids: Vec<_> = registry.within(span).map(|handler| handler.id).collect();
        ids.into_iter().filter_map(|id| registry.remove(id)).collect()
    });
    handlers.into_iter().filter(|it| it.kind == Kind::Undo).for_each(|handler| (handler.work)());
}

fn register_trampoline(id: u64) {
    let argument = ptr::without_provenance_mut(id as usize);
    // SAFETY: the function takes any argument. If there is no memory for it, the handler still runs
    // at every other kind of end.
    unsafe { __cxa_atexit(at_exit as _, argument, &raw const DSO_HANDLE) };
}

/// Keeps the C library's list from growing for ever. Once most of its trampolines are for handlers
/// that have run, all are removed and the live ones are registered again.
fn purge_libc() {
    let is_worthwhile = |registry: &mut Registry| registry.in_libc > 2 * registry.due_at_exit;
    if IS_EXITING.get() || !locked(&REGISTRY, is_worthwhile) {
        return;
    }
    IS_PURGING.set(true);
    // SAFETY: only `at_exit` is registered under this library.
    unsafe { __cxa_finalize(&raw const DSO_HANDLE) };
    IS_PURGING.set(false);
    let left: Vec<_> = locked(&REGISTRY, |registry| {
        registry.in_libc = registry.due_at_exit;
        registry.handlers.values().filter(|it| it.kind.is_due_at_exit()).map(|it| it.id).collect()
    });
    left.into_iter().for_each(register_trampoline);
}

/// Has a call of `exit` flush C++'s streams, also if no handler is ever registered.
pub(super) fn flush_at_exit() {
    // SAFETY: no handler has the id zero.
    unsafe { __cxa_atexit(at_exit as _, ptr::null_mut(), ptr::null()) };
}

/// The trampoline.
extern "C" fn at_exit(id: *mut c_void, status: c_int) {
    if IS_PURGING.get() {
        return;
    }
    STATUS.set(status);
    // Natively, `exit` first destroys its caller's thread-local objects, and no other thread's.
    if !IS_EXITING.replace(true)
        && let Some(session) = with_current_call(|running| running.session.id)
    {
        run(|handler| handler.kind == Kind::ThreadLocal && handler.session == session);
    }
    let handler = remove(id.addr() as u64);
    handler.filter(|it| it.kind == Kind::Exit).into_iter().for_each(Handler::run);
    if locked(&REGISTRY, |registry| registry.due_at_exit == 0) {
        streams::flush_cxx();
    }
}
