//! What an executor offers its controller.

#![allow(unsafe_code, reason = "calls the addresses that a controller names")]

mod call;
mod service;
mod table;

use core::fmt::{self, Display};

use call::Router;
pub use call::{Call, Peer, Reply, ReplyError};
pub use service::{Publisher, Service, Shutdown};
pub use table::PublishError;
use table::Table;

use super::sps::{Encode, SeqOf};
use super::{Ending, Outcome};
use crate::collections::Escaped;
use crate::collections::{Boxed, List};
use crate::platform::wrapper::WrapperResult;
use crate::platform::{Addr, Platform, PlatformError, RawResult};
use crate::{Errors, Text};

/// The name of the function through which JIT'd code calls the controller.
pub const DISPATCH_FUNCTION: &str = "__llvm_orc_SimpleRemoteEPC_dispatch_fn";
/// The name of that function's first argument.
pub const DISPATCH_CONTEXT: &str = "__llvm_orc_SimpleRemoteEPC_dispatch_ctx";

type Reporter = dyn Fn(&dyn Display) + Send + Sync;

/// An executor's services, symbols and bootstrap map.
///
/// [`serve`](Self::serve) offers them on one thread. Any other dispatcher sends
/// [`setup`](Self::setup), passes each incoming call to [`call`](Self::call), and ends with
/// [`shutdown`](Self::shutdown).
pub struct Services<P: Platform> {
    table: Table<P>,
    services: List<Boxed<dyn Service<P>, P>, P>,
    reporter: Option<Boxed<Reporter, P>>,
}

impl<P: Platform> Services<P> {
    /// No services. A controller can still call any wrapper function whose address it knows.
    pub fn new(platform: &P) -> Self {
        Self { table: Table::new(platform), services: List::new(platform), reporter: None }
    }

    /// The executor's platform.
    pub fn platform(&self) -> &P {
        self.table.platform()
    }

    /// Adds a service with all of its names, or none.
    ///
    /// # Errors
    ///
    /// If one of the names is taken, or there is no memory for the service.
    pub fn add_service<S: Service<P>>(&mut self, service: S) -> Result<(), PublishError<P>> {
        let service = Boxed::new(self.table.platform(), service)?;
        // Listed first, so that it outlives its functions even if `publish` panics.
        // SAFETY: the closure only coerces.
        self.services.push(unsafe { service.unsize(|service| service as _) })?;
        let service = (&raw const *self.services[self.services.len() - 1]).cast::<S>();
        let published = self.table.all_or_nothing(&|table| {
            // SAFETY: the box holds an `S`. It is dropped only with `self`, or below once its
            // functions are gone.
            unsafe { (*service).publish(&mut Publisher::new(table, &*service)) }
        });
        published.inspect_err(|_| drop(self.services.pop()))
    }

    /// Publishes a function that needs no service around it.
    ///
    /// # Errors
    ///
    /// If the name is taken, or there is no memory for it.
    pub fn add_function(
        &mut self,
        name: &str,
        function: impl Fn(Call<'_, P>) -> Reply<P> + Send + Sync + 'static,
    ) -> Result<(), PublishError<P>> {
        self.table.add_function(name, Addr::NULL, function)
    }

    /// Publishes any address. Unlike a service's function, which only the controller and its
    /// actions can call, a [`WrapperFn`](crate::platform::WrapperFn) is open to JIT'd code too.
    ///
    /// # Errors
    ///
    /// If the name is taken, or there is no memory for it.
    pub fn add_symbol(&mut self, name: &str, addr: Addr) -> Result<(), PublishError<P>> {
        self.table.add_symbol(name, addr)
    }

    /// Adds an entry to the bootstrap map.
    ///
    /// # Errors
    ///
    /// If the name is taken, or there is no memory for it.
    pub fn add_value(&mut self, name: &str, value: &[u8]) -> Result<(), PublishError<P>> {
        self.table.add_value(name, value)
    }

    /// Sets the function that is told of failed calls. Released LLVMs cannot receive the text.
    ///
    /// # Errors
    ///
    /// If there is no memory for the reporter.
    pub fn set_reporter(
        &mut self,
        reporter: impl Fn(&dyn Display) + Send + Sync + 'static,
    ) -> Result<(), PlatformError> {
        let reporter = Boxed::new(self.platform(), reporter)?;
        // SAFETY: the closure only coerces.
        self.reporter = Some(unsafe { reporter.unsize(|reporter| reporter as _) });
        Ok(())
    }

    fn report(&self, error: &dyn Display) {
        if let Some(reporter) = &self.reporter {
            reporter(error);
        }
    }

    /// The first name under which `addr` is published.
    fn name_of(&self, addr: Addr) -> Option<Escaped<'_>> {
        self.table.symbols().find(|symbol| symbol.1 == addr).map(|symbol| Escaped(symbol.0))
    }

