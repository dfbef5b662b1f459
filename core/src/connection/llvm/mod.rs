//! The services that LLVM's controllers expect and that need no operating system.
//!
//! Each is published under its names in every LLVM from 19 on. [`bare_services`] puts them
//! together for a board.

#![allow(unsafe_code, reason = "acts on the addresses that a trusted controller names")]

pub(crate) mod access;
mod bare;
pub(crate) mod dylib;
pub(crate) mod launch;
pub(crate) mod memory;
pub(crate) mod names;
mod request;
pub(crate) mod run;
pub(crate) mod slabs;

use access::MemoryAccess;
pub use bare::bare_services;
use dylib::{DylibManager, Loader};
use launch::Launch;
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

/// Answers a controller that asks for a new instance of a service. It gets the only one, which can
/// serve any number of users.
pub fn create<P: Platform>(call: Call<'_, P>) -> Reply<P> {
    // An `Expected` that holds the address.
    call.reply((true, call.instance))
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
