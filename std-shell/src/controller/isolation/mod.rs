//! The controller's side of the executor's isolation service, for jitport-cranelift alone.
//!
//! An executor that lacks the service, such as LLVM's, has no heap. Its calls can still be made
//! here, but one is stopped by ending the executor.

mod calls;
mod footprint;
mod orphans;
mod stops;

use std::ops::Deref;
use std::sync::Arc;

use jitport_core::connection::sps::{DecodeError, Encode, SeqOf};
use jitport_core::platform::{Addr, Span};

pub use super::session::describe_panic;
pub use calls::{Call, CallFailure, Canceller};
pub(super) use footprint::Footprint;
pub(super) use orphans::Orphans;

use super::{Controller, ControllerError, Launcher, Region, Remote};
use crate::executor::isolation::objects::loaded_objects;
use crate::executor::isolation::protocol::{SECTIONS, len_with_traps, names};
use crate::heap::Section;
use crate::os::lock;
use calls::Calls;

/// The most blocks in one message, and about the most bytes. Calls wait while one is written.
const BLOCKS_AT_ONCE: usize = 4096;
const BYTES_AT_ONCE: usize = 1 << 20;

/// How many executors to start, in search of one that has mapped nothing at the vacant addresses.
const ATTEMPTS: usize = 4;

/// An executor for an isolated module. It dereferences to its [`Remote`].
pub struct IsolatedExecutor {
    controller: Controller,
    calls: Arc<Calls>,
}

/// A block to allocate on the heap.
#[derive(Clone, Copy, Debug)]
pub struct BlockRequest {
    /// `Code`, `ReadOnly` or `Writable`.
    pub section: Section,
    /// The most bytes that it will have.
    pub len: usize,
    /// A power of two.
    pub align: usize,
    /// How many of its instructions may trap.
    pub traps: usize,
}

/// What an allocated block is to hold.
#[derive(Debug)]
pub struct BlockContents {
    /// Its start and its final length.
    pub span: Span,
    /// Its first bytes.
    pub bytes: Vec<u8>,
    /// The ascending offsets of the instructions that may trap.
    pub traps: Vec<u32>,
}

impl IsolatedExecutor {
    /// Starts an executor in which the addresses `vacant` fault.
    ///
    /// Those that it cannot reserve stay usable. An error for them would come again at each later
    /// start, so the module would never recover.
    pub fn spawn(launcher: &Launcher, vacant: &[Span]) -> Result<Self, ControllerError> {
        let vacant = Vec::from_iter(Footprint::from_iter(vacant.iter().copied()).spans());
        let mut attempts = 1..ATTEMPTS;
        let controller = loop {
            let controller = launcher.spawn()?;
            let keep = controller.symbol(names::KEEP_VACANT).filter(|_| !vacant.is_empty());
            let Some(keep) = keep else { break controller };
            let kept: Vec<Span> = controller.call(keep, &vacant)?;
            if kept.len() == vacant.len() || attempts.next().is_none() {
                let _ = controller.session().vacant.set(Footprint::from_iter(kept));
                break controller;
            }
        };
        Ok(Self { calls: Calls::start(&controller)?, controller })
    }

    /// Whether it has the service.
    pub fn has_heap(&self) -> bool {
        self.calls.service.is_some()
    }

    /// The C function by which compiled code calls a callback. It takes the two addresses of
    /// [`Remote::dispatch`], the tag, and the address and length of the arguments and of the results.
    /// If the answer has another length, it returns 0, and the code must trap.
    pub fn call_host(&self) -> Option<Addr> {
        self.symbol(names::CALL_HOST)
    }

