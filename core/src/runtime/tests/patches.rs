//! The sites here are of any length, which AArch64 does not allow.
#![cfg(target_arch = "x86_64")]

use std::string::ToString;

use super::*;
use crate::memory::heap::Strategy;
use crate::platform::fake::Event;

fn patch(function: &Function<Fake>, offset: u32, bytes: &[u8]) -> Result<(), RuntimeError> {
    // SAFETY: nothing runs the function.
    unsafe { function.patch(offset, bytes) }
}

fn with_sites(rig: &Rig, sites: &[(u32, usize)]) -> Result<Hold<Fake>, RuntimeError> {
    rig.try_publish("f", 20, |one| sites.iter().try_for_each(|&(at, len)| one.patch_site(at, len)))
}

#[test]
fn a_patch_is_one_store_that_spares_its_neighbour() {
    for strategy in [Strategy::GuardedViews, Strategy::TwoViews, Strategy::SwitchedPages] {
        let rig = Rig::with_options(HeapOptions::new().strategy(strategy));
        let function = with_sites(&rig, &[(11, 5), (8, 2)]).unwrap();
        patch(&function, 8, &[1, 2]).unwrap();
        rig.fake().take_events();
        patch(&function, 11, &[3; 5]).unwrap();

        let word = function.code().split_at(8).1.split_at(8).0;
        let events = [Event::Store(word), Event::SyncInstructionCache(word.split_at(3).1)];
        assert_eq!(rig.fake().take_events(), events);
        assert_eq!(rig.fake().read(word), [1, 2, 7, 3, 3, 3, 3, 3]);
    }
}

#[test]
fn bad_sites_and_bad_patches_are_refused() {
    let rig = Rig::new();
    let fault = |error: RuntimeError| error.to_string().replace("the patch site at offset ", "");
    let refusal = |sites| fault(with_sites(&rig, sites).unwrap_err());
    assert_eq!(refusal(&[(0, 0)]), "0 is empty");
    assert_eq!(refusal(&[(4, 5)]), "4 crosses an aligned word");
    assert_eq!(refusal(&[(0, usize::MAX)]), "0 crosses an aligned word");
    assert_eq!(refusal(&[(2, 3), (4, 1)]), "4 overlaps another");
    assert_eq!(refusal(&[(2, 3), (0, 3)]), "0 overlaps another");
    assert_eq!(refusal(&[(2, 3), (0, 8)]), "0 overlaps another");
    assert_eq!(refusal(&[(0, 1), (16, 5)]), "16 runs past the end of the code");
    assert_eq!(refusal(&[(u32::MAX, 1)]), "4294967295 runs past the end of the code");

    let function = with_sites(&rig, &[(0, 5)]).unwrap();
    assert_eq!(fault(patch(&function, 1, &[0; 4]).unwrap_err()), "1 was not registered");
    assert_eq!(fault(patch(&function, 0, &[0; 4]).unwrap_err()), "0 has another length");

    let flipping = Rig::with_options(HeapOptions::new().strategy(Strategy::FlippedPages));
    assert_eq!(with_sites(&flipping, &[(0, 5)]).unwrap_err(), RuntimeError::CannotPatch);
}

#[test]
fn after_a_fork_a_patch_copies_first_or_changes_nothing() {
    let rig = Rig::new();
    let function = with_sites(&rig, &[(0, 1)]).unwrap();
    rig.fake().fork();
    rig.fake().refuse_everything(PlatformError::OUT_OF_MEMORY);
    assert!(matches!(patch(&function, 0, &[1]), Err(RuntimeError::Memory(_))));
    assert_eq!(rig.fake().read(function.code()), [7; 20]);
    rig.fake().recover();
    patch(&function, 0, &[1]).unwrap();
    assert_eq!(rig.fake().read(function.code())[..2], [1, 7]);
}
