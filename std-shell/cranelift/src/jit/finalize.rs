//! Finalizing, as a transaction. Binding, allocating and linking can fail, and happen while no thread
//! can reach the new code. The steps that make it reachable come last, and cannot fail.

use std::mem::{self, ManuallyDrop};

use cranelift_module::{FuncOrDataId, ModuleResult};
use jitport::Addr;
use jitport::heap::Block;

use super::batch::Batch;
use super::pending::{Data, Function};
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
        let bindings = self.bind()?;
        // So that what was freed makes room.
        self.lent_tables.get_mut().clear();
        self.runtime.collect();
        let mut published = Published::default();
        if let Err(error) = self.publish(&bindings, &mut published) {
            let functions = self.pending.functions[..published.functions].iter();
            let functions =
                functions.map(|it| Placed::Code(self.definitions.graph[it.node].addr()));
            functions.chain(published.data).for_each(|placed| placed.retire(&self.runtime));
            return Err(error.into());
        }

        let (pending, graph) = (mem::take(&mut self.pending), &mut self.definitions.graph);
        let mut nodes = bindings.iter().map(Binding::node);
        for function in &pending.functions {
            graph[function.node] = Placed::Code(graph[function.node].addr());
            let count = pending.references_of(function).len();
            graph.refer(function.node, nodes.by_ref().take(count).flatten());
        }
        for (Data { node, object, .. }, placed) in pending.data.iter().zip(published.data) {
            graph[*node] = placed;
            graph.refer(*node, nodes.by_ref().take(object.targets.len()).flatten());
        }
        if !self.replaceable.is_empty() {
            // Empty cells first: a new version may run at once, and call through one of them.
            self.switch_versions(&pending.functions, true);
            self.switch_versions(&pending.functions, false);
        }
        Ok(())
    }

    /// Where each reference of the pending functions leads, and then each of the data.
    fn bind(&self) -> Result<Vec<Binding<Addr>>, JitError> {
        let mut bindings = Vec::with_capacity(self.pending.reference_count());
        for function in &self.pending.functions {
            let user = || self.definitions.name(FuncOrDataId::Func(function.id));
            for &(_, target) in self.pending.references_of(function) {
                // Looking up the user's name would miss the cache, and the usual case needs none.
                let item = if let Target::Declared(item) = target { Some(item) } else { None };
                bindings.push(match item.and_then(|item| self.definitions.node(item)) {
                    Some(node) => Binding::Node(node),
                    None => self.bind_one(&user(), target)?,
                });
            }
        }
        for Data { id, object, .. } in &self.pending.data {
            let user = &self.definitions.name(FuncOrDataId::Data(*id));
            for &target in &object.targets {
                bindings.push(self.bind_one(user, target)?);
            }
        }
        Ok(bindings)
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
        bindings: &[Binding<Addr>],
        published: &mut Published,
    ) -> Result<(), JitError> {
        let Self { definitions, pending, replaceable, runtime, .. } = self;
        // A version is freed by itself, and tools must hear of each function that is freed.
        let is_alone = |it: &Function| runtime.is_observed() || replaceable.contains_key(&it.id);
        let (mut functions, mut bindings) = (&pending.functions[..], bindings);
        let mut batches = Vec::new();
        while !functions.is_empty() {
            let place = |it: &Function, addr| definitions.graph[it.node].place(addr);
            let rest = (&mut functions, &mut bindings);
            batches.push(Batch::take(runtime, pending, rest, is_alone, place)?);
        }
        let mut drafts = Vec::with_capacity(pending.data.len());
        for Data { node, object, .. } in &pending.data {
            let bindings = bindings.split_off(..object.targets.len()).expect("each is bound");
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
            let targets = bindings.iter().map(|binding| addr_of(binding, base, definitions));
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

/// Where a reference of the definition at `own` leads, once all that is pending has an address.
pub(super) fn addr_of(binding: &Binding<Addr>, own: Addr, all: &Definitions<Placed>) -> Addr {
    match *binding {
        Binding::Itself => own,
        Binding::Node(node) => all.graph[node].addr(),
        Binding::Symbol(addr) => addr,
    }
}
