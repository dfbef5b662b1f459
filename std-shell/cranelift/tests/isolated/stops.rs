//! Deadlines, cancellation, and calls beside the compiler.

use std::thread;
use std::time::{Duration, Instant};

use cranelift_module::Linkage;
use jitport::Cause;
use jitport::controller::{Launcher, Options};
use jitport_cranelift::{IsolatedModule, JitError};
use jitport_tests::emulator::{own_executor, rounds, rule_out};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::{sanitizer, tests};

use crate::common::{SPINS, call, crashed, finalized, gate, module, process_id, value};
use crate::ir::{accumulates, adds, calls, declare, define_bytes};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        each_call_has_its_own_deadline_and_the_rest_carry_on,
        a_cancellation_reaches_its_call_however_early_and_no_other,
        a_loop_around_native_code_or_a_host_function_is_stopped,
        a_call_that_stays_in_a_host_function_is_abandoned_and_never_resumes,
        native_code_that_outlasts_the_call_timeout_ends_the_executor,
        a_sleeping_helper_that_asks_is_stopped_as_it_returns,
        a_calls_own_timeout_does_not_lift_the_call_timeout,
        the_module_compiles_and_goes_while_a_call_runs,
    ]
}

const SHORT: Duration = Duration::from_millis(20);

fn each_call_has_its_own_deadline_and_the_rest_carry_on() -> Outcome {
    sanitizer::rule_out_thread("a signal to reach a loop at once")?;
    let mut module = module();
    define_bytes(&mut module, "total", true, &[0; 8]);
    let add = finalized(&mut module, "add", &accumulates("total"));
    finalized(&mut module, "spin", SPINS);
    let outer = finalized(&mut module, "outer", &calls("spin"));
    let start = || module.function(outer).unwrap().start(&[0i64.into()]).unwrap();
    assert_eq!(call(&module, add, 5), 5);

    let patient = start().timeout(Duration::MAX).timeout(Duration::from_secs(3600));
    let crash = crashed(start().timeout(SHORT * 2).timeout(SHORT).timeout(SHORT * 3).wait());
    assert_eq!((crash.cause(), crash.is_fatal()), (Some(Cause::CallTimeout(SHORT)), false));
    assert!(
        crash.is_abandoned || crash.function == "spin" && crash.callers == ["outer"],
        "{crash}"
    );
    let late = crashed(start().deadline(Instant::now()).wait());
    assert_eq!(late.cause(), Some(Cause::CallTimeout(Duration::ZERO)));
    assert_eq!(call(&module, add, 1), 6);

    patient.canceller().cancel();
    assert_eq!(crashed(patient.wait()).cause(), Some(Cause::Cancelled));
    Ok(())
}

fn a_cancellation_reaches_its_call_however_early_and_no_other() -> Outcome {
    sanitizer::rule_out_thread("a signal to reach a loop at once")?;
    let mut module = module();
    let functions = [("spin", SPINS), ("inc", &adds(1))].map(|(name, text)| {
        let id = finalized(&mut module, name, text);
        module.function(id).unwrap()
    });
    let [spin, increment] = &functions;
    for round in 0..rounds(40) as i64 {
        let call = spin.start(&[0i64.into()]).unwrap();
        let canceller = call.canceller();
        let crash = thread::scope(|scope| {
            scope.spawn(|| canceller.cancel());
            crashed(call.wait())
        });
        assert_eq!((crash.cause(), crash.is_fatal()), (Some(Cause::Cancelled), false));

        let next = increment.start(&[round.into()]).unwrap();
        canceller.cancel();
        assert_eq!(value(next.wait()).unwrap(), round + 1);
    }
    Ok(())
}

fn a_loop_around_native_code_or_a_host_function_is_stopped() -> Outcome {
    sanitizer::rule_out_thread("a signal to reach a loop at once")?;
    let mut module = module();
    module.host_function("echo", |_, args| Ok(args.to_vec()));
    for callee in ["usleep", "echo"] {
        declare(&mut module, callee, Linkage::Import, "(i64) -> i64");
        let text = format!(
            "(i64) -> i64 {{ fn0 = @{callee}(i64) -> i64
             block0(v0: i64): jump block1  block1: v1 = call fn0(v0)  jump block1 }}"
        );
        let id = finalized(&mut module, &format!("around_{callee}"), &text);
        let call = module.function(id).unwrap().start(&[1i64.into()]).unwrap();
        let crash = crashed(call.timeout(SHORT).wait());
        assert_eq!((crash.cause(), crash.is_fatal()), (Some(Cause::CallTimeout(SHORT)), false));
    }
    Ok(())
}

