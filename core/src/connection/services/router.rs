//! From an address to the function that it stands for.

use core::fmt::Display;

use super::table::Table;
use super::{Call, Failure, Peer, Reply};
use crate::connection::sps::{self, Status};
use crate::memory::slab::{Action, ActionRunner};
use crate::platform::{Access, Addr, Platform, Span, WrapperResult};
use crate::{Bytes, Escaped, Text};

/// Runs functions by address. One exists only for a trusted controller, and is given only the
/// addresses that it has named.
pub(crate) struct Router<'a, P: Platform> {
    pub(super) table: &'a Table<P>,
    pub(super) peer: &'a dyn Peer<P>,
}

impl<P: Platform> Router<'_, P> {
    /// Runs a service's function, or else the wrapper function at that address.
    pub(super) fn call(&self, function: Addr, args: &[u8]) -> Reply<P> {
        if let Some(route) = self.table.route(function) {
            return (route.function)(Call { args, instance: route.instance, router: self });
        }
        self.check_callable(function)?;
        let platform = self.table.platform();
        // SAFETY: the controller is trusted to name a wrapper function.
        let result = unsafe { WrapperResult::from_call(platform, function, args) };
        Ok(Bytes::copy_of(platform, result.get().map_err(|text| self.failure(Escaped(text)))?)?)
    }

    /// Fails if there is surely no code at `function`.
    pub(crate) fn check_callable(&self, function: Addr) -> Result<(), Failure<P>> {
        let entry = Span::new(function, 1);
        match entry.filter(|&entry| self.table.platform().permits(entry, Access::EXECUTE)) {
            Some(_) => Ok(()),
            None => Err(self.failure(format_args!("there is no code at {function}"))),
        }
    }

    pub(super) fn failure(&self, message: impl Display) -> Failure<P> {
        Failure::Other(Text::new(self.table.platform(), message))
    }
}

/// An action is a call whose result is an `Error`.
impl<P: Platform> ActionRunner for Router<'_, P> {
    type Error = Failure<P>;

    fn run(&self, Action { function, args }: Action<'_>) -> Result<(), Failure<P>> {
        match sps::decode::<Status<Escaped>>(&self.call(function, args)?) {
            Ok(Status(status)) => status.map_err(|text| self.failure(text)),
            Err(_) => Err(self.failure("its result is not an Error")),
        }
    }
}
