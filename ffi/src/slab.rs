//! The slab map.

use core::ffi::c_void;

use jitport_core::connection::sps::{self, Status};
use jitport_core::internal::{Escaped, WrapperResult, single_error};
use jitport_core::memory::slab::{
    Action, ActionPair, ActionRunner, DEFAULT_RANGE, Lifetime, Segment, SlabError, SlabMap,
};
use jitport_core::platform::{Access, Addr, Span};
use jitport_core::{Errors, Text};

use crate::arguments::{Growing, array, output, required};
use crate::host::{HOST, Host};
use crate::owned::{Scratch, collect, free_handle, into_handle};
use crate::result::jitport_wrapper;
use crate::status::*;

/// Memory for a linker that lays it out itself: it reserves a slab, links against its addresses,
/// and initializes a region of segments inside it.
pub struct jitport_slab_map(pub(crate) SlabMap<Host, Wrappers>);

/// How to make a slab map.
#[repr(C)]
pub struct jitport_slab_map_options {
    /// `sizeof(jitport_slab_map_options)`.
    pub size: usize,
    /// Slabs of up to an eighth of this share one range, and so stay within branch reach of each
    /// other. The default is 1.5 GiB, or on a 32-bit host 128 MiB. With 1, none do.
    pub range_len: usize,
}

// SAFETY: it is `repr(C)`, and starts with its size.
unsafe impl Growing for jitport_slab_map_options {}

/// Pages can be read.
pub const JITPORT_ACCESS_READ: u32 = 1;
/// Pages can be written.
pub const JITPORT_ACCESS_WRITE: u32 = 2;
/// Pages can be run.
pub const JITPORT_ACCESS_EXECUTE: u32 = 4;
/// The segment is freed once the finalize actions have run.
pub const JITPORT_SEGMENT_FINALIZE_ONLY: u32 = 8;
/// The segment's bytes have been written in the slab already, so it has no `content`.
pub const JITPORT_SEGMENT_IN_PLACE: u32 = 16;

/// A part of a slab with one access and one lifetime.
#[repr(C)]
pub struct jitport_segment {
    /// `sizeof(jitport_segment)`.
    pub size: usize,
    /// `JITPORT_ACCESS_` and `JITPORT_SEGMENT_` bits.
    pub flags: u32,
    /// Where it starts: on a page boundary.
    pub address: *mut c_void,
    /// Its length.
    pub len: usize,
    /// What it starts with. The rest is zero.
    pub content: *const c_void,
    /// The length of that.
    pub content_len: usize,
}

// SAFETY: it is `repr(C)`, and starts with its size.
unsafe impl Growing for jitport_segment {}

/// A call of a wrapper function. It fails if the result is an out-of-band error, or LLVM's `Error`
/// with a message. No lock is held while it runs, so it may use the map, but not free it.
#[repr(C)]
pub struct jitport_action {
    /// Null for no call.
    pub function: jitport_wrapper,
    /// Its arguments, which the map copies if it needs them later.
    pub args: *const c_void,
    /// The length of those.
    pub args_len: usize,
}

/// Something to do once a region is in place, and how to undo it.
#[repr(C)]
pub struct jitport_action_pair {
    /// `sizeof(jitport_action_pair)`.
    pub size: usize,
    /// Runs once the segments have their contents and access.
    pub finalize: jitport_action,
    /// Runs before the segments go, unless `finalize` failed.
    pub dealloc: jitport_action,
}

// SAFETY: it is `repr(C)`, and starts with its size.
unsafe impl Growing for jitport_action_pair {}

impl jitport_segment {
    /// # Safety
    ///
    /// C1, for as long as the result is used.
    unsafe fn checked<'a>(&self) -> Result<Segment<'a>> {
        let span = Span::new(Addr::from_ptr(self.address), self.len);
        let span = span.ok_or_else(|| Failure::invalid("a segment wraps around"))?;
        let access = self.flags & !(JITPORT_SEGMENT_FINALIZE_ONLY | JITPORT_SEGMENT_IN_PLACE);
        let access = u8::try_from(access).ok().and_then(Access::from_bits);
        let access = access.ok_or_else(|| Failure::invalid("a segment has unknown flags"))?;
        // SAFETY: the caller's promise.
        let content = unsafe { array(self.content.cast(), self.content_len, "content") }?;
        let segment = match (self.flags & JITPORT_SEGMENT_IN_PLACE, content) {
            (0, _) => Segment::new(span, access, content),
            (_, []) => Segment::in_place(span, access),
            _ => return Err(Failure::invalid("a segment is in place, and has content too")),
        };
        Ok(match self.flags & JITPORT_SEGMENT_FINALIZE_ONLY {
            0 => segment,
            _ => segment.with_lifetime(Lifetime::FinalizeOnly),
        })
    }
}

impl jitport_action {
    /// # Safety
    ///
    /// C1, for as long as the result is used.
    unsafe fn checked<'a>(&self) -> Result<Option<Action<'a>>> {
        let Some(function) = self.function else { return Ok(None) };
        // SAFETY: the caller's promise.
        let args = unsafe { array(self.args.cast(), self.args_len, "args") }?;
        Ok(Some(Action { function: Addr::from_ptr(function as *const ()), args }))
    }
}

/// Runs actions as wrapper functions.
pub(crate) struct Wrappers;

impl ActionRunner for Wrappers {
    type Error = Text<Host>;

