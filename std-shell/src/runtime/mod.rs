//! Keeps a compiled function's code, caches and deoptimization data, and frees them together.
//!
//! ```
//! use jitport::Addr;
//! use jitport::runtime::Runtime;
//!
//! # #[cfg(target_arch = "x86_64")] {
//! extern "C" fn interpret() -> u32 { 1 }
//!
//! let runtime = Runtime::new(())?;
//! let cell = runtime.entry_cell(Addr::from_ptr(interpret as *const ()))?;
//! let call = || {
//!     let guard = runtime.enter().unwrap();
//!     // SAFETY: whatever the cell holds is a function of this type, and runs under the guard.
//!     unsafe { cell.load(&guard).as_function::<extern "C" fn() -> u32>()() }
//! };
//!
//! let is_constant = runtime.assumption()?;
//! let mut builder = runtime.builder("answer")?;
//! builder.assume(&is_constant)?;
//! builder.install_in(&cell)?;
//! builder.publish(runtime.heap().publish(&[0xb8, 42, 0, 0, 0, 0xc3])?)?; // mov eax, 42; ret
//! assert_eq!(call(), 42);
//!
//! is_constant.invalidate();
//! assert_eq!(call(), 1);
//! assert_eq!(runtime.reclaim().bytes, 0);
//! # }
//! # Ok::<(), jitport::runtime::RuntimeError>(())
//! ```
//!
//! The methods of each alias are those of the type in [`jitport_core::runtime`] that it names.

#[cfg(all(target_os = "linux", feature = "traps"))]
pub(crate) mod registry;
mod threads;

use std::fmt;
use std::ops::Deref;

use jitport_core::runtime;
pub use jitport_core::runtime::{
    CacheEntry, CacheKind, CacheState, Footer, FrameState, GeneratorState, Keep, Key, Language,
    Listing, Member, Observer, ProfileError, RuntimeError, SourceFrame, TypeCounts, deopt,
};

use crate::heap::CodeHeap;
use crate::{Os, OsThread};
#[cfg(all(target_os = "linux", feature = "traps"))]
pub(crate) use threads::GuardCounts;

/// A fact that code relies on without checking it.
pub type Assumption = runtime::Assumption<Os>;
/// What has been retired and not yet reclaimed.
pub type Backlog = runtime::Backlog<OsThread>;
/// A function that is being compiled.
pub type Builder<'runtime> = runtime::Builder<'runtime, Os>;
/// The word through which a function is called.
pub type EntryCell = runtime::EntryCell<Os>;
/// A published function.
pub type Function = runtime::Function<Os>;
/// The frame of one generator.
pub type Generator = runtime::Generator<Os>;
/// A word that caches a global's value.
pub type GlobalCell = runtime::GlobalCell<Os>;
/// The cells that cache global names.
pub type Globals = runtime::Globals<Os>;
/// Says that this thread may be running a runtime's code.
pub type Guard<'runtime> = runtime::Guard<'runtime, Os>;
/// Keeps a function from being reclaimed.
pub type Hold = runtime::Hold<Os>;
/// The cache of one site.
pub type InlineCache = runtime::InlineCache<Os>;
/// Finds functions by address, even in a signal handler.
pub type Lookup<'runtime> = runtime::Lookup<'runtime, Os>;
/// A byte of a function's code.
pub type Position<'lookup> = runtime::Position<'lookup, Os>;
/// The types that one site has seen.
pub type Profile<'profiles> = runtime::Profile<'profiles, Os>;
/// Type profiles, by function and bytecode offset.
pub type Profiles = runtime::Profiles<Os>;

/// A code heap in this process, and all that is known about the functions in it. It has the methods
/// of [`runtime::Runtime`] too.
pub struct Runtime {
    /// It comes first, and so is dropped first.
    #[cfg(all(target_os = "linux", feature = "traps"))]
    _registration: registry::Registration,
    inner: runtime::Runtime<Os>,
}

impl Runtime {
    /// A runtime for `language`, with a heap of the default options. `()` is the language with no
    /// objects.
    pub fn new(language: impl Language<Os>) -> Result<Self, RuntimeError> {
        Self::with_heap(CodeHeap::new()?, language)
    }

    /// A runtime for `language` that keeps its code in `heap`.
    pub fn with_heap(heap: CodeHeap, language: impl Language<Os>) -> Result<Self, RuntimeError> {
        Self::registered(language, |language| runtime::Runtime::new(heap, language))
    }

    /// Like [`with_heap`](Self::with_heap), and `observer` is told of every function. On Linux that
    /// is usually [`Tools`](crate::tools::Tools).
    pub fn observed(
        heap: CodeHeap,
        language: impl Language<Os>,
        observer: impl Observer,
    ) -> Result<Self, RuntimeError> {
        Self::registered(language, |language| runtime::Runtime::observed(heap, language, observer))
    }

    /// Enters the runtime's code. Guards nest. It is not for signal handlers.
    ///
    /// # Errors
    ///
    /// Only a thread's first call can fail, if memory is short.
    #[inline(always)]
    pub fn enter(&self) -> Result<Guard<'_>, RuntimeError> {
        threads::enter(&self.inner)
    }

    #[cfg(all(target_os = "linux", feature = "traps"))]
    #[allow(unsafe_code, reason = "the registry borrows the runtime")]
    fn registered<L: Language<Os>>(
        language: L,
        make: impl FnOnce(registry::Listed<L>) -> Result<runtime::Runtime<Os>, RuntimeError>,
    ) -> Result<Self, RuntimeError> {
        // SAFETY: both callers pass the language on, and the registration is the first field.
        let (_registration, inner) = unsafe { registry::Registration::new(language, make) }?;
        Ok(Self { _registration, inner })
    }

    #[cfg(not(all(target_os = "linux", feature = "traps")))]
    fn registered<L>(
        language: L,
        make: impl FnOnce(L) -> Result<runtime::Runtime<Os>, RuntimeError>,
    ) -> Result<Self, RuntimeError> {
        make(language).map(|inner| Self { inner })
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

impl Deref for Runtime {
    type Target = runtime::Runtime<Os>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}
