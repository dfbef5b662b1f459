//! Opening libraries and looking symbols up.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::fmt::Display;
use std::sync::Mutex;

use jitport_core::Escaped;
use jitport_core::internal::executor::Loader;
use jitport_core::platform::Addr;

use super::libraries::{self, dlopen, dlsym};
use super::{EXPORTED, address_of, memory, unwind};
use crate::executor::program;
use crate::os::lock;

/// What JIT'd code gets in place of the process's own function of a name.
pub(in crate::executor) type StandIn = fn(&[u8]) -> Option<Addr>;

/// The C library's loader. As in LLVM's executor, libraries are never closed.
pub(super) struct Libraries {
    /// What `dlopen` has returned, and whether it is the process itself. `dlsym` would crash on
    /// anything else.
    handles: Mutex<BTreeMap<Addr, bool>>,
    stand_in: StandIn,
}

impl Libraries {
    pub(super) fn new(stand_in: StandIn) -> Self {
        Self { handles: Mutex::default(), stand_in }
    }

    fn stand_in(&self, name: &[u8]) -> Option<Addr> {
        program::stand_in(name, self.stand_in).or_else(|| (self.stand_in)(name))
    }

    fn find_in_process(&self, process: Addr, name: &CStr) -> Option<Addr> {
        let ours = EXPORTED.iter().find(|(exported, _)| exported.as_bytes() == name.to_bytes());
        ours.map(|&(_, function)| address_of(function))
            .or_else(|| self.stand_in(name.to_bytes()))
            .or_else(|| dlsym(process, name))
            .or_else(|| libraries::load_until(name, || dlsym(process, name)))
    }

    /// A library's handle also finds what the library depends on, such as the C library.
    fn find_in_library(&self, library: Addr, name: &CStr) -> Option<Addr> {
        let found = dlsym(library, name)?;
        // One exception must not meet two unwinders, so a native program uses the first everywhere.
        let is_unwinders = ["_Unwind_", "__gxx_personality", "__gcc_personality"]
            .iter()
            .any(|prefix| name.to_bytes().starts_with(prefix.as_bytes()));
        Some(match dlsym(libraries::FIRST_DEFINITION, name) {
            Some(first) if is_unwinders => first,
            Some(first) if first == found => self.stand_in(name.to_bytes()).unwrap_or(found),
            _ => found,
        })
    }
}

impl Loader for Libraries {
    fn open(&self, path: &[u8]) -> Result<Addr, impl Display> {
        let handle = match CString::new(path) {
            Err(_) => Err(format!("the path {} holds a zero byte", Escaped(path))),
            Ok(path) if path.is_empty() => dlopen(None),
            Ok(path) => libraries::open(&path),
        };
        lock(&self.handles).extend(handle.iter().map(|&handle| (handle, path.is_empty())));
        handle
    }

    fn library(&self, handle: Addr) -> Option<impl Fn(&[u8]) -> Option<Addr>> {
        let is_process = *lock(&self.handles).get(&handle)?;
        Some(move |name: &[u8]| {
            let symbol = CString::new(name).ok()?;
            unwind::stand_in(name).or_else(|| match is_process {
                true => self.find_in_process(handle, &symbol),
                false => self.find_in_library(handle, &symbol),
            })
        })
    }

    fn prepare<'a>(&self, names: impl Iterator<Item = &'a [u8]> + Clone) -> Option<&'static str> {
        memory::note_look_up();
        libraries::choose_cxx_library(names)
    }
}
