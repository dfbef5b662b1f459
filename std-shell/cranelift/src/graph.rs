//! The lifetimes of functions and data: reference counting, with trial deletion for cycles.
//!
//! A node is a *root* from when it is added until the user releases it. It is freed once no root
//! leads to it. So freed code stays for its callers, and functions that call each other go together.
//!
//! Tracing from the roots would cost as much as the whole module at each release. Trial deletion
//! looks only at what the released node leads to. Unlike in Bacon and Rajan's collector it runs at
//! once, and stops at any node that a root refers to directly, which keeps most searches to one step.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::slice;

use cranelift_codegen::entity::{EntityList, EntityRef, ListPool, entity_impl};

use crate::prefault::prefault;

/// One definition. Its number is reused once it is freed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NodeId(u32);
entity_impl!(NodeId, "node");

struct Node<T> {
    value: T,
    referents: Referents,
    /// How many nodes refer to it.
    references: u32,
    /// How many roots refer to it, plus one if it is a root itself. While this is not zero, the node
    /// is alive and a search can stop at it.
    root_references: u32,
}

/// Distinct nodes. Many definitions refer to just one, which takes no room in the pool.
#[derive(Clone, Copy)]
enum Referents {
    One(NodeId),
    Others(EntityList<NodeId>),
}

impl Referents {
    fn none() -> Self {
        Self::Others(EntityList::new())
    }

    fn new(nodes: impl IntoIterator<Item = NodeId>, pool: &mut ListPool<NodeId>) -> Self {
        let mut nodes = nodes.into_iter();
        let Some(first) = nodes.next() else { return Self::none() };
        let Some(second) = nodes.find(|&node| node != first) else { return Self::One(first) };
        let mut all = Vec::from_iter([first, second].into_iter().chain(nodes));
        all.sort_unstable();
        all.dedup();
        Self::Others(EntityList::from_slice(&all, pool))
    }

    fn get<'a>(&'a self, pool: &'a ListPool<NodeId>) -> &'a [NodeId] {
        match self {
            Self::One(node) => slice::from_ref(node),
            Self::Others(nodes) => nodes.as_slice(pool),
        }
    }
}

pub(crate) struct Graph<T> {
    nodes: Vec<Option<Node<T>>>,
    vacant: Vec<NodeId>,
    pool: ListPool<NodeId>,
}

impl<T> Graph<T> {
    pub(crate) fn new() -> Self {
        Self { nodes: Vec::new(), vacant: Vec::new(), pool: ListPool::new() }
    }

    /// Makes room for `total` nodes at once, which saves the copies of growing to that.
    pub(crate) fn reserve_total(&mut self, total: usize) {
        self.nodes.reserve(total.saturating_sub(self.nodes.len()));
    }

