//! llvm-jitlink with the ORC runtime, whose code calls back into the controller.

use jitport_tests::{
    harness::{Outcome, Trial},
    process::run,
    tests,
    workshop::Workshop,
};

use crate::controller::{MemoryManager, assert_prints};

pub(crate) fn tests() -> Vec<Trial> {
    tests![for MemoryManager::ALL =>
        constructors_and_destructors_run_in_order,
        each_thread_has_its_own_thread_locals,
        exceptions_unwind,
        a_program_opens_a_jit_library,
        a_function_is_linked_at_its_first_call,
        threads_race_to_a_lazy_function,
        a_blocked_signal_stays_pending_during_a_lazy_link,
    ]
}

fn constructors_and_destructors_run_in_order(manager: MemoryManager) -> Outcome {
    let workshop = Workshop::new();
    assert_prints(
        manager.jitlink_with_runtime()?.arg(workshop.object("lifetimes.cpp")?),
        "construct first\nconstruct second\nmain\ndestroy second\ndestroy first\n",
    );
    Ok(())
}

fn each_thread_has_its_own_thread_locals(manager: MemoryManager) -> Outcome {
    let workshop = Workshop::new();
    let program = workshop.object("thread_locals.c")?;
    assert_prints(manager.jitlink_with_runtime()?.arg(program), "main 7, thread 42\n");
    Ok(())
}

fn exceptions_unwind(manager: MemoryManager) -> Outcome {
    let workshop = Workshop::new();
    assert_prints(
        manager.jitlink_with_runtime()?.arg(workshop.object("exceptions.cpp")?),
        "unwound 3\nunwound 2\nunwound 1\ncaught the bottom\ncaught out_of_range\n",
    );
    Ok(())
}

fn a_program_opens_a_jit_library(manager: MemoryManager) -> Outcome {
    let workshop = Workshop::new();
    let mut jitlink = manager.jitlink_with_runtime()?;
    jitlink.arg(workshop.object("opens_plugin.c")?);
    jitlink.args(["-jd", "plugin"]).arg(workshop.object("plugin.c")?);
    assert_prints(&mut jitlink, "plugin loaded\nanswer 42\n");
    Ok(())
}

fn a_function_is_linked_at_its_first_call(manager: MemoryManager) -> Outcome {
    let workshop = Workshop::new();
    let [program, called, uncalled] = [
        workshop.object("skips_unlinkable.c")?,
        workshop.object("arithmetic.c")?,
        workshop.object("unlinkable.c")?,
    ];
    // Alone, since llvm-jitlink can hang if it gives up while another object is being linked.
    let mut eager = manager.jitlink_with_runtime()?;
    run(eager.arg("-entry=unlinkable").arg(&uncalled)).assert_complained_of("defined_nowhere");

    let mut lazy = manager.jitlink_with_runtime()?;
    lazy.arg(program).arg("-lazy").arg(called).arg("-lazy").arg(uncalled);
    assert_prints(&mut lazy, "1.75 81\n");
    Ok(())
}

fn threads_race_to_a_lazy_function(manager: MemoryManager) -> Outcome {
    let workshop = Workshop::new();
    let mut jitlink = manager.jitlink_with_runtime()?;
    jitlink.arg(workshop.object("races_to_arithmetic.c")?);
    jitlink.arg("-lazy").arg(workshop.object("arithmetic.c")?);
    assert_prints(&mut jitlink, "1;4;9;16;25;36;49;64;");
    Ok(())
}

/// The link makes calls of its own, which run on other workers than the program does.
fn a_blocked_signal_stays_pending_during_a_lazy_link(manager: MemoryManager) -> Outcome {
    let workshop = Workshop::new();
    let program = workshop.object("guest/keeps_blocked.c")?;
    let called = workshop.object("arithmetic.c")?;
    for caller in ["main", "thread"] {
        let mut jitlink = manager.jitlink_with_runtime()?;
        jitlink.arg(&program).arg("-lazy").arg(&called).args(["--args", caller]);
        assert_prints(&mut jitlink, "9 1");
    }
    Ok(())
}
