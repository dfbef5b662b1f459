//! Objects and generators, and their collector.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use jitport::runtime::{Generator, Key};

use crate::interpreter::Frame;
use crate::value::{Tag, Value};

pub(crate) const MAX_FIELDS: usize = 4;

#[repr(C)]
pub(crate) struct Object {
    pub(crate) shape: Key,
    pub(crate) fields: [Cell<Value>; MAX_FIELDS],
}

/// The frame of a generator that can be resumed. One that is running or has ended has none.
pub(crate) enum Suspended {
    Interpreted(Frame),
    Compiled(Generator),
}

/// All that has been made since the last collection, or survived it.
#[derive(Default)]
pub(crate) struct Objects {
    objects: Table<Object>,
    generators: Table<RefCell<Option<Suspended>>>,
}

type Table<T> = RefCell<HashMap<Value, Rc<T>>>;

fn add<T>(table: &Table<T>, tag: Tag, item: T) -> Value {
    let item = Rc::new(item);
    let value = Value(Rc::as_ptr(&item).expose_provenance() as u64 | tag as u64);
    table.borrow_mut().insert(value, item);
    value
}

impl Objects {
    pub(crate) fn new_object(&self, shape: Key, values: &[Value]) -> Value {
        let fields = std::array::from_fn(|at| values.get(at).copied().unwrap_or_default().into());
        add(&self.objects, Tag::Object, Object { shape, fields })
    }

    pub(crate) fn new_generator(&self, frame: Suspended) -> Value {
        add(&self.generators, Tag::Generator, Some(frame).into())
    }

    pub(crate) fn object(&self, value: Value) -> Option<Rc<Object>> {
        self.objects.borrow().get(&value).cloned()
    }

    pub(crate) fn generator(&self, value: Value) -> Option<Rc<RefCell<Option<Suspended>>>> {
        self.generators.borrow().get(&value).cloned()
    }

    /// Frees what `reached` does not lead to. A compiled frame's function can then go too.
    pub(crate) fn collect(&self, mut reached: Vec<Value>) {
        let (mut objects, mut generators) = (self.objects.take(), self.generators.take());
        while let Some(value) = reached.pop() {
            if let Some(object) = objects.remove(&value) {
                reached.extend(object.fields.iter().map(Cell::get));
                self.objects.borrow_mut().insert(value, object);
            } else if let Some(generator) = generators.remove(&value) {
                match &*generator.borrow() {
                    Some(Suspended::Interpreted(frame)) => reached.extend(&frame.registers),
                    Some(Suspended::Compiled(frame)) => {
                        frame.visit_references(|word| reached.push(Value(word.get() as u64)));
                    }
                    None => {}
                }
                self.generators.borrow_mut().insert(value, generator);
            }
        }
    }
}
