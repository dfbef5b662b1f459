//! A service: functions that share state, and a shutdown.

use core::fmt;
use core::ptr::NonNull;

use super::call::Router;
use super::table::Table;
use super::{Call, PublishError, Reply};
use crate::Text;
use crate::platform::{Addr, Platform};

/// Functions that an executor offers its controller, with the state that they share.
pub trait Service<P: Platform>: Send + Sync + 'static {
    /// Names the service's functions.
    fn publish(&self, publisher: &mut Publisher<'_, Self, P>) -> Result<(), PublishError<P>>
    where
        Self: Sized;

    /// Called once after the connection has ended, before the services that were added earlier.
    fn shutdown(&self, _shutdown: &Shutdown<'_, P>) -> Result<(), Text<P>> {
        Ok(())
    }
}

/// The state of the executor when its services shut down.
pub struct Shutdown<'a, P: Platform> {
    pub(crate) router: Router<'a, P>,
    pub(super) calls_left_running: usize,
}

impl<P: Platform> Shutdown<'_, P> {
    /// Whether every call has returned. If not, the wait for them ran out, and what they may use
    /// must stay until the service is dropped.
    pub fn is_quiet(&self) -> bool {
        self.calls_left_running == 0
    }
}

impl<P: Platform> fmt::Debug for Shutdown<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shutdown").field("is_quiet", &self.is_quiet()).finish_non_exhaustive()
    }
}

/// Adds one service's names to the Setup.
pub struct Publisher<'a, S, P: Platform> {
    table: &'a mut Table<P>,
    service: ServiceRef<S>,
}

impl<'a, S: Service<P>, P: Platform> Publisher<'a, S, P> {
    /// # Safety
    ///
    /// `service` stays where it is, and shared, for as long as the table's functions are called.
    pub(super) unsafe fn new(table: &'a mut Table<P>, service: &S) -> Self {
        Self { table, service: ServiceRef(NonNull::from(service)) }
    }

    /// Publishes the service's instance address, which LLVM passes back as a first argument.
    ///
    /// # Errors
    ///
    /// If the name is taken, or there is no memory for it.
    pub fn instance(&mut self, name: &str) -> Result<(), PublishError<P>> {
        self.table.add_symbol(name, self.service.addr())
    }

    /// Publishes a function. Any thread may call it, and several at once.
    ///
    /// # Errors
    ///
    /// If the name is taken, or there is no memory for it.
    pub fn function(
        &mut self,
        name: &str,
        function: impl Fn(&S, Call<'_, P>) -> Reply<P> + Send + Sync + 'static,
    ) -> Result<(), PublishError<P>> {
        let service = ServiceRef(self.service.0);
        self.table.add_function(name, service.addr(), move |call| function(service.get(), call))
    }
}

impl<S, P: Platform> fmt::Debug for Publisher<'_, S, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher").finish_non_exhaustive()
    }
}

/// A reference to a service that outlives the calls of its functions.
struct ServiceRef<S>(NonNull<S>);

// SAFETY: it stands for a `&S`.
unsafe impl<S: Sync> Send for ServiceRef<S> {}
// SAFETY: it stands for a `&S`.
unsafe impl<S: Sync> Sync for ServiceRef<S> {}

impl<S> ServiceRef<S> {
    fn addr(&self) -> Addr {
        Addr::from_ptr(self.0.as_ptr())
    }

    fn get(&self) -> &S {
        // SAFETY: the promise made to `Publisher::new`.
        unsafe { self.0.as_ref() }
    }
}
