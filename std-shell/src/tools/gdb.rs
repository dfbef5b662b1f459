//! GDB's JIT interface, which LLDB reads too.
//!
//! The debugger finds a list of ELF images through `__jit_debug_descriptor`, and has a breakpoint
//! in `__jit_debug_register_code` to hear of each change.
//!
//! Every JIT library defines those two names, so ours are weak aliases that this file never uses.
//! If another definition wins, its list is left alone. If ours wins, the other library adds to the
//! head of our list, under a lock of its own. So each [`OwnedImage`] lies between two sentinel
//! entries, where the other library never changes their links.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::sync::{Arc, Mutex};

use jitport_core::platform::Span;

use super::elf;
use crate::fork_locks::locked;

const ADDED: u32 = 1;
const REMOVED: u32 = 2;

/// The atomics here are only for sharing with the debugger. Every change is made under `LIST`.
#[repr(C)]
struct JitDescriptor {
    version: u32,
    action: AtomicU32,
    changed: AtomicPtr<Entry>,
    first: AtomicPtr<Entry>,
}

#[repr(C)]
struct Entry {
    next: AtomicPtr<Entry>,
    previous: AtomicPtr<Entry>,
    image: AtomicPtr<u8>,
    len: u64,
}

static DESCRIPTOR: JitDescriptor = JitDescriptor {
    version: 1,
    action: AtomicU32::new(0),
    changed: AtomicPtr::new(null_mut()),
    first: AtomicPtr::new(null_mut()),
};

#[inline(never)]
extern "C" fn breakpoint() {
    // Keeps the call, and the stores before it, from being optimised away.
    std::hint::black_box(&DESCRIPTOR);
}

std::arch::global_asm!(
    ".weak __jit_debug_descriptor, __jit_debug_register_code",
    ".set __jit_debug_descriptor, {descriptor}",
    ".set __jit_debug_register_code, {breakpoint}",
    descriptor = sym DESCRIPTOR,
    breakpoint = sym breakpoint,
);

/// The lock that guards the list. It holds the front and back sentinels, once they are needed.
static LIST: Mutex<Option<[RegisteredImage; 2]>> = Mutex::new(None);

/// An image that the debugger knows until this is dropped.
pub(crate) struct RegisteredImage(Arc<Entry>);

impl RegisteredImage {
    /// Adds `image` at the head of the list. Only the debugger reads it.
    pub(crate) fn add(image: Span) -> Self {
        // SAFETY: the lock is held.
        locked(&LIST, |_| unsafe { Self::after(null_mut(), image) })
    }

    /// # Safety
    ///
    /// As for [`link`].
    unsafe fn after(previous: *mut Entry, image: Span) -> Self {
        let this = Self(Arc::new(Entry {
            next: AtomicPtr::default(),
            previous: AtomicPtr::default(),
            image: AtomicPtr::new(image.start().as_ptr()),
            len: image.len() as u64,
        }));
        // SAFETY: the caller's promise.
        unsafe {
            link(this.entry(), link_after(previous).load(Relaxed));
            link(previous, this.entry());
        }
        this.announce(ADDED);
        this
    }

    /// Where the image lies.
    pub(crate) fn image(&self) -> Span {
        let start = crate::Addr::from_ptr(self.0.image.load(Relaxed));
        Span::new(start, self.0.len as usize).unwrap_or_default()
    }

    fn entry(&self) -> *mut Entry {
        Arc::as_ptr(&self.0).cast_mut()
    }

    fn announce(&self, action: u32) {
        DESCRIPTOR.changed.store(self.entry(), Relaxed);
        DESCRIPTOR.action.store(action, Relaxed);
        breakpoint();
        DESCRIPTOR.action.store(0, Relaxed);
        DESCRIPTOR.changed.store(null_mut(), Relaxed);
    }
}

impl Drop for RegisteredImage {
    fn drop(&mut self) {
        locked(&LIST, |_| {
            // SAFETY: the lock is held, and an entry leaves the list before it is freed.
            unsafe { link(self.0.previous.load(Relaxed), self.0.next.load(Relaxed)) };
            self.announce(REMOVED);
        });
    }
}

/// A registered image whose memory we own.
pub(super) struct OwnedImage {
    registered: Option<RegisteredImage>,
    _image: Vec<u8>,
}

impl OwnedImage {
    pub(super) fn add(image: Vec<u8>) -> Self {
        // A debugger that has attached since the heap was made is about to place its breakpoints.
        #[cfg(feature = "tools")]
        crate::os::allow_breakpoints_if_set_at(breakpoint);
        Self { registered: Some(between_sentinels(Some(Span::of(&image)))), _image: image }
    }
}

impl Drop for OwnedImage {
    fn drop(&mut self) {
        self.registered = None;
        // gdb takes its breakpoints out of an image that has gone only when the next one comes. By
        // then other code may lie there, over which it would write the old instruction.
        drop(between_sentinels(None));
    }
}

/// Adds `image`, or else an empty one.
fn between_sentinels(image: Option<Span>) -> RegisteredImage {
    // SAFETY: the lock is held, and the sentinels stay in the list.
    locked(&LIST, |sentinels| unsafe {
        let [front, _] = sentinels.get_or_insert_with(|| {
            let nothing = Span::of(elf::empty().leak());
            let front = RegisteredImage::after(null_mut(), nothing);
            let back = RegisteredImage::after(front.entry(), nothing);
            [front, back]
        });
        RegisteredImage::after(front.entry(), image.unwrap_or(front.image()))
    })
}

/// The pointer to the entry after `previous`.
///
/// # Safety
///
/// As for [`link`].
unsafe fn link_after<'a>(previous: *mut Entry) -> &'a AtomicPtr<Entry> {
    // SAFETY: the caller's promise.
    unsafe { previous.as_ref() }.map_or(&DESCRIPTOR.first, |entry| &entry.next)
}

/// Makes `next` follow `previous`. A null `previous` stands for the head of the list.
///
/// # Safety
///
/// `LIST` is locked, and each pointer is null or a live entry.
unsafe fn link(previous: *mut Entry, next: *mut Entry) {
    // SAFETY: the caller's promise.
    unsafe {
        link_after(previous).store(next, Relaxed);
        next.as_ref().inspect(|entry| entry.previous.store(previous, Relaxed));
    }
}
