//! A heap's code while a debugger may write to it.
//!
//! The kernel refuses a debugger's write to a shared mapping that is not writable. So each
//! executable view is *detached*: a private copy takes its place. The heap goes on writing to the
//! alias, and reports each write, which is then made again in the copy as a debugger would make it.
//!
//! A *shadow* holds what the alias held when it was last copied. With that, a breakpoint is told
//! from a trap that new code must replace, and stays unless its own instruction changes.
//!
//! Everything here runs while forks are held off, under the lock of [`code_ranges`].

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{array, iter};

use jitport_core::platform::{Access, Addr, Pages, PlatformError, Span, Views};
use rustix::fs::{self, Mode, OFlags};
use rustix::mm::{self, MapFlags, MremapFlags};

use super::code_ranges::{self, CodeRange};
use super::key::{Key, with_switch_on};
use super::{Os, copy, refused};
use crate::os::unix::protection;

/// The instruction that gdb and LLDB write.
const BREAKPOINT: &[u8] = cfg_select! {
    any(target_arch = "x86", target_arch = "x86_64") => &[0xcc],
    _ => &0xd420_0000u32.to_le_bytes(),
};

/// Code is copied in whole aligned words, so that a patch of one is still a single store.
type Word = [u8; size_of::<usize>()];

/// How much is copied at a time. It divides every page size.
const PIECE: usize = 1024;

/// Whether a range may have a shadow. It is set while no thread is inside a heap.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

#[inline]
pub(super) fn are_in_use() -> bool {
    IS_IN_USE.load(Relaxed)
}

/// Whether a debugger has a breakpoint at the start of `function`.
#[cfg(feature = "tools")]
pub(super) fn is_set_at(function: extern "C" fn()) -> bool {
    // SAFETY: code is readable, and no function is shorter than one instruction.
    unsafe { (function as *const [u8; BREAKPOINT.len()]).read_volatile() == BREAKPOINT }
}

/// Has the views of `range` detached from now on. No thread is inside a heap.
pub(super) fn enable(range: &mut CodeRange) {
    if range.alias.is_some() && range.shadow.is_none() {
        // SAFETY: the reservation is new.
        let commit = |shadow| unsafe { Os.commit(shadow).map(|()| Os.set_dumped(shadow, false)) };
        range.shadow = reserve_for(range.span, commit).ok();
    }
    IS_IN_USE.store(true, Relaxed);
}

/// One part of a heap, in its three places.
#[derive(Clone, Copy)]
struct Code {
    main: Span,
    alias: Span,
    shadow: Span,
}

/// Calls `visit` if `main` lies in a heap that takes breakpoints.
#[inline]
fn with_code<R>(main: Span, visit: impl FnOnce(Code) -> R) -> Option<R> {
    if !are_in_use() {
        return None;
    }
    code_ranges::with_range_at(main.start(), |range| {
        let whole = Code { main: range.span, alias: range.alias?, shadow: range.shadow? };
        Some(visit(whole.part(main)))
    })?
}

/// Detaches `main`, if its heap takes breakpoints. After a failure it only refuses them.
///
/// # Safety
///
/// `main` is mapped. If it lies in a heap, it is an executable view that stays meanwhile.
pub(super) unsafe fn detach(main: Span) {
    // SAFETY: the caller's promise. A thread that is storing to the alias reports that afterwards.
    with_code(main, |Code { main, alias, shadow }| unsafe {
        with_switch_on(|| copy(alias, shadow));
        let _ = replace_code(main, |new| copy(shadow, new));
    });
}

/// Makes `main` hold what its alias does, if it may be detached.
///
/// # Safety
///
/// As for [`SecondView::sync_views`](jitport_core::platform::SecondView::sync_views).
#[inline]
pub(super) unsafe fn report_write(main: Span) -> Result<(), PlatformError> {
    let words = main.round_out(size_of::<Word>()).unwrap_or_default();
    // SAFETY: the caller's promise, and views are whole words.
    with_code(words, |code| unsafe { code.follow_alias() }).unwrap_or(Ok(()))
}

/// Does the work of [`move_views`](jitport_core::platform::SecondView::move_views), if the main view
/// may be detached. The kernel copies that one itself, with its breakpoints.
///
/// # Safety
///
/// As for that method.
pub(super) unsafe fn move_alias(views: Views) -> Option<Result<(), PlatformError>> {
    let (len, access) = (views.alias.len(), protection(Access::READ_WRITE));
    // SAFETY: the caller's promise, and `new` is as long as the alias.
    let fill = |new: Span| unsafe {
        mm::mmap_anonymous(new.start().as_ptr(), len, access, MapFlags::SHARED | MapFlags::FIXED)
            .map_err(refused("mmap"))?;
        with_switch_on(|| copy(views.alias, new));
        Os.set_dumped(new, false);
        if views.guarded { Key::get()?.guard(new) } else { Ok(()) }
    };
    let is_code = views.access.contains(Access::EXECUTE);
    // SAFETY: the caller's promise.
    is_code.then(|| with_code(views.main, |_| unsafe { replace(views.alias, fill) }))?
}

