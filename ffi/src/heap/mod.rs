//! The code heap.

pub mod draft;
pub mod patching;
pub mod shared;
#[cfg(all(feature = "std", feature = "tools"))]
pub mod tools;

use core::ffi::c_void;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Acquire;

use jitport_core::memory::heap::{Heap, HeapError, HeapOptions, Reach, Strategy};
use jitport_core::platform::Addr;

use crate::arguments::{Growing, array, output, required, unless_zero};
use crate::host::{HOST, Host};
use crate::owned::{free_handle, into_handle};
use crate::status::*;

/// A heap for code and its data: dense, within branch reach, never writable and executable at one
/// address, and safe across `fork`.
pub struct jitport_heap {
    pub(crate) heap: Heap<Host>,
    /// Drafts that borrow the heap.
    pub(crate) open_drafts: AtomicUsize,
    #[cfg(feature = "tools")]
    pub(crate) undo: tools::Undo,
}

#[cfg(feature = "tools")]
impl Drop for jitport_heap {
    fn drop(&mut self) {
        self.undo.all(&self.heap);
    }
}

/// How a heap writes code: one of the `JITPORT_STRATEGY_` values, which are best first.
pub type jitport_strategy = u32;

/// Two views of the same memory. Only a thread inside the heap can use the writable one.
pub const JITPORT_STRATEGY_GUARDED_VIEWS: jitport_strategy = 1;
/// Two views of the same memory. Any thread that finds the writable one can use it.
pub const JITPORT_STRATEGY_TWO_VIEWS: jitport_strategy = 2;
/// One view, which a thread can either write or run.
pub const JITPORT_STRATEGY_SWITCHED_PAGES: jitport_strategy = 3;
/// Each block has pages of its own, which are writable until it is published.
pub const JITPORT_STRATEGY_FLIPPED_PAGES: jitport_strategy = 4;

const STRATEGIES: [(jitport_strategy, Strategy); 4] = [
    (JITPORT_STRATEGY_GUARDED_VIEWS, Strategy::GuardedViews),
    (JITPORT_STRATEGY_TWO_VIEWS, Strategy::TwoViews),
    (JITPORT_STRATEGY_SWITCHED_PAGES, Strategy::SwitchedPages),
    (JITPORT_STRATEGY_FLIPPED_PAGES, Strategy::FlippedPages),
];

/// How to make a heap.
#[repr(C)]
pub struct jitport_heap_options {
    /// `sizeof(jitport_heap_options)`.
    pub size: usize,
    /// The only strategy to try. The default is the best that the host allows.
    pub strategy: jitport_strategy,
    /// The most address space to take, which is cut to 2 GiB. The default is 1 GiB, or on a 32-bit
    /// host 64 MiB.
    pub range_len: usize,
    /// The most bytes to commit. There is no default.
    pub budget: usize,
    /// How far a branch can go, each way. The default is 2 GiB; AArch64's direct branch goes 128
    /// MiB.
    pub reach: usize,
    /// An address that every block must be within reach of, such as a function of the program.
    pub near_to: *const c_void,
}

// SAFETY: it is `repr(C)`, and starts with its size.
unsafe impl Growing for jitport_heap_options {}

/// What a heap is and holds. The figures are exact while no other thread changes it.
#[repr(C)]
pub struct jitport_heap_info {
    /// `sizeof(jitport_heap_info)`, which the caller sets.
    pub size: usize,
    /// How it writes code.
    pub strategy: jitport_strategy,
    /// The start of the range that every block lies in.
    pub range: *const c_void,
    /// The length of that range.
    pub range_len: usize,
    /// How much of it is committed.
    pub committed: usize,
    /// The sum of the lengths of all drafts and blocks.
    pub live: usize,
    /// The number of drafts and blocks.
    pub blocks: usize,
}

// SAFETY: it is `repr(C)`, and starts with its size.
unsafe impl Growing for jitport_heap_info {}

impl jitport_heap_options {
    fn to_builder(&self) -> Result<HeapOptions> {
        let mut options = unless_zero(HeapOptions::new(), self.range_len, HeapOptions::size);
        options = unless_zero(options, self.budget, HeapOptions::budget);
        options = unless_zero(options, self.reach, |it, reach| it.reach(Reach::new(reach as u64)));
        options = unless_zero(options, self.near_to, |it, near| it.near(Addr::from_ptr(near)));
        match STRATEGIES.iter().find(|(number, _)| *number == self.strategy) {
            Some(&(_, strategy)) => Ok(options.strategy(strategy)),
            None if self.strategy == 0 => Ok(options),
            None => Err(Failure::invalid(format_args!("{} is not a strategy", self.strategy))),
        }
    }
}

