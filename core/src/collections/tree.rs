//! An AVL tree whose nodes are allocated before they are inserted.
//!
//! Inserting a [`Node`] cannot fail and removing one frees nothing, so an operation can take all
//! the memory that it needs before it changes anything. A B-tree could not promise that, since
//! it allocates when a node splits. Balancing bounds the recursion here to about 30 levels for a
//! million entries.

use core::cmp::Ordering;
use core::mem;

use super::Boxed;
use crate::platform::{Platform, PlatformError};

type Subtree<K, V, P> = Option<Node<K, V, P>>;

const LOWER: usize = 0;
const HIGHER: usize = 1;

/// An entry that is in no tree.
pub struct Node<K, V, P: Platform>(Boxed<Entry<K, V, P>, P>);

/// The value comes last, and no function here drops one. So the compiler can merge the code for
/// trees that differ only in their values, which keeps a board's image small.
#[repr(C)]
struct Entry<K, V, P: Platform> {
    children: [Subtree<K, V, P>; 2],
    height: u8,
    key: K,
    value: V,
}

impl<K: Copy, V, P: Platform> Node<K, V, P> {
    /// An entry with memory from `platform`.
    pub fn new(platform: &P, key: K, value: V) -> Result<Self, PlatformError> {
        Boxed::new(platform, Entry { key, value, height: 1, children: [None, None] }).map(Self)
    }

    pub(crate) fn key(&self) -> K {
        self.0.key
    }

    pub(crate) fn with_key(mut self, key: K) -> Self {
        self.0.key = key;
        self
    }

    /// Its value.
    pub fn value(&self) -> &V {
        &self.0.value
    }

    pub(crate) fn value_mut(&mut self) -> &mut V {
        &mut self.0.value
    }

    fn height_of(&self, side: usize) -> u8 {
        self.0.children[side].as_ref().map_or(0, |child| child.0.height)
    }

    fn update_height(&mut self) {
        self.0.height = 1 + self.height_of(LOWER).max(self.height_of(HIGHER));
    }

    /// Lifts the child on `side` into this node's place.
    fn rotate(&mut self, side: usize) {
        let Some(mut other) = self.0.children[side].take() else { return };
        mem::swap(&mut self.0.children[side], &mut other.0.children[1 - side]);
        self.update_height();
        mem::swap(self, &mut other);
        attach(&mut self.0.children[1 - side], Some(other));
        self.update_height();
    }

    fn balance(&mut self) {
        let tall = usize::from(self.height_of(HIGHER) > self.height_of(LOWER));
        if self.height_of(tall) - self.height_of(1 - tall) < 2 {
            return self.update_height();
        }
        if let Some(child) = &mut self.0.children[tall]
            && child.height_of(1 - tall) > child.height_of(tall)
        {
            child.rotate(1 - tall);
        }
        self.rotate(tall);
    }
}

/// Fills an empty subtree. A plain assignment would bring in the code to drop what was there.
fn attach<K, V, P: Platform>(subtree: &mut Subtree<K, V, P>, with: Subtree<K, V, P>) {
    debug_assert!(subtree.is_none());
    mem::forget(mem::replace(subtree, with));
}

/// An ordered map.
pub struct Tree<K, V, P: Platform>(Subtree<K, V, P>);

impl<K: Copy + Ord, V, P: Platform> Tree<K, V, P> {
    /// An empty tree.
    #[allow(clippy::new_without_default, reason = "it is for our own crates")]
    pub const fn new() -> Self {
        Self(None)
    }

    /// Adds `node`, whose key must not be in the tree.
    pub fn insert(&mut self, node: Node<K, V, P>) {
        debug_assert!(self.get(node.key()).is_none());
        Self::insert_below(&mut self.0, node);
    }

    /// Takes the entry with `key` out.
    pub fn remove(&mut self, key: K) -> Option<Node<K, V, P>> {
        Self::remove_below(&mut self.0, key)
    }

    /// Removes the entry with the highest key.
    pub(crate) fn pop_last(&mut self) -> Option<Node<K, V, P>> {
        Self::remove_highest(&mut self.0)
    }

    pub(crate) fn get(&self, key: K) -> Option<&V> {
        self.at_or_below(key).filter(|(found, _)| *found == key).map(|(_, value)| value)
    }

    /// The value for `key`.
    pub fn get_mut(&mut self, key: K) -> Option<&mut V> {
        let mut entry = &mut *self.0.as_mut()?.0;
        while entry.key != key {
            entry = &mut entry.children[usize::from(key > entry.key)].as_mut()?.0;
        }
        Some(&mut entry.value)
    }

