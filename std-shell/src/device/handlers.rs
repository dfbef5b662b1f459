//! A server's handlers and log, which outlast its thread and may be lent to liboffload's.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::{future, mem, ptr};

use jitport_core::ports::{Chain, mailbox};

use super::blocking::Napper;
use super::{
    Device, DeviceError, Event, EventKind, Exchange, Handled, Handler, Image, ImageId, Options,
};
use crate::fork_locks::locked;
use crate::{Addr, Os};

thread_local! {
    /// The servers that this thread is inside: it runs their handlers, or calls an image for them.
    static ENTERED: RefCell<Vec<Addr>> = const { RefCell::new(Vec::new()) };
    /// Whether this thread runs the exit handlers for a handler, and so is inside every server.
    pub(super) static IS_EXITING: Cell<bool> = const { Cell::new(false) };
}

/// Marks this thread as inside a server, until it is dropped.
pub(super) struct Entered(());

impl Drop for Entered {
    fn drop(&mut self) {
        let _ = ENTERED.try_with(|entered| entered.borrow_mut().pop());
    }
}

/// The core's server, as the shell runs it.
pub(super) type Core = mailbox::Server<Os, Arc<dyn Image>>;

pub(super) struct Shared {
    pub(super) options: Options,
    pub(super) handlers: Mutex<Chain<Registered>>,
    pub(super) unhandled: AtomicU64,
}

impl Shared {
    /// A server with all the handlers so far, which this thread runs for the rest of its life.
    pub(super) fn build(self: Arc<Self>) -> Result<Core, DeviceError> {
        let mut handlers = self.handlers();
        mem::forget(self.enter());
        let mut core = Core::new(&Os, self.options.limits, move |event| self.log(event))?;
        handlers.iter_mut().try_for_each(|handler| handler.install(&mut core))?;
        Ok(core)
    }

    pub(super) fn handlers(&self) -> Chain<Registered> {
        locked(&self.handlers, |handlers| handlers.clone())
    }

    pub(super) fn enter(&self) -> Entered {
        // A thread that is ending may have lost the list, and must still be able to drop a server.
        let _ = ENTERED.try_with(|entered| entered.borrow_mut().push(Addr::from_ptr(self)));
        Entered(())
    }

    pub(super) fn is_entered(&self) -> bool {
        IS_EXITING.get()
            || ENTERED.try_with(|entered| entered.borrow().contains(&Addr::from_ptr(self)))
                == Ok(true)
    }

    pub(super) fn log(&self, event: Event<'_>) {
        if matches!(event.kind, EventKind::Unhandled) {
            self.unhandled.fetch_add(1, Relaxed);
        }
        let _ = catch_unwind(AssertUnwindSafe(|| (self.options.log)(event)));
    }
}

/// A handler of any type. Two are equal if they came from clones of one `Arc`.
#[derive(Clone)]
pub(super) struct Registered(Arc<dyn AnyHandler>);

impl Registered {
    pub(super) fn new(handler: Arc<impl Handler + Send + Sync + 'static>) -> Self {
        Self(handler)
    }

    pub(super) fn install(&self, core: &mut Core) -> Result<(), DeviceError> {
        self.0.clone().install(core)
    }

    /// Runs it on this thread, until it has declined or carried out the whole exchange.
    pub(super) fn handle_blocking(&self, exchange: &mut Exchange<'_>) -> Handled {
        self.0.clone().handle_blocking(exchange)
    }
}

impl PartialEq for Registered {
    fn eq(&self, other: &Self) -> bool {
        ptr::addr_eq(Arc::as_ptr(&self.0), Arc::as_ptr(&other.0))
    }
}

trait AnyHandler: Send + Sync {
    fn install(self: Arc<Self>, core: &mut Core) -> Result<(), DeviceError>;
    fn handle_blocking(self: Arc<Self>, exchange: &mut Exchange<'_>) -> Handled;
}

impl<H: Handler + Send + Sync + 'static> AnyHandler for H {
    fn install(self: Arc<Self>, core: &mut Core) -> Result<(), DeviceError> {
        core.register(Guarded(self))
    }

    fn handle_blocking(self: Arc<Self>, exchange: &mut Exchange<'_>) -> Handled {
        let outcome = exchange.block_on_handler(&Os, &Napper::default(), &Guarded(self));
        outcome.unwrap_or_else(|error| {
            exchange.complain(error);
            // Without memory the handler has not seen the request, which may be another's.
            if matches!(error, DeviceError::Stalled(_)) { Handled::Yes } else { Handled::No }
        })
    }
}

/// A handler whose panic ends one exchange, and not the service of every device.
struct Guarded<H>(Arc<H>);

impl<H: Handler> Handler for Guarded<H> {
    #[inline]
    fn handle(&self, exchange: &mut Exchange<'_>) -> impl Future<Output = Handled> {
        guard(&*self.0, exchange)
    }

    fn detached(&self, image: ImageId, device: &dyn Device) {
        let _ = catch_unwind(AssertUnwindSafe(|| self.0.detached(image, device)));
    }
}

/// This is no `async fn`, whose second state machine would delay every request.
#[inline]
#[allow(unsafe_code, reason = "pins a future within a closure")]
fn guard(handler: &impl Handler, exchange: &mut Exchange<'_>) -> impl Future<Output = Handled> {
    let complain = exchange.complainer();
    let mut work = catch_unwind(AssertUnwindSafe(move || {
        let exchange = exchange;
        handler.handle(exchange)
    }))
    .ok();
    future::poll_fn(move |context| {
        let polled = work.as_mut().and_then(|work| {
            // SAFETY: `poll_fn` pins its closure, and this never moves `work` out.
            let work = unsafe { Pin::new_unchecked(work) };
            catch_unwind(AssertUnwindSafe(|| work.poll(context))).ok()
        });
        polled.unwrap_or_else(|| {
            complain(format_args!("its handler panicked"));
            Poll::Ready(Handled::Yes)
        })
    })
}
