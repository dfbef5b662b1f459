//! A server's handlers and log. They are kept apart from its thread, because they survive a stop
//! and may run on liboffload's thread instead.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::{future, mem, ptr};

use jitport_core::internal::Chain;
use jitport_core::internal::mailbox::{block_on_handler, complainer};
use jitport_core::ports::mailbox;

use super::blocking::PollingDoorbell;
use crate::device::{
    Device, DeviceError, Event, EventKind, Exchange, Handled, Handler, Image, ImageId, Options,
};
use crate::fork_locks::locked;
use crate::{Addr, Os};

thread_local! {
    /// The servers that this thread is inside: it runs their handlers, or calls an image for them.
    /// Calling one of those servers again would deadlock.
    static ENTERED: RefCell<Vec<Addr>> = const { RefCell::new(Vec::new()) };
    /// Whether this thread runs the process's exit handlers because a device called `exit`. A
    /// server's thread is waiting for it, so it counts as inside every server.
    pub(crate) static IS_EXITING: Cell<bool> = const { Cell::new(false) };
}

/// Marks this thread as inside a server, until it is dropped.
pub(super) struct ReentryGuard(());

impl Drop for ReentryGuard {
    fn drop(&mut self) {
        let _ = ENTERED.try_with(|entered| entered.borrow_mut().pop());
    }
}

/// The core's server, as the shell runs it.
pub(super) type CoreServer = mailbox::Server<Os, Arc<dyn Image>>;

pub(super) struct Shared {
    pub(super) options: Options,
    pub(super) handlers: Mutex<Chain<SharedHandler>>,
    pub(super) unhandled: AtomicU64,
}

impl Shared {
    /// Makes a core server with the handlers that are registered now. The calling thread is to run
    /// it, and is marked as inside this server from now on.
    pub(super) fn build(self: Arc<Self>) -> Result<CoreServer, DeviceError> {
        let mut handlers = self.handlers();
        mem::forget(self.enter());
        let mut core = CoreServer::new(&Os, self.options.limits, move |event| self.log(event))?;
        handlers.iter_mut().try_for_each(|handler| handler.install(&mut core))?;
        Ok(core)
    }

    pub(super) fn handlers(&self) -> Chain<SharedHandler> {
        locked(&self.handlers, |handlers| handlers.clone())
    }

    pub(super) fn enter(&self) -> ReentryGuard {
        // A thread that is ending may have lost the list, and must still be able to drop a server.
        let _ = ENTERED.try_with(|entered| entered.borrow_mut().push(Addr::from_ptr(self)));
        ReentryGuard(())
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
pub(super) struct SharedHandler(Arc<dyn ErasedHandler>);

impl SharedHandler {
    pub(super) fn new(handler: Arc<impl Handler + Send + Sync + 'static>) -> Self {
        Self(handler)
    }

    pub(super) fn install(&self, core: &mut CoreServer) -> Result<(), DeviceError> {
        self.0.clone().install(core)
    }

    /// Runs it on this thread, until it has declined or carried out the whole exchange.
    pub(super) fn handle_blocking(&self, exchange: &mut Exchange<'_>) -> Handled {
        self.0.clone().handle_blocking(exchange)
    }
}

impl PartialEq for SharedHandler {
    fn eq(&self, other: &Self) -> bool {
        ptr::addr_eq(Arc::as_ptr(&self.0), Arc::as_ptr(&other.0))
    }
}

trait ErasedHandler: Send + Sync {
    fn install(self: Arc<Self>, core: &mut CoreServer) -> Result<(), DeviceError>;
    fn handle_blocking(self: Arc<Self>, exchange: &mut Exchange<'_>) -> Handled;
}

impl<H: Handler + Send + Sync + 'static> ErasedHandler for H {
    fn install(self: Arc<Self>, core: &mut CoreServer) -> Result<(), DeviceError> {
        core.register(CatchPanics(self))
    }

    fn handle_blocking(self: Arc<Self>, exchange: &mut Exchange<'_>) -> Handled {
        let outcome =
            block_on_handler(exchange, &Os, &PollingDoorbell::default(), &CatchPanics(self));
        outcome.unwrap_or_else(|error| {
            exchange.complain(error);
            // If its task could not be allocated, the handler never saw the request, so the next
            // handler may still take it.
            if matches!(error, DeviceError::Stalled(_)) { Handled::Yes } else { Handled::No }
        })
    }
}

/// A handler whose panic ends one exchange, and not the service of every device.
struct CatchPanics<H>(Arc<H>);

impl<H: Handler> Handler for CatchPanics<H> {
    #[inline]
    fn handle(&self, exchange: &mut Exchange<'_>) -> impl Future<Output = Handled> {
        catch_panics(&*self.0, exchange)
    }

    fn drained(&self) {
        let _ = catch_unwind(AssertUnwindSafe(|| self.0.drained()));
    }

    fn detached(&self, image: ImageId, device: &dyn Device) {
        let _ = catch_unwind(AssertUnwindSafe(|| self.0.detached(image, device)));
    }
}

/// Runs `handler`, and logs a panic instead of unwinding. An `async fn` here would wrap the
/// handler's state machine in a second one, which slows every request.
#[inline]
#[allow(unsafe_code, reason = "pins a future within a closure")]
fn catch_panics(
    handler: &impl Handler,
    exchange: &mut Exchange<'_>,
) -> impl Future<Output = Handled> {
    let complain = complainer(exchange);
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
