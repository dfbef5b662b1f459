//! The start and the end of the programs that an executor runs.
//!
//! A native program ends with its process. JIT'd code goes earlier, so whatever it has left with
//! the C library must be run or undone first. It gets stand-ins for the functions that leave such
//! things, which keep a record. A program ends at the first of these:
//!
//! - its `main` returns, or it calls `exit`;
//! - the ORC runtime closes it;
//! - the controller frees its code;
//! - the connection ends.

#![allow(unsafe_code, reason = "stands between JIT'd code and the C library")]

mod handlers;
mod orc_runtime;
mod references;
mod registrars;
mod segments;
mod start;
mod streams;
mod threads;

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use jitport_core::platform::{Addr, Span};

pub(super) use orc_runtime::Observed;
pub(super) use segments::{Loaded, note_region, segment_at, segments_in, segments_of_region};
pub(super) use start::Hosted;
pub(super) use threads::{Need, has_threads, need_of};

use super::barrier::stop_cpp_exceptions;
use super::services::StandIn;

/// Names a [`Session`] in the process's records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SessionId(u64);

/// The programs of one executor. Dropping it ends them.
#[derive(Debug)]
pub(super) struct Session {
    id: SessionId,
    running_mains: AtomicUsize,
    runtime: Mutex<Option<orc_runtime::Runtime>>,
}

/// The call that a thread is running for the controller.
struct Running<'a> {
    session: &'a Session,
    args: &'a [u8],
    /// The first handler that can have been registered during it.
    first_handler: u64,
    /// The library and the address of the `main` that the ORC runtime is about to call.
    entry: Cell<Option<(Addr, Addr)>>,
}

thread_local! {
    // It has no destructor, so it works while a thread or the process ends.
    static RUNNING: Cell<*const Running<'static>> = const { Cell::new(ptr::null()) };
}

/// `None` on any thread but an executor's own.
fn with_running<R>(look: impl FnOnce(&Running<'_>) -> R) -> Option<R> {
    // SAFETY: `during_call` resets the pointer before its target goes.
    unsafe { RUNNING.get().as_ref() }.map(look)
}

/// The session for which this thread works, or else the one that has loaded one of `addrs`.
fn session_of(addrs: &[Addr]) -> Option<SessionId> {
    with_running(|running| running.session.id)
        .or_else(threads::current_session)
        .or_else(|| addrs.iter().find_map(|&addr| Some(segment_at(addr)?.session)))
}

impl Session {
    pub(super) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = SessionId(NEXT.fetch_add(1, Ordering::Relaxed));
        Self { id, running_mains: AtomicUsize::new(0), runtime: Mutex::default() }
    }

    pub(super) fn id(&self) -> SessionId {
        self.id
    }

    /// Runs a call of the controller's that has these arguments.
    pub(super) fn during_call<R>(&self, args: &[u8], call: impl FnOnce() -> R) -> R {
        struct Restore(*const Running<'static>);
        impl Drop for Restore {
            fn drop(&mut self) {
                RUNNING.set(self.0);
            }
        }
        let first_handler = handlers::next_id();
        let running = Running { session: self, args, first_handler, entry: Cell::new(None) };
        let _restore = Restore(RUNNING.replace((&raw const running).cast()));
        call()
    }

    /// Runs the exit handlers that are left, and flushes what the programs have written.
    pub(super) fn end(&self) {
        if has_left_work() {
            self.during_call(&[], || handlers::run(|handler| handler.session == self.id));
            streams::flush();
        }
    }

    /// Keeps `value` until the threads that the programs started have ended.
    pub(super) fn keep_for_threads(&self, value: impl Send + 'static) {
        threads::keep(self.id, value);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        stop_cpp_exceptions(|| self.end());
    }
}

/// What JIT'd code gets in place of the process's function of this name. Threads are started by
/// the `pthread_create` of `below`, if it has one.
pub(super) fn stand_in(name: &[u8], below: StandIn) -> Option<Addr> {
    if cfg!(not(target_env = "gnu")) {
        return None;
    }
    references::note_look_up(name);
    streams::stand_in(name)
        .or_else(|| registrars::stand_in(name))
        .or_else(|| threads::stand_in(name, below))
        .map(Addr::from_ptr)
}

/// Whether any code may have left something behind. Until then, freeing code needs no care.
pub(super) fn has_left_work() -> bool {
    handlers::next_id() > handlers::FIRST_ID || threads::were_started() || streams::need_care()
}

/// The controller is freeing these segments, which are all still there.
pub(super) fn finish<'a>(segments: impl Iterator<Item = &'a Loaded> + Clone) {
    handlers::run_within(segments.map(|segment| segment.span));
    if streams::need_care() {
        streams::flush();
    }
}

/// The pages of `span` are about to lose their contents, so nothing may point to them any more.
pub(super) fn forget(span: Span) {
    handlers::undo_within(span);
    if segments::remove_within(span) {
        streams::detach_buffers(span);
        references::clear(span);
    }
}

/// A function or variable of a library that may not be loaded.
///
/// # Safety
///
/// `T` is a pointer to it.
unsafe fn library_symbol<T>(name: &CStr) -> Option<T> {
    // SAFETY: the caller's promise.
    unsafe {
        let addr: *mut c_void = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (!addr.is_null()).then(|| std::mem::transmute_copy(&addr))
    }
}
