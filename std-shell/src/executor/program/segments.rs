//! The segments that controllers have loaded: each with its session and its place in load order.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use jitport_core::platform::{Addr, Span};

use super::SessionId;
use crate::fork_locks::locked;

#[derive(Clone, Copy, Debug)]
pub(in crate::executor) struct LoadedSegment {
    pub(in crate::executor) span: Span,
    pub(super) session: SessionId,
    /// The key of its region.
    pub(super) key: Addr,
    /// How many regions were loaded before its own.
    pub(super) serial: u64,
}

/// Keyed by start address.
static SEGMENTS: Mutex<BTreeMap<Addr, LoadedSegment>> = Mutex::new(BTreeMap::new());
static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);

pub(super) fn next_serial() -> u64 {
    NEXT_SERIAL.load(Ordering::Relaxed)
}

pub(in crate::executor) fn note_region(
    session: SessionId,
    key: Addr,
    spans: impl Iterator<Item = Span>,
) {
    let serial = NEXT_SERIAL.fetch_add(1, Ordering::Relaxed);
    let spans = spans.filter(|span| !span.is_empty());
    let loaded = spans.map(|span| (span.start(), LoadedSegment { span, session, key, serial }));
    locked(&SEGMENTS, |segments| segments.extend(loaded));
}

pub(in crate::executor) fn segment_at(addr: Addr) -> Option<LoadedSegment> {
    let below = locked(&SEGMENTS, |segments| Some(*segments.range(..=addr).next_back()?.1));
    below.filter(|segment| segment.span.contains(addr))
}

pub(in crate::executor) fn segments_in(span: Span) -> Vec<LoadedSegment> {
    locked(&SEGMENTS, |all| all.range(span.start()..span.end()).map(|(_, &it)| it).collect())
}

/// This relies on linkers placing a region's segments side by side, with the key at the lowest.
pub(in crate::executor) fn segments_of_region(key: Addr) -> Vec<LoadedSegment> {
    locked(&SEGMENTS, |segments| {
        segments.range(key..).map(|(_, &it)| it).take_while(|it| it.key == key).collect()
    })
}

/// Removes the segments that start in `span`, and returns whether there were any.
pub(super) fn remove_within(span: Span) -> bool {
    locked(&SEGMENTS, |all| all.extract_if(span.start()..span.end(), |_, _| true).count() > 0)
}
