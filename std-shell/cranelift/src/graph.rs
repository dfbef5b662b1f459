//! What keeps functions and data alive: the user, and each other.
//!
//! A node is *held* from when it is added until it is released. It goes once no held node leads to
//! it, so code that is freed stays for its callers, and functions that call each other go together.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use cranelift_codegen::entity::{PrimaryMap, entity_impl};

/// One definition. Its number is used again once it has gone.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NodeId(u32);
entity_impl!(NodeId, "node");

struct Node<T> {
    value: T,
    referents: Box<[NodeId]>,
    /// The references to it.
    users: u32,
    /// The references to it from held nodes, and one if it is held itself. While there are any, it
    /// is plainly alive and no search need pass it.
    anchors: u32,
}

pub(crate) struct Graph<T> {
    nodes: PrimaryMap<NodeId, Option<Node<T>>>,
    vacant: Vec<NodeId>,
}

impl<T> Graph<T> {
    pub(crate) fn new() -> Self {
        Self { nodes: PrimaryMap::new(), vacant: Vec::new() }
    }

    pub(crate) fn add(&mut self, value: T) -> NodeId {
        let id = self.vacant.pop().unwrap_or_else(|| self.nodes.push(None));
        self.nodes[id] = Some(Node { value, referents: Box::default(), users: 0, anchors: 1 });
        id
    }

    /// Gives a held node its references. That happens once at most.
    pub(crate) fn refer(&mut self, from: NodeId, to: impl IntoIterator<Item = NodeId>) {
        let mut referents = Vec::from_iter(to);
        referents.sort_unstable();
        referents.dedup();
        for &referent in &referents {
            let referent = self.node_mut(referent);
            referent.users += 1;
            referent.anchors += 1;
        }
        debug_assert!(self.node(from).referents.is_empty());
        self.node_mut(from).referents = referents.into();
    }

    /// Stops holding `id`, and passes each node that is dead now to `bury`.
    pub(crate) fn release(&mut self, id: NodeId, mut bury: impl FnMut(NodeId, T)) {
        self.node_mut(id).anchors -= 1;
        for index in 0..self.node(id).referents.len() {
            self.node_mut(self.node(id).referents[index]).anchors -= 1;
        }
        for id in self.dead_behind(id).into_keys() {
            let node = self.nodes[id].take().expect("a node dies once");
            for &referent in &node.referents {
                self.nodes[referent].iter_mut().for_each(|referent| referent.users -= 1);
            }
            self.vacant.push(id);
            bury(id, node.value);
        }
    }

    /// Trial deletion: of the unanchored nodes that `start` leads to, those that only they refer to.
    fn dead_behind(&self, start: NodeId) -> BTreeMap<NodeId, u32> {
        let is_suspect = |id: &NodeId| self.node(*id).anchors == 0;
        let mut work = Vec::from_iter(Some(start).filter(is_suspect));
        let mut outside_users: BTreeMap<_, _> =
            work.iter().map(|&id| (id, self.node(id).users)).collect();
        while let Some(user) = work.pop() {
            for id in self.node(user).referents.iter().copied().filter(is_suspect) {
                *outside_users.entry(id).or_insert_with(|| {
                    work.push(id);
                    self.node(id).users
                }) -= 1;
            }
        }
        work.extend(outside_users.iter().filter(|(_, users)| **users > 0).map(|(id, _)| id));
        while let Some(alive) = work.pop() {
            if outside_users.remove(&alive).is_some() {
                work.extend(&self.node(alive).referents);
            }
        }
        outside_users
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (NodeId, &T)> {
        self.nodes.iter().filter_map(|(id, node)| Some((id, &node.as_ref()?.value)))
    }

    /// Takes every node out, held or not.
    pub(crate) fn drain(&mut self) -> impl Iterator<Item = T> + use<T> {
        std::mem::replace(self, Self::new()).nodes.into_iter().filter_map(|(_, it)| Some(it?.value))
    }

    fn node(&self, id: NodeId) -> &Node<T> {
        self.nodes[id].as_ref().expect("what is held or referred to is alive")
    }

    fn node_mut(&mut self, id: NodeId) -> &mut Node<T> {
        self.nodes[id].as_mut().expect("what is held or referred to is alive")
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

    fn reachable(held: &[NodeId], edges: &BTreeMap<NodeId, Vec<NodeId>>) -> BTreeSet<NodeId> {
        let (mut seen, mut work) = (BTreeSet::new(), held.to_vec());
        while let Some(id) = work.pop() {
            if seen.insert(id) {
                work.extend(&edges[&id]);
            }
        }
        seen
    }

    #[test]
    fn exactly_what_a_held_node_leads_to_stays() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut graph, mut held, mut edges) = (Graph::new(), Vec::new(), BTreeMap::new());
            for _ in 0..100 {
                if held.is_empty() || random.u8(..3) == 0 {
                    let batch: Vec<_> = (0..random.u8(1..4)).map(|_| graph.add(())).collect();
                    held.extend(&batch);
                    for id in batch {
                        let to: Vec<_> =
                            (0..random.u8(..3)).map(|_| held[random.usize(..held.len())]).collect();
                        graph.refer(id, to.clone());
                        assert!(edges.insert(id, to).is_none(), "seed {seed}");
                    }
                } else {
                    let id = held.swap_remove(random.usize(..held.len()));
                    graph.release(id, |dead, ()| drop(edges.remove(&dead).unwrap()));
                }
                let alive: BTreeSet<_> = graph.iter().map(|(id, ())| id).collect();
                assert_eq!(alive, reachable(&held, &edges), "seed {seed}");
            }
        }
    }

    /// A search that passed anchored nodes would take billions of steps here.
    #[test]
    fn a_long_chain_released_from_its_end_goes_with_its_head() {
        let mut graph = Graph::new();
        let chain: Vec<_> = (0..100_000).map(|_| graph.add(())).collect();
        chain.windows(2).for_each(|pair| graph.refer(pair[1], [pair[0]]));
        let mut deaths = chain.iter().map(|&id| {
            let mut count = 0;
            graph.release(id, |_, ()| count += 1);
            count
        });
        assert_eq!(deaths.position(|count| count == chain.len()), Some(chain.len() - 1));
    }
}
