//! Drives a heap by a script of bytes, and checks each step against a plain list of blocks.
//!
//! The fuzz target includes this file, so it uses only what is public.

use std::vec;
use std::vec::Vec;

use crate::memory::heap::{Block, Draft, Heap, HeapError, HeapOptions, Section};
use crate::platform::fake::{Event, Fake, Features};
use crate::platform::{Access, Addr, Pages, Span};

const INJECTED: i32 = 77;

const SECTIONS: [Section; 5] = [
    Section::Code,
    Section::CodeInPlace,
    Section::ReadOnly,
    Section::ReadOnlyInPlace,
    Section::Writable,
];

enum Handle<'heap> {
    Draft(Draft<'heap, Fake>),
    Block(Block<'heap, Fake>),
    Bare(Addr),
}

struct Entry<'heap> {
    handle: Handle<'heap>,
    section: Section,
    span: Span,
    /// What the bytes from `known_at` on must read as.
    known: Vec<u8>,
    known_at: usize,
    /// Whether its other bytes may have no memory.
    is_reserved: bool,
    /// If a write is open: the store that is still to be made, if any.
    open: Option<Option<(*mut u8, u8)>>,
}

impl Entry<'_> {
    fn is_draft(&self) -> bool {
        matches!(self.handle, Handle::Draft(_))
    }

    fn at(&self, offset: usize) -> Addr {
        self.span.split_at(offset).1.start()
    }

    /// Notes that `bytes` were written at `offset`, which is among the known ones or just after.
    fn learn(&mut self, offset: usize, bytes: Vec<u8>) {
        let start = offset - self.known_at;
        self.known.splice(start..self.known.len().min(start + bytes.len()), bytes);
    }
}

fn at_least_one_byte(span: Span) -> Span {
    Span::new(span.start(), span.len().max(1)).unwrap()
}

struct Model<'a> {
    script: &'a mut dyn Iterator<Item = u8>,
    fake: &'a Fake,
    heap: &'a Heap<Fake>,
    budget: usize,
    entries: Vec<Entry<'a>>,
    /// Code that was freed since the last barrier, and that some core may have fetched.
    stale: Vec<Span>,
}

/// Panics if a heap goes wrong on `script`, which may be any bytes.
pub(crate) fn run(script: &[u8]) {
    let mut script = script.iter().copied();
    let [page, features, budget] = [(); 3].map(|()| script.next().unwrap_or(0));
    let page_size = [256, 4 << 10, 16 << 10, 64 << 10][usize::from(page % 4)];
    let fake = Fake::with_page_size(page_size);
    fake.set_features(Features::from_bits_truncate(features) | Features::PROTECT);
    let size = (page_size * 12).max(1 << (16 + page / 4 % 6));
    let budget = if budget % 4 == 0 { size / 2 } else { size };
    let heap = Heap::on(&fake, HeapOptions::new().size(size).budget(budget)).unwrap();

    let (entries, stale) = (Vec::new(), Vec::new());
    let mut model = Model { script: &mut script, fake: &fake, heap: &heap, budget, entries, stale };
    while let Some(step) = model.script.next() {
        model.step(step);
        model.check_counters();
    }
    fake.recover();
    while let Some(entry) = model.entries.pop() {
        model.free(entry);
    }
    drop(model);

    // Only if every hole has joined its neighbours can all be given back and taken in one piece.
    heap.trim().unwrap();
    assert_eq!((heap.stats().committed, heap.stats().live), (0, 0));
    drop(heap.draft(Section::Code, budget).unwrap());
    drop(heap);
    fake.assert_nothing_held();
}

impl<'a> Model<'a> {
    fn step(&mut self, step: u8) {
        let (action, detail) = (step % 16, usize::from(step / 16));
        match action {
            0..=1 => self.publish_at_once(),
            2 if detail < 5 => self.reserve(SECTIONS[detail]),
            2..=3 => self.draft(Section::Code),
            4 => self.draft(SECTIONS[1 + detail % 4]),
            5..=6 => self.with_some_entry(|model, mut entry| {
                model.edit(&mut entry, detail);
                Some(entry)
            }),
            7..=9 => self.with_some_entry(|model, entry| model.advance(entry, detail)),
            10..=12 => self.with_some_entry(|model, entry| {
                model.free(entry);
                None
            }),
            13 => self.try_some_address(),
            14 => self.fake.use_shard(detail),
            _ => match detail {
                0..=5 => self.fake.fork(),
                6..=13 => self.fake.fail_after(detail % 4, INJECTED),
                _ => self.outcome(self.heap.trim()).unwrap_or_default(),
            },
        }
    }

    fn number(&mut self) -> usize {
        let mut byte = || self.script.next().unwrap_or(0);
        u16::from_le_bytes([byte(), byte()]).into()
    }

