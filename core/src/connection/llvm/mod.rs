//! The services that LLVM's controllers expect and that need no operating system.
//!
//! Each is published under its names in every LLVM from 19 on. [`bare_services`] puts them
//! together for a board.

#![allow(unsafe_code, reason = "acts on the addresses that a trusted controller names")]

pub(crate) mod access;
mod bare;
pub(crate) mod dylib;
mod memory;
#[doc(hidden)] // For the `jitport` crate. The lists grow with LLVM.
pub mod names;
mod request;
pub(crate) mod run;
pub(crate) mod slabs;

use access::MemoryAccess;
pub use bare::bare_services;
use dylib::{DylibManager, Loader};
use memory::MemoryManager;
use run::FunctionRunner;
use slabs::WrapperSlabs;

use super::{Call, PublishError, Publisher, Reply, ReplyError, Service};
use crate::Text;
use crate::platform::Platform;

/// A function that needs no state.
type Function<P> = fn(Call<'_, P>) -> Reply<P>;

/// A function of the service `S`.
type Method<S, P> = fn(&S, Call<'_, P>) -> Reply<P>;

/// Answers a call of a function that returns nothing. Every failure of `body` is marked as one of
/// such a function, since the empty result of an ordinary failure would pass for success.
fn void_function<P: Platform>(
    call: &Call<'_, P>,
    body: &dyn Fn() -> Result<(), ReplyError<P>>,
) -> Reply<P> {
    body().map_err(|failure| ReplyError::OfVoidFunction(Text::new(call.platform(), failure)))?;
    call.reply(())
}

/// Publishes a service's instance and each of its methods, under all of their names.
fn publish_methods<S: Service<P>, P: Platform>(
    publisher: &mut Publisher<'_, S, P>,
    instance: &[&str],
    methods: &[(&[&str], Method<S, P>)],
) -> Result<(), PublishError<P>> {
    instance.iter().try_for_each(|name| publisher.instance(name))?;
    methods.iter().try_for_each(|&(names, method)| {
        names.iter().try_for_each(|name| publisher.function(name, method))
    })
}

/// How the executor was started, which is half of the evidence for the controller's version.
#[doc(hidden)] // For the `jitport` crate's command line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Launch {
    /// In a way that released LLVMs use.
    #[default]
    Released,
    /// With the syntax of LLVM's development line. If the controller then uses a name of that line
    /// too, it is taken to read out-of-band errors and to end with a Hangup.
    Development,
}

impl Launch {
    /// Publishes each function under its released name and under that of the development line.
    fn publish<S: Service<P>, P: Platform>(
        self,
        publisher: &mut Publisher<'_, S, P>,
        functions: &[(names::Renamed, Function<P>)],
    ) -> Result<(), PublishError<P>> {
        functions.iter().try_for_each(|&(name, function)| {
            Self::Released.publish_one(publisher, name.released, function)?;
            self.publish_one(publisher, name.development, function)
        })
    }

    fn publish_one<S: Service<P>, P: Platform>(
        self,
        publisher: &mut Publisher<'_, S, P>,
        name: &str,
        function: Function<P>,
    ) -> Result<(), PublishError<P>> {
        publisher.function(name, move |_, call| {
            if self == Self::Development {
                call.controller().expect_explicit();
            }
            function(call)
        })
    }
}
