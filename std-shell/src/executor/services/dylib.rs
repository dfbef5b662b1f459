//! Opening libraries and looking symbols up.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::fmt::Display;
use std::ptr;
use std::sync::{LazyLock, Mutex, Once};

use jitport_core::Escaped;
use jitport_core::connection::llvm::Loader;
use jitport_core::platform::Addr;

use super::{EXPORTED, address_of};
use crate::executor::stdio::complain;
use crate::os::lock;
use crate::os::memory_limit;

/// LLVM's executor links these, so programs assume them. Loading them takes longer than all the
/// rest of starting up, so each waits until a look-up misses.
static ASSUMED: [(&CStr, Once); 2] =
    [(c"libm.so.6", Once::new()), (c"libstdc++.so.6", Once::new())];

/// The handle of the process itself.
static PROCESS: LazyLock<Result<Addr, String>> = LazyLock::new(|| dlopen(None));

/// What JIT'd code gets in place of the process's own function of a name.
pub(in crate::executor) type StandIn = fn(&[u8]) -> Option<Addr>;

/// The C library's loader. As in LLVM's executor, libraries are never closed.
pub(super) struct Libraries {
    /// What `dlopen` has returned. `dlsym` would crash on anything else.
    handles: Mutex<BTreeSet<Addr>>,
    stand_in: StandIn,
}

impl Libraries {
    pub(super) fn new(stand_in: StandIn) -> Self {
        Self { handles: Mutex::default(), stand_in }
    }
}

impl Loader for Libraries {
    fn open(&self, path: &[u8]) -> Result<Addr, impl Display> {
        let handle = match CString::new(path) {
            Err(_) => Err(format!("the path {} holds a zero byte", Escaped(path))),
            Ok(path) if path.is_empty() => PROCESS.clone(),
            Ok(path) => {
                ASSUMED.iter().for_each(load);
                dlopen(Some(&path))
            }
        };
        lock(&self.handles).extend(&handle);
        handle
    }

    fn library(&self, handle: Addr) -> Option<impl Fn(&[u8]) -> Option<Addr>> {
        let is_open = lock(&self.handles).contains(&handle);
        is_open.then_some(move |name: &[u8]| find(handle, name, self.stand_in))
    }
}

fn find(handle: Addr, name: &[u8], stand_in: StandIn) -> Option<Addr> {
    let symbol = CString::new(name).ok()?;
    let dlsym = || {
        // SAFETY: the handle came from `dlopen`, and is never closed.
        let addr = Addr::from_ptr(unsafe { libc::dlsym(handle.as_ptr(), symbol.as_ptr()) });
        (!addr.is_null()).then_some(addr)
    };
    if *PROCESS != Ok(handle) {
        return dlsym();
    }
    let ours = EXPORTED.iter().find(|(exported, _)| exported.as_bytes() == name);
    ours.map(|&(_, function)| address_of(function))
        .or_else(|| stand_in(name))
        .or_else(dlsym)
        .or_else(|| ASSUMED.iter().inspect(|library| load(library)).find_map(|_| dlsym()))
}

fn load((name, once): &(&CStr, Once)) {
    // A host without it can still run programs that do not need it.
    once.call_once(|| {
        dlopen(Some(name))
            .err()
            .filter(|error| is_want_of_memory(error))
            .into_iter()
            .for_each(complain)
    });
}

/// `dlerror` has no code.
fn is_want_of_memory(error: &str) -> bool {
    ["failed to map segment", "cannot map zero-fill", "annot allocate", "cannot change memory"]
        .iter()
        .any(|words| error.contains(words))
}

fn dlopen(path: Option<&CStr>) -> Result<Addr, String> {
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
