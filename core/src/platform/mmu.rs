//! What guards and caches the pages of a fixed region.

use super::{Access, PlatformError, Span, pages};

/// The hardware under a [`FixedRegion`](super::FixedRegion): an MMU or a protection unit, and the
/// caches. Each method has the meaning, and makes the demands, of its namesake in
/// [`Pages`](super::Pages).
///
/// # Safety
///
/// The methods do what they say, for every core.
pub unsafe trait Mmu: Sync {
    /// The unit of [`protect`](Self::protect): a power of two, at least 256.
    fn page_size(&self) -> usize;

    /// Sets the access of `span`, which may be none at all, and keeps its contents.
    ///
    /// # Safety
    ///
    /// `span` is whole pages of the region, and not in use in any way that the change would break.
    unsafe fn protect(&self, span: Span, access: Access) -> Result<(), PlatformError>;

    /// `false` if `access` to some byte of `span` would surely fault. Any span may be asked about,
    /// in the region or not.
    fn permits(&self, span: Span, _access: Access) -> bool {
        pages::may_exist(span)
    }

    /// Makes instruction fetches from `span` see what was stored there.
    ///
    /// # Safety
    ///
    /// `span`, which need not be whole pages, is in the region and executable.
    unsafe fn sync_instruction_cache(&self, span: Span);

    /// Makes every core drop the instructions that it has fetched ahead.
    fn sync_cores(&self) -> Result<(), PlatformError>;
}
