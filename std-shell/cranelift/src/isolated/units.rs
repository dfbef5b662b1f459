//! Finalized definitions, in the form that handles own without the module.
//!
//! A definition refers only to what was finalized before it or with it. So every cycle lies within one
//! batch. Each strongly connected component becomes one [`Unit`], so units form no cycle, and
//! reference counts free them all.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::{mem, ptr};

use cranelift_codegen::ir::Signature;
use jitport::Addr;
use jitport::heap::Section;

use super::components::components;
use super::executor::Executor;
use super::imports::Symbol;
use super::lock;
use crate::object::Object;

/// All that it takes to load a function or data into any executor.
pub(super) struct Definition {
    pub(super) name: Box<str>,
    pub(super) object: Object,
    /// Absent for data.
    pub(super) signature: Option<Arc<Signature>>,
}

/// Definitions that refer to each other, and so are loaded and freed together. Most have one member.
pub(super) struct Unit {
    pub(super) members: Box<[Member]>,
    /// The last executor that it was loaded into, and its members' addresses there.
    placement: Mutex<(Weak<Executor>, Box<[Addr]>)>,
}

pub(super) struct Member {
    pub(super) definition: Arc<Definition>,
    /// Where each fixup leads.
    pub(super) links: Box<[Link]>,
    /// The serial number of the last executor that had it. [`NO_EXECUTOR`] once its loss is accepted.
    loaded_into: AtomicU64,
}

const NO_EXECUTOR: u64 = u64::MAX;

pub(super) enum Link {
    /// An index into the same unit, or before there is one, into the batch.
    Sibling(usize),
    Item(Item),
    Symbol(Symbol),
}

impl Link {
    pub(super) fn item(&self) -> Option<&Item> {
        if let Self::Item(item) = self { Some(item) } else { None }
    }
}

/// One finalized definition. It keeps alive all that it leads to.
#[derive(Clone)]
pub(super) struct Item {
    pub(super) unit: Arc<Unit>,
    pub(super) index: usize,
}

/// Returns the items in the order of `batch`, and their units.
pub(super) fn group(mut batch: Vec<(Arc<Definition>, Box<[Link]>)>) -> (Vec<Item>, Vec<Arc<Unit>>) {
    let sibling = |link: &Link| if let Link::Sibling(index) = link { Some(*index) } else { None };
    let edges = Vec::from_iter(batch.iter().map(|it| it.1.iter().filter_map(sibling).collect()));
    let (mut items, mut units) = (vec![None; batch.len()], Vec::new());
    for mut component in components(&edges) {
        component.sort_unstable();
        let member = |&at: &usize| {
            let mut links = mem::take(&mut batch[at].1);
            for link in &mut links {
                let Some(to) = sibling(link) else { continue };
                let earlier = || Link::Item(items[to].clone().expect("its component came first"));
                *link = component.binary_search(&to).map_or_else(|_| earlier(), Link::Sibling);
            }
            Member { definition: Arc::clone(&batch[at].0), links, loaded_into: NO_EXECUTOR.into() }
        };
        let members = component.iter().map(member).collect();
        let unit = Arc::new(Unit { members, placement: Mutex::default() });
        for (index, &at) in component.iter().enumerate() {
            items[at] = Some(Item { unit: Arc::clone(&unit), index });
        }
        units.push(unit);
    }
    (items.into_iter().flatten().collect(), units)
}

impl Item {
    pub(super) fn definition(&self) -> &Definition {
        &self.unit.members[self.index].definition
    }

    pub(super) fn addr_in(&self, executor: &Executor) -> Option<Addr> {
        let (holder, addrs) = &*lock(&self.unit.placement);
        ptr::eq(holder.as_ptr(), executor).then(|| addrs[self.index])
    }

    /// If it was lost with an executor before this one, lets it be loaded again as first defined.
    pub(super) fn accept_loss(&self, executor: &Executor) {
        let is_lost = |holder| (holder < executor.serial).then_some(NO_EXECUTOR);
        let _ = self.unit.members[self.index].loaded_into.fetch_update(Relaxed, Relaxed, is_lost);
    }
}

impl Member {
    /// Whether one of the executors with these serial numbers may have changed its contents.
    pub(super) fn was_changed_in(&self, executors: &Range<u64>) -> bool {
        self.definition.object.section == Section::Writable
            && executors.contains(&self.loaded_into.load(Relaxed))
    }
}

impl Unit {
    /// What it refers to in other units.
    pub(super) fn referents(&self) -> impl Iterator<Item = &Item> {
        self.members.iter().flat_map(|member| &member.links).filter_map(Link::item)
    }

    pub(super) fn place(&self, executor: &Arc<Executor>, addrs: &[Addr]) {
        self.members.iter().for_each(|member| member.loaded_into.store(executor.serial, Relaxed));
        *lock(&self.placement) = (Arc::downgrade(executor), addrs.into());
    }

    /// Unloads it, and moves its references to `referents`.
    fn release(&mut self, referents: &mut Vec<Arc<Self>>) {
        if let Ok((holder, addrs)) = self.placement.get_mut()
            && let Some(executor) = mem::take(holder).upgrade()
        {
            executor.unload(addrs);
        }
        referents.extend(self.referents().map(|item| Arc::clone(&item.unit)));
        self.members = Box::default();
    }
}

/// This loops, since a long chain of callees would overflow the stack if each dropped the next.
impl Drop for Unit {
    fn drop(&mut self) {
        let mut referents = Vec::new();
        self.release(&mut referents);
        while let Some(referent) = referents.pop() {
            if let Some(mut last) = Arc::into_inner(referent) {
                last.release(&mut referents);
            }
        }
    }
}
