//! Opening libraries and looking symbols up.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::{LazyLock, Mutex, Once};

use jitport_core::Escaped;
use jitport_core::connection::llvm::names;
use jitport_core::connection::sps::{Encode, Expected, Seq};
use jitport_core::connection::{Call, PublishError, Publisher, Reply, Service};
use jitport_core::platform::Addr;

use super::{EXPORTED, address_of};
use crate::Os;
use crate::dispatch::lock;
use crate::executor::process::stand_in;
use crate::executor::stdio::complain;
use crate::os::memory_limit;

/// The flags and target flags that LLVM's executor gives every symbol.
const EXPORTED_SYMBOL: (u8, u8) = (0x10, 0);

/// LLVM's executor links these, so programs assume them. Loading them takes longer than all the
/// rest of starting up, so each waits until a look-up misses.
static ASSUMED: [(&CStr, Once); 2] =
    [(c"libm.so.6", Once::new()), (c"libstdc++.so.6", Once::new())];

/// The handle of the process itself.
static PROCESS: LazyLock<Result<Addr, String>> = LazyLock::new(|| dlopen(None));

/// Names, each with whether it is required.
type LookupSet<'a> = Seq<'a, (&'a [u8], bool)>;

/// LLVM's `SimpleExecutorDylibManager`. As there, libraries are never closed.
#[derive(Default)]
pub(super) struct Libraries {
    /// What `dlopen` has returned. `dlsym` would crash on anything else.
    handles: Mutex<BTreeSet<Addr>>,
}

impl Service<Os> for Libraries {
    fn publish(&self, to: &mut Publisher<'_, Self, Os>) -> Result<(), PublishError<Os>> {
        for (instance, open) in names::DYLIB_INSTANCE.into_iter().zip(names::OPEN) {
            to.instance(instance)?;
            to.function(open, Self::open)?;
        }
        to.function(names::LOOKUP, Self::lookup_19)?;
        to.function(names::RESOLVE[1], Self::resolve_23)?;
        // LLVM 23 kept this name and put the instance first. No handle has the instance's address.
        to.function(names::RESOLVE[0], |this, call| match call.args::<Addr>()? {
            first if first == call.instance() => this.resolve_23(call),
            _ => this.resolve_22(call),
        })
    }
}

impl Libraries {
    fn open(&self, call: Call<'_, Os>) -> Reply<Os> {
        let (path, mode): (&[u8], u64) = call.args_after_instance()?;
        let handle = match CString::new(path) {
            _ if mode != 0 => Err(format!("the mode {mode} of opening a library is not known")),
            Err(_) => Err(format!("the path {} holds a zero byte", Escaped(path))),
            Ok(path) if path.is_empty() => PROCESS.clone(),
            Ok(path) => {
                ASSUMED.iter().for_each(load);
                dlopen(Some(&path))
            }
        };
        lock(&self.handles).extend(&handle);
        call.reply(Expected(handle))
    }

    fn lookup_19(&self, call: Call<'_, Os>) -> Reply<Os> {
        let (handle, set) = call.args_after_instance()?;
        call.reply(self.answer(handle, set, |name, answer| match answer {
            Some(addr) => Ok((addr, EXPORTED_SYMBOL)),
            None if name.is_empty() => Ok((Addr::NULL, (0, 0))),
            None => Err(format!("the required symbol {} is missing", Escaped(name))),
        }))
    }

    fn resolve_22(&self, call: Call<'_, Os>) -> Reply<Os> {
        let (handle, set) = call.args()?;
        call.reply(
            self.answer(handle, set, |_, answer| Ok(answer.map(|addr| (addr, EXPORTED_SYMBOL)))),
        )
    }

    fn resolve_23(&self, call: Call<'_, Os>) -> Reply<Os> {
        let (handle, set) = call.args_after_instance()?;
        call.reply(self.answer(handle, set, |_, answer| Ok(answer)))
    }

    /// Looks each name up and lets `shape` put it in one version's form. A missing symbol has the
    /// address zero, or none at all if it is required or has no name.
    fn answer<T: Encode>(
        &self,
        handle: Addr,
        set: LookupSet<'_>,
        shape: impl Fn(&[u8], Option<Addr>) -> Result<T, String>,
    ) -> Expected<Vec<T>, String> {
        if !lock(&self.handles).contains(&handle) {
            return Expected(Err(format!("{handle} is not the handle of an open library")));
        }
        let answer = |(name, required): (&[u8], bool)| {
            if required && name.is_empty() {
                return Err("a required symbol has no name".to_owned());
            }
            shape(
                name,
                find(handle, name).or((!required && !name.is_empty()).then_some(Addr::NULL)),
            )
        };
        Expected(set.map(answer).collect())
    }
}

fn find(handle: Addr, name: &[u8]) -> Option<Addr> {
    let symbol = CString::new(name).ok().filter(|symbol| !symbol.is_empty())?;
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
