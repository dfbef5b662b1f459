//! The write switch: one protection key, which all heaps share.
//!
//! Only aliases carry the key. Code stays readable from every thread and signal handler, and a
//! thread needs no rights of its own, since it takes them for each store and then drops them. It
//! keeps them only while it has a write open.

#[cfg(target_arch = "x86_64")]
use std::arch::asm;
use std::cell::Cell;
use std::sync::LazyLock;

use jitport_core::platform::{PlatformError, Span, Views, WriteSwitch};
use rustix::io::Errno;

use super::{Os, last_errno, refused, writes};

const DISABLE_ACCESS: u32 = 1;

/// First used while forks are held off, so no child finds it half initialized. It is never freed.
static KEY: LazyLock<Result<Key, PlatformError>> = LazyLock::new(Key::allocate);

thread_local! {
    /// How many of this thread's open writes need the switch. It has no destructor, so it works
    /// while a thread ends.
    static HOLDS: Cell<usize> = const { Cell::new(0) };
}

#[derive(Clone, Copy)]
pub(super) struct Key(u32);

impl Key {
    pub(super) fn get() -> Result<Self, PlatformError> {
        *KEY
    }

    fn allocate() -> Result<Self, PlatformError> {
        let unavailable = |errno: Errno| {
            let reason = "the CPU or the kernel has no protection key to spare";
            PlatformError::new("pkey_alloc", errno.raw_os_error(), reason)
        };
        if cfg!(not(target_arch = "x86_64")) {
            return Err(unavailable(Errno::NOSYS));
        }
        // SAFETY: a new key changes the access to no memory.
        let key = unsafe { libc::syscall(libc::SYS_pkey_alloc, 0usize, DISABLE_ACCESS as usize) };
        u32::try_from(key).map(Self).map_err(|_| unavailable(last_errno()))
    }

    /// Makes `span` readable and writable for the threads that have the switch on.
    ///
    /// # Safety
    ///
    /// `span` is whole pages of the caller's.
    pub(super) unsafe fn guard(self, span: Span) -> Result<(), PlatformError> {
        let (start, access) = (span.start().as_ptr::<u8>(), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the caller's promise.
        let status = unsafe {
            libc::syscall(
                libc::SYS_pkey_mprotect,
                start,
                span.len(),
                access as usize,
                self.0 as usize,
            )
        };
        if status == 0 { Ok(()) } else { Err(refused("pkey_mprotect")(last_errno())) }
    }

    #[inline]
    fn set_open(self, is_open: bool) {
        let closed = if is_open { 0 } else { DISABLE_ACCESS << (2 * self.0) };
        self.set_rights(self.opened(self.rights()) | closed);
    }

    /// `rights` without this key's two bits.
    #[inline]
    fn opened(self, rights: u32) -> u32 {
        rights & !(0b11 << (2 * self.0))
    }
}

#[cfg(target_arch = "x86_64")]
impl Key {
    #[inline]
    fn rights(self) -> u32 {
        let rights;
        // SAFETY: a key was allocated, so the CPU has the instruction.
        unsafe {
            asm!("rdpkru", out("eax") rights, in("ecx") 0, out("edx") _, options(nomem, nostack));
        }
        rights
    }

    #[inline]
    fn set_rights(self, rights: u32) {
        // SAFETY: a key was allocated, so the CPU has the instruction. The callers change only
        // this key's two bits. Without `nomem`, no access moves across it.
        unsafe { asm!("wrpkru", in("eax") rights, in("ecx") 0, in("edx") 0, options(nostack)) }
    }
}

/// No key is ever allocated here.
#[cfg(not(target_arch = "x86_64"))]
impl Key {
    fn rights(self) -> u32 {
        0
    }

    fn set_rights(self, _: u32) {}
}

/// Runs `work` with the switch on, if any heap has needed one.
#[inline]
pub(super) fn with_switch_on<R>(work: impl FnOnce() -> R) -> R {
    let Some(&Ok(key)) = LazyLock::get(&KEY) else { return work() };
    let rights = key.rights();
    let open = key.opened(rights);
    // A switch that is on with no write open was inherited from the thread that started this one.
    if rights == open && HOLDS.get() > 0 {
        return work();
    }
    key.set_rights(open);
    let outcome = work();
    key.set_rights(open | DISABLE_ACCESS << (2 * key.0));
    outcome
}

/// Turns this thread's switch on until it has called [`release`] as often.
pub(super) fn hold() {
    HOLDS.set(HOLDS.get() + 1);
    // Even if it is held already, since a jump out of a signal handler leaves it off.
    Key::get().into_iter().for_each(|key| key.set_open(true));
}

pub(super) fn release() {
    HOLDS.set(HOLDS.get() - 1);
    Key::get().into_iter().filter(|_| HOLDS.get() == 0).for_each(|key| key.set_open(false));
}

// SAFETY: the rights are a register of the thread, which is set whatever it held.
unsafe impl WriteSwitch for Os {
    fn can_guard_views(&self) -> Result<(), PlatformError> {
        Key::get().map(drop)
    }

    #[inline]
    fn while_writable(&self, _span: Span, store: impl FnOnce()) {
        with_switch_on(store);
    }

    unsafe fn begin_write(
        &self,
        _span: Span,
        views: Option<Views>,
    ) -> Result<usize, PlatformError> {
        writes::begin(views.expect("Linux has no switched pages"))
    }

    unsafe fn end_write(&self, ticket: usize) {
        writes::end(ticket);
    }

    fn for_each_open_write(&self, visit: impl FnMut(Span)) {
        writes::for_each_unshared(visit);
    }
}