    fn run(&self, Action { function, args }: Action<'_>) -> core::result::Result<(), Text<Host>> {
        // SAFETY: C3 and C4.
        let result = unsafe { WrapperResult::from_call(&HOST, function, args) };
        // orc-rt's actions may return anything, so only a whole `Error` counts as one.
        let message = match result.get().map(|bytes| (bytes.len(), sps::decode(bytes))) {
            Err(message) => message,
            Ok((len, Ok(Status::<&[u8]>(Err(message))))) if len == 1 + 8 + message.len() => message,
            Ok(_) => return Ok(()),
        };
        Err(Text::new(&HOST, Escaped(message)))
    }
}

/// The first error decides the status, and the message tells of all.
impl From<Errors<SlabError<Text<Host>>, Host>> for Failure {
    fn from(errors: Errors<SlabError<Text<Host>>, Host>) -> Self {
        let status = match errors.iter().next() {
            Some(SlabError::Platform(cause)) => return Self::refused(cause.code(), &errors),
            Some(SlabError::OutOfReach { .. }) => JITPORT_ERROR_OUT_OF_REACH,
            Some(SlabError::UnknownSlab(_) | SlabError::UnknownRegion(_)) => JITPORT_ERROR_NOT_LIVE,
            Some(SlabError::Busy(_) | SlabError::Overlap { .. }) => JITPORT_ERROR_BUSY,
            Some(SlabError::Detached) => JITPORT_ERROR_CLOSED,
            Some(SlabError::Action { .. }) => JITPORT_ERROR_FAILED,
            _ => JITPORT_ERROR_INVALID,
        };
        Self::new(status, errors)
    }
}

/// # Safety
///
/// C1.
unsafe fn addresses(items: *const *mut c_void, count: usize, name: &str) -> Result<Scratch<Addr>> {
    // SAFETY: the caller's promise.
    collect(unsafe { array(items, count, name) }?.iter().map(|&it| Ok(Addr::from_ptr(it))))
}

/// Makes an empty slab map.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_slab_map_new(
    options: *const jitport_slab_map_options,
    map: Option<&mut *mut jitport_slab_map>,
) -> jitport_status {
    guard(|| {
        let handle = output(map, "map")?;
        // SAFETY: C1.
        let range_len = match unsafe { jitport_slab_map_options::read(options, "options") }? {
            jitport_slab_map_options { range_len: 0, .. } => DEFAULT_RANGE,
            options => options.range_len,
        };
        let map = SlabMap::with_pages(&HOST, Wrappers, HOST, range_len);
        *handle = into_handle(jitport_slab_map(map))?;
        Ok(())
    })
}

/// Reserves a slab of at least `len` bytes: writable, zero, and taking memory as it is touched.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_slab_map_reserve(
    map: Option<&jitport_slab_map>,
    len: usize,
    base: Option<&mut *mut c_void>,
) -> jitport_status {
    guard(|| {
        let base = output(base, "base")?;
        let slab = required(map, "map")?.0.reserve(len);
        *base =
            slab.map_err(|error| single_error::<SlabError<_>, _>(&HOST, error))?.start().as_ptr();
        Ok(())
    })
}

/// Makes a region of segments in one slab, and runs the finalize actions in order. `*key` is the
/// lowest segment that is neither empty nor finalize-only. After a failure the earlier actions have
/// been undone, and the pages are free again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_slab_map_initialize(
    map: Option<&jitport_slab_map>,
    segments: *const jitport_segment,
    segment_count: usize,
    actions: *const jitport_action_pair,
    action_count: usize,
    key: Option<&mut *mut c_void>,
) -> jitport_status {
    // SAFETY: C1.
    guard(|| unsafe {
        let (key, map) = (output(key, "key")?, required(map, "map")?);
        let segments = jitport_segment::read_each(segments, segment_count, "segments")?;
        let segments = segments.map(|segment| segment?.checked());
        let actions =
            jitport_action_pair::read_each(actions, action_count, "actions")?.map(|pair| {
                let jitport_action_pair { finalize, dealloc, .. } = pair?;
                Ok(ActionPair { finalize: finalize.checked()?, dealloc: dealloc.checked()? })
            });
        *key = map.0.initialize(&collect(segments)?, &collect(actions)?)?.as_ptr();
        Ok(())
    })
}

/// Ends the regions with these keys, last to first: their dealloc actions run in reverse, and their
/// pages are as reserved. All are tried, and the message tells of every failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_slab_map_deinitialize(
    map: Option<&jitport_slab_map>,
    keys: *const *mut c_void,
    count: usize,
) -> jitport_status {
    guard(|| {
        // SAFETY: C1.
        Ok(required(map, "map")?.0.deinitialize(&unsafe { addresses(keys, count, "keys") }?)?)
    })
}

/// Ends the regions of these slabs and frees them, last to first. All are tried, and the message
/// tells of every failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_slab_map_release(
    map: Option<&jitport_slab_map>,
    bases: *const *mut c_void,
    count: usize,
) -> jitport_status {
    // SAFETY: C1.
    guard(|| Ok(required(map, "map")?.0.release(&unsafe { addresses(bases, count, "bases") }?)?))
}

/// Keeps everything as it is until the map is freed. Every later request is `JITPORT_ERROR_CLOSED`.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_slab_map_detach(map: Option<&jitport_slab_map>) -> jitport_status {
    guard(|| required(map, "map").map(|map| map.0.detach()))
}

/// Runs every dealloc action, newest region first, and then frees the slabs and the map, even if an
/// action has failed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_slab_map_free(map: *mut jitport_slab_map) -> jitport_status {
    // SAFETY: C2. The actions, which may use the handle, have returned before it goes.
    guard(|| unsafe {
        let outcome = map.as_ref().map_or(Ok(()), |map| map.0.shutdown());
        free_handle(map)?;
        Ok(outcome?)
    })
}