    /// Allocates blocks, and adds their addresses to `addrs`. Some may be there after a failure.
    pub fn allocate(
        &self,
        blocks: &[BlockRequest],
        addrs: &mut Vec<Addr>,
    ) -> Result<(), ControllerError> {
        let len = |block: &BlockRequest| match block.section {
            Section::Code => len_with_traps(block.len, block.traps),
            _ => block.len,
        };
        for blocks in blocks.chunks(BLOCKS_AT_ONCE) {
            let requests = SeqOf(blocks.iter().map(|block| {
                let section = SECTIONS.iter().position(|&it| it == block.section);
                (section.map_or(u8::MAX, |it| it as u8), len(block) as u64, block.align as u64)
            }));
            let answer: Vec<Addr> = self.call_for_expected(names::ALLOCATE, requests)?;
            let span = |(&addr, block): (&Addr, &BlockRequest)| {
                // The linker adds offsets to the address, and relies on its alignment.
                let is_fit = addr.get() < 1 << 63 && addr.get().is_multiple_of(block.align as u64);
                Span::new(addr, len(block).max(1)).filter(|_| is_fit)
            };
            let spans: Option<Vec<_>> = answer.iter().zip(blocks).map(span).collect();
            let spans = spans.filter(|_| answer.len() == blocks.len());
            self.note_footprint(
                spans.ok_or(DecodeError::Invalid("other blocks than were asked for"))?,
            );
            addrs.extend(answer);
        }
        Ok(())
    }

    /// Fills allocated blocks, and makes them fit for use. After a failure, free them all.
    pub fn publish<E: From<ControllerError>>(
        &self,
        blocks: impl Iterator<Item = Result<BlockContents, E>>,
    ) -> Result<(), E> {
        let (mut blocks, mut message, mut len) = (blocks.peekable(), Vec::new(), 0);
        while let Some(block) = blocks.next() {
            let BlockContents { span, bytes, traps } = block?;
            len += bytes.len();
            message.push((span.start(), span.len() as u64, bytes, traps));
            if blocks.peek().is_none() || len >= BYTES_AT_ONCE || message.len() == BLOCKS_AT_ONCE {
                self.call_for_status(names::PUBLISH, std::mem::take(&mut message))?;
                len = 0;
            }
        }
        Ok(())
    }

    /// Frees blocks and regions, once no call that was dropped or abandoned can be using them.
    pub fn free(&self, blocks: Vec<Addr>, regions: Vec<Arc<Region>>) {
        let remote = Remote::clone(self);
        self.session().orphans.after(move || {
            drop(regions);
            blocks
                .chunks(BLOCKS_AT_ONCE)
                .for_each(|blocks| remote.call_and_forget(names::FREE, blocks));
        });
    }

    /// Where the executor has the function or constant that this process has at `addr`.
    pub fn translate(&self, addr: Addr) -> Result<Addr, ControllerError> {
        let mut objects = loaded_objects().into_iter();
        let Some(object) = objects.find(|it| it.constant.iter().any(|span| span.contains(addr)))
        else {
            return Err(ControllerError::Failed(format!(
                "{addr} is not code or a constant of this program or its libraries"
            )));
        };
        let bias: Addr = self.call_for_expected(names::LOCATE, (&object.path, &object.identity))?;
        Ok(Addr::new(addr.get().wrapping_sub(object.bias.get()).wrapping_add(bias.get())))
    }

    /// The pages that have ever held blocks, buffers, or what was [noted](Self::note_slab).
    pub fn footprint(&self) -> Vec<Span> {
        lock(&self.session().footprint).spans().collect()
    }

    /// Counts a slab towards the [`footprint`](Self::footprint).
    pub fn note_slab(&self, slab: Span) {
        self.note_footprint([slab]);
    }
}

impl Remote {
    /// Calls a function that frees something, without waiting. That fails only if the executor has gone.
    pub(super) fn call_and_forget(&self, name: &'static str, args: impl Encode) {
        let _ = self.require_symbol(name).and_then(|function| self.start::<()>(function, args));
    }

    pub(super) fn note_footprint(&self, spans: impl IntoIterator<Item = Span>) {
        let page = usize::try_from(self.page_size()).ok().filter(|page| page.is_power_of_two());
        let mut footprint = lock(&self.session().footprint);
        spans.into_iter().filter_map(|it| it.round_out(page?)).for_each(|it| footprint.add(it));
    }
}

impl Deref for IsolatedExecutor {
    type Target = Remote;

    fn deref(&self) -> &Remote {
        &self.controller
    }
}

impl Drop for IsolatedExecutor {
    fn drop(&mut self) {
        if self.check_process().is_ok() {
            self.calls.stops.close();
        }
    }
}
