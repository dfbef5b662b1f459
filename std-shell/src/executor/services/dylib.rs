//! Opening libraries and looking symbols up.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::fmt::Display;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use jitport_core::internal::Escaped;
use jitport_core::internal::executor::Loader;
use jitport_core::platform::Addr;

use super::{EXPORTED, address_of, libraries, memory, postponed, unwind};
use crate::executor::loader::{RTLD_DEFAULT, dlopen, dlsym};
use crate::executor::{process, program, recovery};
use crate::os::lock;

/// The C library's loader. As in LLVM's executor, libraries are never closed.
#[derive(Default)]
pub(super) struct Libraries {
    /// Each handle that `dlopen` has returned, and whether it is the process's own. `dlsym` would
    /// crash on any other value.
    handles: Mutex<BTreeMap<Addr, bool>>,
}

/// The function that JIT'd code gets in place of the process's `name`.
fn interposer(name: &CStr) -> Option<Addr> {
    program::interposer(name.to_bytes()).or_else(|| process::interposer(name.to_bytes()))
}

fn find_in_process(process: Addr, name: &CStr) -> Option<Addr> {
    let ours = EXPORTED.iter().find(|(exported, _)| exported.as_bytes() == name.to_bytes());
    ours.map(|&(_, function)| address_of(function))
        .or_else(|| interposer(name))
        .or_else(|| dlsym(process, name))
        .or_else(|| libraries::load_until(name, || dlsym(process, name)))
}

/// A library's handle also finds the C library's functions, so interposers apply here too.
fn find_in_library(library: Addr, name: &CStr) -> Option<Addr> {
    let found = dlsym(library, name)?;
    // One exception must not pass through two unwinders. So, as in a native program, an unwinder's
    // function resolves to the process's first definition whichever library is asked.
    let is_unwinders = ["_Unwind_", "__gxx_personality", "__gcc_personality"]
        .iter()
        .any(|prefix| name.to_bytes().starts_with(prefix.as_bytes()));
    Some(match dlsym(RTLD_DEFAULT, name) {
        Some(first) if is_unwinders => first,
        Some(first) if first == found => interposer(name).unwrap_or(found),
        _ => found,
    })
}

impl Loader for Libraries {
    fn open(&self, path: &[u8]) -> Result<Addr, impl Display> {
        let handle = match CString::new(path) {
            Err(_) => Err(format!("the path {} holds a zero byte", Escaped(path))),
            Ok(path) if path.is_empty() => dlopen(None),
            Ok(path) => libraries::open(&path),
        };
        postponed::MAY_USE_LIBRARIES.fetch_or(!path.is_empty(), Relaxed);
        lock(&self.handles).extend(handle.iter().map(|&handle| (handle, path.is_empty())));
        handle
    }

    fn library(&self, handle: Addr) -> Option<impl Fn(&[u8]) -> Option<Addr>> {
        let is_process = *lock(&self.handles).get(&handle)?;
        Some(move |name: &[u8]| {
            let symbol = CString::new(name).ok()?;
            if matches!(name, b"dlopen" | b"dlmopen") {
                postponed::MAY_USE_LIBRARIES.store(true, Relaxed);
            }
            unwind::note_look_up(name);
            let found = unwind::interposer(name).or_else(|| match is_process {
                true => find_in_process(handle, &symbol),
                false => find_in_library(handle, &symbol),
            });
            if found.is_none() {
                recovery::note_missing_symbol();
            }
            found.inspect(|_| libraries::construct_streams_for(name))
        })
    }

    fn prepare<'a>(&self, names: impl Iterator<Item = &'a [u8]> + Clone) -> Option<&'static str> {
        memory::note_look_up();
        libraries::choose_cxx_library(names)
    }
}
