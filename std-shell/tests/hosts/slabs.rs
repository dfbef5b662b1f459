//! The slab map.

use std::sync::mpsc::{self, Sender};

use jitport::slab::{Action, ActionPair, ActionRunner, Segment, SlabMap};
use jitport::{Access, Os, Span};

use crate::code::{call, returning};
use crate::{MIB, page};

/// Calls an action's function, and reports what it returned.
pub(crate) struct Calling(Sender<u32>);

impl ActionRunner for Calling {
    type Error = mpsc::SendError<u32>;

    fn run(&self, action: Action<'_>) -> Result<(), Self::Error> {
        self.0.send(call(action.function))
    }
}

pub(crate) fn new_map() -> SlabMap<Os, Calling> {
    SlabMap::new(&Os, Calling(mpsc::channel().0))
}

pub(crate) fn page_of(slab: Span, index: usize) -> Span {
    slab.split_at(index * page()).1.split_at(page()).0
}

fn bytes_of(span: Span) -> Vec<u8> {
    // SAFETY: the tests pass only readable parts of live slabs.
    unsafe { std::slice::from_raw_parts(span.start().as_ptr(), span.len()) }.to_vec()
}

#[test]
fn actions_run_the_code_of_their_region() {
    let (sender, results) = mpsc::channel();
    let map = SlabMap::new(&Os, Calling(sender));
    let slab = map.reserve(2 * page()).unwrap();
    let (code, pages) = ([1, 2].map(returning), [0, 1].map(|index| page_of(slab, index)));
    let segments = [0, 1].map(|at| Segment::new(pages[at], Access::READ_EXECUTE, &code[at]));
    let [finalize, dealloc] = pages.map(|one| Some(Action { function: one.start(), args: &[] }));

    map.initialize(&segments, &[ActionPair { finalize, dealloc }]).unwrap();
    assert!(results.try_iter().eq([1]));
    map.release(&[slab.start()]).unwrap();
    assert!(results.try_iter().eq([2]));
}

#[test]
fn a_deinitialized_region_is_zero_and_takes_new_code() {
    let map = new_map();
    let slab = map.reserve(3 * page()).unwrap();
    let (code, constants) = (page_of(slab, 1), page_of(slab, 2));
    for value in 1..20 {
        let function = returning(value);
        let segments = [
            Segment::new(code, Access::READ_EXECUTE, &function),
            Segment::new(constants, Access::READ, b"constants"),
        ];
        let key = map.initialize(&segments, &[]).unwrap();
        assert!(call(key) == value && bytes_of(constants).starts_with(b"constants\0"));
        map.deinitialize(&[key]).unwrap();
        assert!(bytes_of(slab) == vec![0; slab.len()]);
    }
}

#[test]
fn small_slabs_share_a_range_and_large_ones_do_not_need_it() {
    let map = new_map();
    let slabs = [1, 200 * MIB, page() + 1].map(|len| map.reserve(len).unwrap());
    assert_eq!(slabs.map(Span::len), [page(), 200 * MIB, 2 * page()]);
    assert!(slabs[0].start().get().abs_diff(slabs[2].start().get()) < 1 << 31);
    for slab in slabs {
        let last = page_of(slab, slab.len() / page() - 1);
        let key = map.initialize(&[Segment::new(last, Access::READ_EXECUTE, &returning(4))], &[]);
        assert_eq!(call(key.unwrap()), 4);
    }
    map.release(&slabs.map(Span::start)).unwrap();
    map.release(&[slabs[1].start()]).unwrap_err();
}
