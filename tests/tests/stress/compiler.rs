//! What a language's threads do to its code.

use std::sync::LazyLock;

use fastrand::Rng;
use jitport::Addr;
use jitport::buffer::CodeBuffer;
use jitport::heap::CodeHeap;
use jitport::runtime::{Assumption, EntryCell, FrameState, Key, Runtime, RuntimeError};
use jitport::tools::Tools;

use crate::host::in_child;
use crate::machine_code::{LEAD_AND_NOP, call_through, jumping, new_cell, returning};

pub(crate) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    Runtime::observed(CodeHeap::new().unwrap(), (), Tools::new().gdb(true)).unwrap()
});

const CELLS: u32 = 16;
/// A patched function adds this to its number.
const PATCHED: u32 = 1 << 30;
const RETURN_LEN: usize = 12;

/// Each function returns a number that tells which cell it is for. So do its key and its location.
pub(crate) struct Compiler {
    cells: Vec<EntryCell>,
    lasting: Assumption,
}

impl Compiler {
    pub(crate) fn new() -> Self {
        let cells = (0..CELLS).map(|_| new_cell(&RUNTIME)).collect();
        Self { cells, lasting: RUNTIME.assumption().unwrap() }
    }

    pub(crate) fn compile(&self, random: &mut Rng) {
        let (number, (lead, nop)) = (random.u32(1..PATCHED), LEAD_AND_NOP);
        let len = if random.u8(..50) == 0 { 300_000 } else { random.usize(RETURN_LEN..600) };
        let code = [lead, nop, &returning(number, RETURN_LEN), &returning(number + PATCHED, len)];

        let (fleeting, mut builder) =
            (RUNTIME.assumption().unwrap(), RUNTIME.builder("f").unwrap());
        builder.key(Key::new(number as usize).unwrap());
        builder.location(0, FrameState::OUTERMOST, number).unwrap();
        builder.patch_site(lead.len() as u32, nop.len()).unwrap();
        builder.assume(&self.lasting).and_then(|()| builder.assume(&fleeting)).unwrap();
        builder.install_in(&self.cells[(number % CELLS) as usize]).unwrap();
        let is_too_late = random.u8(..10) == 0;
        if is_too_late {
            fleeting.invalidate();
        }
        match builder.publish(RUNTIME.heap().publish(&code.concat()).unwrap()) {
            Ok(_) if random.u8(..4) == 0 => fleeting.invalidate(),
            Ok(_) => assert!(!is_too_late),
            Err(error) => {
                assert!(is_too_late && error == RuntimeError::AssumptionBroken, "{error}")
            }
        }
    }

    pub(crate) fn run(&self, random: &mut Rng) {
        let cell = random.u32(..CELLS);
        let number = call_through(&RUNTIME, &self.cells[cell as usize], 0) as u32;
        assert!(number == 0 || number % CELLS == cell, "cell {cell} returned {number}");
    }

    pub(crate) fn patch(&self, random: &mut Rng) {
        let Some(function) = random.choice(&self.cells).unwrap().function() else { return };
        let (lead, nop) = LEAD_AND_NOP;
        let [site, second] = [lead.len(), lead.len() + nop.len() + RETURN_LEN];
        let jump = jumping(Addr::new(site as u64), Addr::new(second as u64));
        // SAFETY: both are whole instructions, and lead to a return.
        unsafe { function.patch(site as u32, if random.bool() { nop } else { &jump }) }.unwrap();
    }

    pub(crate) fn retire(&self, random: &mut Rng) {
        match random.u8(..10) {
            0 => RUNTIME.heap().trim().unwrap(),
            1 => RUNTIME.sync_cores().unwrap(),
            2..5 => _ = RUNTIME.reclaim(),
            _ => _ = random.choice(&self.cells).unwrap().function().inspect(|one| one.retire()),
        }
    }

    /// Has a child do all of the above, to the code that it shares with this process.
    pub(crate) fn fork(&self, random: &mut Rng) {
        let mut random = random.fork();
        let chores = [Self::compile, Self::run, Self::patch, Self::retire, Self::run];
        let work = || chores.iter().cycle().take(200).for_each(|chore| chore(self, &mut random));
        let child = in_child(work);
        assert!(child.success(), "{child}");
    }

    pub(crate) fn finish(self) {
        self.lasting.invalidate();
        assert!(self.cells.iter().all(|cell| call_through(&RUNTIME, cell, 0) == 0));
        drop(self);
        assert_eq!((RUNTIME.reclaim().functions, RUNTIME.heap().stats().blocks), (0, 0));
    }
}

pub(crate) fn fill_a_buffer(random: &mut Rng) {
    let (number, mut buffer) = (random.u32(..), CodeBuffer::new().unwrap());
    buffer.append(&returning(number, random.usize(RETURN_LEN..100_000))).unwrap();
    let sealed = buffer.seal().unwrap();
    // SAFETY: it holds such a function, and outlasts the call.
    assert_eq!((unsafe { sealed.entry::<extern "C" fn() -> u32>(0) })(), number);
}
