//! Interposers for the C library's functions that register a function to be called later.
//!
//! Each has the contract of the function that it replaces.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Mutex;

use jitport_core::platform::Addr;
use libc::pthread_key_t;

use super::handlers::{self, __cxa_atexit, __cxa_finalize, Kind, STATUS};
use super::{session_of, threads, with_current_call};
use crate::executor::loader::library_symbol;
use crate::fork_locks::locked;

type Plain = unsafe extern "C" fn();
type Destructor = unsafe extern "C" fn(*mut c_void);

unsafe extern "C" {
    fn __cxa_thread_atexit_impl(run: Destructor, object: *mut c_void, library: *const ()) -> c_int;
    fn __cxa_at_quick_exit(function: Plain, library: *const u8) -> c_int;
    fn __register_atfork(
        before: Option<Plain>,
        in_parent: Option<Plain>,
        in_child: Option<Plain>,
        library: *const u8,
    ) -> c_int;
}

pub(super) fn interposer(name: &[u8]) -> Option<*const ()> {
    Some(match name {
        b"atexit" => atexit as _,
        b"on_exit" => on_exit as _,
        b"__cxa_atexit" => cxa_atexit as _,
        b"__cxa_thread_atexit" | b"__cxa_thread_atexit_impl" => cxa_thread_atexit as _,
        b"at_quick_exit" | b"__cxa_at_quick_exit" => at_quick_exit as _,
        b"pthread_atfork" | b"__register_atfork" => pthread_atfork as _,
        b"pthread_key_create" | b"__pthread_key_create" => pthread_key_create as _,
        b"pthread_key_delete" | b"tss_delete" => pthread_key_delete as _,
        b"tss_create" => tss_create as _,
        _ => return None,
    })
}

fn address(function: Option<Plain>) -> Addr {
    function.map_or(Addr::NULL, |function| Addr::from_ptr(function as *const ()))
}

pub(super) unsafe extern "C" fn atexit(function: Plain) -> c_int {
    // SAFETY: a function without parameters ignores an argument, as the C library assumes too.
    unsafe {
        cxa_atexit(std::mem::transmute::<Plain, Destructor>(function), ptr::null_mut(), ptr::null())
    }
}

pub(super) unsafe extern "C" fn cxa_atexit(
    function: Destructor,
    argument: *mut c_void,
    library: *const (),
) -> c_int {
    let needs = [Addr::from_ptr(function as *const ()), Addr::from_ptr(argument), Addr::NULL];
    let Some(session) = session_of(&needs) else {
        // SAFETY: the caller's promise. None of it is JIT'd memory.
        return unsafe { __cxa_atexit(function as _, argument, ptr::null()) };
    };
    // SAFETY: the caller's promise, and the handler runs while what it needs is there.
    let work = move || unsafe { function(needs[1].as_ptr()) };
    handlers::add(session, Kind::Exit, Addr::from_ptr(library), needs, work);
    0
}

type OnExit = unsafe extern "C" fn(c_int, *mut c_void);

unsafe extern "C" fn on_exit(function: OnExit, argument: *mut c_void) -> c_int {
    let needs = [Addr::from_ptr(function as *const ()), Addr::from_ptr(argument), Addr::NULL];
    let Some(session) = session_of(&needs) else {
        type Register = unsafe extern "C" fn(OnExit, *mut c_void) -> c_int;
        // SAFETY: the caller's promise. None of it is JIT'd memory.
        let real = unsafe { library_symbol::<Register>(c"on_exit") };
        // SAFETY: as above.
        return real.map_or(-1, |real| unsafe { real(function, argument) });
    };
    // SAFETY: the caller's promise, and the handler runs while what it needs is there.
    let work = move || unsafe { function(STATUS.get(), needs[1].as_ptr()) };
    handlers::add(session, Kind::Exit, Addr::NULL, needs, work);
    0
}

