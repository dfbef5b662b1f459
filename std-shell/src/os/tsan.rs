//! Telling ThreadSanitizer, if the program has it, what it cannot see of this library.
//!
//! A C program that is built with it links this library as it is. The sanitizer then sees our calls
//! to `memcpy`, `malloc` and the like, but not the locks and atomics that order them.

use std::ptr;

/// A pointer of the given type to a C symbol, or `None` if the program lacks it. Stable Rust has no weak
/// linkage, and `dlsym` would take the loader's lock.
macro_rules! weak {
    ($name:literal: $type:ty) => {
        cfg_select! {
            not(target_os = "linux") => { None::<$type> }
            target_arch = "x86_64" => { weak!($name, $type, "mov {0}, [rip+", $name, "@GOTPCREL]") }
            target_arch = "aarch64" => {
                weak!($name, $type, "adrp {0}, :got:", $name,
                    "\nldr {0}, [{0}, :got_lo12:", $name, "]")
            }
            _ => { None::<$type> }
        }
    };
    ($name:literal, $type:ty, $($load:literal),*) => {
        // SAFETY: this reads the symbol's entry in the GOT, which is null if it is absent.
        unsafe {
            let address: *const ();
            std::arch::asm!(
                concat!(".weak ", $name, "\n", $($load),*),
                out(reg) address, options(pure, nomem, nostack, preserves_flags),
            );
            std::mem::transmute::<*const (), Option<$type>>(address)
        }
    };
}

#[cfg(target_os = "linux")]
pub(crate) use weak;

/// A function of the sanitizer's. Where that sees all of this library, it should check all of it.
macro_rules! annotation {
    ($name:literal: $type:ty) => {
        if cfg!(sanitizer = "thread") { None } else { weak!($name: $type) }
    };
}

/// Says that what this thread has done so far precedes the next
/// [`happens_after`] of `object`. Call it just before the real release.
#[inline]
pub fn happens_before<T: ?Sized>(object: &T) {
    if let Some(release) = annotation!("__tsan_release": extern "C" fn(*const ())) {
        release(ptr::from_ref(object).cast());
    }
}

/// The other half of [`happens_before`]. Call it just after the real
/// acquire.
#[inline]
pub fn happens_after<T: ?Sized>(object: &T) {
    if let Some(acquire) = annotation!("__tsan_acquire": extern "C" fn(*const ())) {
        acquire(ptr::from_ref(object).cast());
    }
}

/// Runs `work`, which is none of the user's code, with its reads and writes unchecked.
#[inline]
pub fn unchecked_for_races<R>(work: impl FnOnce() -> R) -> R {
    /// The arguments name a place in the source, and may be null.
    type Annotation = extern "C" fn(*const u8, i32);

    // In ThreadSanitizer, this pair covers reads as well.
    if let Some(begin) = annotation!("AnnotateIgnoreWritesBegin": Annotation) {
        begin(ptr::null(), 0);
    }
    let outcome = work();
    if let Some(end) = annotation!("AnnotateIgnoreWritesEnd": Annotation) {
        end(ptr::null(), 0);
    }
    outcome
}
