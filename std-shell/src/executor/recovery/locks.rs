//! The locks that a cell holds. An abandoned cell runs no destructor, so they are released for it.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_int, c_void};
use std::mem::{self, ManuallyDrop};

use super::cell;
use crate::executor::loader::library_symbol;

/// The libraries' functions that take or release a lock. Some return nothing.
type LockFunction = unsafe extern "C-unwind" fn(*mut c_void) -> c_int;

thread_local! {
    /// Each with the name of the function that undoes it. Workers never exit, so this is not freed.
    static HELD: RefCell<ManuallyDrop<Vec<(*mut c_void, &'static CStr)>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
    static IS_IN_INTERPOSER: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is in the library's function that an interposer has called.
pub(super) fn is_in_interposer() -> bool {
    IS_IN_INTERPOSER.get()
}

/// An interposer for the function `$name`, which does `$then` with the lock and what that returned.
macro_rules! interposer {
    ($name:literal, $then:expr) => {{
        unsafe extern "C-unwind" fn interposer(lock: *mut c_void) -> c_int {
            IS_IN_INTERPOSER.set(true);
            // SAFETY: the caller's promise, which is the one that the library asks for.
            let result = unsafe { REAL.get().map_or(libc::EINVAL, |real| real(lock)) };
            IS_IN_INTERPOSER.set(false);
            if cell::is_running_here() {
                ($then)(lock, result);
            }
            result
        }
        static REAL: std::sync::OnceLock<LockFunction> = std::sync::OnceLock::new();
        let find: fn() -> Option<*const ()> = || {
            // SAFETY: the function has this type.
            let real = unsafe { library_symbol($name) }?;
            REAL.get_or_init(|| real);
            Some(interposer as *const ())
        };
        ($name, find)
    }};
}

/// The interposer for `name`, if the library that has the function is loaded.
pub(super) fn interposer(name: &[u8]) -> Option<*const ()> {
    fn mutex(lock: *mut c_void, error: c_int) {
        note_taken(lock, c"pthread_mutex_unlock", error == 0);
    }
    fn rwlock(lock: *mut c_void, error: c_int) {
        note_taken(lock, c"pthread_rwlock_unlock", error == 0);
    }
    /// The guard of a function's static variable is held while that is being constructed.
    fn guard(lock: *mut c_void, must_construct: c_int) {
        note_taken(lock, c"__cxa_guard_abort", must_construct != 0);
    }
    let all = [
        interposer!(c"pthread_mutex_lock", mutex),
        interposer!(c"pthread_mutex_trylock", mutex),
        interposer!(c"pthread_mutex_unlock", note_released),
        interposer!(c"pthread_rwlock_rdlock", rwlock),
        interposer!(c"pthread_rwlock_tryrdlock", rwlock),
        interposer!(c"pthread_rwlock_wrlock", rwlock),
        interposer!(c"pthread_rwlock_trywrlock", rwlock),
        interposer!(c"pthread_rwlock_unlock", note_released),
        interposer!(c"__cxa_guard_acquire", guard),
        interposer!(c"__cxa_guard_release", note_released),
        interposer!(c"__cxa_guard_abort", note_released),
    ];
    all.into_iter().find(|(real, _)| real.to_bytes() == name).and_then(|(_, find)| find())
}

fn note_taken(lock: *mut c_void, release: &'static CStr, is_taken: bool) {
    HELD.with_borrow_mut(|held| held.extend(is_taken.then_some((lock, release))));
}

fn note_released(lock: *mut c_void, _: c_int) {
    HELD.with_borrow_mut(|held| {
        held.iter().rposition(|it| it.0 == lock).map(|index| held.remove(index))
    });
}

/// Releases what this thread's cell has taken, and the standard streams.
pub(super) fn release_all() {
    IS_IN_INTERPOSER.set(false);
    for (lock, release) in HELD.with_borrow_mut(|held| mem::take(&mut **held)).into_iter().rev() {
        // SAFETY: this thread holds the lock, and this is its library's function.
        unsafe { library_symbol::<LockFunction>(release).map(|release| release(lock)) };
    }
    unsafe extern "C" {
        static mut stdin: *mut libc::FILE;
        static mut stdout: *mut libc::FILE;
        static mut stderr: *mut libc::FILE;
        fn funlockfile(stream: *mut libc::FILE);
    }
    /// Where glibc's `FILE` points to its recursive lock, whose second word is the owner.
    const LOCK_OFFSET: usize = 136;
    // SAFETY: the streams live as long as the process, and only its owner unlocks one.
    unsafe {
        for stream in [stdin, stdout, stderr] {
            let lock = stream.byte_add(LOCK_OFFSET).cast::<*const libc::pthread_t>().read();
            while !lock.is_null() && lock.add(1).read_volatile() == libc::pthread_self() {
                funlockfile(stream);
            }
        }
    }
}

/// A cell that has returned or was unwound keeps the locks that it means to.
pub(super) fn forget_all() {
    HELD.with_borrow_mut(|held| held.clear());
}
