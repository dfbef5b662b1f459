//! The libraries that programs assume: libm, and libstdc++ or libc++.
//!
//! LLVM's executor links them. Loading them takes longer than all the rest of starting up, so each
//! waits until a look-up needs it.
//!
//! Both C++ libraries define exceptions, type information and `new`. Where both are loaded the
//! first provides these for everyone, as it does in a native process.

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering};

use jitport_core::platform::Addr;

use crate::diagnostics::log_error;
use crate::executor::loader::{self, RTLD_DEFAULT, dladdr, dlsym, library_symbol};
use crate::os::memory_limit;

struct Library {
    name: &'static CStr,
    /// This is not a `Once`, which a forked child could find locked. Loading twice does no harm.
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
            let error = dlopen(self.name).err();
            error.filter(|error| is_out_of_memory(error)).into_iter().for_each(log_error);
            self.was_tried.store(true, Ordering::Release);
        }
    }
}

/// Opens a library, which may use libm and libstdc++ without listing them as dependencies.
pub(super) fn open(path: &CStr) -> Result<Addr, String> {
    // A controller opens libc++ so that it is the first C++ library, so libstdc++ must wait.
    if !contains(path.to_bytes(), "libc++") {
        LIBM.load();
        LIBSTDCXX.load();
    }
    dlopen(path)
}

/// Loads one library after another until `find` finds `name`.
pub(super) fn load_until(name: &CStr, find: impl Fn() -> Option<Addr>) -> Option<Addr> {
    let is_in_std = [b"_ZSt", b"_ZNS"].iter().any(|prefix| name.to_bytes().starts_with(*prefix));
    let libraries = [&LIBM, &LIBSTDCXX].into_iter().chain(is_in_std.then_some(&LIBCXX));
    libraries.inspect(|library| library.load()).find_map(|_| find())
}

/// Loads libc++ if any of `names` exists only there, before a name that both libraries have can
/// load libstdc++. If code that imports these names cannot work, returns the reason.
pub(super) fn choose_cxx_library<'a>(
    names: impl Iterator<Item = &'a [u8]> + Clone,
) -> Option<&'static str> {
    let mention = |part| names.clone().any(|name| name.starts_with(b"_Z") && contains(name, part));
    // The namespace `std::__1`, and a class that libstdc++ has in another namespace.
    let needs_libcxx = mention("St3__1") || mention("St13exception_ptr");
    if needs_libcxx {
        LIBCXX.load();
    }

    // The two libraries keep an exception's reference count in different fields, so one's
    // `exception_ptr` cannot hold an exception that the other has allocated.
    let makers: [&[u8]; 2] = [b"_ZSt17current_exceptionv", b"__cxa_init_primary_exception"];
    if !names.clone().any(|name| makers.contains(&name)) {
        return None;
    }
    let file_of = |name| dlsym(RTLD_DEFAULT, name).map(|addr| dladdr(addr).dli_fbase);
    let libcxx_abi = file_of(c"__cxa_current_primary_exception")?;
    let libcxx_is_first = file_of(c"__cxa_throw") == Some(libcxx_abi);
    if needs_libcxx && !libcxx_is_first {
        return Some(
            "libc++'s std::exception_ptr cannot work, since libstdc++ was loaded first; \
             load libc++.so.1 before anything else, with LD_PRELOAD or llvm-jitlink's --preload",
        );
    }
    (libcxx_is_first && mention("St15__exception_ptr")).then_some(
        "libstdc++'s std::exception_ptr cannot work, since libc++ was loaded first; \
         load libstdc++.so.6 before anything else, with LD_PRELOAD or llvm-jitlink's --preload",
    )
}

/// Constructs C++'s standard streams if `name` is one. Before GCC 13, libstdc++ leaves that to a
/// static `ios_base::Init` in the program, which is never constructed without the ORC runtime.
pub(super) fn construct_streams_for(name: &[u8]) {
    static ARE_CONSTRUCTED: AtomicBool = AtomicBool::new(false);
    let streams = ["3cin", "4cout", "4cerr", "4clog", "4wcin", "5wcout", "5wcerr", "5wclog"];
    let Some(name) = name.strip_prefix(b"_ZSt") else { return };
    if streams.iter().any(|it| it.as_bytes() == name) && !ARE_CONSTRUCTED.load(Ordering::Acquire) {
        // The streams outlive the object. It is destroyed, so that the program's last one flushes.
        for method in [c"_ZNSt8ios_base4InitC1Ev", c"_ZNSt8ios_base4InitD1Ev"] {
            // SAFETY: they are the constructor and the destructor of an empty class.
            unsafe { library_symbol::<extern "C" fn(&mut u8)>(method) }.inspect(|it| it(&mut 0));
        }
        ARE_CONSTRUCTED.store(true, Ordering::Release);
    }
}

fn contains(name: &[u8], part: &str) -> bool {
    name.windows(part.len()).any(|window| window == part.as_bytes())
}

/// `dlerror` gives no error number, so its text is matched.
fn is_out_of_memory(error: &str) -> bool {
    ["failed to map segment", "cannot map zero-fill", "annot allocate", "cannot change memory"]
        .iter()
        .any(|words| error.contains(words))
}

/// `dlopen`, with an error that names the memory limit if that is the likely cause.
fn dlopen(path: &CStr) -> Result<Addr, String> {
    loader::dlopen(Some(path)).map_err(|error| {
        match is_out_of_memory(&error).then(|| memory_limit(true)).flatten() {
            Some(limit) => format!("{error}: {limit}"),
            None => error,
        }
    })
}
