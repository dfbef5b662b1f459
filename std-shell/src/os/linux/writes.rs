//! The writes through an alias that are open in this process, and what a fork does about them.
//!
//! A heap copies a chunk that it shares with another process before it next writes there. But a
//! user who holds a pointer goes on writing without a call, and a fork cannot wait for an end that
//! may never come. So the chunks of open writes are copied just before a fork. The child puts the
//! copy in new shared memory, which leaves the old to the parent alone.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use jitport_core::internal::List;
use jitport_core::platform::{Access, Pages, PlatformError, SecondView, Span, Views};

use super::key::{self, with_switch_on};
use super::{Os, copy};
use crate::os::shards::{self, SHARDS};
use crate::os::{generation, lock, tsan};

#[derive(Clone, Copy)]
struct Write {
    views: Views,
    /// The thread that began it, and whose switch is on if the views are guarded.
    thread: usize,
    /// The generation of the process that alone maps the views. The child of a fork that ran no
    /// handlers has another.
    generation: u32,
}

#[derive(Clone, Copy)]
enum Slot {
    Open(Write),
    /// It holds the index of the next free one, or the number of slots.
    Free(usize),
}

/// The slots come from the core's allocator, because `malloc` may have been locked for a fork that
/// is waiting for this thread to leave the heap.
struct Table {
    slots: Option<List<Slot, Os>>,
    first_free: usize,
}

#[repr(align(128))]
struct Shard(Mutex<Table>);

/// They are only locked inside a heap or by a thread that is forking, so no child finds one held.
static TABLES: [Shard; SHARDS] =
    [const { Shard(Mutex::new(Table { slots: None, first_free: 0 })) }; SHARDS];

impl Table {
    fn slots(&mut self) -> &mut [Slot] {
        self.slots.as_deref_mut().unwrap_or_default()
    }

    fn insert(&mut self, write: Write) -> Result<usize, PlatformError> {
        let (index, old) = (self.first_free, self.slots());
        if index == old.len() {
            let slot = |n| Ok::<_, PlatformError>(old.get(n).copied().unwrap_or(Slot::Free(n + 1)));
            self.slots = Some(List::try_collect(&Os, (0..(2 * index).max(4)).map(slot))?);
        }
        let Slot::Free(next) = self.slots()[index] else { unreachable!("an open slot is listed") };
        (self.slots()[index], self.first_free) = (Slot::Open(write), next);
        Ok(index)
    }

    fn remove(&mut self, index: usize) -> Write {
        let Slot::Open(write) = self.slots()[index] else { unreachable!("a write ended twice") };
        (self.slots()[index], self.first_free) = (Slot::Free(self.first_free), index);
        write
    }
}

/// A number for this thread that no later thread gets, as it may get this one's `pthread_t`.
fn this_thread() -> usize {
    static LAST: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static THIS: Cell<usize> = const { Cell::new(0) });
    if THIS.get() == 0 {
        THIS.set(LAST.fetch_add(1, Relaxed) + 1);
    }
    THIS.get()
}

pub(super) fn begin(views: Views) -> Result<usize, PlatformError> {
    let write = Write { views, thread: this_thread(), generation: generation() };
    let shard = shards::current(|| {});
    let index = lock(&TABLES[shard].0).insert(write)?;
    if views.guarded {
        key::hold();
    }
    Ok(index * SHARDS + shard)
}

pub(super) fn end(ticket: usize) {
    let write = lock(&TABLES[ticket % SHARDS].0).remove(ticket / SHARDS);
    if write.views.guarded && write.thread == this_thread() {
        key::release();
    }
}

pub(super) fn for_each_unshared(mut visit: impl FnMut(Span)) {
    for_each(|write| {
        if write.generation == generation() {
            visit(write.views.main);
        }
    });
}

fn for_each(mut visit: impl FnMut(&mut Write)) {
    for shard in &TABLES {
        for slot in lock(&shard.0).slots() {
            if let Slot::Open(write) = slot {
                visit(write);
            }
        }
    }
}