impl From<HeapError> for Failure {
    fn from(error: HeapError) -> Self {
        let status = match error {
            HeapError::OutOfMemory(cause) | HeapError::Refused(cause) => return cause.into(),
            HeapError::OutOfReach { .. } | HeapError::NoRoomNear(_) => JITPORT_ERROR_OUT_OF_REACH,
            HeapError::OverBudget { .. } => JITPORT_ERROR_OVER_LIMIT,
            HeapError::NotLive(_)
            | HeapError::NotInBlock(_)
            | HeapError::WritableAddress(_)
            | HeapError::BetweenBlocks(_) => JITPORT_ERROR_NOT_LIVE,
            _ => JITPORT_ERROR_INVALID,
        };
        Self::new(status, error)
    }
}

/// Makes an empty heap. Its range shrinks to what the host's limits allow.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_heap_new(
    options: *const jitport_heap_options,
    heap: Option<&mut *mut jitport_heap>,
) -> jitport_status {
    guard(|| {
        let handle = output(heap, "heap")?;
        // SAFETY: C1.
        let options = unsafe { jitport_heap_options::read(options, "options") }?;
        let heap = Heap::on(&HOST, options.to_builder()?)?;
        *handle = into_handle(jitport_heap {
            heap,
            open_drafts: AtomicUsize::new(0),
            #[cfg(feature = "tools")]
            undo: tools::Undo::default(),
        })?;
        Ok(())
    })
}

/// Copies code that needs no relocating into a new block, aligned to 64. Any thread that learns
/// `*entry` from this one can run it. That is its first byte: to call Thumb code, set bit 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_heap_publish(
    heap: Option<&jitport_heap>,
    bytes: *const c_void,
    len: usize,
    entry: Option<&mut *const c_void>,
) -> jitport_status {
    guard(|| {
        let (entry, heap) = (output(entry, "entry")?, required(heap, "heap")?);
        // SAFETY: C1.
        let code = unsafe { array(bytes.cast(), len, "bytes") }?;
        *entry = heap.heap.publish(code)?.into_addr().as_ptr();
        Ok(())
    })
}

/// Frees the published block that starts at `entry`, which no thread may be using. Any other
/// address is `JITPORT_ERROR_NOT_LIVE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_heap_release(
    heap: Option<&jitport_heap>,
    entry: *const c_void,
) -> jitport_status {
    guard(|| {
        let (heap, entry) = (required(heap, "heap")?, Addr::from_ptr(entry));
        #[cfg(feature = "tools")]
        heap.undo.block(&heap.heap, entry);
        // SAFETY: C4, and every block here has given up its handle.
        Ok(unsafe { heap.heap.release(entry) }?)
    })
}

/// Gives back the empty chunks that the heap keeps for its next blocks.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_heap_trim(heap: Option<&jitport_heap>) -> jitport_status {
    guard(|| Ok(required(heap, "heap")?.heap.trim()?))
}

/// Fills `*info`. A failure leaves it as it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_heap_describe(
    heap: Option<&jitport_heap>,
    info: *mut jitport_heap_info,
) -> jitport_status {
    guard(|| {
        let heap = &required(heap, "heap")?.heap;
        let strategy = STRATEGIES.iter().find(|(_, strategy)| *strategy == heap.strategy());
        let stats = heap.stats();
        let answer = jitport_heap_info {
            size: size_of::<jitport_heap_info>(),
            strategy: strategy.map_or(0, |&(number, _)| number),
            range: heap.range().start().as_ptr(),
            range_len: stats.reserved,
            committed: stats.committed,
            live: stats.live,
            blocks: stats.blocks,
        };
        // SAFETY: C1.
        unsafe { answer.write(info, "info") }
    })
}

/// Frees the heap and every block. While it has a draft that is neither published nor freed, this
/// does nothing and returns `JITPORT_ERROR_BUSY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_heap_free(heap: *mut jitport_heap) -> jitport_status {
    // SAFETY: C2, and no draft borrows it.
    guard(|| unsafe {
        if heap.as_ref().is_some_and(shared::is_shared) {
            return Err(Failure::invalid("the heap of jitport_heap_shared cannot be freed"));
        }
        if heap.as_ref().is_some_and(|heap| heap.open_drafts.load(Acquire) > 0) {
            let advice = "the heap has a draft that is open; publish or free that first";
            return Err(Failure::new(JITPORT_ERROR_BUSY, advice));
        }
        free_handle(heap)
    })
}
