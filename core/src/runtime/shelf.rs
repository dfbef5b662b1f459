//! Finished frames that a thread keeps whole, so that making one again is a few stores.
//!
//! Each still has its hold. They are put away when the thread leaves, and until then it holds
//! reclamation up anyway. For the same reason no other function can take the address of a shelf's.

use core::cell::Cell;
use core::mem::ManuallyDrop;
use core::ptr::{self, NonNull};

use super::pool::{self, Pool};
use super::{Footer, Function, Generator};
use crate::platform::RuntimePlatform;

const SHELVES: usize = 8;

pub(super) struct Shelves<P: RuntimePlatform>([Shelf<P>; SHELVES]);

/// A shelved frame starts with the link to the next one.
type Link = Option<NonNull<Footer>>;

/// The frames of one function.
pub(super) struct Shelf<P: RuntimePlatform> {
    function: Cell<*const Function<P>>,
    pub(super) resume_entry: Cell<usize>,
    top: Cell<Link>,
    room: Cell<usize>,
}

impl<P: RuntimePlatform> Shelves<P> {
    pub(super) fn new() -> Self {
        Self(core::array::from_fn(|_| Shelf {
            function: Cell::new(ptr::null()),
            resume_entry: Cell::new(0),
            top: Cell::new(None),
            room: Cell::new(0),
        }))
    }

    /// The shelf that has the frames of `function`, if any does.
    #[inline]
    pub(super) fn find(&self, function: &Function<P>) -> Option<&Shelf<P>> {
        Some(self.place_of(function)).filter(|shelf| ptr::eq(shelf.function.get(), function))
    }

    /// Gives `generator`'s function a shelf. The frames of whichever had it go to `pool`.
    pub(super) fn claim(&self, generator: &Generator<P>, pool: &Pool<P>) -> &Shelf<P> {
        let (function, blueprint) = (generator.function(), generator.blueprint());
        let shelf = self.place_of(function);
        shelf.clear(pool);
        shelf.function.set(function);
        shelf.resume_entry.set(function.resume_entry(blueprint));
        shelf.room.set(pool::most_kept(blueprint.block_len));
        shelf
    }

    pub(super) fn clear(&self, pool: &Pool<P>) {
        self.0.iter().for_each(|shelf| shelf.clear(pool));
    }

    #[inline]
    fn place_of(&self, function: &Function<P>) -> &Shelf<P> {
        let stride = size_of::<Function<P>>().next_power_of_two();
        &self.0[ptr::from_ref(function).addr() / stride % SHELVES]
    }
}

impl<P: RuntimePlatform> Shelf<P> {
    /// A frame with its hold. Of its footer, only the function is right.
    #[inline]
    pub(super) fn take(&self) -> Option<NonNull<Footer>> {
        let frame = self.top.get()?;
        // SAFETY: `put` stored a link there.
        self.top.set(unsafe { frame.cast::<Link>().read() });
        self.room.set(self.room.get() + 1);
        Some(frame)
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.room.get() > 0
    }

    /// # Safety
    ///
    /// The shelf has room, and is that of `generator`'s function.
    #[inline]
    pub(super) unsafe fn put(&self, generator: Generator<P>) {
        let frame = ManuallyDrop::new(generator).0;
        // SAFETY: the frame is ours now, and its first word is spare.
        unsafe { frame.cast::<Link>().write(self.top.replace(Some(frame))) };
        self.room.set(self.room.get() - 1);
    }

    fn clear(&self, pool: &Pool<P>) {
        self.function.set(ptr::null());
        while let Some(frame) = self.take() {
            // SAFETY: it was a generator of the pool's runtime when it was put here.
            unsafe { Generator::at(frame).give_to(pool) }
        }
    }
}