    /// Mostly short, and now and then a good part of the heap.
    fn len(&mut self) -> usize {
        let number = self.number();
        let most = [130, 130, 130, 1100, 1100, 1100, 9000, self.budget / 3][number % 8];
        number / 8 * most / 8191
    }

    fn bytes(&mut self, len: usize) -> Vec<u8> {
        vec![self.number() as u8 | 1; len]
    }

    fn publish_at_once(&mut self) {
        let len = self.len();
        let code = self.bytes(len);
        if let Some(block) = self.outcome(self.heap.publish(&code)) {
            self.add(block.span(), Handle::Block(block), Section::Code, code);
        }
    }

    fn draft(&mut self, section: Section) {
        let (len, align) = (self.len(), 1 << (self.number() % 32).saturating_sub(14));
        if let Some(draft) = self.outcome(self.heap.draft_aligned(section, len, align)) {
            assert_eq!((draft.addr().get() % align.max(64) as u64, draft.span().len()), (0, len));
            let zeros = vec![0; if section.is_code() { 0 } else { len }];
            self.add(draft.span(), Handle::Draft(draft), section, zeros);
        }
    }

    fn reserve(&mut self, section: Section) {
        let len = (self.number() * (self.budget / 4096)) >> (4 + self.number() % 8);
        if let Some(block) = self.outcome(self.heap.reserve(section, len, 1)) {
            let known_at = self.number() * 61 % (len + 1);
            self.add(block.span(), Handle::Block(block), section, Vec::new());
            let entry = self.entries.last_mut().unwrap();
            (entry.known_at, entry.is_reserved) = (known_at, true);
        }
    }

    fn add(&mut self, span: Span, handle: Handle<'a>, section: Section, known: Vec<u8>) {
        let taken = at_least_one_byte(span);
        assert!(self.heap.range().covers(taken));
        assert!(!self.entries.iter().any(|other| at_least_one_byte(other.span).overlaps(taken)));
        assert!(!self.stale.iter().any(|old| old.overlaps(taken)), "reused before a barrier");
        let (known_at, is_reserved, open) = (0, false, None);
        self.entries.push(Entry { handle, section, span, known, known_at, is_reserved, open });
    }

