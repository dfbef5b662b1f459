//! Memory in an executor.

use std::mem;
use std::sync::Arc;

use jitport_core::connection::sps::{DecodeError, Seq, decode_exact};
use jitport_core::internal::executor::names;
use jitport_core::internal::extension;
use jitport_core::memory::slab::{ActionPair, DEFAULT_RANGE, Segment};
use jitport_core::platform::{Access, Addr, Span};

use super::remote::check_payload;
use super::{ControllerError, Remote};

/// Up to this length, jitport's executor keeps a released slab's addresses out of use by itself.
const LARGEST_IN_RANGE: usize = DEFAULT_RANGE / 8;

/// Up to this length, a slab goes into quarantine with its memory, which takes no extra message.
const LARGEST_KEPT: usize = 1 << 20;

/// Address space in the executor, readable and writable until regions are made in it.
///
/// It is released once it and all of its regions are dropped.
///
/// Dropping a slab or a region waits for the executor, as a call does. Calling, reading or writing
/// an address in a released slab is an error, until the address is used again:
///
/// | Slab | Its addresses stay out of use until |
/// |---|---|
/// | up to 192 MiB, in jitport's executor | 384 MiB more were released (98,304 small functions), or 2,048 slabs that are not neighbours, or nothing else fits |
/// | up to 1 MiB, in any other executor | 15 MiB more were released (3,840 small functions). It keeps its memory meanwhile. |
/// | any larger one | 3.75 GiB more were released, or nothing else fits. The controller reserves it again, empty, and relies on getting the same addresses. |
///
/// A freed region of a slab that is still alive is that slab's memory again. LLVM's executor leaves
/// the region's code there.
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
        let span = match self.reserve_pages(len) {
            // The quarantine may be what has used up the executor's address space.
            Err(ControllerError::Failed(_)) if self.session().quarantine.was_used() => {
                self.release_slabs(&self.session().quarantine.clear())?;
                self.reserve_pages(len)
            }
            outcome => outcome,
        }?;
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
        // An answer that is too long is refused here, or the executor would copy it all in vain.
        // It starts with a count and a length.
        check_payload(span.len().saturating_add(2 * size_of::<u64>()))?;
        self.check_not_released(span.start(), span.len())?;
        let answer =
            self.call_for_bytes(self.require_symbol(names::READ_BUFFERS.released)?, [span])?;
        let mut buffers = decode_exact::<Seq<&[u8]>>(&answer)?;
        let bytes = buffers.next().filter(|it| it.len() == span.len() && buffers.len() == 0);
        Ok(bytes.ok_or(DecodeError::Invalid("other bytes than were asked for"))?.to_vec())
    }

    /// Writes the executor's memory, which must be writable there.
    pub fn write(&self, addr: Addr, bytes: &[u8]) -> Result<(), ControllerError> {
        self.check_not_released(addr, bytes.len())?;
        self.call(self.require_symbol(names::WRITE_BUFFERS.released)?, [(addr, bytes)])
    }

    /// Fails if any of the `len` bytes from `start` on are in the quarantine, or are kept vacant.
    pub(super) fn check_not_released(
        &self,
        start: Addr,
        len: usize,
    ) -> Result<(), ControllerError> {
        if self.session().vacant.get().is_some_and(|vacant| vacant.overlaps(start, len)) {
            let why = format!("cannot use {start}: it belonged to an executor that has ended");
            return Err(ControllerError::Failed(why));
        }
        let quarantine = &self.session().quarantine;
        if !quarantine.was_used() {
            return Ok(());
        }
        self.check_process()?;
        let Some(slab) = quarantine.find(start, len) else { return Ok(()) };
        self.check()?;
        Err(ControllerError::Failed(format!("cannot use {start}: the slab {slab} was released")))
    }

    fn reserve_pages(&self, len: usize) -> Result<Span, ControllerError> {
        let base =
            self.call_for_expected(names::RESERVE[0], (self.memory_manager()?, len as u64))?;
        Ok(Span::new(base, len).ok_or(DecodeError::Invalid("a slab that wraps around"))?)
    }

    fn release_slabs(&self, starts: &[Addr]) -> Result<(), ControllerError> {
        if starts.is_empty() {
            return Ok(());
        }
        self.call_for_status(names::RELEASE[0], (self.memory_manager()?, starts))
    }

    fn deinitialize(&self, key: Addr) -> Result<(), ControllerError> {
        self.call_for_status(names::DEINITIALIZE[0], (self.memory_manager()?, [key]))
    }

    fn memory_manager(&self) -> Result<Addr, ControllerError> {
        self.require_symbol(names::MEMORY_INSTANCE[0])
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
        let key = remote.call_for_expected(
            names::INITIALIZE[0],
            (remote.memory_manager()?, segments, actions),
        )?;
        Ok(Region { slab: Some(Arc::clone(&self.0)), key })
    }

    /// Drops it, and returns the errors that dropping would hide.
    pub fn release(self) -> Result<(), ControllerError> {
        Arc::into_inner(self.0).map_or(Ok(()), |mut last| last.release(None))
    }
}

impl Reservation {
    /// Releases the slab, and with it the one region that it may still have.
    fn release(&mut self, region: Option<Addr>) -> Result<(), ControllerError> {
        let (remote, span) = (&self.remote, mem::take(&mut self.span));
        if span.is_empty() {
            return Ok(());
        }
        if span.len() <= LARGEST_IN_RANGE && remote.value(extension::KEY).is_some() {
            return remote.release_slabs(&[span.start()]);
        }
        remote.check()?;
        let quarantine = &remote.session().quarantine;
        let (outcome, to_release) = if span.len() <= LARGEST_KEPT {
            (region.map_or(Ok(()), |key| remote.deinitialize(key)), quarantine.add(span, false))
        } else {
            // To free the memory and keep the addresses, release the slab and reserve as much again.
            // An executor that reuses addresses at once returns the same ones.
            let outcome = remote.release_slabs(&[span.start()]);
            let to_release = match remote.reserve_pages(span.len()) {
                Ok(empty) if empty.overlaps(span) => quarantine.add(empty, true),
                other => other.iter().map(|elsewhere| elsewhere.start()).collect(),
            };
            (outcome, to_release)
        };
        outcome.and(remote.release_slabs(&to_release))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let _ = self.release(None);
    }
}

impl Region {
    /// The address of its lowest standard segment: for [`Remote::load`], that of the code.
    ///
    /// The address dies with the region, so keep that in a variable: `load(code)?.addr()` is stale
    /// by the end of its statement, and using it is an error.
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
            Some(Ok(mut last)) => last.release(Some(self.key)),
            Some(Err(slab)) => slab.remote.deinitialize(self.key),
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let _ = self.free();
    }
}
