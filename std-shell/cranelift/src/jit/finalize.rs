//! Finalizing, as a transaction. Binding, allocating and linking can fail, and happen while no thread
//! can reach the new code. The steps that make it reachable come last, and cannot fail.

use std::mem::{self, ManuallyDrop};

use cranelift_module::{FuncOrDataId, ModuleResult};
use jitport::Addr;
use jitport::heap::{Block, Section};

use super::{JitModule, Pending, Placed, placing};
use crate::JitError;
use crate::definitions::Binding;
use crate::error::shown;
use crate::object::Target;

impl JitModule {
    /// Links and publishes all that was defined since the last time, and puts new versions in the
    /// place of old ones.
    ///
    /// # Errors
    ///
    /// If a name is not defined, a relocation does not fit, or the heap is full. Nothing has then
    /// changed: all is still waiting, and can be completed or freed.
    pub fn finalize_definitions(&mut self) -> ModuleResult<()> {
        let bindings = self.pending.iter().map(|pending| self.bind(pending));
        let bindings: Vec<_> = bindings.collect::<Result<_, _>>()?;
        let mut placed = Vec::with_capacity(self.pending.len());
        if let Err(error) = self.place(&bindings, &mut placed) {
            placed.into_iter().for_each(|placed| placed.retire(&self.runtime));
            return Err(error.into());
        }

        let graph = &mut self.definitions.graph;
        for ((pending, placed), bindings) in self.pending.iter().zip(placed).zip(&bindings) {
            graph[pending.node] = placed;
            graph.refer(pending.node, bindings.iter().filter_map(Binding::node));
        }
        // Empty cells first: a new version may run at once, and call through one of them.
        self.switch_versions(true);
        self.switch_versions(false);
        self.pending.clear();
        Ok(())
    }

    fn bind(&self, Pending { item, object, .. }: &Pending) -> Result<Vec<Binding<Addr>>, JitError> {
        let user = &self.definitions.name(*item);
        object.targets.iter().map(|&target| self.bind_one(user, target)).collect()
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

    /// Adds each pending definition to `placed`, in order.
    fn place(
        &mut self,
        bindings: &[Vec<Binding<Addr>>],
        placed: &mut Vec<Placed>,
    ) -> Result<(), JitError> {
        let Self { definitions, pending, runtime, .. } = self;
        let mut drafts = Vec::with_capacity(pending.len());
        for (Pending { item, node, object }, bindings) in pending.iter().zip(bindings) {
            // Starting a builder reclaims too. So what was freed always makes room for the draft.
            let builder = if object.section == Section::Code {
                Some(runtime.builder(&definitions.name(*item))?)
            } else {
                runtime.reclaim();
                None
            };
            let outside = bindings
                .iter()
                .map(|it| if let Binding::Symbol(addr) = it { Some(*addr) } else { None });
            let draft = placing::draft(runtime.heap(), object, outside)?;
            definitions.graph[*node] = Placed::Pending(drafts.len(), draft.addr());
            drafts.push((draft, builder));
        }
        for ((Pending { item, object, .. }, bindings), (draft, builder)) in
            pending.iter().zip(bindings).zip(drafts)
        {
            let (name, base) = (&definitions.name(*item), draft.addr());
            let targets = bindings.iter().map(|binding| match *binding {
                Binding::Itself => base,
                Binding::Node(node) => definitions.graph[node].addr(),
                Binding::Symbol(addr) => addr,
            });
            let block = placing::fill(draft, name, object, targets)?;
            placed.push(if let Some(mut builder) = builder {
                let (metadata, isa) = (&object.metadata, &*definitions.isa);
                builder.frame(metadata.frame_size, 0);
                Placed::Code(placing::publish(builder, block, metadata, isa, placing::outermost)?)
            } else {
                // SAFETY: only the lifetime changes. The block is used only through this module,
                // which keeps the runtime and so the heap.
                let block = unsafe { mem::transmute::<Block<'_>, Block<'static>>(block) };
                Placed::Data(ManuallyDrop::new(block))
            });
        }
        Ok(())
    }

    /// Points cells at their pending versions: the empty cells, or the others.
    fn switch_versions(&mut self, empty_cells: bool) {
        for pending in &self.pending {
            if let FuncOrDataId::Func(id) = pending.item
                && let Some(Some(entry)) = self.replaceable.get_mut(&id)
                && entry.current.is_none() == empty_cells
                && let Some(next) = entry.next.take()
            {
                let graph = &mut self.definitions.graph;
                entry.cell.set_fallback(graph[next].addr());
                if let Some(old) = entry.current.replace(next) {
                    graph.release(old, |_, dead| dead.retire(&self.runtime));
                }
            }
        }
    }
}