    fn with_some_entry(&mut self, change: impl FnOnce(&mut Self, Entry<'a>) -> Option<Entry<'a>>) {
        if let Some(index) = self.number().checked_rem(self.entries.len()) {
            let entry = self.entries.swap_remove(index);
            let entry = change(self, entry);
            self.entries.extend(entry);
        }
    }

    /// Patches a block, or begins a write to it, or ends one.
    fn edit(&mut self, entry: &mut Entry<'a>, detail: usize) {
        if entry.open.is_some() {
            return self.end_write(entry);
        }
        self.check_contents(entry);
        let offset = entry.known_at + self.number() % (entry.known.len() + 1);
        let len = self.len().min(entry.span.len() - offset).min([8, usize::MAX][detail % 2]);
        let (addr, bytes) = (entry.at(offset), self.bytes(len));
        let Some(&last) = bytes.last() else { return };
        // SAFETY: the block stays, nothing runs it, and the bytes fit.
        unsafe {
            let begun = match &mut entry.handle {
                Handle::Draft(draft) => draft.begin_write().map(|start| start.add(offset)),
                _ if detail < 8 => self.heap.begin_write(addr, len),
                _ => {
                    // A refusal may leave pages open, which a second try closes.
                    if (0..2).any(|_| self.outcome(self.heap.patch(addr, &bytes)).is_some()) {
                        entry.learn(offset, bytes);
                    }
                    return;
                }
            };
            let Some(to) = self.outcome(begun) else { return };
            // The last byte waits for the end, so that forks and other blocks come in between.
            to.write_bytes(last, len - 1);
            entry.open = Some(Some((to.add(len - 1), last)));
        }
        entry.learn(offset, bytes);
    }

    fn end_write(&mut self, entry: &mut Entry<'a>) {
        // SAFETY: the write is open until the first call to end it.
        let ended = unsafe {
            entry.open.replace(None).flatten().into_iter().for_each(|(to, byte)| to.write(byte));
            match &mut entry.handle {
                Handle::Draft(draft) => {
                    draft.end_write();
                    Ok(())
                }
                _ => self.heap.end_write(entry.span.start()),
            }
        };
        if self.outcome(ended).is_some() {
            entry.open = None;
        }
    }

    /// Takes a block one step further through its life.
    fn advance(&mut self, mut entry: Entry<'a>, detail: usize) -> Option<Entry<'a>> {
        if entry.open.is_some() && entry.is_draft() {
            self.end_write(&mut entry);
        }
        self.check_contents(&entry);
        let len = self.number() % (entry.span.len() + 1);
        entry.handle = match entry.handle {
            Handle::Draft(mut draft) if detail < 6 => {
                let (offset, bytes) = (entry.known.len().min(len / 2), self.bytes(len - len / 2));
                if self.outcome(draft.write_at(offset, &bytes)).is_some() {
                    let replaced = offset..entry.known.len().min(offset + bytes.len());
                    entry.known.splice(replaced, bytes);
                }
                Handle::Draft(draft)
            }
            Handle::Draft(mut draft) if detail < 10 => {
                if self.outcome(draft.shrink(len)).is_some() {
                    entry.span = entry.span.split_at(len).0;
                    entry.known.truncate(len);
                }
                assert_eq!(draft.span(), entry.span);
                Handle::Draft(draft)
            }
            Handle::Draft(draft) => Handle::Block(self.outcome(draft.publish())?),
            Handle::Block(block) => Handle::Bare(block.into_addr()),
            bare @ Handle::Bare(_) => bare,
        };
        Some(entry)
    }

    fn free(&mut self, entry: Entry<'a>) {
        self.check_contents(&entry);
        // A long reserved block is unmapped, which serves if the barrier is refused.
        let could_run = entry.section.is_code() && !entry.is_draft();
        if could_run && !entry.is_reserved && self.fake.fetch_is_coherent() {
            self.stale.push(entry.span);
        }
        if let Handle::Bare(addr) = entry.handle {
            // SAFETY: the handle was given up, and the second call finds no block.
            let outcomes = unsafe { [self.heap.release(addr), self.heap.release(addr)] };
            assert_eq!(outcomes, [Ok(()), Err(HeapError::NotLive(addr))]);
        }
        drop(entry);
        self.note_barriers();
    }

    /// Finds it, and releases it unless a block starts there.
    fn try_some_address(&mut self) {
        let (index, nudge) = (self.number(), self.number() as u64);
        let near = self.entries.get(index % 64).map_or(self.heap.range(), |entry| entry.span);
        let addr = Addr::new(near.start().get() + nudge % 5 * 32 * (nudge / 4096) - nudge % 2 * 64);
        let mut published = self.entries.iter().filter(|entry| !entry.is_draft());
        let holder = published.find(|entry| at_least_one_byte(entry.span).contains(addr));
        assert_eq!(self.find(addr), holder.map(|entry| (entry.span, entry.section)));
        if holder.is_none_or(|entry| entry.span.start() != addr) {
            // SAFETY: no published block starts there.
            assert_eq!(unsafe { self.heap.release(addr) }, Err(HeapError::NotLive(addr)));
        }
    }

    fn find(&self, addr: Addr) -> Option<(Span, Section)> {
        self.heap.find(addr).map(|found| (found.span, found.section))
    }

    /// The value, if there is one. An error must be one that the script has earned.
    fn outcome<T>(&mut self, outcome: Result<T, HeapError>) -> Option<T> {
        self.note_barriers();
        match outcome {
            Ok(value) => return Some(value),
            Err(HeapError::Refused(error)) => assert_eq!(error.code(), INJECTED),
            Err(HeapError::OutOfReach { .. } | HeapError::OverBudget { .. }) => {}
            Err(error) => panic!("{error}"),
        }
        None
    }

    fn note_barriers(&mut self) {
        if self.fake.take_events().contains(&Event::SyncCores) {
            self.stale.clear();
        }
    }

    fn check_contents(&self, entry: &Entry) {
        let ends =
            |span: Span| [0, span.len().saturating_sub(1)].map(|n| span.split_at(n).1.start());
        for addr in ends(entry.span) {
            assert_eq!(self.find(addr), (!entry.is_draft()).then_some((entry.span, entry.section)));
        }
        let known = Span::new(entry.at(entry.known_at), entry.known.len()).unwrap();
        if entry.open.is_some() || (entry.is_reserved && known.is_empty()) {
            return;
        }
        if !known.is_empty() {
            assert!(self.fake.read(known) == entry.known, "{} changed", entry.span);
        }
        let access = match (&entry.handle, entry.section) {
            (Handle::Draft(_), _) => return,
            (_, Section::Code | Section::CodeInPlace) => Access::READ_EXECUTE,
            (_, Section::ReadOnly | Section::ReadOnlyInPlace) => Access::READ,
            _ => Access::READ_WRITE,
        };
        for addr in ends(if entry.is_reserved { known } else { entry.span }) {
            assert_eq!(self.fake.access_at(addr), Some(access));
        }
    }

    fn check_counters(&self) {
        let (stats, live) = (self.heap.stats(), self.entries.iter().map(|entry| entry.span.len()));
        assert_eq!((stats.blocks, stats.live), (self.entries.len(), live.sum()));
        let backed = self.entries.iter().filter(|it| !it.is_reserved).map(|it| it.span.len());
        assert!((backed.sum()..=self.budget).contains(&stats.committed));
    }
}
