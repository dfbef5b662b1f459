//! Names and unwind tables for blocks of the heap.

use core::ffi::{CStr, c_char, c_void};
use std::boxed::Box;
use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::vec::Vec;

use jitport::tools::{Listing, Observer, Registration, Tools};
use jitport_core::memory::heap::{Heap, HeapError};
use jitport_core::platform::{Addr, Pages, PlatformError, Span};

use super::jitport_heap;
use crate::arguments::{array, c_string, not_null, required};
use crate::host::{HOST, Host};
use crate::status::*;

/// A set of the `JITPORT_TOOL_` values.
pub type jitport_tools = u32;

/// Exceptions and backtraces pass the function, with libgcc and with LLVM's libunwind.
pub const JITPORT_TOOL_UNWINDER: jitport_tools = 1;
/// gdb has its name and its unwind table.
pub const JITPORT_TOOL_GDB: jitport_tools = 2;
/// It gets a line in `/tmp/perf-PID.map`, which stays.
pub const JITPORT_TOOL_PERF_MAP: jitport_tools = 4;
/// Its name and code go to a file for `perf inject --jit`.
pub const JITPORT_TOOL_JITDUMP: jitport_tools = 8;

/// A function or a linker's table, and the name that traps in it get, which may be empty.
struct Registered {
    span: Span,
    name: Box<str>,
    _registration: Registration,
}

/// What is registered for the blocks of all heaps, by the start of the block.
type ByBlock = BTreeMap<Addr, Vec<Registered>>;

/// `change` must not drop a registration, which holds forks off itself.
fn with_registrations<R>(change: impl FnOnce(&mut ByBlock) -> R) -> R {
    static ALL: Mutex<ByBlock> = Mutex::new(BTreeMap::new());
    HOST.hold_off_forks(|| change(&mut ALL.lock().unwrap_or_else(PoisonError::into_inner)))
}

/// How a heap undoes its registrations. The first of them sets the function, so that a program which
/// makes none does not link the tools.
#[derive(Default)]
pub(crate) struct Undo(OnceLock<fn(Span)>);

impl Undo {
    /// Undoes those of the block that starts at `start`, if `heap` has one.
    #[inline]
    pub(crate) fn block(&self, heap: &Heap<Host>, start: Addr) {
        if let Some(undo) = self.0.get().filter(|_| heap.range().contains(start)) {
            undo(Span::new(start, 1).unwrap_or_default());
        }
    }

    pub(crate) fn all(&self, heap: &Heap<Host>) {
        self.0.get().inspect(|undo| undo(heap.range()));
    }
}

/// Undoes the registrations of the blocks that start in `span`.
fn undo_within(span: Span) {
    let take = |all: &mut ByBlock| all.extract_if(span.start()..span.end(), |_, _| true).collect();
    let _: Vec<_> = with_registrations(take);
}

impl jitport_heap {
    /// Keeps what `register` makes until the block at `at` is released. `register` gets the `len`
    /// bytes from there, or for zero the rest of the block.
    fn register(
        &self,
        at: Addr,
        len: usize,
        name: &str,
        register: impl FnOnce(Span) -> core::result::Result<Registration, PlatformError>,
    ) -> Result {
        let miss = || {
            let running = at.get().wrapping_sub(self.heap.write_offset() as u64);
            let found = self.heap.find(Addr::new(running));
            found.map_or(HeapError::NotInBlock(at), |_| HeapError::WritableAddress(at))
        };
        let block = self.heap.find(at).ok_or_else(miss)?.span;
        let bytes = if len == 0 { Span::between(at, block.end()) } else { Span::new(at, len) };
        let too_long =
            || Failure::invalid(format_args!("{len} bytes at {at} do not fit their block"));
        let span = bytes.filter(|&bytes| block.covers(bytes)).ok_or_else(too_long)?;
        let registered = Registered { span, name: name.into(), _registration: register(span)? };
        with_registrations(|all| {
            self.undo.0.get_or_init(|| undo_within);
            all.entry(block.start()).or_insert_with(|| Vec::with_capacity(1)).push(registered);
        });
        Ok(())
    }

    /// The name of the latest function that was registered with one at `pc`, and where it starts.
    #[cfg(feature = "traps")]
    pub(crate) fn name_at(&self, pc: Addr) -> Option<(Box<str>, Addr)> {
        // A heap that has registered nothing need not take the lock.
        self.undo.0.get()?;
        let block = self.heap.find(pc)?.span.start();
        with_registrations(|all| {
            let names_pc = |it: &&Registered| it.span.contains(pc) && !it.name.is_empty();
            let function = all.get(&block)?.iter().rfind(names_pc)?;
            Some((function.name.clone(), function.span.start()))
        })
    }
}

/// Makes a function known to `tools` until its block is released. It is the `len` bytes at `code`,
/// anywhere in a published block; zero means the rest of the block. `name` may be null.
/// `jitport_catch` puts the name in its messages, even if `tools` is zero.
///
/// `unwind_table` is empty, or an `.eh_frame` section with absolute addresses that truly describes
/// the function. It is checked and copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_heap_register(
    heap: Option<&jitport_heap>,
    tools: jitport_tools,
    code: *const c_void,
    len: usize,
    name: *const c_char,
    unwind_table: *const c_void,
    unwind_table_len: usize,
) -> jitport_status {
    guard(|| {
        let heap = required(heap, "heap")?;
        not_null(code, "code")?;
        if tools >= 2 * JITPORT_TOOL_JITDUMP {
            return Err(Failure::invalid(format_args!("{tools} is not a set of tools")));
        }
        let has = |tool| tools & tool != 0;
        let tools = Tools::new().unwinder(has(JITPORT_TOOL_UNWINDER)).gdb(has(JITPORT_TOOL_GDB));
        let tools = tools.perf_map(has(JITPORT_TOOL_PERF_MAP)).jitdump(has(JITPORT_TOOL_JITDUMP));
        // SAFETY: C1 and C4, and the registration is dropped before its block is freed.
        unsafe {
            let name = c_string(name).map(CStr::to_string_lossy).unwrap_or_default();
            let table = array(unwind_table.cast(), unwind_table_len, "unwind_table")?;
            let register = |code| tools.register(&Listing::new(&name, code, table));
            heap.register(Addr::from_ptr(code), len, &name, register)
        }
    })
}

/// Like `__register_frame`, for every unwinder. `eh_frame` is a section as a linker has laid it out,
/// with its closing zero word, in a published block. It describes code in the same heap.
///
/// It is not copied. Releasing its block undoes this, so release that before the code.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_heap_register_frames(
    heap: Option<&jitport_heap>,
    eh_frame: *const c_void,
) -> jitport_status {
    guard(|| {
        let heap = required(heap, "heap")?;
        not_null(eh_frame, "eh_frame")?;
        // SAFETY: C4, and the registration is dropped before its block is freed.
        let register = |memory| unsafe { Registration::of_linked_table(memory, heap.heap.range()) };
        heap.register(Addr::from_ptr(eh_frame), 0, "", register)
    })
}
