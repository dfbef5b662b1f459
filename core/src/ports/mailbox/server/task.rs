//! Storage for a handler's future, with its type erased.
//!
//! It does the job of `Box<dyn Future>`, but is sized for the largest handler and reused, so that
//! an exchange allocates nothing.

#![allow(unsafe_code, reason = "keeps a future of any type in raw memory")]

use core::cell::{Cell, UnsafeCell};
use core::mem::{self, MaybeUninit};
use core::pin::Pin;
use core::ptr::NonNull;
use core::task::{Context, Poll, Waker};

use crate::collections::{Boxed, List};
use crate::platform::{Device, Platform, PlatformError};
use crate::ports::Handled;
use crate::ports::mailbox::wire::PortStateCell;
use crate::ports::mailbox::{Exchange, Handler, ImageId};

#[repr(align(64))]
struct CacheLine(
    #[allow(dead_code, reason = "only takes up space")] UnsafeCell<MaybeUninit<[u8; 64]>>,
);

/// A [`Handler`] of any type. `storage` is aligned to a cache line, and holds at least
/// [`future_size_of`] bytes.
pub(crate) trait AnyHandler {
    /// Polls the future in `storage`, and drops it unless it is pending. If there is a `new` exchange, it
    /// first makes that future.
    ///
    /// Making and polling are one function, so that the compiler knows the future's state at the
    /// first poll and can skip the dispatch on it.
    ///
    /// # Safety
    ///
    /// `storage` holds a future of this handler's unless there is a `new` exchange. That and the
    /// handler stay in place until the future is dropped.
    unsafe fn advance(&self, storage: NonNull<u8>, new: Option<&mut Exchange<'_>>)
    -> Poll<Handled>;

    /// Drops the future in `storage`.
    ///
    /// # Safety
    ///
    /// It is this handler's, and is not used again.
    unsafe fn abandon(&self, storage: NonNull<u8>);

    fn drained(&self);

    fn detached(&self, image: ImageId, device: &dyn Device);
}

impl<H: Handler> AnyHandler for H {
    unsafe fn advance(
        &self,
        storage: NonNull<u8>,
        new: Option<&mut Exchange<'_>>,
    ) -> Poll<Handled> {
        let place = as_result_of(H::handle, storage);
        if let Some(exchange) = new {
            // SAFETY: the storage is unused, and the future fits it.
            unsafe { place.write(self.handle(exchange)) };
        }
        let mut future = DropInPlace(place);
        // SAFETY: the future is live, and does not move until it is dropped.
        let pinned = unsafe { Pin::new_unchecked(future.0.as_mut()) };
        let outcome = pinned.poll(&mut Context::from_waker(Waker::noop()));
        if outcome.is_pending() {
            mem::forget(future);
        }
        outcome
    }

    unsafe fn abandon(&self, storage: NonNull<u8>) {
        drop(DropInPlace(as_result_of(H::handle, storage)));
    }

    fn drained(&self) {
        Handler::drained(self);
    }

    fn detached(&self, image: ImageId, device: &dyn Device) {
        Handler::detached(self, image, device);
    }
}

/// Drops a future where it lies, also if it panics.
struct DropInPlace<F>(NonNull<F>);

impl<F> Drop for DropInPlace<F> {
    fn drop(&mut self) {
        // SAFETY: one is only made of a live future, and is forgotten if that is used again.
        unsafe { self.0.drop_in_place() };
    }
}

/// Casts `storage` to the return type of a function. A handler's future has no type name to cast
/// to.
fn as_result_of<A, B, R>(_: impl FnOnce(A, B) -> R, storage: NonNull<u8>) -> NonNull<R> {
    const { assert!(align_of::<R>() <= align_of::<CacheLine>(), "a handler's future is overaligned") };
    storage.cast()
}

/// The bytes in the future of an `H`.
pub(crate) fn future_size_of<H: Handler>() -> usize {
    fn size_of_result<A, B, R>(_: impl FnOnce(A, B) -> R) -> usize {
        size_of::<R>()
    }
    size_of_result(H::handle)
}

/// The server's half of one exchange. When that is over, the task is reused for another.
///
/// Its future borrows its `port_state` and its `exchange`, so a task is boxed and never borrowed
/// exclusively.
pub(crate) struct Task<P: Platform> {
    pub(crate) port_state: PortStateCell,
    pub(crate) opcode: Cell<u32>,
    /// Whether a drain is waiting for this exchange to end.
    pub(crate) blocks_drain: Cell<bool>,
    exchange: UnsafeCell<Option<Exchange<'static>>>,
    /// The handler whose future is in the storage.
    handler: Cell<Option<&'static dyn AnyHandler>>,
    storage: List<CacheLine, P>,
}

impl<P: Platform> Task<P> {
    pub(crate) fn new(platform: &P, len: usize) -> Result<Boxed<Self, P>, PlatformError> {
        let line = |_| CacheLine(UnsafeCell::new(MaybeUninit::uninit()));
        let storage = List::from_fn(platform, len.div_ceil(size_of::<CacheLine>()).max(1), line)?;
        let (port_state, opcode, blocks_drain, exchange, handler) = Default::default();
        Boxed::new(platform, Self { port_state, opcode, blocks_drain, exchange, handler, storage })
    }

    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        size_of_val(&*self.storage)
    }

    /// Lets `handler` begin on `exchange`.
    ///
    /// # Safety
    ///
    /// The task is not pending, and has room for the handler's future. The handler and whatever
    /// `exchange` borrows stay in place until the task is ready or is dropped.
    #[inline]
    pub(crate) unsafe fn start(
        &self,
        handler: &dyn AnyHandler,
        exchange: Exchange<'_>,
    ) -> Poll<Handled> {
        // SAFETY: the caller's promise. With no future, nothing borrows the last exchange.
        unsafe {
            let exchange = mem::transmute::<Exchange<'_>, Exchange<'static>>(exchange);
            let handler = mem::transmute::<&dyn AnyHandler, &'static dyn AnyHandler>(handler);
            self.advance(handler, Some((*self.exchange.get()).insert(exchange)))
        }
    }

    /// Lets a pending handler go on.
    pub(crate) fn resume(&self) -> Poll<Handled> {
        // SAFETY: the storage holds that handler's future.
        let advance = |handler| unsafe { self.advance(handler, None) };
        self.handler.take().map_or(Poll::Ready(Handled::No), advance)
    }

    /// # Safety
    ///
    /// As for [`AnyHandler::advance`].
    #[inline]
    unsafe fn advance(
        &self,
        handler: &'static dyn AnyHandler,
        new: Option<&mut Exchange<'_>>,
    ) -> Poll<Handled> {
        // SAFETY: the caller's promise.
        let outcome = unsafe { handler.advance(NonNull::from(&*self.storage).cast(), new) };
        self.handler.set(outcome.is_pending().then_some(handler));
        outcome
    }
}

impl<P: Platform> Drop for Task<P> {
    fn drop(&mut self) {
        if let Some(handler) = self.handler.take() {
            // SAFETY: the storage holds that handler's future.
            unsafe { handler.abandon(NonNull::from(&*self.storage).cast()) };
        }
    }
}
