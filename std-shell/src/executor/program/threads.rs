//! The threads that programs start, whose code must not be freed for as long as they live.
//!
//! Interposers for `pthread_create`, `thrd_create` and `std::thread` record each thread, and the
//! destructor of a pthread key removes the record. What a thread will run cannot be known, so
//! [`Need`] estimates it from the order in which code was loaded and threads were started.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{mem, ptr};

use jitport_core::platform::Addr;
use libc::{pthread_attr_t, pthread_key_t, pthread_t};

use super::segments::{self, LoadedSegment};
use super::{SessionId, session_of};
use crate::dispatch::spawn;
use crate::executor::loader::library_symbol;
use crate::executor::{crash, process};
use crate::fork_locks::locked;

/// How sure it is that a thread needs some code.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::executor) enum Need {
    None,
    /// The code was loaded after the thread started.
    Possible,
    /// It was loaded before.
    Likely,
    /// The thread started in it, or has outlived a `main` that returned after it was loaded.
    Sure,
}

struct Thread {
    /// An address in the code that it started with.
    entry: Addr,
    /// Regions with lower serial numbers were loaded before it started.
    started_at: u64,
    /// If it has outlived its `main`: regions with lower numbers were loaded before that returned.
    outlived_at: Option<u64>,
}

/// A thread's session, and how many threads had been started before it.
type Key = (SessionId, u64);

struct Threads {
    alive: BTreeMap<Key, Thread>,
    /// What is dropped once a session has no threads.
    deferred: BTreeMap<SessionId, Vec<Box<dyn Send>>>,
    /// The key whose destructor tells that a thread is ending.
    sentinel: Option<pthread_key_t>,
}

static THREADS: Mutex<Threads> =
    Mutex::new(Threads { alive: BTreeMap::new(), deferred: BTreeMap::new(), sentinel: None });
static STARTED: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static CURRENT: Cell<Option<Key>> = const { Cell::new(None) };
}

impl Threads {
    fn of(&mut self, session: SessionId) -> impl Iterator<Item = (&Key, &mut Thread)> {
        self.alive.range_mut((session, 0)..=(session, u64::MAX))
    }
}

/// How many threads programs have started.
pub(super) fn started() -> u64 {
    STARTED.load(Ordering::Relaxed)
}

/// The session whose program started this thread.
pub(super) fn current_session() -> Option<SessionId> {
    CURRENT.get().map(|(session, _)| session)
}

pub(in crate::executor) fn has_threads(session: SessionId) -> bool {
    started() > 0 && locked(&THREADS, |threads| threads.of(session).next().is_some())
}

pub(in crate::executor) fn has_any_threads() -> bool {
    locked(&THREADS, |threads| !threads.alive.is_empty())
}

/// The greatest need that any thread has of `segments`, which are all one session's.
pub(in crate::executor) fn need_of(segments: &[LoadedSegment]) -> Need {
    let Some(oldest) = segments.iter().min_by_key(|it| it.serial) else { return Need::None };
    let need = |thread: &Thread| {
        if thread.outlived_at > Some(oldest.serial)
            || segments.iter().any(|segment| segment.span.contains(thread.entry))
        {
            return Need::Sure;
        }
        if thread.started_at > oldest.serial { Need::Likely } else { Need::Possible }
    };
    locked(&THREADS, |threads| threads.of(oldest.session).map(|(_, thread)| need(thread)).max())
        .unwrap_or(Need::None)
}

/// Marks the threads that have outlived a `main`. `first` is what [`started`] was when it began.
pub(super) fn note_end_of_main(session: SessionId, first: u64) {
    locked(&THREADS, |threads| {
        for (_, thread) in threads.of(session).filter(|((_, number), _)| *number >= first) {
            thread.outlived_at.get_or_insert(segments::next_serial());
        }
    });
}

/// Drops `value` once the session has no threads, which may be now.
pub(super) fn drop_after_threads(session: SessionId, value: impl Send + 'static) {
    let mut value = Some(Box::new(value) as Box<dyn Send>);
    locked(&THREADS, |threads| {
        if threads.of(session).next().is_some() {
            threads.deferred.entry(session).or_default().extend(value.take());
        }
    });
}

/// Records a new thread. Returns `None` if the process has no pthread key left for the sentinel.
fn note_start(session: SessionId, entry: Addr) -> Option<(Key, pthread_key_t)> {
    let key = (session, STARTED.fetch_add(1, Ordering::Relaxed));
    locked(&THREADS, |threads| {
        let mut new = 0;
        // SAFETY: the destructor takes any value.
        let make = |new| unsafe { libc::pthread_key_create(new, Some(sentinel_destructor)) };
        threads.sentinel = threads.sentinel.or_else(|| (make(&raw mut new) == 0).then_some(new));
        let (sentinel, started_at) = (threads.sentinel?, segments::next_serial());
        threads.alive.insert(key, Thread { entry, started_at, outlived_at: None });
        Some((key, sentinel))
    })
}

fn note_end(key @ (session, _): Key) {
    let deferred = locked(&THREADS, |threads| {
        threads.alive.remove(&key);
        let was_last = threads.of(session).next().is_none();
        was_last.then(|| threads.deferred.remove(&session)).flatten()
    });
    // Dropping an executor runs exit handlers, which a thread cannot do once its thread-local
    // variables are destroyed. So a new thread does it, and if none can start, the values leak.
    if let Some(deferred) = deferred.map(mem::ManuallyDrop::new) {
        let _ =
            spawn(c"jitport-cleanup", 1 << 20, || drop(mem::ManuallyDrop::into_inner(deferred)));
    }
}

