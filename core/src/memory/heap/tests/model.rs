//! Drives a heap by a script of bytes, and checks each step against a plain list of blocks.
//!
//! The fuzz target includes this file, so it uses only what is public.

use std::vec;
use std::vec::Vec;

use crate::memory::heap::{Block, Draft, Heap, HeapError, HeapOptions, Section};
use crate::platform::fake::{Event, Fake, Features};
use crate::platform::{Access, Addr, Pages, Span};

const INJECTED: i32 = 77;

enum Handle<'heap> {
    Draft(Draft<'heap, Fake>),
    Block(Block<'heap, Fake>),
    Bare(Addr),
}

struct Entry<'heap> {
    handle: Handle<'heap>,
    section: Section,
    span: Span,
    /// What the first bytes must read as.
    known: Vec<u8>,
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
            0..=2 => self.publish_at_once(),
            3..=5 => self.draft(Section::Code),
            6 => self.draft([Section::ReadOnly, Section::Writable][detail % 2]),
            7..=9 => self.with_some_entry(|model, entry| model.advance(entry, detail)),
            10..=12 => self.with_some_entry(|model, entry| {
                model.free(entry);
                None
            }),
            13 => self.release_no_block(),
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
            let zeros = vec![0; if section == Section::Code { 0 } else { len }];
            self.add(draft.span(), Handle::Draft(draft), section, zeros);
        }
    }

    fn add(&mut self, span: Span, handle: Handle<'a>, section: Section, known: Vec<u8>) {
        let at_least_one_byte = |span: Span| Span::new(span.start(), span.len().max(1)).unwrap();
        let taken = at_least_one_byte(span);
        assert!(self.heap.range().covers(taken));
        assert!(!self.entries.iter().any(|other| at_least_one_byte(other.span).overlaps(taken)));
        assert!(!self.stale.iter().any(|old| old.overlaps(taken)), "reused before a barrier");
        self.entries.push(Entry { handle, section, span, known });
    }

    fn with_some_entry(&mut self, change: impl FnOnce(&mut Self, Entry<'a>) -> Option<Entry<'a>>) {
        if let Some(index) = self.number().checked_rem(self.entries.len()) {
            let entry = self.entries.swap_remove(index);
            let entry = change(self, entry);
            self.entries.extend(entry);
        }
    }

    /// Takes a block one step further through its life.
    fn advance(&mut self, mut entry: Entry<'a>, detail: usize) -> Option<Entry<'a>> {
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
        let could_run = entry.section == Section::Code && !matches!(entry.handle, Handle::Draft(_));
        if could_run && self.fake.fetch_is_coherent() {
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

    fn release_no_block(&mut self) {
        let (index, nudge) = (self.number(), self.number() as u64);
        let near = self.entries.get(index % 64).map_or(self.heap.range(), |entry| entry.span);
        let addr = Addr::new(near.start().get() + nudge % 5 * 32 * (nudge / 4096) - nudge % 2 * 64);
        let is_draft = |entry: &Entry| matches!(entry.handle, Handle::Draft(_));
        if self.entries.iter().all(|entry| entry.span.start() != addr || is_draft(entry)) {
            // SAFETY: no published block starts there.
            assert_eq!(unsafe { self.heap.release(addr) }, Err(HeapError::NotLive(addr)));
        }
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
        if !entry.known.is_empty() {
            assert!(self.fake.read(entry.span).starts_with(&entry.known), "{} changed", entry.span);
        }
        let access = match (&entry.handle, entry.section) {
            (Handle::Draft(_), _) => return,
            (_, Section::Code) => Access::READ_EXECUTE,
            (_, Section::ReadOnly) => Access::READ,
            _ => Access::READ_WRITE,
        };
        let last = entry.span.split_at(entry.span.len().saturating_sub(1)).1.start();
        for addr in [entry.span.start(), last] {
            assert_eq!(self.fake.access_at(addr), Some(access));
        }
    }

    fn check_counters(&self) {
        let (stats, live) = (self.heap.stats(), self.entries.iter().map(|entry| entry.span.len()));
        assert_eq!((stats.blocks, stats.live), (self.entries.len(), live.sum()));
        assert!(stats.live <= stats.committed && stats.committed <= self.budget);
    }
}
