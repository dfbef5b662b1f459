//! Frames of stackless coroutines, which live in allocated memory so that they can be suspended.
//!
//! ```text
//!            Generator::spill           Generator::addr
//!            v                          v
//!  | unused | spill area ............. | Footer |
//! ```
//!
//! The footer ends the block, so a block of one size class can serve any function of that class.

mod frame_cache;
mod layout;

use core::fmt;
use core::marker::PhantomData;
use core::mem::{ManuallyDrop, offset_of};
use core::ptr::NonNull;

pub(super) use frame_cache::FrameCache;
use frame_cache::{choose_bin, free_frame};
pub(super) use layout::FrameLayout;
use layout::YieldPoint;

use super::{Builder, Function, Hold, Key, RuntimeError};
use crate::platform::{Addr, RuntimePlatform};

/// A footer is aligned as a stack is.
const ALIGN: u32 = 16;
const FOOTER_LEN: usize = size_of::<Footer>().next_multiple_of(ALIGN as usize);
const LARGEST_SPILL: u32 = 1 << 30;

/// Where a generator is in its life. Machine code reads and writes these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
pub enum GeneratorState {
    /// Its slots hold nothing yet.
    Fresh = 0,
    /// Its slots belong to the code that is running.
    Running = 1,
    /// Its slots are as its yield point says.
    Suspended = 2,
    /// Its slots hold nothing any more.
    Finished = 3,
}

/// The end of a generator's frame. It starts as a frame record does on x86-64 and AArch64, so code
/// that aims its frame pointer here can be walked through.
#[derive(Debug)]
#[repr(C)]
pub struct Footer {
    link: usize,
    return_addr: usize,
    resume_entry: usize,
    owner: Option<Key>,
    state: u32,
    yield_point: u32,
    /// The frame has a hold on it.
    function: NonNull<()>,
}

impl Footer {
    /// Where the word for the frame pointer of whoever resumed it is. It starts as zero.
    pub const LINK_OFFSET: usize = offset_of!(Self, link);
    /// Where the word for the address to return to is. It starts as zero.
    pub const RETURN_ADDR_OFFSET: usize = offset_of!(Self, return_addr);
    /// Where the word with the address that resumes it is.
    pub const RESUME_ENTRY_OFFSET: usize = offset_of!(Self, resume_entry);
    /// Where the word with its owner is.
    pub const OWNER_OFFSET: usize = offset_of!(Self, owner);
    /// Where its [`GeneratorState`] is, in 32 bits.
    pub const STATE_OFFSET: usize = offset_of!(Self, state);
    /// Where the number of its yield point is, in 32 bits.
    pub const YIELD_POINT_OFFSET: usize = offset_of!(Self, yield_point);
}

/// The frame of one generator. It keeps its function from being reclaimed.
///
/// Dropping it [finishes](Self::finish) it, on any thread.
/// [`Guard::recycle`](super::Guard::recycle) does so faster.
pub struct Generator<P: RuntimePlatform> {
    footer: NonNull<Footer>,
    hold: PhantomData<Hold<P>>,
}

// SAFETY: the handle owns the frame, and a hold.
unsafe impl<P: RuntimePlatform> Send for Generator<P> {}
// SAFETY: a shared handle only reads the frame.
unsafe impl<P: RuntimePlatform> Sync for Generator<P> {}

