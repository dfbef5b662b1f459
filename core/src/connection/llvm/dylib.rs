//! Opening libraries and looking symbols up.

use core::fmt::Display;

use super::names;
use crate::Escaped;
use crate::collections::List;
use crate::connection::sps::{Encode, Expected, Seq};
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
}

/// The service through which a controller finds symbols: LLVM's `SimpleExecutorDylibManager`.
#[derive(Debug)]
pub struct DylibManager<L>(L);

/// Why a whole look-up failed.
#[derive(Debug, thiserror::Error)]
enum LookupError<'a> {
    #[error("{0} is not the handle of an open library")]
    NotOpen(Addr),
    #[error("a required symbol has no name")]
    Nameless,
    #[error("the required symbol {0} is missing")]
    Missing(Escaped<'a>),
}

impl<P: Platform, L: Loader> Service<P> for DylibManager<L> {
    fn publish(&self, to: &mut Publisher<'_, Self, P>) -> Result<(), PublishError<P>> {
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

impl<L: Loader> DylibManager<L> {
    /// The service that asks `loader`.
    pub fn new(loader: L) -> Self {
        Self(loader)
    }

    fn open<P: Platform>(&self, call: Call<'_, P>) -> Reply<P> {
        match call.args_after_instance::<(&[u8], u64)>()? {
            (path, 0) => call.reply(Expected(self.0.open(path))),
            (_, mode) => {
                refuse(&call, format_args!("the mode {mode} of opening a library is not known"))
            }
        }
    }

    fn lookup_19<P: Platform>(&self, call: Call<'_, P>) -> Reply<P> {
        self.answer(&call, call.args_after_instance()?, |name, answer| match answer {
            Some(addr) => Ok((addr, EXPORTED_SYMBOL)),
            None if name.is_empty() => Ok((Addr::NULL, (0, 0))),
            None => Err(LookupError::Missing(Escaped(name))),
        })
    }

    fn resolve_22<P: Platform>(&self, call: Call<'_, P>) -> Reply<P> {
        self.answer(&call, call.args()?, |_, answer| Ok(answer.map(|addr| (addr, EXPORTED_SYMBOL))))
    }

    fn resolve_23<P: Platform>(&self, call: Call<'_, P>) -> Reply<P> {
        self.answer(&call, call.args_after_instance()?, |_, answer| Ok(answer))
    }

    /// Looks each name up and lets `shape` put it in one version's form. A missing symbol has the
    /// address zero, or none at all if it is required or has no name.
    fn answer<'a, T: Encode, P: Platform>(
        &self,
        call: &Call<'a, P>,
        (handle, set): (Addr, LookupSet<'a>),
        shape: impl Fn(&'a [u8], Option<Addr>) -> Result<T, LookupError<'a>>,
    ) -> Reply<P> {
        let Some(find) = self.0.library(handle) else {
            return refuse(call, LookupError::NotOpen(handle));
        };
        let mut answers = List::new(call.platform());
        answers.reserve(set.len())?;
        for (name, required) in set {
            let answer = match name {
                [] if required => Err(LookupError::Nameless),
                [] => shape(name, None),
                _ => shape(name, find(name).or((!required).then_some(Addr::NULL))),
            };
            match answer {
                Ok(answer) => answers.push(answer)?,
                Err(error) => return refuse(call, error),
            }
        }
        call.reply(Expected::<_, &str>(Ok(&answers[..])))
    }
}

/// An `Expected` that holds `error`.
fn refuse<P: Platform>(call: &Call<'_, P>, error: impl Display) -> Reply<P> {
    call.reply(Expected::<(), _>(Err(error)))
}
