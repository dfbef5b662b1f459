//! A second view of pages, so that code is written at one address and runs at another.

use super::{Access, Pages, PlatformError, Span};

const NO_SECOND_VIEW: PlatformError =
    PlatformError::new("create_file", PlatformError::UNSUPPORTED, "the host has no second view");

/// Two views of one part of a memory file. Both are whole pages, and equally long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Views {
    /// Where the part starts in the file.
    pub offset: usize,
    /// Where it is used. This view is never writable.
    pub main: Span,
    /// The access of `main`.
    pub access: Access,
    /// Where it is written. This view is never executable.
    pub alias: Span,
    /// Whether `alias` is closed outside [`while_writable`](super::WriteSwitch::while_writable).
    pub guarded: bool,
}

/// Memory files, and views of them. A host without any sets `File` to
/// [`Infallible`](core::convert::Infallible) and keeps the defaults.
///
/// Views lie in reservations, and [`Pages::release`] ends them.
///
/// # Safety
///
/// The methods do what they say, and a store to one view shows in the other.
pub unsafe trait SecondView: Pages {
    /// A file that grows as it is mapped. Its views outlive it. A host that needs no file keeps
    /// here whatever it must forget at a fork.
    type File: Send;

    /// Whether views need reservations from [`reserve_pair`](Self::reserve_pair), because the host
    /// cannot map one into part of an ordinary reservation.
    const RESERVES_PAIRS: bool = false;

    /// Whether [`evict_alias`](Self::evict_alias) does anything.
    const EVICTS_ALIASES: bool = false;

    /// Makes a reservation for main views and one for their aliases, each of `len` bytes, which is
    /// whole pages. Two views always lie equally far into them. The first is inside `window`, if
    /// there is one; `None` means that it has no room.
    fn reserve_pair(
        &self,
        _len: usize,
        _window: Option<Span>,
    ) -> Result<Option<[Span; 2]>, PlatformError> {
        Err(NO_SECOND_VIEW)
    }

    /// Says that a new heap has `range`, and its aliases in `alias`, for the sake of the host's
    /// tools. It is called outside [`Lanes::enter`](super::Lanes::enter).
    ///
    /// # Safety
    ///
    /// That is so until [`remove_range`](Self::remove_range), and each store to code through an
    /// alias is followed by [`sync_views`](Self::sync_views).
    unsafe fn add_range(&self, _range: Span, _alias: Option<Span>) {}

    /// Says that the heap with `range` is being dropped. It too is called outside `enter`.
    fn remove_range(&self, _range: Span) {}

    /// Makes an empty file.
    fn create_file(&self) -> Result<Self::File, PlatformError> {
        Err(NO_SECOND_VIEW)
    }

    /// Maps both views and backs them with memory, so that no later access can fail. After a
    /// failure, `file` keeps no memory for them.
    ///
    /// # Safety
    ///
    /// Both spans are owned, in the sense of [`Pages`]. This part of `file` has no other view.
    unsafe fn map_views(&self, _file: &mut Self::File, _views: Views) -> Result<(), PlatformError> {
        Err(NO_SECOND_VIEW)
    }

    /// Copies what the views show into `file`, and makes them show that. Other threads go on using
    /// `main` meanwhile, so the instruction cache must be synchronised before the copy is mapped
    /// there. After a failure `main` is as it was, and `alias` is unusable.
    ///
    /// # Safety
    ///
    /// The views are the caller's, show another file, and nothing writes to them.
    unsafe fn move_views(
        &self,
        _file: &mut Self::File,
        _views: Views,
    ) -> Result<(), PlatformError> {
        Err(NO_SECOND_VIEW)
    }

    /// Makes the code at `main` run as it was last stored through its alias, where
    /// [`Pages::sync_instruction_cache`] is not enough: an emulator may watch only `main`.
    ///
    /// # Safety
    ///
    /// `main`, which need not be whole pages, lies in executable main views of the caller's.
    unsafe fn sync_views(&self, _main: Span) -> Result<(), PlatformError> {
        Ok(())
    }

    /// A hint to take `alias` out of the page table, so that only its main view counts as resident.
    /// Its contents and access stay, and other threads may be using it.
    ///
    /// # Safety
    ///
    /// `alias` is whole pages of the caller's reservation for aliases.
    unsafe fn evict_alias(&self, _alias: Span) {}

    /// Whether the last eviction was so long ago that another, and the page faults that follow it,
    /// would take only a small part of the time.
    fn eviction_is_due(&self) -> bool {
        false
    }

    /// A hint that `alias` is about to be written, and that its pages and their neighbours are not
    /// in the page table.
    ///
    /// # Safety
    ///
    /// `alias`, which need not be whole pages, lies in views, and only the caller writes it.
    unsafe fn prefault_alias(&self, _alias: Span) {}

    /// Leaves both spans reserved, and `main` as [`Pages::discard_to_zeros`] would. With a `file`,
    /// the memory that they show goes back too.
    ///
    /// # Safety
    ///
    /// Both spans are owned, in the sense of [`Pages`]. With a `file`, they show a part of it, and
    /// no other process has a view of it.
    unsafe fn unmap_views(
        &self,
        _file: Option<&mut Self::File>,
        _views: Views,
    ) -> Result<(), PlatformError> {
        Err(NO_SECOND_VIEW)
    }
}
