//! The services that LLVM's controllers expect and that need no operating system.
//!
//! Each is published under its names in every LLVM from 19 on. [`bare_services`] puts them
//! together for a board.

#![allow(unsafe_code, reason = "acts on the addresses that a trusted controller names")]

mod access;
mod bare;
mod dylib;
mod memory;
#[doc(hidden)] // For the `jitport` crate. The lists grow with LLVM.
pub mod names;
mod request;
mod run;
mod slabs;

pub use bare::bare_services;
#[doc(hidden)] // The parts from which the `jitport` crate makes its executor.
pub use {
    access::MemoryAccess,
    dylib::{DylibManager, Loader},
    memory::MemoryManager,
    run::FunctionRunner,
    slabs::WrapperSlabs,
};

use super::{Call, PublishError, Publisher, Reply, Service};
use crate::platform::Platform;

/// A function that needs no state.
type Function<P> = fn(Call<'_, P>) -> Reply<P>;

/// A function of the service `S`.
type Method<S, P> = fn(&S, Call<'_, P>) -> Reply<P>;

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
