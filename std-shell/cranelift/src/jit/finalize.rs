//! Finalizing, as a transaction. Binding, allocating and linking can fail, and happen while no thread
//! can reach the new code. The steps that make it reachable come last, and cannot fail.

use std::mem::{self, ManuallyDrop};

use cranelift_module::{FuncOrDataId, ModuleResult};
use jitport::Addr;
use jitport::heap::Block;
use jitport::internal::will_draft_code;

use super::batch::Batch;
use super::pending::{Data, Function, Reference};
use super::placing::DataDraft;
use super::{JitModule, Placed};
use crate::definitions::{Binding, Definitions};
use crate::error::shown;
use crate::object::Target;
use crate::{JitError, link};

/// The pending definitions that have been published so far. They come first in their lists.
#[derive(Default)]
struct Published {
    functions: usize,
    data: Vec<Placed>,
}

impl JitModule {
    /// Links and publishes all that was defined since the last time, and puts new versions in the
    /// place of old ones.
    ///
    /// # Errors
    ///
    /// If a name is not defined, a relocation does not fit, or the heap is full. Nothing has then
    /// changed: all is still waiting, and can be completed or freed.
    pub fn finalize_definitions(&mut self) -> ModuleResult<()> {
        self.bind_functions()?;
        let data_bindings = self.bind_data()?;
        // So that what was freed makes room.
        self.lent_tables.get_mut().clear();
        self.runtime.collect();
        let mut published = Published::default();
        if let Err(error) = self.publish(&data_bindings, &mut published) {
            let functions = self.pending.functions[..published.functions].iter();
            let functions =
                functions.map(|it| Placed::Code(self.definitions.graph[it.node].addr()));
            functions.chain(published.data).for_each(|placed| placed.retire(&self.runtime));
            return Err(error.into());
        }

        let (pending, graph) = (mem::take(&mut self.pending), &mut self.definitions.graph);
        for function in &pending.functions {
            graph[function.node] = Placed::Code(graph[function.node].addr());
            let references = pending.references_of(function).iter();
            graph.refer(function.node, references.filter_map(|it| it.binding.get().node()));
        }
        for ((data, bindings), placed) in pending.data.iter().zip(data_bindings).zip(published.data)
        {
            graph[data.node] = placed;
            graph.refer(data.node, bindings.iter().filter_map(Binding::node));
        }
        if !self.replaceable.is_empty() {
            // Empty cells first: a new version may run at once, and call through one of them.
            self.switch_versions(&pending.functions, true);
            self.switch_versions(&pending.functions, false);
        }
        Ok(())
    }

    fn bind_functions(&self) -> Result<(), JitError> {
        for function in &self.pending.functions {
            let user = || self.definitions.name(FuncOrDataId::Func(function.id));
            for Reference { target, binding, .. } in self.pending.references_of(function) {
                // Looking up the user's name would miss the cache, and the usual case needs none.
                let item = if let Target::Declared(item) = *target { Some(item) } else { None };
                binding.set(match item.and_then(|item| self.definitions.node(item)) {
                    Some(node) => Binding::Node(node),
                    None => self.bind_one(&user(), *target)?,
                });
            }
        }
        Ok(())
    }

    /// For each pending data object, where its references lead.
    fn bind_data(&self) -> Result<Vec<Vec<Binding<Addr>>>, JitError> {
        let bind = |Data { id, object, .. }: &Data| {
            let user = &self.definitions.name(FuncOrDataId::Data(*id));
            object.targets.iter().map(|&target| self.bind_one(user, target)).collect()
        };
        self.pending.data.iter().map(bind).collect()
    }

    pub(super) fn bind_one(&self, user: &str, target: Target) -> Result<Binding<Addr>, JitError> {
        match target {
            Target::CodeOf(id) if self.is_replaceable(id) => {
                let (user, other) = (shown(user), self.definitions.name(FuncOrDataId::Func(id)));
                let other = shown(&other);
                Err(JitError::Invalid(format!("{user} points into {other}, which is replaceable")))
            }
            _ => self.definitions.bind(user, target, |import| Ok(self.symbols.resolve(import))),
        }
    }

    /// Gives every pending definition its address, and then links and publishes each.
    fn publish(
        &mut self,
        data_bindings: &[Vec<Binding<Addr>>],
        published: &mut Published,
    ) -> Result<(), JitError> {
        let Self { definitions, pending, replaceable, runtime, .. } = self;
        // A version is freed by itself, and tools must hear of each function that is freed.
        let is_alone = |it: &Function| runtime.is_observed() || replaceable.contains_key(&it.id);
        let (mut functions, mut batches) = (&pending.functions[..], Vec::new());
        will_draft_code(runtime.heap(), pending.code_len());
        while !functions.is_empty() {
            let place = |it: &Function, addr| definitions.graph[it.node].place(addr);
            batches.push(Batch::take(runtime, pending, &mut functions, is_alone, place)?);
        }
        let mut drafts = Vec::with_capacity(pending.data.len());
        for (Data { node, object, .. }, bindings) in pending.data.iter().zip(data_bindings) {
            let draft = DataDraft::new(runtime.heap(), object)?;
            definitions.graph[*node].place(draft.addr());
            drafts.push((draft, bindings));
        }

        let mut buffer = Vec::new();
        for batch in batches {
            published.functions += batch.publish(runtime, pending, definitions, &mut buffer)?;
        }
        for (Data { id, object, .. }, (draft, bindings)) in pending.data.iter().zip(drafts) {
            let (name, base) = (&definitions.name(FuncOrDataId::Data(*id)), draft.addr());
            let targets = bindings.iter().map(|&binding| definitions.addr_of(binding, base));
            let bytes = link::link(name, &object.bytes, base, &object.fixups, targets)?;
            let block = draft.fill(&bytes)?;
            // SAFETY: only the lifetime changes. The block is used only through this module, which
            // keeps the runtime and so the heap.
            let block = unsafe { mem::transmute::<Block<'_>, Block<'static>>(block) };
            published.data.push(Placed::Data(Box::new(ManuallyDrop::new(block))));
        }
        Ok(())
    }

    /// Points cells at their versions among `functions`: the empty cells, or the others.
    fn switch_versions(&mut self, functions: &[Function], empty_cells: bool) {
        for function in functions {
            if let Some(Some(entry)) = self.replaceable.get_mut(&function.id)
                && entry.current.is_none() == empty_cells
                && let Some(next) = entry.next.take()
            {
                let graph = &mut self.definitions.graph;
                entry.cell.set_fallback(graph[next].addr());
                if let Some(old) = entry.current.replace(next) {
                    graph.release(old, |dead| dead.retire(&self.runtime));
                }
            }
        }
    }
}

impl Definitions<Placed> {
    /// Where a reference of the definition at `own` leads, once all that is pending has an address.
    pub(super) fn addr_of(&self, binding: Binding<Addr>, own: Addr) -> Addr {
        match binding {
            Binding::Itself => own,
            Binding::Node(node) => self.graph[node].addr(),
            Binding::Symbol(addr) => addr,
        }
    }
}
