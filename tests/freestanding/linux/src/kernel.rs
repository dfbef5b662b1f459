//! The system calls of x86-64 Linux that the program makes, and the platform's parts on them.

use core::arch::asm;
use core::fmt;
use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

use jitport_core::platform::{Access, Doorbell, Mmu, PlatformError, Span};
use jitport_core::ports::ring::{Port, Word};

const WRITE: usize = 1;
const MMAP: usize = 9;
const MPROTECT: usize = 10;
const FORK: usize = 57;
const WAIT4: usize = 61;
const FUTEX: usize = 202;
const CLOCK_GETTIME: usize = 228;
const EXIT_GROUP: usize = 231;

/// The result, or the error number.
///
/// # Safety
///
/// The call is sound with these arguments.
unsafe fn syscall<const N: usize>(number: usize, given: [usize; N]) -> Result<usize, i32> {
    let mut args = [0; 6];
    args[..N].copy_from_slice(&given);
    let result: isize;
    // SAFETY: the caller's promise.
    unsafe {
        asm!("syscall", inout("rax") number => result, in("rdi") args[0], in("rsi") args[1],
            in("rdx") args[2], in("r10") args[3], in("r8") args[4], in("r9") args[5],
            out("rcx") _, out("r11") _, options(nostack));
    }
    usize::try_from(result).map_err(|_| -result as i32)
}

pub fn exit(status: u8) -> ! {
    loop {
        // SAFETY: it takes no pointer.
        let _ = unsafe { syscall(EXIT_GROUP, [status.into()]) };
    }
}

pub struct Stdout;

impl fmt::Write for Stdout {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: it reads the text.
        let written = unsafe { syscall(WRITE, [1, text.as_ptr() as usize, text.len()]) };
        if written == Ok(text.len()) { Ok(()) } else { Err(fmt::Error) }
    }
}

/// Zeroed words that children share.
pub fn shared_words(len: usize) -> &'static [Word] {
    const SHARED_AND_ANONYMOUS: usize = 0x21;
    let protection = Access::READ_WRITE.bits().into();
    // SAFETY: the kernel picks unused addresses, and they stay mapped.
    unsafe {
        let start = syscall(MMAP, [0, len, protection, SHARED_AND_ANONYMOUS, usize::MAX]);
        core::slice::from_raw_parts(start.expect("mmap") as *const Word, len / size_of::<Word>())
    }
}

pub struct Child(usize);

impl Child {
    /// Runs `work` in a copy of this process.
    pub fn spawn(work: impl FnOnce()) -> Self {
        // SAFETY: there is one thread.
        let id = unsafe { syscall(FORK, []) }.expect("fork");
        if id == 0 {
            work();
            exit(0);
        }
        Self(id)
    }

    /// Its wait status, less the bit for a core dump: 0 for success, or the signal that killed it.
    pub fn wait(self) -> u32 {
        let mut status = 0;
        // SAFETY: it writes the status.
        unsafe { syscall(WAIT4, [self.0, &raw mut status as usize]) }.expect("wait4");
        status & !0x80
    }
}

pub struct Mprotect;

// SAFETY: the kernel enforces the access. One thread runs the code, and x86 keeps its caches right.
unsafe impl Mmu for Mprotect {
    fn page_size(&self) -> usize {
        4096
    }

    unsafe fn protect(&self, span: Span, access: Access) -> Result<(), PlatformError> {
        // The bits of `Access` are also those of `PROT_*`.
        let args = [span.start().get() as usize, span.len(), access.bits().into()];
        // SAFETY: the caller's promise.
        let result = unsafe { syscall(MPROTECT, args) };
        result.map(drop).map_err(|code| PlatformError::new("mprotect", code, "refused"))
    }

    unsafe fn sync_instruction_cache(&self, _span: Span) {}

    fn sync_cores(&self) -> Result<(), PlatformError> {
        Ok(())
    }
}

/// A doorbell on the two words that a port sets aside for one.
#[derive(Clone, Copy)]
pub struct Futexes {
    mine: &'static Word,
    theirs: &'static Word,
}

impl Futexes {
    const WAIT: usize = 0;
    const WAKE: usize = 1;

    pub fn of(port: &Port<&'static [Word]>, words: &'static [Word]) -> Self {
        let [mine, theirs] = port.doorbell_words().map(|index| &words[index]);
        Self { mine, theirs }
    }
}

impl Doorbell for Futexes {
    fn ring(&self) {
        self.theirs.store(1, SeqCst);
        // SAFETY: the word is mapped.
        let _ = unsafe { syscall(FUTEX, [self.theirs.as_ptr() as usize, Self::WAKE, 1]) };
    }

    fn wait(&self, timeout: Duration) {
        let timeout = [timeout.as_secs(), timeout.subsec_nanos().into()];
        let args = [self.mine.as_ptr() as usize, Self::WAIT, 0, timeout.as_ptr() as usize];
        // SAFETY: it reads the word and the timeout. Every failure is a reason to look again.
        let _ = unsafe { syscall(FUTEX, args) };
        self.mine.store(0, SeqCst);
    }

    fn now(&self) -> Duration {
        const MONOTONIC: usize = 1;
        let mut time = [0u64; 2];
        // SAFETY: it writes the time.
        unsafe { syscall(CLOCK_GETTIME, [MONOTONIC, &raw mut time as usize]) }.expect("clock");
        Duration::new(time[0], time[1] as u32)
    }
}
