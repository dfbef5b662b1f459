//! Giving a segment its contents and access.

use super::Segment;
use super::table::FreePages;
use crate::memory::reservation::code_prefix_len;
use crate::platform::{Access, Addr, Pages, PlatformError, Span};

/// Zeros from this length on are fresh pages, which take no memory until they are used.
const LAZY_ZEROS: usize = 64 * 1024;

/// `extent`, and if it starts the slab at `base`, also the slab's prefix.
///
/// The prefix is a page below the slab, on hosts where the bytes before a function must be
/// readable. It always has the access of the slab's first page, so it costs no call and no mapping.
pub(super) fn with_prefix(pages: &impl Pages, base: Addr, extent: Span) -> Span {
    let prefix = code_prefix_len(pages);
    if prefix == 0 || extent.start() != base {
        return extent;
    }
    Span::between(Addr::new(base.get() - prefix as u64), extent.end()).expect("both are reserved")
}

/// Copies, zeroes and protects `segments`, and makes their code visible to every core.
///
/// # Safety
///
/// The segments passed a [`Plan`](super::region::Plan)'s checks, and their pages are the caller's,
/// committed, in the slab at `base`, and in the state that `free_pages` says.
pub(super) unsafe fn load(
    pages: &impl Pages,
    base: Addr,
    segments: &[Segment<'_>],
    free_pages: FreePages,
) -> Result<(), PlatformError> {
    let mut has_code = false;
    for segment in segments.iter().filter(|segment| !segment.span.is_empty()) {
        let extent = segment.span.round_out(pages.page_size()).ok_or(PlatformError::TOO_LARGE)?;
        let extent = with_prefix(pages, base, extent);
        let is_writable = free_pages == FreePages::Writable;
        // SAFETY: the extent is the caller's. It is writable when it is filled, and readable when
        // it is protected.
        unsafe {
            match segment.content {
                Some(content) if is_writable => fill(pages, segment.span, content)?,
                Some(content) => {
                    pages.commit(extent).and_then(|()| fill(pages, segment.span, content))?
                }
                None if is_writable => {}
                None => pages.protect(extent, Access::READ_WRITE)?,
            }
            if segment.access != Access::READ_WRITE {
                pages.protect(extent, segment.access)?;
            }
            if segment.access.contains(Access::EXECUTE) {
                pages.sync_instruction_cache(segment.span);
                has_code = true;
            }
        }
    }
    if has_code && !pages.fetch_is_coherent() { pages.sync_cores() } else { Ok(()) }
}

/// A controller may have written to reserved memory, so the rest is not known to be zero.
///
/// # Safety
///
/// `span` is the caller's, writable, and no shorter than `content`.
unsafe fn fill(pages: &impl Pages, span: Span, content: &[u8]) -> Result<(), PlatformError> {
    let (head, rest) = span.split_at(content.len());
    // SAFETY: everything written lies inside `span`.
    unsafe {
        let zero = |span: Span| span.start().as_ptr::<u8>().write_bytes(0, span.len());
        pages.will_fill(head);
        head.start().as_ptr::<u8>().copy_from(content.as_ptr(), content.len());
        match rest.round_in(pages.page_size()).filter(|whole| whole.len() >= LAZY_ZEROS) {
            Some(whole) => {
                let edges = [(rest.start(), whole.start()), (whole.end(), rest.end())];
                edges
                    .into_iter()
                    .filter_map(|(start, end)| Span::between(start, end))
                    .for_each(zero);
                pages.commit(whole)?;
            }
            None => zero(rest),
        }
    }
    Ok(())
}
