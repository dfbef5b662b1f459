//! Room for a handler's future, which is used again so that an exchange allocates nothing.

#![allow(unsafe_code, reason = "keeps a future of any type in raw memory")]

use core::cell::{Cell, UnsafeCell};
use core::mem::{self, MaybeUninit};
use core::pin::Pin;
use core::ptr::NonNull;
use core::task::{Context, Poll, Waker};

use super::exchange::Turn;
use super::{Exchange, Handler, ImageId};
use crate::collections::{Boxed, List};
use crate::platform::{Device, Platform, PlatformError};
use crate::ports::Handled;

#[repr(align(64))]
struct Line(#[allow(dead_code, reason = "only takes up room")] UnsafeCell<MaybeUninit<[u8; 64]>>);

/// A [`Handler`] of any type. A `room` is aligned to a line, and as long as [`room_for`] says.
pub(super) trait AnyHandler {
    /// Polls the future in `room`, and drops it unless it is pending. If there is a `new` exchange, it
    /// first makes that future.
    ///
    /// One function does both, so that the first poll is compiled knowing the future's state.
    ///
    /// # Safety
    ///
    /// `room` holds a future of this handler's unless there is a `new` exchange. That and the
    /// handler stay in place until the future is dropped.
    unsafe fn advance(&self, room: NonNull<u8>, new: Option<&mut Exchange<'_>>) -> Poll<Handled>;

    /// Drops the future in `room`.
    ///
    /// # Safety
    ///
    /// It is this handler's, and is not used again.
    unsafe fn abandon(&self, room: NonNull<u8>);

    fn detached(&self, image: ImageId, device: &dyn Device);
}

impl<H: Handler> AnyHandler for H {
    unsafe fn advance(&self, room: NonNull<u8>, new: Option<&mut Exchange<'_>>) -> Poll<Handled> {
        let place = as_result_of(H::handle, room);
        if let Some(exchange) = new {
            // SAFETY: the room is free, and the future fits it.
            unsafe { place.write(self.handle(exchange)) };
        }
        let mut future = InPlace(place);
        // SAFETY: the future is live, and does not move until it is dropped.
        let pinned = unsafe { Pin::new_unchecked(future.0.as_mut()) };
        let outcome = pinned.poll(&mut Context::from_waker(Waker::noop()));
        if outcome.is_pending() {
            mem::forget(future);
        }
        outcome
    }

    unsafe fn abandon(&self, room: NonNull<u8>) {
        drop(InPlace(as_result_of(H::handle, room)));
    }

    fn detached(&self, image: ImageId, device: &dyn Device) {
        Handler::detached(self, image, device);
    }
}

/// Drops a future where it lies, also if it panics.
struct InPlace<F>(NonNull<F>);

impl<F> Drop for InPlace<F> {
    fn drop(&mut self) {
        // SAFETY: one is only made of a live future, and is forgotten if that is used again.
        unsafe { self.0.drop_in_place() };
    }
}

/// Gives `room` a type that has no name.
fn as_result_of<A, B, R>(_: impl FnOnce(A, B) -> R, room: NonNull<u8>) -> NonNull<R> {
    const { assert!(align_of::<R>() <= align_of::<Line>(), "a handler's future is overaligned") };
    room.cast()
}

/// The bytes in the future of an `H`.
pub(super) fn room_for<H: Handler>() -> usize {
    fn size_of_result<A, B, R>(_: impl FnOnce(A, B) -> R) -> usize {
        size_of::<R>()
    }
    size_of_result(H::handle)
}

/// The server's half of one exchange, or when that is over, the room for another.
///
/// Its future borrows its `turn` and its `exchange`, so it is boxed and never borrowed exclusively.
pub(super) struct Task<P: Platform> {
    pub(super) turn: Turn,
    pub(super) opcode: Cell<u32>,
    /// A drain waits for it to end.
    pub(super) is_awaited: Cell<bool>,
    exchange: UnsafeCell<Option<Exchange<'static>>>,
    /// The handler whose future is in the room.
    handler: Cell<Option<&'static dyn AnyHandler>>,
    room: List<Line, P>,
}

impl<P: Platform> Task<P> {
    pub(super) fn new(platform: &P, room: usize) -> Result<Boxed<Self, P>, PlatformError> {
        let line = |_| Line(UnsafeCell::new(MaybeUninit::uninit()));
        let room = List::from_fn(platform, room.div_ceil(size_of::<Line>()).max(1), line)?;
        let (turn, opcode, is_awaited, exchange, handler) = Default::default();
        Boxed::new(platform, Self { turn, opcode, is_awaited, exchange, handler, room })
    }

    #[inline]
    pub(super) fn room(&self) -> usize {
        size_of_val(&*self.room)
    }

    /// Lets `handler` begin on `exchange`.
    ///
    /// # Safety
    ///
    /// The task is not pending, and has room for the handler's future. The handler and whatever
    /// `exchange` borrows stay in place until the task is ready or is dropped.
    #[inline]
    pub(super) unsafe fn start(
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
    pub(super) fn resume(&self) -> Poll<Handled> {
        // SAFETY: the room holds that handler's future.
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
        let outcome = unsafe { handler.advance(NonNull::from(&*self.room).cast(), new) };
        self.handler.set(outcome.is_pending().then_some(handler));
        outcome
    }
}

impl<P: Platform> Drop for Task<P> {
    fn drop(&mut self) {
        if let Some(handler) = self.handler.take() {
            // SAFETY: the room holds that handler's future.
            unsafe { handler.abandon(NonNull::from(&*self.room).cast()) };
        }
    }
}
