//! Words that cache what global names are bound to.
//!
//! Code reads a global with one load and no check of a version, because the language reports each
//! assignment and the cells are updated at once. A cell has two layers, the namespace's own binding
//! and its fallback's, and watches the name in both. The watches are in one tree, sorted by
//! namespace and then name, so the cells that a change affects are a range of it.

use core::fmt;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::collections::{Node, Shared, Tree};
use crate::platform::{Addr, Lock, RuntimePlatform};
use crate::runtime::{Key, RuntimeError};
use crate::sync::{AtomicBool, AtomicUsize};

/// The cells that cache global names, one for each namespace, name and fallback.
///
/// The language reports each change of a namespace that has cells, in the order in which the
/// changes were made. Values are not retained: the namespace keeps them alive.
pub struct Globals<P: RuntimePlatform> {
    watches: P::Lock<Watches<P>>,
    platform: P,
}

type Watches<P> = Tree<Watch, GlobalCell<P>, P>;

/// One cell's interest in a name of one namespace.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Watch {
    namespace: Key,
    name: Option<Key>,
    /// `OWN` or `INHERITED`.
    layer: usize,
    /// The namespace of the cell's other layer.
    other: Option<Key>,
}

const OWN: usize = 0;
const INHERITED: usize = 1;

impl Watch {
    /// Sorts before every watch on `name`, or with `None` on any name, of `namespace`.
    fn first(namespace: Key, name: Option<Key>) -> Self {
        Self { namespace, name, layer: OWN, other: None }
    }

    /// The same cell's watch on its other layer.
    fn other_layer(self) -> Option<Self> {
        let other = Some(self.namespace);
        Some(Self { namespace: self.other?, name: self.name, layer: 1 - self.layer, other })
    }

    /// The lowest watch that sorts after this one.
    fn next(self) -> Self {
        match self.other.map_or(0, Key::get).checked_add(1) {
            Some(other) => Self { other: Key::new(other), ..self },
            None => Self { layer: self.layer + 1, other: None, ..self },
        }
    }
}

/// A word that holds a global's value, or zero when code must ask the language. It lives while it
/// is not forgotten, or any clone of this handle or any function that reads it lives.
pub struct GlobalCell<P: RuntimePlatform>(Shared<GlobalCellInner, P>);

/// All of it changes under the lock of [`Globals`].
struct GlobalCellInner {
    word: AtomicUsize,
    layers: [Layer; 2],
    is_forgotten: AtomicBool,
}

/// What one namespace binds the name to.
struct Layer {
    is_known: AtomicBool,
    value: AtomicUsize,
}

impl GlobalCellInner {
    fn new() -> Self {
        let layer = |_| Layer { is_known: AtomicBool::new(false), value: AtomicUsize::new(0) };
        let (word, is_forgotten) = (AtomicUsize::new(0), AtomicBool::new(false));
        Self { word, layers: core::array::from_fn(layer), is_forgotten }
    }

    fn is_known(&self, layer: usize) -> bool {
        self.layers[layer].is_known.load(Relaxed)
    }

    fn set(&self, layer: usize, value: Option<Key>) {
        self.layers[layer].value.store(value.map_or(0, Key::get), Relaxed);
        self.layers[layer].is_known.store(true, Relaxed);
        let [own, inherited] = [OWN, INHERITED].map(|layer| self.layers[layer].value.load(Relaxed));
        self.word.store(if own == 0 && self.is_known(OWN) { inherited } else { own }, Release);
    }

    fn forget(&self) {
        self.is_forgotten.store(true, Relaxed);
        self.word.store(0, Release);
    }
}

impl<P: RuntimePlatform> Globals<P> {
    pub(crate) fn new(platform: &P) -> Self {
        Self { watches: Lock::new(Tree::new()), platform: platform.clone() }
    }

