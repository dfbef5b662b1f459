//! Opening libraries and looking symbols up.

use core::fmt::Display;

use super::{Method, create, names, publish_methods};
use crate::collections::Escaped;
use crate::connection::sps::{self, Encode, Expected, Seq};
use crate::connection::{Call, PublishError, Publisher, Reply, Service};
use crate::platform::{Addr, Platform};

/// The flags and target flags that LLVM's executor gives every symbol.
const EXPORTED_SYMBOL: (u8, u8) = (0x10, 0);

/// Names, each with whether it is required.
type LookupSet<'a> = Seq<'a, (&'a [u8], bool)>;

/// Where a [`DylibManager`] finds the symbols that JIT'd code refers to.
pub trait Loader: Send + Sync + 'static {
    /// Opens a library, for good, and returns its handle. The empty path is the executor itself.
    fn open(&self, path: &[u8]) -> Result<Addr, impl Display>;

    /// How to find a name in the library, unless `handle` is not one that was opened.
    fn library(&self, handle: Addr) -> Option<impl Fn(&[u8]) -> Option<Addr>>;

    /// Sees all the names of a look-up before the first is looked for, and may give a reason to
    /// refuse it.
    fn prepare<'a>(&self, _names: impl Iterator<Item = &'a [u8]> + Clone) -> Option<&'static str> {
        None
    }
}

/// The service through which a controller finds symbols: LLVM's `SimpleExecutorDylibManager`.
#[derive(Debug)]
pub struct DylibManager<L>(L);

/// The forms of a look-up, by the first LLVM that has each.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Version {
    Llvm19,
    Llvm22,
    Llvm23,
}

/// What was found for one name.
struct Answer(Option<Addr>, Version);

impl Encode for Answer {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        let symbol = self.0.map(|addr| (addr, EXPORTED_SYMBOL));
        match self.1 {
            Version::Llvm19 => symbol.unwrap_or_default().encode(put),
            Version::Llvm22 => symbol.encode(put),
            Version::Llvm23 => self.0.encode(put),
        }
    }
}

impl<P: Platform, L: Loader> Service<P> for DylibManager<L> {
    fn publish(&self, to: &mut Publisher<'_, Self, P>) -> Result<(), PublishError<P>> {
        let methods: &[(&[&str], Method<Self, P>)] = const {
            &[
                (&[names::CREATE_DYLIB_MANAGER], |_, call| create(call)),
                (&names::OPEN, Self::open),
                (&[names::LOOKUP], |this, call| this.look_up(call, Version::Llvm19)),
                (&[names::RESOLVE[1]], |this, call| this.look_up(call, Version::Llvm23)),
                // LLVM 23 kept this name and put the instance first. No handle has that address.
                (&[names::RESOLVE[0]], |this, call| {
                    let has_instance = call.leading_args::<Addr>()? == call.instance;
                    this.look_up(call, if has_instance { Version::Llvm23 } else { Version::Llvm22 })
                }),
            ]
        };
        publish_methods(to, &names::DYLIB_INSTANCE, methods)
    }
}

impl<L: Loader> DylibManager<L> {
    /// The service that asks `loader`.
    pub fn new(loader: L) -> Self {
        Self(loader)
    }

    fn open<P: Platform>(&self, call: Call<'_, P>) -> Reply<P> {
        match call.leading_args_after_instance::<(&[u8], u64)>()? {
            (path, 0) => call.reply(Expected(self.0.open(path))),
            (_, mode) => {
                refuse(&call, &format_args!("the mode {mode} of opening a library is not known"))
            }
        }
    }

    /// A missing symbol has the address zero, or none at all if it is required or has no name.
    fn look_up<P: Platform>(&self, call: Call<'_, P>, version: Version) -> Reply<P> {
        let (handle, set): (Addr, LookupSet) = match version {
            Version::Llvm22 => call.leading_args(),
            Version::Llvm19 | Version::Llvm23 => call.leading_args_after_instance(),
        }?;
        let Some(find) = self.0.library(handle) else {
            return refuse(&call, &format_args!("{handle} is not the handle of an open library"));
        };
        if let Some(reason) = self.0.prepare(set.clone().map(|(name, _)| name)) {
            return refuse(&call, &reason);
        }
        // An `Expected` that holds a sequence, whose items follow.
        let mut reply = call.reply((true, set.len() as u64))?;
        for (name, required) in set {
            let addr = match name {
                [] if required => return refuse(&call, &"a required symbol has no name"),
                [] => None,
                _ => find(name).or((!required).then_some(Addr::NULL)),
            };
            if version == Version::Llvm19 && required && addr.is_none() {
                let name = Escaped(name);
                return refuse(&call, &format_args!("the required symbol {name} is missing"));
            }
            sps::append(&mut reply, &Answer(addr, version))?;
        }
        Ok(reply)
    }
}

/// An `Expected` that holds `error`.
fn refuse<P: Platform>(call: &Call<'_, P>, error: &dyn Display) -> Reply<P> {
    call.reply(Expected::<(), _>(Err(error)))
}
