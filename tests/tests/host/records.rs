//! The memory of the core's own records.

use jitport::runtime::Runtime;
use jitport::{Bytes, Os};
use jitport_tests::harness::Outcome;
use jitport_tests::{cases, emulator, sanitizer};

use crate::host::{MIB, mappings, resident_bytes};

cases![a_dropped_runtime_leaves_little_behind, records_share_mappings_and_go_back_in_any_order];

fn rule_out_other_users_of_memory() -> Outcome {
    emulator::rule_out("a true count of its memory")?;
    sanitizer::rule_out("a true count of its memory")
}

fn a_dropped_runtime_leaves_little_behind() -> Outcome {
    rule_out_other_users_of_memory()?;
    let (before, name) = (resident_bytes(), "n".repeat(1000));
    let runtime: Runtime = Runtime::new(()).unwrap();
    let publish = |_| {
        let code = runtime.heap().publish(&[0; 16]).unwrap();
        runtime.builder(&name).unwrap().publish(code).unwrap()
    };
    let functions = Vec::from_iter((0..30_000).map(publish));
    assert!(resident_bytes() > before + 30 * MIB);
    drop(functions);
    drop(runtime);
    let left = resident_bytes().saturating_sub(before);
    assert!(left < 4 * MIB, "{left} bytes are left");
    Ok(())
}

fn records_share_mappings_and_go_back_in_any_order() -> Outcome {
    const COUNT: usize = 64 << 10;
    rule_out_other_users_of_memory()?;
    let mut records = Vec::from_iter((0..COUNT).map(|_| None));
    let (before, mappings_before) = (resident_bytes(), mappings().len());
    records.fill_with(|| Some(Bytes::copy_of(&Os, &[1; 512]).unwrap()));
    let peak = resident_bytes() - before;
    assert!((31 * MIB..33 * MIB).contains(&peak), "{peak} bytes at the peak");
    assert!(mappings().len() < mappings_before + 20);
    // An odd stride visits each record once.
    (0..COUNT).for_each(|step| records[step * 40_507 % COUNT] = None);
    let left = resident_bytes().saturating_sub(before);
    assert!(left < 3 * MIB, "{left} bytes are left");
    Ok(())
}