impl<P: RuntimePlatform> Builder<'_, P> {
    /// Makes it a generator, with no yield point yet, whose code is resumed at `resume_entry`.
    ///
    /// Each frame has a spill area of at least `spill_len` bytes, at most 1 GiB, and then a
    /// [`Footer`]. This gives how far before the footer the spill area starts.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::TooLarge`].
    pub fn generator(&mut self, spill_len: u32, resume_entry: u32) -> Result<u32, RuntimeError> {
        if spill_len > LARGEST_SPILL {
            return Err(RuntimeError::TooLarge("a generator's spill area is over 1 GiB"));
        }
        let spill_len = spill_len.next_multiple_of(ALIGN);
        let layout = FrameLayout::new(self.runtime.platform(), spill_len as usize, resume_entry);
        let bin = choose_bin(&self.function.head, layout.block_len);
        self.extras()?.frame_layout = Some(layout);
        self.function.head.details_or_bin = bin.into();
        Ok(spill_len)
    }

    /// Adds a yield point, and gives its number: they count from 0.
    ///
    /// The code goes on at `resume`. While a frame is suspended there, each word of `slots` is zero
    /// or a reference that the frame owns, and `delegate` is the word with what it yields from.
    /// Slots are offsets from the start of the spill area.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::NotAGenerator`], or [`RuntimeError::BadSlot`].
    pub fn yield_point(
        &mut self,
        resume: u32,
        slots: &[u32],
        delegate: Option<u32>,
    ) -> Result<u32, RuntimeError> {
        let layout = self.function.extras.as_mut().and_then(|extras| extras.frame_layout.as_mut());
        layout.ok_or(RuntimeError::NotAGenerator)?.add_point(resume, slots, delegate)
    }
}

impl<P: RuntimePlatform> Function<P> {
    #[inline]
    fn frame_layout(&self) -> Option<&FrameLayout<P>> {
        self.extras()?.frame_layout.as_ref()
    }

    fn resume_entry(&self, layout: &FrameLayout<P>) -> usize {
        self.addr_at(layout.resume_entry).get() as usize
    }

    fn addr_at(&self, offset: u32) -> Addr {
        Addr::new(self.code().start().get() + u64::from(offset))
    }
}

impl<P: RuntimePlatform> Generator<P> {
    /// Where its [`Footer`] is. While code uses the frame, nothing else may.
    #[inline]
    pub fn addr(&self) -> Addr {
        Addr::from_ptr(self.footer.as_ptr())
    }

    /// Gives up the handle, as to machine code, and gives [`addr`](Self::addr).
    #[inline]
    pub fn into_addr(self) -> Addr {
        ManuallyDrop::new(self).addr()
    }

    /// Takes the handle back.
    ///
    /// # Safety
    ///
    /// `addr` came from [`into_addr`](Self::into_addr), and is taken back once. Code has changed
    /// only the spill area and the fields whose offsets are exported.
    #[inline]
    pub unsafe fn from_addr(addr: Addr) -> Self {
        // SAFETY: the caller's promise.
        Self { footer: unsafe { NonNull::new_unchecked(addr.as_ptr()) }, hold: PhantomData }
    }

    /// Its function.
    #[inline]
    pub fn function(&self) -> &Function<P> {
        // SAFETY: the frame has a hold on it.
        unsafe { self.footer().function.cast().as_ref() }
    }

    /// The language's object for it.
    pub fn owner(&self) -> Option<Key> {
        self.footer().owner
    }

    /// Where it is in its life. A number that is no state counts as finished.
    #[inline]
    pub fn state(&self) -> GeneratorState {
        use GeneratorState::{Finished, Fresh, Running, Suspended};
        *[Fresh, Running, Suspended].get(self.footer().state as usize).unwrap_or(&Finished)
    }

    /// The words of its spill area.
    pub fn spill(&self) -> &[usize] {
        // SAFETY: the handle owns them, and a frame is zeroed when it is allocated.
        unsafe { self.spill_words().as_ref() }
    }

    /// The words of its spill area.
    #[inline]
    pub fn spill_mut(&mut self) -> &mut [usize] {
        // SAFETY: the same, and the handle is borrowed exclusively.
        unsafe { self.spill_words().as_mut() }
    }

    /// Marks it as suspended at `yield_point`, as its code does when it yields.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::NoSuchYieldPoint`].
    pub fn suspend(&mut self, yield_point: u32) -> Result<(), RuntimeError> {
        self.layout().point(yield_point).ok_or(RuntimeError::NoSuchYieldPoint(yield_point))?;
        let footer = self.footer_mut();
        (footer.state, footer.yield_point) = (GeneratorState::Suspended as u32, yield_point);
        Ok(())
    }

    /// Marks it as running, and gives its resume entry. Unless it is fresh or suspended, it does
    /// not.
    pub fn resume(&mut self) -> Option<Addr> {
        matches!(self.state(), GeneratorState::Fresh | GeneratorState::Suspended).then(|| {
            self.footer_mut().state = GeneratorState::Running as u32;
            Addr::new(self.footer().resume_entry as u64)
        })
    }