    pub(crate) fn add(&mut self, value: T) -> NodeId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            prefault(&mut self.nodes, 1);
            self.nodes.push(None);
            NodeId::new(self.nodes.len() - 1)
        });
        self.nodes[id.index()] =
            Some(Node { value, referents: Referents::none(), references: 0, root_references: 1 });
        id
    }

    /// Gives a root its references. That happens once at most.
    pub(crate) fn refer(&mut self, from: NodeId, to: impl IntoIterator<Item = NodeId>) {
        debug_assert!(self.referents(from).is_empty());
        let referents = Referents::new(to, &mut self.pool);
        self.node_mut(from).referents = referents;
        self.update(referents, |referent| {
            referent.references += 1;
            referent.root_references += 1;
        });
    }

    /// Makes `id` no longer a root, and passes each node that is garbage now to `free`.
    pub(crate) fn release(&mut self, id: NodeId, mut free: impl FnMut(T)) {
        self.node_mut(id).root_references -= 1;
        self.update(self.node(id).referents, |referent| referent.root_references -= 1);
        for id in self.find_garbage(id).into_keys() {
            let node = self.nodes[id.index()].take().expect("a node dies once");
            self.update(node.referents, |referent| referent.references -= 1);
            if let Referents::Others(mut list) = node.referents {
                list.clear(&mut self.pool);
            }
            self.vacant.push(id);
            free(node.value);
        }
    }

    /// Changes those of `nodes` that have not been freed.
    fn update(&mut self, nodes: Referents, change: impl Fn(&mut Node<T>)) {
        nodes
            .get(&self.pool)
            .iter()
            .for_each(|&id| self.nodes[id.index()].iter_mut().for_each(&change));
    }

    /// Subtracts the references among the candidates that `start` leads to. A candidate with any
    /// left is alive, and so is all that it leads to. The rest are garbage.
    fn find_garbage(&self, start: NodeId) -> BTreeMap<NodeId, u32> {
        let is_candidate = |id: &NodeId| self.node(*id).root_references == 0;
        let mut work = Vec::from_iter(Some(start).filter(is_candidate));
        let mut external_references: BTreeMap<_, _> =
            work.iter().map(|&id| (id, self.node(id).references)).collect();
        while let Some(user) = work.pop() {
            for id in self.referents(user).iter().copied().filter(is_candidate) {
                *external_references.entry(id).or_insert_with(|| {
                    work.push(id);
                    self.node(id).references
                }) -= 1;
            }
        }
        work.extend(
            external_references.iter().filter(|(_, references)| **references > 0).map(|(id, _)| id),
        );
        while let Some(alive) = work.pop() {
            if external_references.remove(&alive).is_some() {
                work.extend(self.referents(alive));
            }
        }
        external_references
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.nodes.iter().flatten().map(|node| &node.value)
    }

    /// Takes every node out, roots or not.
    pub(crate) fn drain(&mut self) -> impl Iterator<Item = T> + use<T> {
        std::mem::replace(self, Self::new()).nodes.into_iter().flatten().map(|node| node.value)
    }

    fn referents(&self, id: NodeId) -> &[NodeId] {
        self.node(id).referents.get(&self.pool)
    }

    fn node(&self, id: NodeId) -> &Node<T> {
        self.nodes[id.index()].as_ref().expect("a root, or what is referred to, is alive")
    }

    fn node_mut(&mut self, id: NodeId) -> &mut Node<T> {
        self.nodes[id.index()].as_mut().expect("a root, or what is referred to, is alive")
    }
}

impl<T> Index<NodeId> for Graph<T> {
    type Output = T;

    fn index(&self, id: NodeId) -> &T {
        &self.node(id).value
    }
}

impl<T> IndexMut<NodeId> for Graph<T> {
    fn index_mut(&mut self, id: NodeId) -> &mut T {
        &mut self.node_mut(id).value
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn reachable(roots: &[NodeId], edges: &BTreeMap<NodeId, Vec<NodeId>>) -> BTreeSet<NodeId> {
        let (mut seen, mut work) = (BTreeSet::new(), roots.to_vec());
        while let Some(id) = work.pop() {
            if seen.insert(id) {
                work.extend(&edges[&id]);
            }
        }
        seen
    }

    #[test]
    fn exactly_what_a_root_leads_to_stays() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut graph = Graph::<Option<NodeId>>::new();
            let (mut roots, mut edges) = (Vec::new(), BTreeMap::new());
            for _ in 0..100 {
                if roots.is_empty() || random.u8(..3) == 0 {
                    let batch: Vec<_> = (0..random.u8(1..4)).map(|_| graph.add(None)).collect();
                    roots.extend(&batch);
                    for id in batch {
                        let to: Vec<_> = (0..random.u8(..3))
                            .map(|_| roots[random.usize(..roots.len())])
                            .collect();
                        graph[id] = Some(id);
                        graph.refer(id, to.clone());
                        assert!(edges.insert(id, to).is_none(), "seed {seed}");
                    }
                } else {
                    let id = roots.swap_remove(random.usize(..roots.len()));
                    graph.release(id, |dead| drop(edges.remove(&dead.unwrap()).unwrap()));
                }
                let alive: BTreeSet<_> = graph.iter().flatten().copied().collect();
                assert_eq!(alive, reachable(&roots, &edges), "seed {seed}");
            }
        }
    }

    /// A search that went on past nodes that a root refers to would take billions of steps here.
    #[test]
    fn a_long_chain_released_from_its_end_goes_with_its_head() {
        let mut graph = Graph::new();
        let chain: Vec<_> = (0..100_000).map(|_| graph.add(())).collect();
        chain.windows(2).for_each(|pair| graph.refer(pair[1], [pair[0]]));
        let mut deaths = chain.iter().map(|&id| {
            let mut count = 0;
            graph.release(id, |()| count += 1);
            count
        });
        assert_eq!(deaths.position(|count| count == chain.len()), Some(chain.len() - 1));
    }
}
