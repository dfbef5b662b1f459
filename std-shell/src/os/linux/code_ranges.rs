//! The ranges of addresses that this process's heaps have reserved.

use std::sync::Mutex;

use jitport_core::internal::{Node, Tree};
use jitport_core::platform::{Addr, Lanes, Pages, Span};

use super::Os;
use crate::os::lock;

#[derive(Clone, Copy)]
pub(super) struct CodeRange {
    pub(super) span: Span,
    /// Where a heap's writable views lie, if it has any.
    pub(super) alias: Option<Span>,
    /// Set once the heap takes [breakpoints](super::breakpoints).
    pub(super) shadow: Option<Span>,
}

/// By start. It is locked only while forks are held off.
static RANGES: Mutex<Tree<Addr, CodeRange, Os>> = Mutex::new(Tree::new());

/// A range that is left out for lack of memory still works. It only unwinds more slowly, and takes
/// no breakpoints.
pub(super) fn add(span: Span, alias: Option<Span>) {
    let range = CodeRange { span, alias, shadow: None };
    let _ = Os.enter(|_| Node::new(&Os, span.start(), range).map(|it| lock(&RANGES).insert(it)));
}

pub(super) fn remove(span: Span) {
    let shadow = Os.enter(|_| lock(&RANGES).remove(span.start())?.value().shadow);
    // SAFETY: the shadow was the range's own reservation.
    let _ = shadow.map(|shadow| unsafe { Os.release(shadow) });
}

/// The range that holds `addr`. The caller holds forks off.
#[cfg(any(feature = "executor", feature = "tools"))]
pub(crate) fn holding(addr: Addr) -> Option<Span> {
    with_range_at(addr, |range| range.span)
}

/// Calls `visit` with the range that holds `addr`, under the lock. The caller holds forks off.
pub(super) fn with_range_at<R>(addr: Addr, visit: impl FnOnce(&mut CodeRange) -> R) -> Option<R> {
    let mut ranges = lock(&RANGES);
    let (start, _) = ranges.at_or_below(addr).filter(|(_, range)| range.span.contains(addr))?;
    ranges.get_mut(start).map(visit)
}

/// The caller holds forks off.
pub(super) fn for_each(mut visit: impl FnMut(&mut CodeRange)) {
    let (mut ranges, mut rest) = (lock(&RANGES), Addr::new(u64::MAX));
    while let Some((start, _)) = ranges.at_or_below(rest) {
        ranges.get_mut(start).map(&mut visit);
        rest = Addr::new(start.get() - 1);
    }
}