    /// The cell for `name` in `namespace`, or in `fallback` while `namespace` lacks it.
    ///
    /// A new cell asks `look_up` what the name is bound to in each namespace. It is already
    /// watching by then, so start reporting the changes of both before this call.
    pub fn cell(
        &self,
        namespace: Key,
        name: Key,
        fallback: Option<Key>,
        mut look_up: impl FnMut(Key) -> Option<Key>,
    ) -> Result<GlobalCell<P>, RuntimeError> {
        let own = Watch { namespace, name: Some(name), layer: OWN, other: fallback };
        let watches = || [Some(own), own.other_layer()].into_iter().flatten();
        let cell = self.locked(|all| {
            if let Some(cell) = all.get(own) {
                return Ok(cell.clone());
            }
            let cell = GlobalCell(Shared::new(&self.platform, GlobalCellInner::new())?);
            let node = |watch| Node::new(&self.platform, watch, cell.clone());
            let nodes = [Some(node(own)?), own.other_layer().map(node).transpose()?];
            nodes.into_iter().flatten().for_each(|node| all.insert(node));
            Ok::<_, RuntimeError>(cell)
        })?;
        for watch in watches().filter(|watch| !cell.0.is_known(watch.layer)) {
            let value = look_up(watch.namespace);
            self.locked(|_| {
                // An assignment that was reported meanwhile is at least as new as `value`.
                if !cell.0.is_known(watch.layer) && !cell.is_forgotten() {
                    cell.0.set(watch.layer, value);
                }
            });
        }
        Ok(cell)
    }

    /// Reports that `namespace` now binds `name` to `value`, or with `None` that it was deleted. It
    /// allocates nothing and cannot fail.
    pub fn assign(&self, namespace: Key, name: Key, value: Option<Key>) {
        self.for_each_watch(namespace, Some(name), |all, watch| {
            all.get(watch).into_iter().for_each(|cell| cell.0.set(watch.layer, value));
        });
    }

    /// Forgets the cells that depend on `name` in `namespace`. They hold zero from now on.
    pub fn forget(&self, namespace: Key, name: Key) {
        self.for_each_watch(namespace, Some(name), forget);
    }

    /// Forgets every cell that depends on `namespace`, as when that dies or cannot be watched.
    pub fn forget_namespace(&self, namespace: Key) {
        self.for_each_watch(namespace, None, forget);
    }

    /// Forgets every cell, since no one can report a change any more.
    pub(crate) fn forget_all(&self) {
        self.locked(|all| {
            while let Some(node) = all.pop_last() {
                node.value().0.forget();
            }
        });
    }

    fn for_each_watch(
        &self,
        namespace: Key,
        name: Option<Key>,
        act: impl Fn(&mut Watches<P>, Watch),
    ) {
        self.locked(|all| {
            let mut from = Watch::first(namespace, name);
            while let Some((watch, _)) = all.at_or_above(from)
                && watch.namespace == namespace
                && (name.is_none() || watch.name == name)
            {
                act(all, watch);
                from = watch.next();
            }
        });
    }

    fn locked<R>(&self, operation: impl FnOnce(&mut Watches<P>) -> R) -> R {
        self.platform.enter(|_| self.watches.with(operation))
    }
}

fn forget<P: RuntimePlatform>(all: &mut Watches<P>, watch: Watch) {
    for node in [Some(watch), watch.other_layer()].into_iter().filter_map(|one| all.remove(one?)) {
        node.value().0.forget();
    }
}

impl<P: RuntimePlatform> GlobalCell<P> {
    /// Where the word is.
    pub fn addr(&self) -> Addr {
        Addr::from_ptr(&self.0.word)
    }

    /// What the word holds.
    #[inline]
    pub fn get(&self) -> Option<Key> {
        Key::new(self.0.word.load(Acquire))
    }

    /// Whether it no longer follows its name.
    pub fn is_forgotten(&self) -> bool {
        self.0.is_forgotten.load(Relaxed)
    }
}

impl<P: RuntimePlatform> Clone for GlobalCell<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: RuntimePlatform> fmt::Debug for GlobalCell<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GlobalCell({:?})", self.get())
    }
}

impl<P: RuntimePlatform> fmt::Debug for Globals<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Globals").finish_non_exhaustive()
    }
}
