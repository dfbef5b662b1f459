//! What each user learns when the executor does end.

use std::os::unix::process::CommandExt;
use std::thread;
use std::time::Duration;

use cranelift_module::{DataDescription, Linkage, Module};
use jitport::Cause;
use jitport::controller::{ControllerError, InputBuffer};
use jitport_cranelift::{IsolatedModule, JitError};
use jitport_tests::emulator::{own_executor, rounds, rule_out};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::{sanitizer, tests};

use crate::common::{
    FAULTS, LOADS, call, crash, crashed, end_executor, finalized, gate, lost, mapped_ranges,
    module, process_id, try_call, value,
};
use crate::ir::{accumulates, adds, calls, declare, define, define_bytes, define_parity};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        only_a_fault_that_is_not_marked_ends_the_executor,
        the_guilty_call_and_a_bystander_get_different_errors,
        a_call_is_not_blamed_because_the_others_were_dropped,
        written_data_is_lost_until_its_own_user_renews_it,
        a_handle_says_that_its_executor_has_ended_until_it_is_renewed,
        an_address_from_an_earlier_executor_leads_nowhere,
        old_addresses_take_only_a_share_of_a_limited_address_space,
        a_long_chain_comes_back_and_goes_without_recursion,
    ]
}

fn only_a_fault_that_is_not_marked_ends_the_executor() -> Outcome {
    let mut module = module();
    let loads = finalized(&mut module, "loads", LOADS);
    finalized(&mut module, "faults", FAULTS);
    let outer = finalized(&mut module, "outer", &calls("faults"));
    let (before, marked) = (process_id(&module), crash(&module, loads, 64));
    assert_eq!(marked.to_string(), "trap heap_oob (SIGSEGV at address 0x40) in loads");
    assert_eq!((marked.is_fatal(), process_id(&module)), (false, before));

    let unmarked = crash(&module, outer, 64);
    assert_eq!(unmarked.to_string(), "SIGSEGV at address 0x40 in faults, called from outer");
    assert!(unmarked.is_fatal() && process_id(&module) != before);
    Ok(())
}

fn the_guilty_call_and_a_bystander_get_different_errors() -> Outcome {
    let mut module = module();
    let gate = gate(&mut module);
    declare(&mut module, "exit", Linkage::Import, "(i64) -> i64");
    let waits = finalized(&mut module, "waits", &calls("gate"));
    let faults = finalized(&mut module, "faults", FAULTS);
    let exits = finalized(&mut module, "exits", &calls("exit"));
    for guilty in [faults, exits] {
        let innocent = module.function(waits).unwrap().start(&[0i64.into()]).unwrap();
        gate.arrivals.recv().unwrap();
        let crash = crash(&module, guilty, 3);
        assert!(crash.is_fatal() && (guilty == faults || crash.cause() == Some(Cause::Exit(3))));
        gate.opener.send(()).unwrap();
        let error = innocent.wait().unwrap_err();
        assert!(matches!(error, JitError::Bystander(ControllerError::Died(_))), "{error}");
    }
    Ok(())
}

fn a_call_is_not_blamed_because_the_others_were_dropped() -> Outcome {
    let mut module = module();
    let gate = gate(&mut module);
    let waits = finalized(&mut module, "waits", &calls("gate"));
    let [dropped, kept] = [0i64, 1].map(|argument| {
        let call = module.function(waits).unwrap().start(&[argument.into()]).unwrap();
        gate.arrivals.recv().unwrap();
        call
    });
    module.executor().unwrap().interrupt();
    drop(dropped);
    // Time for the dropped call to be cleared away, which leaves the other alone.
    thread::sleep(Duration::from_millis(200));
    let error = kept.wait().unwrap_err();
    assert!(matches!(error, JitError::Bystander(ControllerError::Interrupted)), "{error}");
    Ok(())
}

fn written_data_is_lost_until_its_own_user_renews_it() -> Outcome {
    let mut module = module();
    let [(ours, add_ours), (theirs, add_theirs)] = ["ours", "theirs"].map(|name| {
        let data = define_bytes(&mut module, name, true, &5i64.to_ne_bytes());
        (data, finalized(&mut module, &format!("add_{name}"), &accumulates(name)))
    });
    let outer = finalized(&mut module, "outer", &calls("add_ours"));
    let (pure, faults) =
        (finalized(&mut module, "pure", &adds(1)), finalized(&mut module, "faults", FAULTS));
    for _ in 0..2 {
        module.data(ours).unwrap().write(0, &42i64.to_ne_bytes()).unwrap();
        // Renewing what is not lost changes nothing.
        module.renew_data(ours).unwrap();
        module.renew_all_data().unwrap();
        assert_eq!([call(&module, outer, 0), call(&module, add_theirs, 1)], [42, 6]);

        crash(&module, faults, 0);
        module.renew_data(theirs).unwrap();
        assert_eq!([call(&module, pure, 0), call(&module, add_theirs, 0)], [1, 5]);
        assert_eq!(lost(try_call(&module, add_ours, 0)), "ours");
        assert_eq!(lost(try_call(&module, outer, 0)), "ours");
        assert_eq!(lost(module.data_span(ours)), "ours");

        let late = define(&mut module, "late", &calls("outer"));
        let error = module.finalize_definitions().unwrap_err().to_string();
        assert!(error.ends_with("ours was lost with its executor, and must be renewed"), "{error}");
        module.renew_all_data().unwrap();
        module.finalize_definitions().unwrap();
        assert_eq!(call(&module, late, 0), 5);
        module.free_function(late).unwrap();
    }
    Ok(())
}

