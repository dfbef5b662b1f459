//! Telling a controller of LLVM's development line from a released one. No message gives a version,
//! so the evidence is the executor's command line and the names that the controller calls.

use super::{Function, names};
use crate::connection::{PublishError, Publisher, Service};
use crate::platform::Platform;

/// Which LLVM's syntax the executor's command line had.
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
    pub(super) fn publish<S: Service<P>, P: Platform>(
        self,
        publisher: &mut Publisher<'_, S, P>,
        functions: &[(names::Renamed, Function<P>)],
    ) -> Result<(), PublishError<P>> {
        functions.iter().try_for_each(|&(name, function)| {
            Self::Released.publish_one(publisher, name.released, function)?;
            self.publish_one(publisher, name.development, function)
        })
    }

    pub(super) fn publish_one<S: Service<P>, P: Platform>(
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
