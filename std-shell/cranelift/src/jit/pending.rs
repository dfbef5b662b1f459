//! The definitions that wait to be finalized.
//!
//! The code of all functions shares one buffer, and their references another, so that defining a
//! function allocates nothing.

use std::cell::Cell;
use std::mem;
use std::ops::Range;

use cranelift_module::{DataId, FuncId};
use jitport::Addr;

use crate::JitError;
use crate::definitions::Binding;
use crate::graph::NodeId;
use crate::link::Fixup;
use crate::object::{Metadata, Object, Target};
use crate::prefault::prefault;

#[derive(Default)]
pub(super) struct Pending {
    pub(super) functions: Vec<Function>,
    pub(super) data: Vec<Data>,
    code: Vec<u8>,
    references: Vec<Reference>,
    /// How much of `code` belonged to functions that were removed.
    unused: usize,
}

pub(super) struct Function {
    pub(super) id: FuncId,
    pub(super) node: NodeId,
    pub(super) align: usize,
    pub(super) metadata: Option<Box<Metadata>>,
    code: Range<u32>,
    references: Range<u32>,
}

#[derive(Clone)]
pub(super) struct Reference {
    pub(super) fixup: Fixup,
    pub(super) target: Target,
    /// It is valid only during finalizing.
    pub(super) binding: Cell<Binding<Addr>>,
}

pub(super) struct Data {
    pub(super) id: DataId,
    pub(super) node: NodeId,
    pub(super) object: Object,
}

impl Pending {
    /// Makes room for a function, so that [`push`](Self::push) cannot fail.
    pub(super) fn reserve(&mut self, len: usize, references: usize) -> Result<(), JitError> {
        if u32::try_from((self.code.len() + len) | (self.references.len() + references)).is_err() {
            return Err(JitError::Invalid("over 4 GiB of code is waiting to be finalized".into()));
        }
        reserve(&mut self.functions, 1);
        reserve(&mut self.code, len);
        reserve(&mut self.references, references);
        Ok(())
    }

    pub(super) fn push(
        &mut self,
        (id, node): (FuncId, NodeId),
        align: usize,
        code: &[u8],
        references: impl Iterator<Item = (Fixup, Target)>,
        metadata: Option<Box<Metadata>>,
    ) {
        let code = append(&mut self.code, code);
        let unbound =
            |(fixup, target)| Reference { fixup, target, binding: Binding::Itself.into() };
        let references = append(&mut self.references, references.map(unbound));
        self.functions.push(Function { id, node, align, metadata, code, references });
    }

    /// Removes a function. The last one takes its index.
    pub(super) fn swap_remove(&mut self, index: usize) {
        self.unused += self.functions.swap_remove(index).code.len();
        if self.unused > self.code.len() / 2 {
            let (code, references) = (mem::take(&mut self.code), mem::take(&mut self.references));
            for function in &mut self.functions {
                function.code = append(&mut self.code, part(&code, &function.code));
                let references = part(&references, &function.references).iter().cloned();
                function.references = append(&mut self.references, references);
            }
            self.unused = 0;
        }
    }

    pub(super) fn code_of(&self, function: &Function) -> &[u8] {
        part(&self.code, &function.code)
    }

    pub(super) fn references_of(&self, function: &Function) -> &[Reference] {
        part(&self.references, &function.references)
    }

    pub(super) fn code_len(&self) -> usize {
        self.code.len() - self.unused
    }
}

/// Doubling would copy more, and leave the allocator with outgrown buffers that stay resident. The
/// room that is not used is never touched.
fn reserve<T>(buffer: &mut Vec<T>, more: usize) {
    let needed = buffer.len() + more;
    if needed > buffer.capacity() {
        let mut steps = [1 << 10, 16 << 10, 4 << 20].into_iter().map(|it| it / size_of::<T>());
        buffer.reserve(steps.find(|&step| step >= needed).unwrap_or(needed) - buffer.len());
    }
    prefault(buffer, more);
}

fn append<T, Item>(buffer: &mut Vec<T>, items: impl IntoIterator<Item = Item>) -> Range<u32>
where
    Vec<T>: Extend<Item>,
{
    let start = buffer.len() as u32;
    buffer.extend(items);
    start..buffer.len() as u32
}

fn part<'a, T>(buffer: &'a [T], range: &Range<u32>) -> &'a [T] {
    &buffer[range.start as usize..range.end as usize]
}