fn a_handle_says_that_its_executor_has_ended_until_it_is_renewed() -> Outcome {
    let mut module = module();
    let total = define_bytes(&mut module, "total", true, &[0; 8]);
    let add = finalized(&mut module, "add", &accumulates("total"));
    let [even, _] = define_parity(&mut module);
    module.finalize_definitions().unwrap();
    let ([add, even], total) =
        ([add, even].map(|it| module.function(it).unwrap()), module.data(total).unwrap());
    drop(module);
    total.write(0, &7i64.to_ne_bytes()).unwrap();
    assert_eq!(value(add.call(&[1i64.into()])).unwrap(), 8);
    assert!(matches!(total.write(1, &[0; 8]), Err(JitError::Invalid(_))));
    assert!(matches!(total.read(0..9), Err(JitError::Invalid(_))));

    add.executor().unwrap().interrupt();
    assert_eq!(lost(even.call(&[2i64.into()])), "even");
    assert_eq!(value(even.renew().unwrap().call(&[2i64.into()])).unwrap(), 1);
    assert_eq!(lost(even.call(&[2i64.into()])), "even");
    assert_eq!([lost(total.read(0..8)), lost(total.span()), lost(add.renew())], ["total"; 3]);

    let renewed = total.renew().unwrap();
    assert_eq!(value(add.renew().unwrap().call(&[1i64.into()])).unwrap(), 1);
    assert_eq!(lost(total.write(0, &[9])), "total");
    assert_eq!(renewed.read(0..8).unwrap(), 1i64.to_ne_bytes());
    Ok(())
}

fn an_address_from_an_earlier_executor_leads_nowhere() -> Outcome {
    // Without this the next executor would hardly ever pick the same addresses.
    // SAFETY: it affects only the programs that this thread starts.
    let usual = unsafe { libc::personality(libc::ADDR_NO_RANDOMIZE as _) };
    let (mut module, buffer) = (module(), InputBuffer::new(8).unwrap());
    let data = [("small", 8), ("large", 1 << 20)]
        .map(|(name, len)| define_bytes(&mut module, name, true, &vec![1; len]));
    let loads = finalized(&mut module, "loads", LOADS);
    let (mut stale, mut mappings) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        let executor = module.executor().unwrap();
        mappings.push(buffer.share(&executor).unwrap());
        let present = data.map(|it| module.data_span(it).unwrap().start());
        let present = [present[0], present[1], mappings.last().unwrap().addr().unwrap()];
        for &addr in &stale {
            assert!(matches!(executor.write(addr, &[2]), Err(ControllerError::Failed(_))));
            assert!(!crashed(try_call(&module, loads, addr.get() as i64)).is_fatal());
        }
        assert_eq!(present.map(|addr| call(&module, loads, addr.get() as i64) as u8), [1, 1, 0]);
        stale.extend(present);
        end_executor(&module);
        module.renew_all_data().unwrap();
    }
    assert!(mappings.iter().all(|mapping| mapping.addr().is_err()));
    // SAFETY: as above.
    unsafe { libc::personality(usual as _) };
    Ok(())
}

fn old_addresses_take_only_a_share_of_a_limited_address_space() -> Outcome {
    const LIMIT: u64 = 32 << 30;
    rule_out("a limit on its address space")?;
    sanitizer::rule_out("a limit on its address space")?;
    let limit = || {
        let limit = libc::rlimit { rlim_cur: LIMIT, rlim_max: LIMIT };
        // SAFETY: it only reads `limit`.
        let is_set = unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) } == 0;
        is_set.then_some(()).ok_or_else(std::io::Error::last_os_error)
    };
    for (len, is_kept) in [(LIMIT / 17, true), (LIMIT / 15, false)] {
        // SAFETY: `limit` makes one system call, and allocates nothing.
        let launcher = own_executor().configure(move |it| _ = unsafe { it.pre_exec(limit) });
        let mut module = IsolatedModule::new(launcher).unwrap();
        let increment = finalized(&mut module, "inc", &adds(1));
        let buffer = InputBuffer::new(len as usize).unwrap();
        let start = buffer.share(&module.executor().unwrap()).unwrap().addr().unwrap().get();
        end_executor(&module);
        assert_eq!(call(&module, increment, 1), 2);
        let covers =
            |range: &std::ops::Range<u64>| range.start <= start && start + len <= range.end;
        assert_eq!(mapped_ranges(&module).iter().any(covers), is_kept);
    }
    Ok(())
}

fn a_long_chain_comes_back_and_goes_without_recursion() -> Outcome {
    let mut module = module();
    let first = define_bytes(&mut module, "first", false, &[7; 8]);
    let last = (0..rounds(50_000)).fold(first, |previous, _| {
        let (id, mut data) =
            (module.declare_anonymous_data(false, false).unwrap(), DataDescription::new());
        data.define_zeroinit(8);
        let previous = module.declare_data_in_data(previous, &mut data);
        data.write_data_addr(0, previous, 0);
        module.define_data(id, &data).unwrap();
        id
    });
    module.finalize_definitions().unwrap();
    let [first, last] = [first, last].map(|it| module.data(it).unwrap());
    end_executor(&module);
    drop(module);
    assert_ne!(last.renew().unwrap().read(0..8).unwrap(), [0; 8]);
    assert_eq!(first.renew().unwrap().read(0..8).unwrap(), [7; 8]);
    Ok(())
}
