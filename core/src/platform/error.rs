//! The platform's errors.

use core::fmt;

/// A refusal by the platform. Its error code reaches the caller unchanged.
#[derive(Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed: {reason} (error {code})")]
pub struct PlatformError {
    call: &'static str,
    code: i32,
    reason: &'static str,
    /// 0 or 1. Every `Result` would keep its tag in the spare values of a `bool`, and the code for
    /// that takes 5 KB more on a board.
    is_out_of_memory: u32,
}

impl PlatformError {
    /// The code of a refusal for want of memory where no OS supplies one. It equals `ENOMEM`.
    pub const OUT_OF_MEMORY: i32 = 12;

    /// The code of a call that the host lacks, where no OS supplies one. It equals `ENOSYS`.
    pub const UNSUPPORTED: i32 = 38;

    /// A request that no address space could hold, so the platform was not asked.
    pub(crate) const TOO_LARGE: Self =
        Self::new("allocate", Self::OUT_OF_MEMORY, "larger than the address space");

    /// The failure of `call` with the platform's own `code`. `reason` says what that means.
    pub const fn new(call: &'static str, code: i32, reason: &'static str) -> Self {
        Self { call, code, reason, is_out_of_memory: (code == Self::OUT_OF_MEMORY) as u32 }
    }

    /// Like [`new`](Self::new), for a want of memory that the platform has another code for.
    pub const fn out_of_memory(call: &'static str, code: i32, reason: &'static str) -> Self {
        Self { call, code, reason, is_out_of_memory: 1 }
    }

    /// Whether memory, address space or mappings ran out, so that asking for less may succeed.
    pub const fn is_out_of_memory(&self) -> bool {
        self.is_out_of_memory != 0
    }

    /// The name of the call that failed, such as `mprotect`.
    pub const fn call(&self) -> &'static str {
        self.call
    }

    /// The platform's error code: `errno` on Unix, `GetLastError` on Windows.
    pub const fn code(&self) -> i32 {
        self.code
    }
}

impl fmt::Debug for PlatformError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PlatformError")
            .field("call", &self.call)
            .field("code", &self.code)
            .field("reason", &self.reason)
            .finish_non_exhaustive()
    }
}
