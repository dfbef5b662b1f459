//! Signal handlers, C++'s global handlers and environment variables that point into a program.
//!
//! All can be read back from their library, so they need no interposers. They are searched when
//! memory is freed, but only if some code has imported a function that sets them.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{mem, ptr};

use jitport_core::platform::{Addr, Span};

use super::{environ, segment_at};
use crate::executor::loader::library_symbol;
use crate::fork_locks::locked;

static MAY_SET_SIGNALS: AtomicBool = AtomicBool::new(false);
static MAY_SET_CXX_HANDLERS: AtomicBool = AtomicBool::new(false);
static MAY_SET_VARIABLES: AtomicBool = AtomicBool::new(false);

/// What each signal did before a program could change it.
static EARLIER: Mutex<BTreeMap<c_int, libc::sigaction>> = Mutex::new(BTreeMap::new());

/// The getters and setters of C++'s terminate handler and new handler.
const CXX_HANDLERS: [(&CStr, &CStr); 2] = [
    (c"_ZSt13get_terminatev", c"_ZSt13set_terminatePFvvE"),
    (c"_ZSt15get_new_handlerv", c"_ZSt15set_new_handlerPFvvE"),
];

/// By the getter of each, what it was before a program could change it. Null is the default.
static EARLIER_CXX: Mutex<BTreeMap<&CStr, Addr>> = Mutex::new(BTreeMap::new());

fn cxx_handler(getter: &CStr) -> Addr {
    // SAFETY: it returns a pointer to a function.
    let getter = unsafe { library_symbol::<extern "C" fn() -> *const u8>(getter) };
    getter.map_or(Addr::NULL, |get| Addr::from_ptr(get()))
}

pub(super) fn note_look_up(name: &[u8]) {
    if let Some(&(getter, _)) = CXX_HANDLERS.iter().find(|(_, setter)| setter.to_bytes() == name) {
        let handler = cxx_handler(getter);
        if segment_at(handler).is_none() {
            locked(&EARLIER_CXX, |earlier| earlier.insert(getter, handler));
        }
        MAY_SET_CXX_HANDLERS.store(true, Ordering::Relaxed);
    }
    match name {
        b"putenv" => MAY_SET_VARIABLES.store(true, Ordering::Relaxed),
        b"signal" | b"sigaction" | b"sigset" | b"bsd_signal" | b"sysv_signal"
        | b"__sysv_signal" => {
            let is_hosts = |(_, action): &(_, _)| segment_at(handler_of(action)).is_none();
            let actions: Vec<_> = actions().filter(is_hosts).collect();
            locked(&EARLIER, |earlier| earlier.extend(actions));
            MAY_SET_SIGNALS.store(true, Ordering::Relaxed);
        }
        _ => {}
    }
}

/// Resets the handlers, and copies the variables, that lie in `span`.
pub(super) fn clear(span: Span) {
    if MAY_SET_SIGNALS.load(Ordering::Relaxed) {
        actions().filter(|(_, action)| span.contains(handler_of(action))).for_each(restore);
    }
    if MAY_SET_CXX_HANDLERS.load(Ordering::Relaxed) {
        for (getter, setter) in CXX_HANDLERS.iter().filter(|it| span.contains(cxx_handler(it.0))) {
            let earlier = locked(&EARLIER_CXX, |all| all.get(getter).copied()).unwrap_or_default();
            // SAFETY: it takes and returns a pointer to a function.
            let setter = unsafe { library_symbol::<extern "C" fn(*mut u8) -> *mut u8>(setter) };
            setter.inspect(|set| _ = set(earlier.as_ptr()));
        }
    }
    if MAY_SET_VARIABLES.load(Ordering::Relaxed) {
        // SAFETY: `environ` is null, or a list of strings that ends with null.
        unsafe {
            let mut entry = environ;
            while !entry.is_null() && !(*entry).is_null() {
                if span.contains(Addr::from_ptr(*entry)) {
                    *entry = libc::strdup(*entry);
                }
                entry = entry.add(1);
            }
        }
    }
}

fn handler_of(action: &libc::sigaction) -> Addr {
    Addr::new(action.sa_sigaction as u64)
}

fn actions() -> impl Iterator<Item = (c_int, libc::sigaction)> {
    // SAFETY: zeros are a valid action, and this only reads.
    (1..=libc::SIGRTMAX()).filter_map(|signal| unsafe {
        let mut action = mem::zeroed();
        (libc::sigaction(signal, ptr::null(), &raw mut action) == 0).then_some((signal, action))
    })
}

fn restore((signal, _): (c_int, libc::sigaction)) {
    extern "C" fn ignore(_: c_int) {}
    // SAFETY: zeros are the default action, and any other here was in force before.
    unsafe {
        let earlier = locked(&EARLIER, |earlier| earlier.get(&signal).copied());
        let mut action = earlier.unwrap_or(mem::zeroed());
        // Natively a program's timers end with it. Here they go on, and must not kill the process.
        let is_timers = matches!(signal, libc::SIGALRM | libc::SIGVTALRM | libc::SIGPROF)
            || signal >= libc::SIGRTMIN();
        if is_timers && action.sa_sigaction == libc::SIG_DFL {
            (action.sa_sigaction, action.sa_flags) =
                (ignore as *const () as usize, libc::SA_RESTART);
        }
        libc::sigaction(signal, &raw const action, ptr::null_mut());
    }
}
