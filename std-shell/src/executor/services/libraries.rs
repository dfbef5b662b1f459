//! The libraries that programs assume: libm, and libstdc++ or libc++.
//!
//! LLVM's executor links them. Loading them takes longer than all the rest of starting up, so each
//! waits until a look-up needs it.
//!
//! Both C++ libraries define exceptions, type information and `new`. Where both are loaded the
//! first provides these for everyone, as it does in a native process.

use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use jitport_core::Escaped;
use jitport_core::platform::Addr;

use crate::diagnostics::log_error;
use crate::os::memory_limit;

/// `RTLD_DEFAULT`.
pub(super) const FIRST_DEFINITION: Addr = Addr::NULL;

struct Library {
    name: &'static CStr,
    /// Threads race to load it, since a forked child could find a `Once` held.
    was_tried: AtomicBool,
}

static LIBM: Library = Library::new(c"libm.so.6");
static LIBSTDCXX: Library = Library::new(c"libstdc++.so.6");
static LIBCXX: Library = Library::new(c"libc++.so.1");

impl Library {
    const fn new(name: &'static CStr) -> Self {
        Self { name, was_tried: AtomicBool::new(false) }
    }

    /// A host without it can still run programs that do not need it, so that is no error.
    fn load(&self) {
        if !self.was_tried.load(Ordering::Acquire) {
            let error = dlopen(Some(self.name)).err();
            error.filter(|error| is_want_of_memory(error)).into_iter().for_each(log_error);
            self.was_tried.store(true, Ordering::Release);
        }
    }
}

/// Opens a library, which may assume the others without naming them.
pub(super) fn open(path: &CStr) -> Result<Addr, String> {
    // libc++ is opened in order to be the first.
    if !contains(path.to_bytes(), "libc++") {
        LIBM.load();
        LIBSTDCXX.load();
    }
    dlopen(Some(path))
}

/// Loads one library after another until `find` finds `name`.
pub(super) fn load_until(name: &CStr, find: impl Fn() -> Option<Addr>) -> Option<Addr> {
    let is_in_std = [b"_ZSt", b"_ZNS"].iter().any(|prefix| name.to_bytes().starts_with(*prefix));
    let libraries = [&LIBM, &LIBSTDCXX].into_iter().chain(is_in_std.then_some(&LIBCXX));
    libraries.inspect(|library| library.load()).find_map(|_| find())
}

/// Loads libc++ if some of `names` are its own, before a name that both libraries have can bring
/// libstdc++ in. Returns why the code that needs these names cannot work, if so.
pub(super) fn choose_cxx_library<'a>(
    names: impl Iterator<Item = &'a [u8]> + Clone,
) -> Option<&'static str> {
    let mention = |part| names.clone().any(|name| name.starts_with(b"_Z") && contains(name, part));
    // The namespace `std::__1`, and a class that libstdc++ has in another namespace.
    let needs_libcxx = mention("St3__1") || mention("St13exception_ptr");
    if needs_libcxx {
        LIBCXX.load();
    }

    // Each library counts the references to an exception in a field of its own.
    let makers: [&[u8]; 2] = [b"_ZSt17current_exceptionv", b"__cxa_init_primary_exception"];
    if !names.clone().any(|name| makers.contains(&name)) {
        return None;
    }
    let file_of = |name| dlsym(FIRST_DEFINITION, name).map(file_at);
    let libcxx_abi = file_of(c"__cxa_current_primary_exception")?;
    let libcxx_is_first = file_of(c"__cxa_throw") == Some(libcxx_abi);
    if needs_libcxx && !libcxx_is_first {
        return Some(
            "libc++'s std::exception_ptr cannot work, since libstdc++ was loaded first; \
             load libc++.so.1 before anything else, as llvm-jitlink's --preload does",
        );
    }
    (libcxx_is_first && mention("St15__exception_ptr")).then_some(
        "libstdc++'s std::exception_ptr cannot work, since libc++ was loaded first; \
         load libstdc++.so.6 before anything else, as llvm-jitlink's --preload does",
    )
}

fn contains(name: &[u8], part: &str) -> bool {
    name.windows(part.len()).any(|window| window == part.as_bytes())
}

/// The base of the library that holds `addr`.
fn file_at(addr: Addr) -> Addr {
    // SAFETY: zeros are a value of the record, and `dladdr` takes any address.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(addr.as_ptr(), &raw mut info);
        Addr::from_ptr(info.dli_fbase)
    }
}

/// `dlerror` has no code.
fn is_want_of_memory(error: &str) -> bool {
    ["failed to map segment", "cannot map zero-fill", "annot allocate", "cannot change memory"]
        .iter()
        .any(|words| error.contains(words))
}

/// `handle` came from [`dlopen`], or is [`FIRST_DEFINITION`].
pub(super) fn dlsym(handle: Addr, name: &CStr) -> Option<Addr> {
    // SAFETY: handles are never closed.
    let addr = Addr::from_ptr(unsafe { libc::dlsym(handle.as_ptr(), name.as_ptr()) });
    (!addr.is_null()).then_some(addr)
}

pub(super) fn dlopen(path: Option<&CStr>) -> Result<Addr, String> {
    // SAFETY: the controller answers for what the library runs as it loads. After a failure,
    // `dlerror` has a message for this thread.
    unsafe {
        let flags = libc::RTLD_LAZY | libc::RTLD_GLOBAL;
        match Addr::from_ptr(libc::dlopen(path.map_or(ptr::null(), CStr::as_ptr), flags)) {
            Addr::NULL => {
                let error = Escaped(CStr::from_ptr(libc::dlerror()).to_bytes()).to_string();
                match is_want_of_memory(&error).then(|| memory_limit(true)).flatten() {
                    Some(limit) => Err(format!("{error}: {limit}")),
                    None => Err(error),
                }
            }
            handle => Ok(handle),
        }
    }
}