fn a_call_that_stays_in_a_host_function_is_abandoned_and_never_resumes() -> Outcome {
    sanitizer::rule_out_thread("a signal to reach a loop at once")?;
    let mut module = module();
    let gate = gate(&mut module);
    let total = define_bytes(&mut module, "total", true, &[0; 8]);
    finalized(&mut module, "add", &accumulates("total"));
    let text = "(i64) -> i64 { fn0 = @gate(i64) -> i64  fn1 = @add(i64) -> i64
        block0(v0: i64): v1 = call fn0(v0)  v2 = call fn1(v1)  return v2 }";
    let id = finalized(&mut module, "query", text);
    let query = module.function(id).unwrap();

    let stuck = query.start(&[100i64.into()]).unwrap();
    gate.arrivals.recv().unwrap();
    let crash = crashed(stuck.timeout(SHORT).wait());
    assert!(crash.is_abandoned && !crash.is_fatal(), "{crash:?}");
    assert!(crash.to_string().ends_with("in query, which may still be running"), "{crash}");
    drop(gate);
    assert_eq!(value(query.call(&[1i64.into()])).unwrap(), 1);
    thread::sleep(SHORT * 5);
    assert_eq!(module.data(total).unwrap().read(0..8).unwrap(), 1i64.to_ne_bytes());
    Ok(())
}

fn native_code_that_outlasts_the_call_timeout_ends_the_executor() -> Outcome {
    let limit = Duration::from_millis(500);
    let launcher = own_executor().options(Options::new().call_timeout(limit));
    let mut module = IsolatedModule::new(launcher).unwrap();
    declare(&mut module, "sleep", Linkage::Import, "(i64) -> i64");
    let sleeps = finalized(&mut module, "sleeps", &calls("sleep"));
    let crash = crashed(module.call(sleeps, &[3600i64.into()]));
    assert_eq!((crash.cause(), crash.is_fatal()), (Some(Cause::CallTimeout(limit)), true));
    assert_eq!(call(&module, sleeps, 0) as i32, 0);
    Ok(())
}

fn a_sleeping_helper_that_asks_is_stopped_as_it_returns() -> Outcome {
    extern "C" fn nap(argument: i64) -> i64 {
        while !jitport::traps::should_stop() {
            thread::sleep(SHORT);
        }
        argument
    }
    rule_out("to be its own executor")?;
    sanitizer::rule_out_thread("a signal to reach a loop at once")?;
    let mut module = IsolatedModule::new(Launcher::this_program()).unwrap();
    module.symbol("nap", nap as *const u8);
    declare(&mut module, "nap", Linkage::Import, "(i64) -> i64");
    let naps = finalized(&mut module, "naps", &calls("nap"));
    let call = module.function(naps).unwrap().start(&[0i64.into()]).unwrap();
    let crash = crashed(call.timeout(SHORT).wait());
    assert_eq!((crash.cause(), crash.is_fatal()), (Some(Cause::CallTimeout(SHORT)), false));
    Ok(())
}

fn a_calls_own_timeout_does_not_lift_the_call_timeout() -> Outcome {
    sanitizer::rule_out_thread("a signal to reach a loop at once")?;
    let (usual, own) = (Duration::from_millis(500), Duration::from_secs(3600));
    let launcher = own_executor().options(Options::new().call_timeout(usual));
    let mut module = IsolatedModule::new(launcher).unwrap();
    let spin = finalized(&mut module, "spin", SPINS);
    let call = module.function(spin).unwrap().start(&[0i64.into()]).unwrap();
    assert_eq!(crashed(call.timeout(own).wait()).cause(), Some(Cause::CallTimeout(usual)));
    Ok(())
}

fn the_module_compiles_and_goes_while_a_call_runs() -> Outcome {
    let mut module = module();
    let (gate, before) = (gate(&mut module), process_id(&module));
    let step = finalized(&mut module, "step", &adds(1));
    let text = "(i64) -> i64 { fn0 = @gate(i64) -> i64  fn1 = @step(i64) -> i64
        block0(v0: i64): v1 = call fn0(v0)  v2 = call fn1(v1)  return v2 }";
    let slow = finalized(&mut module, "slow", text);
    let held = module.function(slow).unwrap().start(&[1i64.into()]).unwrap();
    let held = thread::spawn(move || value(held.wait()));
    gate.arrivals.recv().unwrap();

    // The call alone keeps these, so their blocks must not go to the new definitions.
    [slow, step].into_iter().for_each(|id| module.free_function(id).unwrap());
    assert!(matches!(module.function(slow), Err(JitError::Undefined(_))));
    for amount in 100..400 {
        let id = finalized(&mut module, &format!("add{amount}"), &adds(amount));
        assert_eq!(call(&module, id, 0), amount);
    }
    let step = finalized(&mut module, "step", &adds(7));
    let step = module.function(step).unwrap();
    drop(module);
    gate.opener.send(()).unwrap();
    assert_eq!(held.join().unwrap().unwrap(), 2);
    assert_eq!(value(step.call(&[0i64.into()])).unwrap(), 7);

    let executor = step.executor().unwrap();
    assert_eq!(executor.process_id(), Some(before));
    drop(step);
    assert!(executor.check().is_err());
    Ok(())
}
