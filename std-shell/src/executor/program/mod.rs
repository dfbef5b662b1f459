//! The start and the end of the programs that an executor runs.
//!
//! A native program ends with its process. JIT'd code is freed earlier, so whatever it has
//! registered with the C library must be run or undone first. The executor therefore resolves the
//! functions that register such things to *interposers* of its own, which keep a record. A program
//! ends at the first of these:
//!
//! - its `main` returns, or it calls `exit`;
//! - the ORC runtime closes it;
//! - the controller frees its code;
//! - the connection ends.

#![allow(unsafe_code, reason = "stands between JIT'd code and the C library")]

mod handlers;
mod once;
mod orc_runtime;
mod references;
mod registrars;
mod segments;
mod start;
mod streams;
mod threads;

use std::cell::Cell;
use std::ffi::c_char;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use jitport_core::platform::{Addr, Span};

pub(super) use orc_runtime::{InterceptedPeer, jump_to};
pub(super) use segments::{
    LoadedSegment, note_region, segment_at, segments_in, segments_of_region,
};
pub(super) use start::HostedMain;
pub(super) use threads::{Need, has_any_threads, has_threads, need_of};

use super::barrier::stop_cpp_exceptions;

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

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
struct CurrentCall<'a> {
    session: &'a Session,
    args: &'a [u8],
    /// Handlers with this id or a higher one were registered after the call began.
    first_handler: u64,
    /// The library and the address of the `main` that the ORC runtime is about to call.
    entry: Cell<Option<(Addr, Addr)>>,
}

thread_local! {
    // It has no destructor, so it works while a thread or the process ends.
    static CURRENT_CALL: Cell<*const CurrentCall<'static>> = const { Cell::new(ptr::null()) };
}

/// Lends the call that this thread is running for the controller, if it is running one.
fn with_current_call<R>(read: impl FnOnce(&CurrentCall<'_>) -> R) -> Option<R> {
    // SAFETY: `during_call` resets the pointer before its target is dropped.
    unsafe { CURRENT_CALL.get().as_ref() }.map(read)
}

/// The session for which this thread works, or else the one that owns memory at one of `addrs`.
fn session_of(addrs: &[Addr]) -> Option<SessionId> {
    with_current_call(|running| running.session.id)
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
        struct Restore(*const CurrentCall<'static>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT_CALL.set(self.0);
            }
        }
        let first_handler = handlers::next_id();
        let running = CurrentCall { session: self, args, first_handler, entry: Cell::new(None) };
        let _restore = Restore(CURRENT_CALL.replace((&raw const running).cast()));
        call()
    }

    /// Runs the exit handlers that are left, and flushes what the programs have written.
    pub(super) fn end(&self) {
        if needs_cleanup() {
            self.during_call(&[], || handlers::run(|handler| handler.session == self.id));
            streams::flush();
        }
    }

    /// Keeps `value` until the threads that the programs started have ended.
    pub(super) fn keep_for_threads(&self, value: impl Send + 'static) {
        threads::drop_after_threads(self.id, value);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        stop_cpp_exceptions(|| self.end());
    }
}

/// The function that JIT'd code gets in place of the process's `name`.
pub(super) fn interposer(name: &[u8]) -> Option<Addr> {
    if cfg!(not(target_env = "gnu")) {
        // The interposers need glibc, but a thread still needs its signal stack.
        let is_needed = name == b"pthread_create" && super::crash::are_reported();
        return threads::interposer(name).filter(|_| is_needed).map(Addr::from_ptr);
    }
    references::note_look_up(name);
    streams::interposer(name)
        .or_else(|| registrars::interposer(name))
        .or_else(|| threads::interposer(name))
        .or_else(|| once::interposer(name))
        .map(Addr::from_ptr)
}

/// Whether any code has registered a handler, started a thread or changed a stream. Until then,
/// freeing code skips all of this module.
pub(super) fn needs_cleanup() -> bool {
    handlers::next_id() > handlers::FIRST_ID || threads::started() > 0 || streams::need_cleanup()
}

/// Runs the handlers that need these segments, which the controller is about to free.
pub(super) fn finish<'a>(segments: impl Iterator<Item = &'a LoadedSegment> + Clone) {
    handlers::run_within(segments.map(|segment| segment.span));
    if streams::need_cleanup() {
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
