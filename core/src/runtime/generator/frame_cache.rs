//! A per-thread cache of generator frames, like the thread cache of a `malloc`.
//!
//! Frames are rounded up to a power of two, and finished ones are kept on LIFO free lists, called
//! bins, so that making a generator takes no lock. Unlike `malloc`, the cache must also avoid the
//! atomic count of the frame's hold on its function, which would cost more than all the rest. So
//! each size class has several bins, each function uses one of them, and a bin is *assigned* to the
//! function that used it last. Every frame in an assigned bin has a hold on that function, so
//! making or recycling a frame only moves it. Reassigning a bin moves all its holds at once.
//!
//! A thread's last guard unassigns its bins, which keep their frames. Until then the thread is
//! pinned, so the holds delay no reclamation, and no other function can take the address of one
//! that has a bin.

use core::cell::Cell;
use core::mem::ManuallyDrop;
use core::ptr::{self, NonNull};

use super::{FOOTER_LEN, Footer, Generator};
use crate::platform::{RuntimePlatform, records};
use crate::runtime::function::Record;
use crate::runtime::{Function, Guard, Hold, Key, RuntimeError};

const SMALLEST: usize = 64;
const LARGEST: usize = 4096;
/// The size class of the frames that are too large to cache. Its bins have no room.
const UNCACHED: usize = (LARGEST / SMALLEST).ilog2() as usize + 1;
const BINS_PER_CLASS: usize = 4;
const BINS: usize = (UNCACHED + 1) * BINS_PER_CLASS;
/// The most bytes that one bin keeps.
const BIN_BYTES: usize = 128 << 10;

/// The length of the block that holds a frame with a spill area of `spill_len` bytes.
pub(super) fn block_len(spill_len: usize) -> usize {
    let len = spill_len + FOOTER_LEN;
    if len > LARGEST { len } else { len.max(SMALLEST).next_power_of_two() }
}

/// The bin for `function`, whose frames are in blocks of `block_len` bytes.
pub(super) fn choose_bin<P: RuntimePlatform>(function: &Function<P>, block_len: usize) -> u8 {
    let class =
        if block_len > LARGEST { UNCACHED } else { (block_len / SMALLEST).ilog2() as usize };
    // Records that were allocated one after another get different bins.
    let record = ptr::from_ref(function).addr() / size_of::<Record<P>>().next_power_of_two();
    (class * BINS_PER_CLASS + record % BINS_PER_CLASS) as u8
}

/// The length of the blocks in bin `index`, and how many of them it can keep.
fn bin_shape(index: usize) -> (usize, usize) {
    let block_len = SMALLEST << (index / BINS_PER_CLASS);
    (block_len, if block_len > LARGEST { 0 } else { BIN_BYTES / block_len })
}

pub(crate) struct FrameCache<P: RuntimePlatform> {
    bins: [Bin<P>; BINS],
    /// One bit for each bin that is assigned.
    assigned: Cell<u32>,
    platform: P,
}

struct Bin<P: RuntimePlatform> {
    /// The function that it is assigned to.
    function: Cell<Option<NonNull<Function<P>>>>,
    /// That function's, to save looking it up for each frame.
    resume_entry: Cell<usize>,
    /// A cached frame has the address of the next in the first word of its footer.
    top: Cell<Option<NonNull<Footer>>>,
    /// How many more frames it can keep.
    room: Cell<usize>,
}

impl<P: RuntimePlatform> Bin<P> {
    #[inline]
    fn is_assigned_to(&self, function: &Function<P>) -> bool {
        self.function.get() == Some(function.into())
    }

    #[inline]
    fn pop(&self) -> Option<NonNull<Footer>> {
        let frame = self.top.get()?;
        // SAFETY: `push` stored the address of the next frame there.
        self.top.set(unsafe { frame.cast().read() });
        self.room.set(self.room.get() + 1);
        Some(frame)
    }

    /// # Safety
    ///
    /// The bin has room, and is assigned to the function of `generator`.
    #[inline]
    unsafe fn push(&self, generator: Generator<P>) {
        let frame = ManuallyDrop::new(generator).footer;
        // SAFETY: the bin owns the frame now, and nothing reads the footer of a cached frame.
        unsafe { frame.cast().write(self.top.replace(Some(frame))) };
        self.room.set(self.room.get() - 1);
    }
}

impl<P: RuntimePlatform> FrameCache<P> {
    pub(crate) fn new(platform: &P) -> Self {
        const { assert!(BINS <= u32::BITS as usize) };
        let bins = core::array::from_fn(|index| Bin {
            function: Cell::new(None),
            resume_entry: Cell::new(0),
            top: Cell::new(None),
            room: Cell::new(bin_shape(index).1),
        });
        Self { bins, assigned: Cell::new(0), platform: platform.clone() }
    }

    pub(crate) fn platform(&self) -> &P {
        &self.platform
    }

    pub(crate) fn unassign_all(&self) {
        while self.assigned.get() != 0 {
            self.unassign(self.assigned.get().trailing_zeros() as usize);
        }
    }

    #[inline]
    fn bin_of(&self, function: &Function<P>) -> &Bin<P> {
        // A function of a batch gets any bin, which is never assigned to it.
        &self.bins[function.details_or_bin as usize % BINS]
    }

    fn frames_in(&self, index: usize) -> usize {
        bin_shape(index).1 - self.bins[index].room.get()
    }

