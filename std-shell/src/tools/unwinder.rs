//! Telling the process's unwinder about `.eh_frame` sections.

use std::ffi::{CStr, c_void};
use std::mem::transmute;
use std::sync::OnceLock;

use jitport_core::platform::{Addr, PlatformError, Span};

use super::between_forks;
use super::table::UnwindTable;

type TakesSection = unsafe extern "C" fn(start: *const c_void);
type Find = unsafe extern "C" fn(pc: *const c_void, bases: *mut [usize; 3]) -> *const u8;

/// libgcc's unwinder, or LLVM's libunwind.
#[derive(Clone, Copy)]
struct Unwinder {
    add: TakesSection,
    remove: TakesSection,
    /// Only libgcc's, for [`Owned::add`].
    find: Option<Find>,
}

impl Unwinder {
    /// The unwinder that C++ code in this process uses, which need not be the one that Rust links.
    ///
    /// LLVM's libunwind has `__register_frame` too, but takes one entry where libgcc takes a
    /// section. So the choice is made by what the process has loaded, not by its target.
    fn loaded() -> Option<Self> {
        // SAFETY: any name may be asked for.
        let symbol = |name: &CStr| unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
        // SAFETY: each name that is looked up is a function of its field's type, or absent.
        let named = |add, remove, find: Option<&CStr>| unsafe {
            let takes_section = |name| transmute::<*mut c_void, Option<TakesSection>>(symbol(name));
            let find = find.and_then(|name| transmute::<*mut c_void, Option<Find>>(symbol(name)));
            Some(Self { add: takes_section(add)?, remove: takes_section(remove)?, find })
        };
        named(c"__unw_add_dynamic_eh_frame_section", c"__unw_remove_dynamic_eh_frame_section", None)
            .or_else(|| {
                named(c"__register_frame", c"__deregister_frame", Some(c"_Unwind_Find_FDE"))
            })
    }

    /// The copy of libgcc's unwinder that a statically linked program carries for its panics.
    fn private() -> Option<Self> {
        #[cfg(target_env = "gnu")]
        {
            unsafe extern "C" {
                fn __register_frame(start: *const c_void);
                fn __deregister_frame(start: *const c_void);
                fn _Unwind_Find_FDE(pc: *const c_void, bases: *mut [usize; 3]) -> *const u8;
            }
            // SAFETY: any name may be asked for.
            let shared = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"__register_frame".as_ptr()) };
            if shared != __register_frame as *mut c_void {
                let find = Some(_Unwind_Find_FDE as Find);
                return Some(Self { add: __register_frame, remove: __deregister_frame, find });
            }
        }
        None
    }
}

/// Every unwinder that can be on this process's stacks.
fn unwinders() -> impl Iterator<Item = &'static Unwinder> {
    static FOUND: OnceLock<[Option<Unwinder>; 2]> = OnceLock::new();
    let search = || {
        // The loader's lock comes first: a library's constructor may hold it and use a heap.
        let found = [Unwinder::loaded(), Unwinder::private()];
        between_forks(|| FOUND.get_or_init(|| found))
    };
    FOUND.get().unwrap_or_else(search).iter().flatten()
}

/// Tells every unwinder about `section`. It fails if the process has none.
///
/// # Safety
///
/// A true section starts there, is not registered, and stays until it is removed.
pub(crate) unsafe fn add(section: Addr) -> Result<(), PlatformError> {
    let reason = "the process has no unwinder";
    let missing = PlatformError::new("registering an unwind table", libc::ENOSYS, reason);
    unwinders().next().ok_or(missing)?;
    // SAFETY: the caller's promise.
    unwinders().for_each(|it| between_forks(|| unsafe { (it.add)(section.as_ptr()) }));
    Ok(())
}

/// # Safety
///
/// `section` is registered. libgcc aborts when asked to remove any other.
pub(crate) unsafe fn remove(section: Addr) {
    // SAFETY: `add` registered it with each.
    unwinders().for_each(|it| between_forks(|| unsafe { (it.remove)(section.as_ptr()) }));
}

/// A table that is registered until it is dropped.
pub(super) struct Owned(UnwindTable);

impl Owned {
    /// # Safety
    ///
    /// `table` truly describes `code`.
    pub(super) unsafe fn add(table: UnwindTable, code: Span) -> Result<Self, PlatformError> {
        // SAFETY: the caller's promise, and `drop` removes the table.
        unsafe { add(Addr::from_ptr(table.bytes())) }?;
        // libgcc 12 sorts new tables into a list at the next throw, newest first. That is
        // quadratic for rising addresses, which take one step each if they are sorted now.
        for find in unwinders().filter_map(|unwinder| unwinder.find) {
            // SAFETY: any address may be asked about.
            between_forks(|| unsafe { find(code.start().as_ptr(), &mut [0; 3]) });
        }
        Ok(Self(table))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: `add` registered it.
        unsafe { remove(Addr::from_ptr(self.0.bytes())) };
    }
}