impl Code {
    fn part(self, main: Span) -> Self {
        let offset = (main.start().get() - self.main.start().get()) as usize;
        let part = |whole: Span| whole.split_at(offset).1.split_at(main.len()).0;
        Self { main: part(self.main), alias: part(self.alias), shadow: part(self.shadow) }
    }

    /// # Safety
    ///
    /// This is whole words of views that stay meanwhile.
    #[cold]
    unsafe fn follow_alias(self) -> Result<(), PlatformError> {
        let mut rest = self.main;
        while !rest.is_empty() {
            let piece;
            (piece, rest) =
                rest.split_at(rest.len().min(PIECE - rest.start().get() as usize % PIECE));
            // SAFETY: the caller's promise.
            unsafe { self.part(piece).follow_piece() }?;
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`follow_alias`](Self::follow_alias), and it lies within one [`PIECE`].
    unsafe fn follow_piece(self) -> Result<(), PlatformError> {
        const WORDS: usize = PIECE / size_of::<Word>();
        let count = self.main.len() / size_of::<Word>();
        let read = |span: Span| -> [Word; WORDS] {
            let start = span.start().as_ptr::<usize>();
            // SAFETY: the caller's promise. Other threads may be patching the words.
            let word = |index| unsafe { start.add(index).read_volatile() };
            array::from_fn(|index| if index < count { word(index) } else { 0 }.to_ne_bytes())
        };
        let (shown, old) = (read(self.main), read(self.shadow));
        let new = with_switch_on(|| read(self.alias));
        let wanted: [Word; WORDS] = array::from_fn(|at| merged(shown[at], old[at], new[at]));

        let mut changed = (0..count).filter(|&index| wanted[index] != shown[index]);
        if let Some(first) = changed.next() {
            let bytes = wanted[first..=changed.next_back().unwrap_or(first)].as_flattened();
            // SAFETY: the caller's promise.
            unsafe { force_write(self.main.split_at(first * size_of::<Word>()).1.start(), bytes) }?;
        }
        // SAFETY: the shadow is ours under the lock.
        unsafe { copy(Span::of(new[..count].as_flattened()), self.shadow) };
        Ok(())
    }
}

/// `new`, with the breakpoints of `shown` wherever it is the same as `old`.
fn merged(shown: Word, old: Word, mut new: Word) -> Word {
    let len = BREAKPOINT.len();
    for (new, (old, shown)) in
        new.chunks_mut(len).zip(iter::zip(old.chunks(len), shown.chunks(len)))
    {
        if shown == BREAKPOINT && new == old {
            new.copy_from_slice(BREAKPOINT);
        }
    }
    new
}

/// Writes to code that is not writable. If the host does not let a process do that to itself, the
/// page is replaced. That loses any change that the debugger makes to it meanwhile.
///
/// # Safety
///
/// The bytes go to one page of a main view, and whatever runs it can bear the change.
unsafe fn force_write(at: Addr, bytes: &[u8]) -> Result<(), PlatformError> {
    let memory = fs::open(c"/proc/self/mem", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
    if memory.and_then(|memory| rustix::io::pwrite(memory, bytes, at.get())) == Ok(bytes.len()) {
        return Ok(());
    }
    let page = Span::new(at, 1).and_then(|it| it.round_out(Os.page_size())).unwrap_or_default();
    // SAFETY: the caller's promise, and `new` is a writable page.
    unsafe {
        replace_code(page, |new| {
            copy(page, new);
            copy(Span::of(bytes), new.split_at((at.get() - page.start().get()) as usize).1);
        })
    }
}

/// Puts private code that `fill` has written in the place of `main`, in one step.
///
/// # Safety
///
/// As for [`replace`].
unsafe fn replace_code(main: Span, fill: impl FnOnce(Span)) -> Result<(), PlatformError> {
    // SAFETY: the caller's promise, and nothing else uses `new`.
    unsafe {
        replace(main, |new| {
            Os.commit(new)?;
            fill(new);
            Os.protect(new, Access::READ_EXECUTE).map(|()| Os.sync_instruction_cache(new))
        })
    }
}

/// Has `map` make one mapping of a new reservation, and moves that to `target`.
///
/// # Safety
///
/// `target` is whole pages of the caller's, and whatever uses it can bear the change.
unsafe fn replace(
    target: Span,
    map: impl FnOnce(Span) -> Result<(), PlatformError>,
) -> Result<(), PlatformError> {
    let (to, len) = (target.start().as_ptr(), target.len());
    let moved = reserve_for(target, |new| {
        map(new)?;
        // SAFETY: the caller's promise.
        unsafe { mm::mremap_fixed(new.start().as_ptr(), len, len, MremapFlags::MAYMOVE, to) }
            .map(drop)
            .map_err(refused("mremap"))
    });
    moved.map(drop)
}

/// Reserves as many bytes as `model` has, and gives them back if `prepare` fails.
fn reserve_for(
    model: Span,
    prepare: impl FnOnce(Span) -> Result<(), PlatformError>,
) -> Result<Span, PlatformError> {
    let new = Os.reserve(model.len())?;
    // SAFETY: the reservation is new.
    prepare(new).map(|()| new).inspect_err(|_| _ = unsafe { Os.release(new) })
}
