//! Functions that share a block of the heap, and one table of the runtime.

use std::borrow::Cow;

use cranelift_codegen::ir::SourceLoc;
use cranelift_codegen::isa::TargetIsa;
use cranelift_module::FuncOrDataId;
use jitport::Addr;
use jitport::heap::Draft;
use jitport::runtime::{Member, Runtime};

use super::pending::{Function, Pending, Reference};
use super::{Placed, placing};
use crate::definitions::Definitions;
use crate::link::{self, Linker};
use crate::object::Metadata;
use crate::{JitError, unwind};

// A batch is freed as a whole, so these bound what one surviving function keeps. Longer ones would
// hardly be quicker or denser.
const MAX_LEN: usize = 4096;
const MAX_COUNT: usize = 32;

/// Every block has this alignment.
const BLOCK_ALIGN: usize = 64;

/// Pending functions that have their addresses.
pub(super) struct Batch<'a> {
    functions: &'a [Function],
    /// Without its veneers.
    len: usize,
    draft: Draft<'a>,
}

impl<'a> Batch<'a> {
    /// Takes from the start of `functions` as many as fit, and gives them addresses. There is at
    /// least one. A function that `is_alone` shares with none.
    pub(super) fn take(
        runtime: &'a Runtime,
        pending: &Pending,
        functions: &mut &'a [Function],
        is_alone: impl Fn(&Function) -> bool,
        mut place: impl FnMut(&Function, Addr),
    ) -> Result<Self, JitError> {
        let first = &functions[0];
        let (mut count, mut len) = (1, pending.code_of(first).len());
        let most = if is_alone(first) { 1 } else { MAX_COUNT };
        for function in &functions[1..functions.len().min(most)] {
            let end = start_after(len, function) + pending.code_of(function).len();
            if end > MAX_LEN || function.align > BLOCK_ALIGN || is_alone(function) {
                break;
            }
            (count, len) = (count + 1, end);
        }
        let functions = functions.split_off(..count).expect("they were counted");

        let references = functions.iter().flat_map(|function| pending.references_of(function));
        let fixups = references.map(|it| (&it.fixup, it.binding.get().symbol()));
        let draft = placing::draft(runtime.heap(), len, first.align, fixups)?;
        let (base, mut end) = (draft.addr().get(), 0);
        for function in functions {
            let start = start_after(end, function);
            place(function, Addr::new(base + start as u64));
            end = start + pending.code_of(function).len();
        }
        Ok(Self { functions, len, draft })
    }

    /// Links and publishes the functions, and says how many they are. `buffer` is for reuse.
    pub(super) fn publish(
        self,
        runtime: &Runtime,
        pending: &Pending,
        definitions: &Definitions<Placed>,
        buffer: &mut Vec<u8>,
    ) -> Result<usize, JitError> {
        let Self { functions, len, draft } = self;
        let name = |function: &Function| definitions.name(FuncOrDataId::Func(function.id));
        let names: Vec<Cow<'_, str>> = functions.iter().map(name).collect();
        let mut end = 0;
        buffer.clear();
        buffer.resize(len, link::PADDING);
        let mut members = Vec::from_iter(functions.iter().zip(&names).map(|(function, name)| {
            let (start, code) = (start_after(end, function), pending.code_of(function));
            end = start + code.len();
            buffer[start..end].copy_from_slice(code);
            Member::new(name, start as u32, code.len() as u32)
        }));

        let addr_of =
            |member: &Member<'_>| Addr::new(draft.addr().get() + u64::from(member.offset));
        let mut linker = Linker::new(buffer, draft.addr());
        for (function, member) in functions.iter().zip(&members) {
            for Reference { fixup, binding, .. } in pending.references_of(function) {
                let target = definitions.addr_of(binding.get(), addr_of(member));
                linker.link(member.name, member.offset, fixup, target)?;
            }
        }

        let mut tables = Vec::new();
        for (index, (function, member)) in functions.iter().zip(&members).enumerate() {
            if let Some(metadata) = &function.metadata {
                let isa = &*definitions.isa;
                tables.push((index, Tables::new(metadata, isa, addr_of(member), member.len)?));
            }
        }
        tables.iter().for_each(|(index, tables)| tables.describe(&mut members[*index]));
        runtime.publish_batch(placing::fill(draft, buffer)?, &members)?;
        Ok(functions.len())
    }
}

fn start_after(end: usize, function: &Function) -> usize {
    // The alignment is a power of two, so this needs no division.
    (end + (function.align - 1)) & !(function.align - 1)
}

/// A function's metadata, in the runtime's terms.
struct Tables<'a> {
    metadata: &'a Metadata,
    locations: Vec<(u32, Option<u32>)>,
    traps: Vec<(u32, u32)>,
    safepoints: Vec<(u32, &'a [u32])>,
    unwind_table: Vec<u8>,
}

impl<'a> Tables<'a> {
    fn new(
        metadata: &'a Metadata,
        isa: &dyn TargetIsa,
        addr: Addr,
        len: u32,
    ) -> Result<Self, JitError> {
        let locations = placing::locations(metadata, len as usize);
        Ok(Self {
            metadata,
            locations: locations.map(|(at, source)| (at, source.map(SourceLoc::bits))).collect(),
            traps: placing::traps(metadata).collect(),
            safepoints: metadata.stack_maps.iter().map(|(at, slots)| (*at, &**slots)).collect(),
            unwind_table: unwind::table(isa, addr, metadata.unwind.as_ref())?,
        })
    }

    fn describe(&'a self, member: &mut Member<'a>) {
        member.frame_size = self.metadata.frame_size;
        member.locations = &self.locations;
        member.source_file = self.metadata.source_file.as_deref().unwrap_or_default();
        member.traps = &self.traps;
        member.safepoints = &self.safepoints;
        member.exception_table = &self.metadata.exception_table;
        // SAFETY: Cranelift made it for this code, and it has this code's address.
        unsafe { member.unwind_table(&self.unwind_table) };
    }
}