    /// The entry with the highest key that is not above `key`.
    pub fn at_or_below(&self, key: K) -> Option<(K, &V)> {
        self.nearest(key, LOWER)
    }

    /// The entry with the lowest key that is not below `key`.
    pub(crate) fn at_or_above(&self, key: K) -> Option<(K, &V)> {
        self.nearest(key, HIGHER)
    }

    fn nearest(&self, key: K, side: usize) -> Option<(K, &V)> {
        let (mut subtree, mut best) = (&self.0, None);
        while let Some(node) = subtree {
            let toward_key = match key.cmp(&node.key()) {
                Ordering::Equal => return Some((key, node.value())),
                Ordering::Less => LOWER,
                Ordering::Greater => HIGHER,
            };
            if toward_key != side {
                best = Some((node.key(), node.value()));
            }
            subtree = &node.0.children[toward_key];
        }
        best
    }

    fn insert_below(subtree: &mut Subtree<K, V, P>, node: Node<K, V, P>) {
        let Some(top) = subtree else { return attach(subtree, Some(node)) };
        let side = usize::from(node.key() > top.key());
        Self::insert_below(&mut top.0.children[side], node);
        top.balance();
    }

    fn remove_below(subtree: &mut Subtree<K, V, P>, key: K) -> Option<Node<K, V, P>> {
        let top = subtree.as_mut()?;
        if key != top.key() {
            let side = usize::from(key > top.key());
            let removed = Self::remove_below(&mut top.0.children[side], key);
            top.balance();
            return removed;
        }
        let Some(mut other) = Self::remove_highest(&mut top.0.children[LOWER]) else {
            return Self::replace_with_child(subtree, HIGHER);
        };
        mem::swap(&mut top.0.children, &mut other.0.children);
        mem::swap(top, &mut other);
        top.balance();
        other.update_height();
        Some(other)
    }

    fn remove_highest(subtree: &mut Subtree<K, V, P>) -> Option<Node<K, V, P>> {
        let top = subtree.as_mut()?;
        let Some(highest) = Self::remove_highest(&mut top.0.children[HIGHER]) else {
            return Self::replace_with_child(subtree, LOWER);
        };
        top.balance();
        Some(highest)
    }

    /// Removes a node whose only child, if it has one, is on `side`.
    fn replace_with_child(subtree: &mut Subtree<K, V, P>, side: usize) -> Option<Node<K, V, P>> {
        let mut top = subtree.take()?;
        attach(subtree, top.0.children[side].take());
        top.update_height();
        Some(top)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;
    use crate::platform::fake::Fake;
    use crate::testing::seeded;

    /// The height below `subtree`, after checking that every node there is balanced and measured.
    fn checked_height(subtree: &Subtree<u8, usize, Fake>) -> u8 {
        let Some(node) = subtree else { return 0 };
        let [lower, higher] = node.0.children.each_ref().map(checked_height);
        assert!(lower.abs_diff(higher) < 2);
        assert_eq!(node.0.height, 1 + lower.max(higher));
        node.0.height
    }

    proptest! {
        #![proptest_config(seeded(128))]

        #[test]
        fn the_tree_agrees_with_a_btree_map_and_stays_balanced(
            steps in prop::collection::vec((0..8u8, any::<u8>()), 1..400),
        ) {
            let platform = Fake::with_page_size(4096);
            let (mut tree, mut model) = (Tree::new(), BTreeMap::new());
            let pair = |node: Node<u8, usize, Fake>| (node.key(), *node.value());
            for (value, (operation, key)) in steps.into_iter().enumerate() {
                if operation == 0 {
                    prop_assert_eq!(tree.pop_last().map(pair), model.pop_last());
                } else if let Some(removed) = model.remove_entry(&key) {
                    prop_assert_eq!(tree.remove(key).map(pair), Some(removed));
                } else {
                    prop_assert!(tree.remove(key).is_none());
                    tree.insert(Node::new(&platform, key, value).unwrap());
                    model.insert(key, value);
                }
                checked_height(&tree.0);
                let probe = key.wrapping_mul(31);
                let below = model.range(..=probe).next_back().map(|(key, value)| (*key, value));
                let above = model.range(probe..).next().map(|(key, value)| (*key, value));
                prop_assert_eq!(tree.at_or_below(probe), below);
                prop_assert_eq!(tree.at_or_above(probe), above);
                prop_assert_eq!(tree.get_mut(probe), model.get_mut(&probe));
            }
            drop(tree);
            platform.assert_nothing_held();
        }
    }
}
