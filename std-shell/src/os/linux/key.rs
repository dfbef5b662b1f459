//! The write switch: one protection key, which all heaps share.
//!
//! Only aliases carry the key. Code stays readable from every thread and signal handler, and a
//! thread needs no rights of its own, since it takes them for each store and then drops them.

use std::sync::LazyLock;

use jitport_core::platform::{PlatformError, Span, WriteSwitch};
use rustix::io::Errno;

use super::{Os, refused};

const DISABLE_ACCESS: u32 = 1;

/// First used while forks are held off, so no child finds it half initialized. It is never freed.
static KEY: LazyLock<Result<Key, PlatformError>> = LazyLock::new(Key::allocate);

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

    #[cfg(target_arch = "x86_64")]
    #[inline]
    fn while_open<R>(self, work: impl FnOnce() -> R) -> R {
        use std::arch::asm;

        // SAFETY: a key was allocated, so the CPU has the instruction. Only this key's two bits
        // change. Without `nomem`, no access moves across it.
        let set = |rights: u32| unsafe {
            asm!("wrpkru", in("eax") rights, in("ecx") 0, in("edx") 0, options(nostack));
        };
        let rights: u32;
        // SAFETY: a key was allocated, so the CPU has the instruction.
        unsafe {
            asm!("rdpkru", out("eax") rights, in("ecx") 0, out("edx") _, options(nomem, nostack));
        }
        let open = rights & !(0b11 << (2 * self.0));
        set(open);
        let outcome = work();
        set(open | DISABLE_ACCESS << (2 * self.0));
        outcome
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn while_open<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }
}

/// Runs `work` with the switch on, if any heap has needed one.
#[inline]
pub(super) fn with_switch_on<R>(work: impl FnOnce() -> R) -> R {
    match LazyLock::get(&KEY) {
        Some(Ok(key)) => key.while_open(work),
        _ => work(),
    }
}

fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

// SAFETY: the rights are a register of the thread, which `while_open` sets whatever it held.
unsafe impl WriteSwitch for Os {
    fn can_guard_views(&self) -> Result<(), PlatformError> {
        Key::get().map(drop)
    }

    #[inline]
    fn while_writable(&self, _span: Span, store: impl FnOnce()) {
        with_switch_on(store);
    }
}
