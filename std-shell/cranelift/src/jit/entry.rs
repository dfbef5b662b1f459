//! The one address of a replaceable function: a jump through an entry cell.

use std::iter;

use jitport::Addr;
use jitport::heap::Section;
use jitport::runtime::{EntryCell, Hold, Runtime};

use crate::graph::NodeId;
use crate::{JitError, link};

/// A replaceable function that is defined.
///
/// Each version is installed as the cell's fallback address, for two reasons. Setting that cannot
/// fail, so it can be the last step of finalizing. And retiring the version does not reset it, so
/// threads that are still running old code can go on calling through the cell.
pub(super) struct Entry {
    pub(super) cell: EntryCell,
    /// The version that the cell leads to. It is a root of the graph.
    pub(super) current: Option<NodeId>,
    /// The version that is waiting to be finalized. It is a root too.
    pub(super) next: Option<NodeId>,
}

impl Entry {
    /// An empty entry, and the code that jumps through it.
    pub(super) fn new(runtime: &Runtime, name: &str) -> Result<(Self, Hold), JitError> {
        let unsupported = || JitError::Invalid("functions cannot be replaced on this CPU".into());
        let (code, fixups) = link::jump_through_word().ok_or_else(unsupported)?;
        let cell = runtime.entry_cell(Addr::NULL)?;
        let mut builder = runtime.builder(&format!("{name} (entry)"))?;
        let word = builder.calls_through(&cell)?;

        let mut draft = runtime.heap().draft(Section::Code, code.len())?;
        draft.write_at(0, &link::link(name, code, draft.addr(), fixups, iter::repeat(word))?)?;
        Ok((Self { cell, current: None, next: None }, builder.publish(draft.publish()?)?))
    }
}