/// What the chunks of the open writes held just before a fork. It is taken and restored while no
/// thread is inside a heap.
pub(in crate::os) struct Snapshot(Result<Option<Copied>, PlatformError>);

struct Copied {
    /// In order of address, and apart. Some may be empty.
    parts: List<Views, Os>,
    /// Private memory that holds their bytes, one part after another.
    memory: Span,
}

impl Snapshot {
    pub(in crate::os) fn take() -> Self {
        Self(tsan::unchecked_for_races(Copied::new))
    }

    /// Called in the child. If memory is short it loses those chunks, and faults if it uses them.
    /// That spares a child which only calls `exec`, and the parent's code is safe either way.
    pub(in crate::os) fn restore(&self) {
        // SAFETY: the views are those of open writes, and the child has no other thread.
        let lose = |views: Views| unsafe {
            if Os.discard(views.alias).and(Os.discard(views.main)).is_err() {
                std::process::abort();
            }
        };
        match &self.0 {
            Ok(None) => return,
            Ok(Some(copied)) => {
                for (views, bytes) in copied.each() {
                    // SAFETY: the same.
                    unsafe { map_copy(views, bytes) }.unwrap_or_else(|_| lose(views));
                }
            }
            Err(_) => for_each(|write| lose(write.views)),
        }
        for_each(|write| write.generation = generation());
    }
}

impl Copied {
    /// `None` if no write is open.
    fn new() -> Result<Option<Self>, PlatformError> {
        let (mut count, mut any) = (0, None);
        for_each(|write| (count, any) = (count + 1, Some(write.views)));
        let Some(any) = any else { return Ok(None) };
        let mut parts = List::try_collect(&Os, (0..count).map(|_| Ok::<_, PlatformError>(any)))?;
        let mut unset = parts.iter_mut();
        for_each(|write| *unset.next().expect("they were counted") = write.views);

        // Many writes may share a chunk, which is copied once.
        parts.sort_unstable_by_key(|views| views.main.start());
        let mut covered = 0;
        for Views { main, alias, offset, .. } in parts.iter_mut() {
            let skip = (covered.max(main.start().get()).min(main.end().get()) - main.start().get())
                as usize;
            covered = covered.max(main.end().get());
            (*main, *alias) = (main.split_at(skip).1, alias.split_at(skip).1);
            *offset += skip;
        }

        let memory = Os.reserve(parts.iter().map(|views| views.main.len()).sum())?;
        let copied = Self { parts, memory };
        // SAFETY: the memory is new, and an open write keeps its views mapped. Another thread may be
        // storing to them, but the child will not have that thread.
        unsafe {
            Os.commit(memory)?;
            copied.each().for_each(|(views, bytes)| copy(views.main, bytes));
        }
        Ok(Some(copied))
    }

    /// The parts that are not empty, each with the place of its bytes.
    fn each(&self) -> impl Iterator<Item = (Views, Span)> {
        let parts = self.parts.iter().filter(|views| !views.main.is_empty());
        parts.scan(self.memory, |rest, &views| {
            let bytes;
            (bytes, *rest) = rest.split_at(views.main.len());
            Some((views, bytes))
        })
    }
}

impl Drop for Copied {
    fn drop(&mut self) {
        // SAFETY: the reservation is this value's.
        let _ = unsafe { Os.release(self.memory) };
    }
}

/// Makes `views` show new memory that holds `bytes`.
///
/// # Safety
///
/// The views are the caller's, and nothing uses them meanwhile.
unsafe fn map_copy(views: Views, bytes: Span) -> Result<(), PlatformError> {
    // SAFETY: the caller's promise.
    unsafe {
        Os.map_views(&mut Os.create_file()?, views)?;
        with_switch_on(|| copy(bytes, views.alias));
        if views.access.contains(Access::EXECUTE) {
            Os.sync_instruction_cache(views.main);
            Os.sync_views(views.main)?;
        }
    }
    Ok(())
}