    /// The Setup for an executor of this target triple.
    ///
    /// It publishes the address of `peer`, through which JIT'd code calls the controller.
    pub fn setup<'a, D: Peer<P>>(
        &'a self,
        triple: &'a str,
        peer: &D,
    ) -> impl Encode + use<'a, D, P> {
        let dispatch = [
            (DISPATCH_CONTEXT.as_bytes(), Addr::from_ptr(peer)),
            (DISPATCH_FUNCTION.as_bytes(), Addr::from_ptr(dispatch::<P, D> as *const ())),
        ];
        let page_size = self.platform().page_size() as u64;
        (triple, page_size, SeqOf(self.table.values()), SeqOf(self.table.symbols().chain(dispatch)))
    }

    /// Runs the function that the controller has called: a service's, or else the wrapper function
    /// at that address.
    ///
    /// # Errors
    ///
    /// The function's, or that there is no code at the address. The reporter hears of it too.
    ///
    /// # Safety
    ///
    /// The controller is trusted with this process. It can run any code and write any memory.
    /// Each address that was published or exported to it is what the name leads it to expect.
    ///
    /// The peer that was given to [`setup`](Self::setup) stays where it is for as long as that code
    /// runs, and may be used by every thread on which the code calls the controller.
    ///
    /// That code's memory goes at a [`shutdown`](Self::shutdown) that counts no running calls, or
    /// when the services are dropped. By then no thread is running it.
    pub unsafe fn call(&self, function: Addr, args: &[u8], peer: &dyn Peer<P>) -> Reply<P> {
        let reply = Router { table: &self.table, peer }.call(function, args);
        reply.inspect_err(|failure| match (failure, self.name_of(function)) {
            // This either reaches the controller or becomes the ending, so it is reported already.
            (ReplyError::OfVoidFunction(_), _) => {}
            (_, Some(name)) => self.report(&format_args!("a call of {name} failed: {failure}")),
            (_, None) => self.report(&format_args!("a call of {function} failed: {failure}")),
        })
    }

    /// Shuts the services down, last to first, once the connection has ended and the dispatcher
    /// has waited as long as it will for the calls that were running.
    pub fn shutdown(
        &self,
        ending: Ending<P>,
        calls_left_running: usize,
        peer: &dyn Peer<P>,
    ) -> Outcome<P> {
        let router = Router { table: &self.table, peer };
        let shutdown = Shutdown { router, calls_left_running };
        let mut errors = Errors::new(self.platform());
        for service in self.services.iter().rev() {
            errors.note(service.shutdown(&shutdown));
        }
        Outcome { ending, calls_left_running, shutdown: errors.into_result() }
    }
}

impl<P: Platform> fmt::Debug for Services<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Services")
            .field("symbols", &self.table.symbols().count())
            .finish_non_exhaustive()
    }
}

impl<P: Platform> Drop for Services<P> {
    fn drop(&mut self) {
        while self.services.pop().is_some() {}
    }
}

/// How JIT'd code calls the controller.
///
/// # Safety
///
/// `peer` is the address that the Setup published beside this function, and `args` has `len` bytes.
unsafe extern "C" fn dispatch<P: Platform, D: Peer<P>>(
    peer: *const D,
    tag: *const u8,
    args: *const u8,
    len: usize,
) -> RawResult {
    // SAFETY: the caller's promise. C may pass null for no bytes.
    let (peer, args) = unsafe {
        (&*peer, if len == 0 { &[][..] } else { core::slice::from_raw_parts(args, len) })
    };
    let platform = peer.platform();
    match peer.call(Addr::from_ptr(tag), args) {
        Ok(bytes) => WrapperResult::new(platform, &bytes),
        Err(error) => {
            WrapperResult::out_of_band(platform, Text::new(platform, error).as_str().as_bytes())
        }
    }
    .map_or(RawResult::EMPTY, WrapperResult::into_raw)
}