unsafe extern "C" fn cxa_thread_atexit(
    function: Destructor,
    object: *mut c_void,
    library: *const (),
) -> c_int {
    extern "C" fn at_thread_end(id: *mut c_void) {
        handlers::run_one(id.addr() as u64);
    }
    let ours = at_thread_end as *const ();
    let (needs, library) = (Addr::from_ptr(function as *const ()), Addr::from_ptr(library));
    // A thread that the program started needs no record, since code is not freed while it lives.
    let session = session_of(&[needs, library]).filter(|_| threads::current_session().is_none());
    let Some(session) = session else {
        // SAFETY: the caller's promise.
        return unsafe { __cxa_thread_atexit_impl(function, object, ours) };
    };
    let kind = with_current_call(|_| Kind::ThreadLocal).unwrap_or(Kind::ForeignThreadLocal);
    let object = Addr::from_ptr(object);
    // SAFETY: the caller's promise. The object lives as long as its thread, which is a worker or
    // runs this before it ends.
    let work = move || unsafe { function(object.as_ptr()) };
    let id = handlers::add(session, kind, library, [needs, Addr::NULL, Addr::NULL], work);
    if kind == Kind::ThreadLocal {
        return 0;
    }
    // SAFETY: the function takes any argument.
    unsafe {
        __cxa_thread_atexit_impl(at_thread_end, ptr::without_provenance_mut(id as usize), ours)
    }
}

/// The C library removes these registrations only by `__dso_handle`, in `__cxa_finalize`. So each is
/// made under a new handle of its own, which is finalized when the memory at `needs` is freed.
fn register_until_freed(needs: [Addr; 3], register: impl FnOnce(*const u8) -> c_int) -> c_int {
    let Some(session) = session_of(&needs) else { return register(ptr::null()) };
    let library = Box::new(0u8);
    let error = register(&raw const *library);
    // SAFETY: no exit handler is registered under this library, so nothing runs.
    let undo = move || unsafe { __cxa_finalize(Box::as_ref(&library)) };
    handlers::add(session, Kind::Undo, Addr::NULL, needs, undo);
    error
}

unsafe extern "C" fn at_quick_exit(function: Plain) -> c_int {
    // SAFETY: the caller's promise.
    let register = |library| unsafe { __cxa_at_quick_exit(function, library) };
    register_until_freed([Some(function), None, None].map(address), register)
}

unsafe extern "C" fn pthread_atfork(
    before: Option<Plain>,
    in_parent: Option<Plain>,
    in_child: Option<Plain>,
) -> c_int {
    // SAFETY: the caller's promise.
    let register = |library| unsafe { __register_atfork(before, in_parent, in_child, library) };
    register_until_freed([before, in_parent, in_child].map(address), register)
}

/// The keys that programs have made, with the handler that deletes each. A process has only 1,024.
static KEYS: Mutex<BTreeMap<pthread_key_t, u64>> = Mutex::new(BTreeMap::new());

/// The destructor does not run for the thread that ran `main`, as it does not natively.
unsafe extern "C" fn pthread_key_create(
    place: *mut pthread_key_t,
    destructor: Option<Destructor>,
) -> c_int {
    let function = destructor.map_or(ptr::null(), |function| function as *const ());
    let needs = [Addr::from_ptr(place), Addr::from_ptr(function), Addr::NULL];
    // SAFETY: the caller's promise. The key is deleted when the code that could use it is freed.
    unsafe {
        let error = libc::pthread_key_create(place, destructor);
        if let Some(session) = session_of(&needs).filter(|_| error == 0) {
            let key = *place;
            let delete = move || _ = pthread_key_delete(key);
            let id = handlers::add(session, Kind::Undo, Addr::NULL, needs, delete);
            // An entry is left over if a library, which has no interposer, deleted the same key.
            locked(&KEYS, |keys| keys.insert(key, id)).and_then(handlers::remove);
        }
        error
    }
}

unsafe extern "C" fn pthread_key_delete(key: pthread_key_t) -> c_int {
    locked(&KEYS, |keys| keys.remove(&key)).and_then(handlers::remove);
    // SAFETY: the caller's promise.
    unsafe { libc::pthread_key_delete(key) }
}

unsafe extern "C" fn tss_create(place: *mut pthread_key_t, run: Option<Destructor>) -> c_int {
    // SAFETY: the caller's promise. In glibc the two kinds of key are one.
    threads::c11_status(unsafe { pthread_key_create(place, run) })
}
