//! Memory in an executor.

use std::mem;
use std::sync::Arc;

use jitport_core::connection::llvm::names;
use jitport_core::connection::sps::{self, DecodeError, Seq};
use jitport_core::memory::slab::{ActionPair, Segment};
use jitport_core::platform::{Access, Addr, Span};

use super::remote::check_payload;
use super::{ControllerError, Remote};

/// Address space in the executor, readable and writable until regions are made in it.
///
/// It is released once it and all of its regions are dropped.
#[derive(Debug)]
#[must_use = "dropping it releases the memory"]
pub struct Slab(Arc<Reservation>);

#[derive(Debug)]
struct Reservation {
    remote: Remote,
    span: Span,
}

/// Segments of a slab that hold their contents and have their access. Dropping it frees them.
#[derive(Debug)]
#[must_use = "dropping it frees the memory"]
pub struct Region {
    /// Absent once the region is freed.
    slab: Option<Arc<Reservation>>,
    key: Addr,
}

impl Remote {
    /// Reserves at least `len` bytes. Link against its addresses, and then initialize it.
    pub fn reserve(&self, len: usize) -> Result<Slab, ControllerError> {
        let len = (len as u64).checked_next_multiple_of(self.page_size());
        let len = len.and_then(|len| usize::try_from(len).ok());
        let len =
            len.ok_or_else(|| ControllerError::Failed("the slab would be too large".into()))?;
        let base = self.ask(names::RESERVE[0], (self.memory_manager()?, len as u64))?;
        let span = Span::new(base, len).ok_or(DecodeError::Invalid("a slab that wraps around"))?;
        Ok(Slab(Arc::new(Reservation { remote: self.clone(), span })))
    }

    /// Loads position-independent code into a slab of its own.
    pub fn load(&self, code: &[u8]) -> Result<Region, ControllerError> {
        if code.is_empty() {
            return Err(ControllerError::Failed("there is no code to load".into()));
        }
        let slab = self.reserve(code.len())?;
        let span = slab.span().split_at(code.len()).0;
        slab.initialize(&[Segment::new(span, Access::READ_EXECUTE, code)], &[])
    }

    /// Reads the executor's memory.
    pub fn read(&self, span: Span) -> Result<Vec<u8>, ControllerError> {
        // The answer starts with a count and a length. The executor would copy it all first.
        check_payload(span.len().saturating_add(2 * size_of::<u64>()))?;
        let answer = self.call_for_bytes(self.required(names::READ_BUFFERS.released)?, [span])?;
        let bytes = sps::decode::<Seq<&[u8]>>(&answer)?.next().filter(|it| it.len() == span.len());
        Ok(bytes.ok_or(DecodeError::Invalid("other bytes than were asked for"))?.to_vec())
    }

    /// Writes the executor's memory, which must be writable there.
    pub fn write(&self, addr: Addr, bytes: &[u8]) -> Result<(), ControllerError> {
        self.call(self.required(names::WRITE_BUFFERS.released)?, [(addr, bytes)])
    }

    fn memory_manager(&self) -> Result<Addr, ControllerError> {
        self.required(names::MEMORY_INSTANCE[0])
    }
}

impl Slab {
    /// Its addresses.
    pub fn span(&self) -> Span {
        self.0.span
    }

    /// Makes a region, as [`SlabMap::initialize`](jitport_core::memory::slab::SlabMap::initialize) does.
    /// Each action is a wrapper function in the executor that returns LLVM's `Error`.
    pub fn initialize(
        &self,
        segments: &[Segment<'_>],
        actions: &[ActionPair<'_>],
    ) -> Result<Region, ControllerError> {
        let Reservation { remote, span } = &*self.0;
        // In another slab the region would outlive its memory, and later free another's.
        if let Some(stray) = segments.iter().find(|it| !span.covers(it.span()) || it.is_in_place())
        {
            let stray = stray.span();
            return Err(ControllerError::Failed(format!(
                "segment {stray} has no content, or lies outside {span}"
            )));
        }
        let key =
            remote.ask(names::INITIALIZE[0], (remote.memory_manager()?, segments, actions))?;
        Ok(Region { slab: Some(Arc::clone(&self.0)), key })
    }

    /// Drops it, and returns the errors that dropping would hide.
    pub fn release(self) -> Result<(), ControllerError> {
        Arc::into_inner(self.0).map_or(Ok(()), |mut last| last.release())
    }
}

impl Reservation {
    fn release(&mut self) -> Result<(), ControllerError> {
        let span = mem::take(&mut self.span);
        if span.is_empty() {
            return Ok(());
        }
        self.remote.tell(names::RELEASE[0], (self.remote.memory_manager()?, [span.start()]))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let _ = self.release();
    }
}

impl Region {
    /// The address of its lowest standard segment: for [`Remote::load`], that of the code.
    ///
    /// The address dies with the region, so keep that in a variable: `load(code)?.addr()` is stale
    /// by the end of its statement.
    pub fn addr(&self) -> Addr {
        self.key
    }

    /// Drops it, and returns the errors that dropping would hide, such as a dealloc action's.
    pub fn release(mut self) -> Result<(), ControllerError> {
        self.free()
    }

    fn free(&mut self) -> Result<(), ControllerError> {
        match self.slab.take().map(Arc::try_unwrap) {
            None => Ok(()),
            // Releasing the slab ends its regions too.
            Some(Ok(mut last)) => last.release(),
            Some(Err(slab)) => slab
                .remote
                .tell(names::DEINITIALIZE[0], (slab.remote.memory_manager()?, [self.key])),
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let _ = self.free();
    }
}
