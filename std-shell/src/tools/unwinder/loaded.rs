//! Finding the unwinders that the process has loaded: libgcc's, LLVM's libunwind, or both.

use std::ffi::{CStr, CString, c_int, c_void};
use std::mem::transmute;
use std::{iter, ptr};

use jitport_core::platform::Addr;

type Register = unsafe extern "C" fn(entry: *const c_void);
pub(super) type RegisterObject = unsafe extern "C" fn(section: *const c_void, object: *mut c_void);
pub(super) type DeregisterObject = unsafe extern "C" fn(section: *const c_void) -> *mut c_void;
type Find = unsafe extern "C" fn(pc: *const c_void, bases: *mut [usize; 3]) -> *const u8;

/// The functions that both unwinders export.
#[derive(Clone, Copy)]
pub(super) struct Exports {
    register: Register,
    deregister: Register,
    find: Find,
    /// libgcc's functions for a caller that supplies the memory for its record of a section.
    pub(super) with_object: Option<(RegisterObject, DeregisterObject)>,
}

// LLVM's libunwind may lack these two, so the references to them are weak, which Rust cannot say.
std::arch::global_asm!(
    ".pushsection .data.rel.ro.jitport_frame_info, \"aw\"",
    ".balign 8",
    ".irp name, register_frame_info, deregister_frame_info",
    r".weak __\name, _jitport_\name",
    r".hidden _jitport_\name",
    r"_jitport_\name: .dc.a __\name",
    ".endr",
    ".popsection",
);

impl Exports {
    /// The functions that `dlsym` finds through `handle`.
    fn of(handle: *mut c_void) -> Option<Self> {
        // SAFETY: the handle is open, and each name is a function of its field's type, or absent.
        unsafe {
            let symbol = |name: &CStr| libc::dlsym(handle, name.as_ptr());
            let register = |name| transmute::<*mut c_void, Option<Register>>(symbol(name));
            Some(Self {
                register: register(c"__register_frame")?,
                deregister: register(c"__deregister_frame")?,
                find: transmute::<*mut c_void, Option<Find>>(symbol(c"_Unwind_Find_FDE"))?,
                with_object: Option::zip(
                    transmute::<*mut c_void, Option<RegisterObject>>(symbol(
                        c"__register_frame_info",
                    )),
                    transmute::<*mut c_void, Option<DeregisterObject>>(symbol(
                        c"__deregister_frame_info",
                    )),
                ),
            })
        }
    }

    /// The functions that Rust's panics use. A statically linked program has no others.
    fn linked() -> Option<Self> {
        unsafe extern "C" {
            fn __register_frame(entry: *const c_void);
            fn __deregister_frame(entry: *const c_void);
            safe static _jitport_register_frame_info: Option<RegisterObject>;
            safe static _jitport_deregister_frame_info: Option<DeregisterObject>;
            fn _Unwind_Find_FDE(pc: *const c_void, bases: *mut [usize; 3]) -> *const u8;
        }
        cfg!(target_env = "gnu").then_some(Self {
            register: __register_frame,
            deregister: __deregister_frame,
            find: _Unwind_Find_FDE,
            with_object: _jitport_register_frame_info.zip(_jitport_deregister_frame_info),
        })
    }

    /// Whether these belong to `unwinder`.
    /// A library that wraps `__register_frame` is not another unwinder, so only `find` counts.
    pub(super) fn is_of(&self, unwinder: &Unwinder) -> bool {
        ptr::fn_addr_eq(self.find, unwinder.exports.find)
    }

    pub(super) fn knows(&self, pc: Addr) -> bool {
        // SAFETY: any address may be asked about.
        !unsafe { (self.find)(pc.as_ptr(), &mut [0; 3]) }.is_null()
    }
}

/// An unwinder that accepts tables at run time.
pub(super) struct Unwinder {
    pub(super) exports: Exports,
    /// libgcc's `__register_frame` takes a whole section, and libunwind's one function's entry
    /// (FDE). libunwind has a function for sections too, but up to 16 it reads past their end.
    pub(super) takes_sections: bool,
}

