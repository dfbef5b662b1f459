//! The calls on virtual memory, in terms of spans.

use std::ffi::c_void;
use std::sync::LazyLock;

use jitport_core::platform::{Access, Addr, PlatformError, Span};
use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_MAPPED, MEMORY_BASIC_INFORMATION, PAGE_EXECUTE, PAGE_EXECUTE_READ,
    PAGE_EXECUTE_READWRITE, PAGE_EXECUTE_WRITECOPY, PAGE_NOACCESS, PAGE_PROTECTION_FLAGS,
    PAGE_READONLY, PAGE_READWRITE, PAGE_WRITECOPY, VirtualAlloc, VirtualProtect, VirtualQuery,
};
use windows_sys::Win32::System::SystemInformation::{GetSystemInfo, SYSTEM_INFO};

use super::error::{is_about_the_address, refused};
use crate::os::near;

pub(super) struct System {
    pub(super) page_size: usize,
    last_address: Addr,
}

pub(super) static SYSTEM: LazyLock<System> = LazyLock::new(|| {
    let mut info = SYSTEM_INFO::default();
    // SAFETY: `info` is writable.
    unsafe { GetSystemInfo(&raw mut info) };
    let last_address = Addr::from_ptr(info.lpMaximumApplicationAddress);
    System { page_size: info.dwPageSize as usize, last_address }
});

/// `access` in the system's terms. Code stays readable, for unwinders and debuggers.
fn protection(access: Access) -> PAGE_PROTECTION_FLAGS {
    match (access.contains(Access::WRITE), access.contains(Access::EXECUTE)) {
        (true, true) => PAGE_EXECUTE_READWRITE,
        (true, false) => PAGE_READWRITE,
        (false, true) => PAGE_EXECUTE_READ,
        (false, false) if access.is_empty() => PAGE_NOACCESS,
        (false, false) => PAGE_READONLY,
    }
}

/// What `call` has just returned: the start of `len` bytes, or null.
pub(super) fn granted(
    call: &'static str,
    start: *mut c_void,
    len: usize,
) -> Result<Span, PlatformError> {
    if start.is_null() {
        return Err(refused(call));
    }
    Ok(Span::new(Addr::from_ptr(start), len).expect("a mapping does not wrap around"))
}

/// Calls `take` with one place in `window` after another, until one has `len` bytes free.
pub(super) fn take_within(
    len: usize,
    window: Span,
    take: impl FnMut(Addr) -> Result<Span, PlatformError>,
) -> Result<Option<Span>, PlatformError> {
    // Wine 8 claims to have mapped a view that lies beyond the address space.
    let exists = |&place: &Addr| place.get() + (len as u64 - 1) <= SYSTEM.last_address.get();
    let mut attempts = near::places(len, window).filter(exists).map(take);
    attempts.find(|attempt| !attempt.as_ref().is_err_and(is_about_the_address)).transpose()
}

/// Backs the pages of `span` that have no memory yet. The rest keep their contents.
///
/// # Safety
///
/// `span` is owned, in the sense of [`Pages`](jitport_core::platform::Pages).
pub(super) unsafe fn commit(span: Span, access: Access) -> Result<(), PlatformError> {
    // SAFETY: the caller's promise.
    let start =
        unsafe { VirtualAlloc(span.start().as_ptr(), span.len(), MEM_COMMIT, protection(access)) };
    granted("VirtualAlloc", start, span.len()).map(drop)
}

/// # Safety
///
/// As for [`commit`].
pub(super) unsafe fn protect(span: Span, access: Access) -> Result<(), PlatformError> {
    let (start, mut former) = (span.start().as_ptr(), 0);
    // SAFETY: the caller's promise, and `former` is writable.
    match unsafe { VirtualProtect(start, span.len(), protection(access), &raw mut former) } {
        0 => Err(refused("VirtualProtect")),
        _ => Ok(()),
    }
}

/// Pages that are all in the same state.
pub(super) struct Region(MEMORY_BASIC_INFORMATION);

impl Region {
    /// The one that runs on from `addr`, unless that is beyond the address space.
    pub(super) fn at(addr: Addr) -> Option<Self> {
        let mut info = MEMORY_BASIC_INFORMATION::default();
        // SAFETY: any address may be asked about, and `info` is that long.
        let len = unsafe { VirtualQuery(addr.as_ptr(), &raw mut info, size_of_val(&info)) };
        (len != 0).then_some(Self(info))
    }

    pub(super) fn end(&self) -> Addr {
        Addr::from_ptr(self.0.BaseAddress.wrapping_byte_add(self.0.RegionSize))
    }

    pub(super) fn is_in_view(&self) -> bool {
        self.0.Type == MEM_MAPPED
    }

    pub(super) fn access(&self) -> Access {
        // The bits above these are modifiers, such as that of a stack's guard page.
        match self.0.Protect & 0xff {
            _ if self.0.State != MEM_COMMIT => Access::empty(),
            PAGE_READONLY => Access::READ,
            PAGE_READWRITE | PAGE_WRITECOPY => Access::READ_WRITE,
            PAGE_EXECUTE | PAGE_EXECUTE_READ => Access::READ_EXECUTE,
            PAGE_EXECUTE_READWRITE | PAGE_EXECUTE_WRITECOPY => Access::all(),
            _ => Access::empty(),
        }
    }
}