    /// The number of the yield point at which it is suspended.
    pub fn yield_point(&self) -> Option<u32> {
        self.point().map(|_| self.footer().yield_point)
    }

    /// Where the code goes on from that yield point.
    pub fn resume_addr(&self) -> Option<Addr> {
        Some(self.function().addr_at(self.point()?.resume))
    }

    /// What it yields from, if it is suspended while doing so.
    pub fn delegate(&self) -> Option<Key> {
        self.slot(self.point()?.delegate?)
    }

    /// Calls `visit` for each reference that it owns, if it is suspended.
    pub fn visit_references(&self, visit: impl FnMut(Key)) {
        self.point().into_iter().flat_map(|point| self.references_at(point)).for_each(visit);
    }

    /// Marks it as finished. If it was suspended, its references are released.
    #[inline]
    pub fn finish(&mut self) {
        let was_suspended = self.is_suspended();
        // This comes before the hooks, so that if one panics nothing is released twice.
        self.footer_mut().state = GeneratorState::Finished as u32;
        if was_suspended {
            self.release_references();
        }
    }

    fn release_references(&self) {
        let point = self.layout().point(self.footer().yield_point);
        for object in point.into_iter().flat_map(|point| self.references_at(point)) {
            self.function().runtime().language().release(object);
        }
    }

    fn references_at(&self, point: &YieldPoint) -> impl Iterator<Item = Key> {
        self.layout().slots_of(point).iter().filter_map(|&slot| self.slot(slot))
    }

    fn slot(&self, offset: u32) -> Option<Key> {
        Key::new(self.spill()[offset as usize / size_of::<usize>()])
    }

    fn point(&self) -> Option<&YieldPoint> {
        self.layout().point(self.footer().yield_point).filter(|_| self.is_suspended())
    }

    #[inline]
    fn is_suspended(&self) -> bool {
        self.footer().state == GeneratorState::Suspended as u32
    }

    #[inline]
    fn layout(&self) -> &FrameLayout<P> {
        self.function().frame_layout().expect("only a generator has frames")
    }

    #[inline]
    fn spill_words(&self) -> NonNull<[usize]> {
        let words = self.layout().spill_len / size_of::<usize>();
        // SAFETY: the spill area is just before the footer, in the same block.
        NonNull::slice_from_raw_parts(unsafe { self.footer.cast::<usize>().sub(words) }, words)
    }

    #[inline]
    fn footer(&self) -> &Footer {
        // SAFETY: the handle owns it.
        unsafe { self.footer.as_ref() }
    }

    #[inline]
    fn footer_mut(&mut self) -> &mut Footer {
        // SAFETY: the same, and the handle is borrowed exclusively.
        unsafe { self.footer.as_mut() }
    }

    /// # Safety
    ///
    /// The caller gives up a hold on `function`, and a frame of its size class that ends at
    /// `footer`.
    #[inline]
    unsafe fn new(
        footer: NonNull<Footer>,
        function: &Function<P>,
        resume_entry: usize,
        owner: Option<Key>,
    ) -> Self {
        let (link, return_addr, state, yield_point) = (0, 0, GeneratorState::Fresh as u32, 0);
        let function = NonNull::from(function).cast();
        let fresh = Footer { link, return_addr, resume_entry, owner, state, yield_point, function };
        // SAFETY: the caller's promise.
        unsafe { footer.write(fresh) };
        Self { footer, hold: PhantomData }
    }
}

impl<P: RuntimePlatform> Drop for Generator<P> {
    fn drop(&mut self) {
        self.finish();
        // SAFETY: the handle owns the frame and a hold, and ends here.
        unsafe {
            let hold = Hold::<P>::from_raw(self.footer().function.cast());
            free_frame(hold.runtime().platform(), self.footer, self.layout().block_len);
        }
    }
}

impl<P: RuntimePlatform> fmt::Debug for Generator<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Generator({:?}, {:?})", self.function().name(), self.state())
    }
}