/// The destructors of pthread keys are the last of a program's code that a thread runs. The C
/// library calls them in up to four rounds. This one sets its key again until the third round, so
/// that it comes after the program's. The fourth is left to sanitizers, which end the thread there.
extern "C" fn sentinel_destructor(round: *mut c_void) {
    match locked(&THREADS, |threads| threads.sentinel).filter(|_| round.addr() < 3) {
        // SAFETY: the key is never deleted.
        Some(key) => _ = unsafe { libc::pthread_setspecific(key, round.wrapping_byte_add(1)) },
        None => CURRENT.take().into_iter().for_each(note_end),
    }
}

const STD_THREAD: &CStr =
    c"_ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE";

pub(super) fn interposer(name: &[u8]) -> Option<*const ()> {
    match name {
        b"pthread_create" => Some(pthread_create as _),
        b"thrd_create" => Some(thrd_create as _),
        _ => (name == STD_THREAD.to_bytes()).then_some(start_std_thread as _),
    }
}

/// `pthread_exit` and cancellation unwind through a thread's first function.
type Start = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;

/// Like `pthread_create`, for a thread that begins with the code at `entry`.
unsafe fn create(
    thread: *mut pthread_t,
    attributes: *const pthread_attr_t,
    (start, argument): (Start, *mut c_void),
    entry: Addr,
) -> c_int {
    type Launch = (Start, *mut c_void, Option<(Key, pthread_key_t)>);
    unsafe extern "C-unwind" fn begin(launch: *mut c_void) -> *mut c_void {
        // SAFETY: this is the box made below, and the call that the thread's creator asked for.
        unsafe {
            let (start, argument, record) = *Box::from_raw(launch.cast::<Launch>());
            if crash::are_reported() {
                crash::prepare_thread();
            }
            if let Some((key, sentinel)) = record {
                CURRENT.set(Some(key));
                libc::pthread_setspecific(sentinel, ptr::without_provenance(1));
            }
            start(argument)
        }
    }
    let record = match session_of(&[entry]).map(|session| note_start(session, entry)) {
        Some(None) => return libc::EAGAIN,
        record => record.flatten(),
    };
    process::share_mask();
    let launch = Box::into_raw(Box::<Launch>::new((start, argument, record)));
    // SAFETY: the caller's promise. The two function types differ only in what Rust assumes of a
    // call, and libc makes the call. Without a thread, the box is still ours.
    unsafe {
        let begin = mem::transmute::<Start, extern "C" fn(*mut c_void) -> *mut c_void>(begin);
        let error = libc::pthread_create(thread, attributes, begin, launch.cast());
        if error != 0 {
            drop(Box::from_raw(launch));
            record.into_iter().for_each(|(key, _)| note_end(key));
        }
        error
    }
}

unsafe extern "C" fn pthread_create(
    thread: *mut pthread_t,
    attributes: *const pthread_attr_t,
    start: Start,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { create(thread, attributes, (start, argument), Addr::from_ptr(start as *const ())) }
}

/// What a function of `<threads.h>` returns for this error number.
pub(super) fn c11_status(error: c_int) -> c_int {
    const THRD_ERROR: c_int = 2;
    const THRD_NOMEM: c_int = 3;
    match error {
        0 => 0,
        libc::ENOMEM => THRD_NOMEM,
        _ => THRD_ERROR,
    }
}

/// `start` returns an `int`, which is the part of the register that `thrd_join` reads.
unsafe extern "C" fn thrd_create(thread: *mut pthread_t, start: Start, arg: *mut c_void) -> c_int {
    // SAFETY: the caller's promise. In glibc the two kinds of thread are one.
    c11_status(unsafe { pthread_create(thread, ptr::null(), start, arg) })
}

/// The virtual functions of libstdc++'s `std::thread::_State`.
#[repr(C)]
struct StateTable {
    _destroy: unsafe extern "C-unwind" fn(*mut State),
    delete: unsafe extern "C-unwind" fn(*mut State),
    run: unsafe extern "C-unwind" fn(*mut State),
}

#[repr(C)]
struct State(*const StateTable);

/// Deletes the state also when `pthread_exit` or cancellation unwinds its thread.
struct OwnedState(*mut State);

impl Drop for OwnedState {
    fn drop(&mut self) {
        // SAFETY: the thread owns the state, and this is its own method.
        unsafe { ((*(*self.0).0).delete)(self.0) }
    }
}

/// Replaces `std::thread::_M_start_thread`, whose own call of `pthread_create` would bypass our
/// interposer. `state` points to a `unique_ptr`.
unsafe extern "C-unwind" fn start_std_thread(
    thread: *mut pthread_t,
    state: *mut *mut State,
    _dependency: *const (),
) {
    unsafe extern "C-unwind" fn run(state: *mut c_void) -> *mut c_void {
        let state = OwnedState(state.cast());
        // SAFETY: this is the state's own method.
        unsafe { ((*(*state.0).0).run)(state.0) };
        ptr::null_mut()
    }
    // SAFETY: the caller's promise. The thread takes the state over only if it starts.
    unsafe {
        let entry = Addr::from_ptr((*(**state).0).run as *const ());
        match create(thread, ptr::null(), (run, (*state).cast()), entry) {
            0 => *state = ptr::null_mut(),
            error => {
                type Throw = unsafe extern "C-unwind" fn(c_int) -> !;
                library_symbol::<Throw>(c"_ZSt20__throw_system_errori")
                    .map_or_else(|| libc::abort(), |throw| throw(error))
            }
        }
    }
}
