//! The runtime: entry cells, reclamation, look-ups and patches.

use std::sync::mpsc;
use std::thread;

use jitport::Addr;
use jitport::heap::{CodeHeap, HeapOptions, Strategy};
use jitport::runtime::{EntryCell, Hold, Runtime, RuntimeError};

use crate::code::{NOTHING, call, returning};

const INTERPRETED: u32 = 1000;

struct Rig {
    cell: EntryCell,
    runtime: Runtime,
}

impl Rig {
    fn new() -> Self {
        extern "C" fn interpret() -> u32 {
            INTERPRETED
        }
        let runtime = Runtime::new(()).unwrap();
        Self { cell: runtime.entry_cell(Addr::from_ptr(interpret as *const ())).unwrap(), runtime }
    }

    fn install(&self, name: &str, code: &[u8], patch_site: Option<usize>) -> Hold {
        let mut builder = self.runtime.builder(name).unwrap();
        builder.install_in(&self.cell).unwrap();
        patch_site.into_iter().for_each(|len| builder.patch_site(0, len).unwrap());
        builder.publish(self.runtime.heap().publish(code).unwrap()).unwrap()
    }

    fn call(&self) -> u32 {
        let guard = self.runtime.enter().unwrap();
        call(self.cell.load(&guard))
    }
}

#[test]
fn a_function_is_found_by_address_until_it_is_reclaimed() {
    let rig = Rig::new();
    let function = rig.install("seven", &returning(7), None);
    let inside = Addr::new(function.code().start().get() + 4);
    let name = || rig.runtime.lookup().at(inside).map(|at| at.function().name().to_owned());
    assert_eq!((rig.call(), name().as_deref()), (7, Some("seven")));

    function.retire();
    drop(function);
    assert_eq!((rig.call(), rig.runtime.reclaim().functions, name()), (INTERPRETED, 0, None));
}

#[test]
fn the_thread_that_holds_code_back_is_named() {
    let rig = &Rig::new();
    let holder = || rig.runtime.reclaim().held_up_by.unwrap().tid();
    let replace = || (0..2).for_each(|value| drop(rig.install("f", &returning(value), None)));
    let own = {
        let _inside = rig.runtime.enter().unwrap();
        replace();
        holder()
    };
    assert_eq!(rig.runtime.reclaim().functions, 0);

    thread::scope(|scope| {
        let (entered, has_entered) = mpsc::channel();
        let (_stay, until_dropped) = mpsc::channel::<()>();
        scope.spawn(move || {
            let _inside = rig.runtime.enter().unwrap();
            entered.send(()).unwrap();
            until_dropped.recv()
        });
        has_entered.recv().unwrap();
        replace();
        assert!(own != 0 && holder() != own);
    });
    assert_eq!(rig.runtime.reclaim().functions, 0);
}

#[test]
fn reused_code_is_never_run_by_threads_that_call_its_cell() {
    let rig = Rig::new();
    rig.install("f", &returning(0), None);
    thread::scope(|scope| {
        let caller = || {
            let mut latest = 0;
            while latest < 2000 {
                let value = rig.call();
                assert!(value >= latest, "{value} ran after {latest}");
                latest = value;
                thread::yield_now();
            }
        };
        scope.spawn(caller);
        scope.spawn(caller);
        (1..=2000).for_each(|value| drop(rig.install("f", &returning(value), None)));
    });
    assert_eq!((rig.runtime.reclaim().functions, rig.runtime.heap().stats().blocks), (0, 2));
}

#[test]
#[cfg(not(target_os = "macos"))]
fn a_reused_patch_site_runs_each_new_instruction() {
    let rig = Rig::new();
    let code = [NOTHING, &returning(1), &returning(2)].concat();
    let skip = crate::code::jump((NOTHING.len() + returning(1).len()) as i64);
    let function = rig.install("patched", &code, Some(NOTHING.len()));
    for (instruction, value) in [(&skip[..], 2), (NOTHING, 1)].repeat(100) {
        // SAFETY: both are whole instructions, and lead to a return.
        unsafe { function.patch(0, instruction) }.unwrap();
        rig.runtime.sync_cores().unwrap();
        let elsewhere = thread::scope(|scope| scope.spawn(|| rig.call()).join().unwrap());
        assert_eq!((rig.call(), elsewhere), (value, value));
    }
}

#[test]
fn flipped_pages_cannot_be_patched() {
    let heap = CodeHeap::with_options(HeapOptions::new().strategy(Strategy::FlippedPages));
    let runtime = Runtime::with_heap(heap.unwrap(), ()).unwrap();
    let refusal = runtime.builder("f").unwrap().patch_site(0, NOTHING.len());
    assert_eq!(refusal, Err(RuntimeError::CannotPatch));
}

#[test]
#[cfg(all(target_arch = "aarch64", not(target_os = "macos")))]
fn only_what_aarch64_can_swap_is_patched() {
    let (rig, code) = (Rig::new(), [NOTHING, &returning(1)].concat());
    let with_site = |offset, len| {
        let mut builder = rig.runtime.builder("f").unwrap();
        builder.patch_site(offset, len)?;
        builder.publish(rig.runtime.heap().publish(&code).unwrap())
    };
    let fault = |offset, len| with_site(offset, len).unwrap_err().to_string();
    assert!([fault(0, 8), fault(2, 4)].iter().all(|it| it.ends_with("is not one instruction")));
    assert!(fault(4, 4).ends_with("cannot swap while it runs"));

    let function = with_site(0, 4).unwrap();
    // SAFETY: it is a whole instruction.
    let refusal = unsafe { function.patch(0, &returning(2)[..4]) }.unwrap_err();
    assert!(refusal.to_string().ends_with("cannot swap while it runs"));
}