impl Unwinder {
    /// Learns which of the two `exports` take, by registering the first of two FDEs and asking about
    /// both. Returns `None` if neither is found, as when another unwinder has interposed on this one.
    pub(super) fn probe(exports: Exports) -> Option<Self> {
        #[repr(C)]
        struct Entry {
            len: u32,
            distance_to_cie: u32,
            start: usize,
            code_len: usize,
        }
        #[repr(C)]
        struct Section([u8; 16], [Entry; 2], u32);

        const ENTRY_LEN: usize = size_of::<Entry>();
        // Version 1, with absolute addresses and no instructions.
        let mut common = [0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 1, 0x78, 16, 0, 0, 0];
        common[..4].copy_from_slice(&12u32.to_ne_bytes());
        // No code lies at these addresses.
        let starts = [16, 32];
        let entry = |index: usize| Entry {
            len: ENTRY_LEN as u32 - 4,
            distance_to_cie: (common.len() + index * ENTRY_LEN + 4) as u32,
            start: starts[index],
            code_len: 8,
        };
        let section = Section(common, [entry(0), entry(1)], 0);
        let first = (&raw const section).cast::<c_void>().wrapping_byte_add(common.len());
        // SAFETY: the section is well formed, and is removed before it goes.
        let [works, takes_sections] = unsafe {
            (exports.register)(first);
            let known = starts.map(|start| exports.knows(Addr::new(start as u64)));
            (exports.deregister)(first);
            known
        };
        works.then_some(Self { exports, takes_sections })
    }

    /// # Safety
    ///
    /// A valid `.eh_frame` section starts there, is not registered, and stays until it is removed.
    pub(super) unsafe fn add(&self, section: Addr) {
        // SAFETY: the caller's promise.
        unsafe { self.call(self.exports.register, section) }
    }

    /// # Safety
    ///
    /// `section` is registered. libgcc aborts when asked to remove any other.
    pub(super) unsafe fn remove(&self, section: Addr) {
        // SAFETY: the caller's promise.
        unsafe { self.call(self.exports.deregister, section) }
    }

    /// # Safety
    ///
    /// A valid `.eh_frame` section starts there, and `function` may be called with it or its entries.
    unsafe fn call(&self, function: Register, section: Addr) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.takes_sections {
                return function(section.as_ptr());
            }
            // A record starts with its length, and then a word that is zero unless it is an FDE.
            let mut record = section.as_ptr::<u32>();
            while let len @ 1.. = record.read_unaligned() {
                if record.add(1).read_unaligned() != 0 {
                    function(record.cast());
                }
                record = record.add(1).byte_add(len as usize);
            }
        }
    }
}

/// The exports of each library that may be an unwinder, with duplicates.
/// Their libraries are kept loaded from now on.
///
/// This takes the loader's main lock, which a library's constructor may hold while it uses a heap.
/// So do not call it while holding forks off.
pub(super) fn candidates(paths: &[CString]) -> Vec<Exports> {
    // SAFETY: no library is loaded, so no constructor runs.
    let open = |path: &CString| unsafe {
        libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD)
    };
    let libraries = paths.iter().map(open).filter(|handle| !handle.is_null());
    let found = iter::once(libc::RTLD_DEFAULT).chain(libraries).filter_map(Exports::of);
    found.chain(Exports::linked()).collect()
}

/// The paths of the loaded libraries that are named like unwinders.
pub(super) fn library_paths() -> Vec<CString> {
    let mut paths = Vec::new();
    for_each_library(|library| {
        // SAFETY: the loader gives each library a C string.
        let path = unsafe { CStr::from_ptr(library.dlpi_name) };
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        if name.starts_with(b"libgcc_s") || name.starts_with(b"libunwind") {
            paths.push(path.into());
        }
        true
    });
    paths
}

/// How many libraries the process has ever loaded.
pub(super) fn library_count() -> u64 {
    let mut count = 0;
    for_each_library(|library| {
        count = library.dlpi_adds;
        false
    });
    count
}

/// Calls `visit` until it returns `false`.
fn for_each_library<F: FnMut(&libc::dl_phdr_info) -> bool>(mut visit: F) {
    unsafe extern "C" fn callback<F: FnMut(&libc::dl_phdr_info) -> bool>(
        library: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a description, and the closure that it was given.
        c_int::from(!unsafe { (*visit.cast::<F>())(&*library) })
    }
    // SAFETY: the closure outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(callback::<F>), (&raw mut visit).cast()) };
}
