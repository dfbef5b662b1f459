//! What a user can choose about a heap.

use core::fmt;

use super::geometry::LARGE_PAGE;
use super::{HeapError, Reach};
use crate::platform::{Addr, Platform, PlatformError};

/// Names the strategy of every heap whose options name none.
const VARIABLE: &str = "JITPORT_HEAP_STRATEGY";

/// How to make a [`Heap`](super::Heap).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct HeapOptions {
    pub(super) size: usize,
    pub(super) reach: Reach,
    pub(super) near: Option<Addr>,
    pub(super) budget: usize,
    pub(super) huge_pages_from: usize,
    pub(super) strategy: Option<Strategy>,
}

impl HeapOptions {
    /// The defaults.
    pub const fn new() -> Self {
        let size = if usize::BITS < 64 { 64 << 20 } else { 1 << 30 };
        Self {
            size,
            reach: Reach::REL32,
            near: None,
            budget: usize::MAX,
            huge_pages_from: LARGE_PAGE,
            strategy: None,
        }
    }

    /// The most address space to take for the heap's range. More than 2 GiB is cut to that. The
    /// default is 1 GiB, or 64 MiB on a 32-bit host.
    pub const fn size(self, size: usize) -> Self {
        Self { size, ..self }
    }

    /// Keeps every byte of the heap within `reach` of every other. The default is
    /// [`Reach::REL32`].
    pub const fn reach(self, reach: Reach) -> Self {
        Self { reach, ..self }
    }

    /// Also keeps every byte within reach of `addr`, such as a function of the host program.
    pub const fn near(self, addr: Addr) -> Self {
        Self { near: Some(addr), ..self }
    }

    /// The most bytes of its range that the heap may commit, in whole chunks. There is no default.
    ///
    /// Each section that is in use takes at least one chunk.
    pub const fn budget(self, budget: usize) -> Self {
        Self { budget, ..self }
    }

    /// How long a section must be before it grows by whole huge pages. The default is 2 MiB.
    ///
    /// Huge pages make publishing about a fifth quicker, but up to 2 MiB of the last one is unused.
    pub const fn huge_pages_from(self, len: usize) -> Self {
        Self { huge_pages_from: len, ..self }
    }

    /// Uses `strategy` or fails, rather than take the one that `JITPORT_HEAP_STRATEGY` names, or
    /// else the best that the host allows.
    ///
    /// Without this option, making a heap fails if the variable has an unknown value, or names a
    /// strategy that the host refuses. A setuid program ignores the variable.
    pub const fn strategy(self, strategy: Strategy) -> Self {
        Self { strategy: Some(strategy), ..self }
    }
}

impl Default for HeapOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// How a heap writes code without any mapping being writable and executable. Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Strategy {
    /// Two views of the same memory. Only a thread inside the heap can use the writable one.
    ///
    /// All heaps share one protection key, and only the writable view carries it, so any thread or
    /// signal handler can read and run code.
    ///
    /// A thread that has a write open can store to the writable view of any heap. So can a thread
    /// whose write was ended by another, and a thread that is started during a write, until it
    /// first stores through a heap. A signal handler cannot.
    GuardedViews,
    /// Two views of the same memory. Any thread that finds the writable one can use it.
    TwoViews,
    /// One view, which a thread can either write or run, by a switch of its own.
    SwitchedPages,
    /// Each block has pages of its own, writable while it is a draft and executable afterwards.
    FlippedPages,
}

impl Strategy {
    pub(super) const BEST_FIRST: [Self; 4] =
        [Self::GuardedViews, Self::TwoViews, Self::SwitchedPages, Self::FlippedPages];

    /// The strategy that [`VARIABLE`] names, unless that is unset or empty.
    pub(super) fn from_environment(platform: &impl Platform) -> Result<Option<Self>, HeapError> {
        let parse = |value: &[u8]| {
            // So `two-views`, `TWO_VIEWS` and `TwoViews` are one name.
            let letters = value.iter().filter(|it| !b"-_".contains(it)).map(u8::to_ascii_lowercase);
            let names = ["guardedviews", "twoviews", "switchedpages", "flippedpages"];
            match names.iter().position(|name| letters.clone().eq(name.bytes())) {
                Some(index) => Ok(Some(Self::BEST_FIRST[index])),
                None if value.is_empty() => Ok(None),
                None => Err(HeapError::UnknownStrategy),
            }
        };
        platform.read_variable(VARIABLE, parse).unwrap_or(Ok(None))
    }

    pub(super) fn has_views(self) -> bool {
        matches!(self, Self::GuardedViews | Self::TwoViews)
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::GuardedViews => "two views, the writable one guarded",
            Self::TwoViews => "two views, the writable one unguarded",
            Self::SwitchedPages => "one view with a write switch",
            Self::FlippedPages => "flipping whole pages",
        })
    }
}

/// Why a heap has its [`Strategy`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// There is no better one.
    Best,
    /// The options asked for it.
    Chosen,
    /// The host refused the next better one, with this error.
    Fallback(PlatformError),
    /// The environment variable `JITPORT_HEAP_STRATEGY` asked for it.
    Environment,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Best => f.write_str("the best there is"),
            Self::Chosen => f.write_str("chosen by the options"),
            Self::Environment => write!(f, "chosen by {VARIABLE}"),
            Self::Fallback(error) => write!(f, "a fallback, since {error}"),
        }
    }
}
