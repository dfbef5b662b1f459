//! The addresses of this process's functions and data.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::CString;
#[cfg(target_arch = "x86_64")]
use std::{arch::x86_64::__m128i, mem::transmute};

use cranelift_codegen::ir::LibCall;
use jitport::Addr;

use crate::definitions::Import;
use crate::object::Target;

type Lookup = Box<dyn Fn(&str) -> Option<*const u8> + Send>;

#[derive(Default)]
pub(super) struct Symbols {
    /// What was given, and what has been found since.
    pub(super) known: RefCell<HashMap<String, Addr>>,
    pub(super) lookups: Vec<Lookup>,
}

impl Symbols {
    pub(super) fn resolve(&self, Import { name, is_weak, target }: Import<'_>) -> Option<Addr> {
        if let Some(&addr) = self.known.borrow().get(name) {
            return Some(addr);
        }
        let found = self.lookups.iter().rev().find_map(|lookup| lookup(name)).map(Addr::from_ptr);
        let found = found.or_else(|| in_process(name));
        self.known.borrow_mut().extend(found.map(|addr| (name.into(), addr)));
        found.or_else(|| match target {
            Target::LibCall(call) => library_call(call),
            _ => is_weak.then_some(Addr::NULL),
        })
    }
}

#[cfg(unix)]
fn in_process(name: &str) -> Option<Addr> {
    let name = CString::new(name).ok()?;
    // SAFETY: any name may be asked for.
    let addr = Addr::from_ptr(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) });
    (!addr.is_null()).then_some(addr)
}

/// Windows has no search of every module, so this tries the program and the C libraries.
#[cfg(windows)]
fn in_process(name: &str) -> Option<Addr> {
    use windows_sys::Win32::System::LibraryLoader::{GetModuleHandleA, GetProcAddress};
    let name = CString::new(name).ok()?;
    let modules = [std::ptr::null(), c"ucrtbase.dll".as_ptr(), c"msvcrt.dll".as_ptr()];
    modules.into_iter().find_map(|module| {
        // SAFETY: any module may be asked for, and any name of one that is loaded.
        let found = unsafe {
            let module = std::ptr::NonNull::new(GetModuleHandleA(module.cast()))?;
            GetProcAddress(module.as_ptr(), name.as_ptr().cast())
        };
        found.map(|function| Addr::from_ptr(function as *const ()))
    })
}

/// Our own address for one of Cranelift's library calls, which needs neither `dlsym` nor libm.
pub(super) fn library_call(call: LibCall) -> Option<Addr> {
    macro_rules! method {
        ($float:ident::$method:ident($($arg:ident),+)) => {{
            extern "C" fn function($($arg: $float),+) -> $float {
                $float::$method($($arg),+)
            }
            function as *const ()
        }};
    }
    Some(Addr::from_ptr(match call {
        LibCall::CeilF32 => method!(f32::ceil(x)),
        LibCall::CeilF64 => method!(f64::ceil(x)),
        LibCall::FloorF32 => method!(f32::floor(x)),
        LibCall::FloorF64 => method!(f64::floor(x)),
        LibCall::TruncF32 => method!(f32::trunc(x)),
        LibCall::TruncF64 => method!(f64::trunc(x)),
        LibCall::NearestF32 => method!(f32::round_ties_even(x)),
        LibCall::NearestF64 => method!(f64::round_ties_even(x)),
        LibCall::FmaF32 => method!(f32::mul_add(x, y, z)),
        LibCall::FmaF64 => method!(f64::mul_add(x, y, z)),
        LibCall::Memcpy => libc::memcpy as *const (),
        LibCall::Memset => libc::memset as *const (),
        LibCall::Memmove => libc::memmove as *const (),
        LibCall::Memcmp => libc::memcmp as *const (),
        #[cfg(target_arch = "x86_64")]
        LibCall::X86Pshufb => shuffle_bytes as *const (),
        _ => return None,
    }))
}

/// `pshufb`, for code that may not use SSSE3. No library has it.
#[cfg(target_arch = "x86_64")]
#[expect(improper_ctypes_definitions, reason = "vectors are passed as Cranelift passes them")]
extern "C" fn shuffle_bytes(bytes: __m128i, picks: __m128i) -> __m128i {
    // SAFETY: any 16 bytes are a value of either type.
    unsafe {
        let [bytes, picks] = transmute::<[__m128i; 2], [[u8; 16]; 2]>([bytes, picks]);
        transmute(picks.map(|pick| if pick < 0x80 { bytes[usize::from(pick & 15)] } else { 0 }))
    }
}