    /// Assigns the bin of `function` to it, unless the function can gain no hold. The caller has a
    /// guard of its runtime, and either has a hold on it or has found frames in the bin.
    fn assign(&self, function: &Function<P>, resume_entry: usize) -> bool {
        let (index, bin) = (function.details_or_bin as usize, self.bin_of(function));
        if bin.is_assigned_to(function) {
            return true;
        }
        self.unassign(index);
        let frames = self.frames_in(index);
        if frames > 0 && !function.add_holds(frames) {
            return false;
        }
        bin.function.set(Some(function.into()));
        bin.resume_entry.set(resume_entry);
        self.assigned.update(|assigned| assigned | 1 << index);
        true
    }

    fn unassign(&self, index: usize) {
        self.assigned.update(|assigned| assigned & !(1 << index));
        if let Some(function) = self.bins[index].function.take()
            && let frames @ 1.. = self.frames_in(index)
        {
            // SAFETY: each frame in the bin had a hold on the function.
            unsafe { Hold::release(function, frames) };
        }
    }
}

/// No bin is assigned by now, since the thread's last guard has been dropped.
impl<P: RuntimePlatform> Drop for FrameCache<P> {
    fn drop(&mut self) {
        for (index, bin) in self.bins.iter().enumerate() {
            while let Some(frame) = bin.pop() {
                // SAFETY: the bin owned the frame, whose block is of the bin's length.
                unsafe { free_frame(&self.platform, frame, bin_shape(index).0) };
            }
        }
    }
}

/// # Safety
///
/// The caller owns `frame`, which ends a block of `block_len` bytes from `platform`.
pub(super) unsafe fn free_frame(
    platform: &impl RuntimePlatform,
    frame: NonNull<Footer>,
    block_len: usize,
) {
    // SAFETY: the caller's promise.
    unsafe { records::free(platform, frame.cast().sub(block_len - FOOTER_LEN), block_len) }
}

impl<P: RuntimePlatform> Guard<'_, P> {
    /// A fresh frame of `function` from this thread's cache, with anything in its spill area. The
    /// `owner` is the language's object for it, and is not retained.
    ///
    /// A frame that starts with references, such as its arguments, should have a yield point for
    /// its start, and be [suspended](Generator::suspend) there at once.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::NotAGenerator`], [`RuntimeError::Foreign`], [`RuntimeError::Reclaimed`] or
    /// [`RuntimeError::Memory`].
    #[inline]
    pub fn generator(
        &self,
        function: &Function<P>,
        owner: Option<Key>,
    ) -> Result<Generator<P>, RuntimeError> {
        let bin = self.frames().bin_of(function);
        if bin.is_assigned_to(function)
            && let Some(frame) = bin.pop()
        {
            // SAFETY: the frame is of the function's size class, and has a hold on it.
            return Ok(unsafe { Generator::new(frame, function, bin.resume_entry.get(), owner) });
        }
        self.generator_slow(function, owner)
    }

    #[cold]
    fn generator_slow(
        &self,
        function: &Function<P>,
        owner: Option<Key>,
    ) -> Result<Generator<P>, RuntimeError> {
        if !self.belongs_to(function.runtime()) {
            return Err(RuntimeError::Foreign("function"));
        }
        let layout = function.frame_layout().ok_or(RuntimeError::NotAGenerator)?;
        let (cache, resume_entry) = (self.frames(), function.resume_entry(layout));
        let bin = cache.bin_of(function);
        let frame = if bin.top.get().is_some() {
            self.request_cleanup();
            let frame = cache.assign(function, resume_entry).then(|| bin.pop());
            frame.flatten().ok_or(RuntimeError::Reclaimed)?
        } else {
            let hold = function.hold().ok_or(RuntimeError::Reclaimed)?;
            // Zeroed, since safe code can read the spill area.
            let block = records::allocate_zeroed(&cache.platform, layout.block_len)?;
            hold.into_raw();
            // SAFETY: the block is longer than a footer.
            unsafe { block.add(layout.block_len - FOOTER_LEN).cast() }
        };
        // SAFETY: the frame is of the function's size class, and has a hold on it.
        Ok(unsafe { Generator::new(frame, function, resume_entry, owner) })
    }

    /// Drops `generator`, and keeps its memory in this thread's cache.
    ///
    /// The cache takes frames of up to 4 KiB. It keeps at most 128 KiB for one function, and 3.5
    /// MiB in all. A recycled frame may keep its hold until the thread drops its last guard.
    #[inline]
    pub fn recycle(&self, generator: Generator<P>) {
        let bin = self.frames().bin_of(generator.function());
        if bin.is_assigned_to(generator.function())
            && bin.room.get() > 0
            && !generator.is_suspended()
        {
            // SAFETY: as just checked.
            unsafe { bin.push(generator) }
        } else {
            self.recycle_slow(generator);
        }
    }

    #[cold]
    fn recycle_slow(&self, mut generator: Generator<P>) {
        if !self.belongs_to(generator.function().runtime()) {
            return;
        }
        // This comes first, since it calls hooks, which may use the cache themselves.
        generator.finish();
        let (cache, function) = (self.frames(), generator.function());
        let bin = cache.bin_of(function);
        self.request_cleanup();
        if bin.room.get() > 0 && cache.assign(function, function.resume_entry(generator.layout())) {
            // SAFETY: as just checked.
            unsafe { bin.push(generator) }
        }
    }
}
