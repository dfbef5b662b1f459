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

type AnyFuture<'a> = NonNull<dyn Future<Output = Handled> + 'a>;

#[repr(align(64))]
struct Line(#[allow(dead_code, reason = "only takes up room")] UnsafeCell<MaybeUninit<[u8; 64]>>);

/// A [`Handler`] of any type.
pub(super) trait AnyHandler {
    /// Writes the future that handles `exchange` to `room`.
    ///
    /// # Safety
    ///
    /// `room` is free, aligned to a line, and as long as [`room_for`] says.
    unsafe fn start<'a>(&'a self, exchange: Exchange<'a>, room: NonNull<u8>) -> AnyFuture<'a>;

    fn detached(&self, image: ImageId, device: &dyn Device);
}

impl<H: Handler> AnyHandler for H {
    unsafe fn start<'a>(&'a self, exchange: Exchange<'a>, room: NonNull<u8>) -> AnyFuture<'a> {
        let future = room.cast();
        // SAFETY: by the caller's promise, this future fits there.
        unsafe { future.write(handle(self, exchange)) };
        future
    }

    fn detached(&self, image: ImageId, device: &dyn Device) {
        Handler::detached(self, image, device);
    }
}

async fn handle<H: Handler>(handler: &H, mut exchange: Exchange<'_>) -> Handled {
    handler.handle(&mut exchange).await
}

/// The bytes in the future of an `H`.
pub(super) fn room_for<H: Handler + 'static>() -> usize {
    fn size_of_result<A, B, R>(_: impl FnOnce(A, B) -> R) -> usize {
        const { assert!(align_of::<R>() <= align_of::<Line>(), "a handler's future is overaligned") };
        size_of::<R>()
    }
    size_of_result(handle::<H>)
}

/// The server's half of one exchange, or when that is over, the room for another.
///
/// Its future borrows its `turn`, so it is boxed and never borrowed exclusively.
pub(super) struct Task<P: Platform> {
    pub(super) turn: Turn,
    pub(super) opcode: Cell<u32>,
    /// A drain waits for it to end.
    pub(super) is_awaited: Cell<bool>,
    future: Cell<Option<AnyFuture<'static>>>,
    room: List<Line, P>,
}

impl<P: Platform> Task<P> {
    pub(super) fn new(platform: &P, room: usize) -> Result<Boxed<Self, P>, PlatformError> {
        let line = |_| Line(UnsafeCell::new(MaybeUninit::uninit()));
        let room = List::from_fn(platform, room.div_ceil(size_of::<Line>()), line)?;
        let (turn, opcode, is_awaited, future) = Default::default();
        Boxed::new(platform, Self { turn, opcode, is_awaited, future, room })
    }

    #[inline]
    pub(super) fn room(&self) -> usize {
        size_of_val(&*self.room)
    }

    /// Begins to handle `exchange`.
    ///
    /// # Safety
    ///
    /// The task has no future, and has room for the handler's. The handler and whatever `exchange`
    /// borrows stay in place until [`poll`](Self::poll) is ready or the task is dropped.
    #[inline]
    pub(super) unsafe fn start(&self, handler: &dyn AnyHandler, exchange: Exchange<'_>) {
        // SAFETY: the caller's promise, both of the room and of the lifetime.
        self.future.set(Some(unsafe {
            let future = handler.start(exchange, NonNull::from(&*self.room).cast());
            mem::transmute::<AnyFuture<'_>, AnyFuture<'static>>(future)
        }));
    }

    /// Lets the handler go on. A task without a future has handled nothing.
    #[inline]
    pub(super) fn poll(&self) -> Poll<Handled> {
        let Some(mut future) = self.future.get() else { return Poll::Ready(Handled::No) };
        // SAFETY: the future is live and never moves, and a handler cannot reach its own task.
        let future = unsafe { Pin::new_unchecked(future.as_mut()) };
        let outcome = future.poll(&mut Context::from_waker(Waker::noop()));
        if outcome.is_ready() {
            // An `async fn` that has returned holds nothing that needs to be dropped.
            self.future.set(None);
        }
        outcome
    }
}

impl<P: Platform> Drop for Task<P> {
    fn drop(&mut self) {
        if let Some(future) = self.future.take() {
            // SAFETY: the future is live, and is not used again.
            unsafe { future.drop_in_place() };
        }
    }
}
