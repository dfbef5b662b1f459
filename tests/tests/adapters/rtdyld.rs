//! `jitport_rtdyld.h` and `jitport_llvm_c.h`, in programs that embed RuntimeDyld.

use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::policy::deny_write_execute;
use jitport_tests::process::{run, stdout_of};
use jitport_tests::tests;
use jitport_tests::workshop::Workshop;

use crate::llvm::{UNWOUND, command, module, printed_in, program, versions};

const CLASS: &str = "lljit/rtdyld.cpp";
const CALLBACKS: &str = "adapters/llvm_c.c";

pub(crate) fn tests() -> Vec<Trial> {
    tests![for versions() =>
        sections_and_exceptions_work,
        the_class_works_where_memory_may_not_become_executable,
        small_modules_share_pages,
        mcjit_links_one_module_after_another,
        a_full_heap_fails_the_link_where_llvm_allows_and_is_named,
    ]
}

fn sections_and_exceptions_work(llvm: u32) -> Outcome {
    let workshop = Workshop::new();
    for (source, text) in [("sections.c", "total 42\n"), ("exceptions.cpp", UNWOUND)] {
        let object = workshop.object(source)?;
        for host in [CLASS, CALLBACKS] {
            let printed = stdout_of(command(host, llvm)?.arg("run").arg(&object));
            assert_eq!(printed, printed_in(&program(host, llvm)?, text));
        }
    }
    Ok(())
}

fn the_class_works_where_memory_may_not_become_executable(llvm: u32) -> Outcome {
    let (workshop, mut command) = (Workshop::new(), command(CLASS, llvm)?);
    deny_write_execute(&mut command)?;
    let printed = stdout_of(command.arg("run").arg(workshop.object("exceptions.cpp")?));
    assert_eq!(printed, printed_in(&program(CLASS, llvm)?, UNWOUND));
    Ok(())
}

fn small_modules_share_pages(llvm: u32) -> Outcome {
    let workshop = Workshop::new();
    let module = module(&workshop)?;
    run(command(CLASS, llvm)?.arg("modules").arg(module)).assert_status(0).assert_quiet();
    Ok(())
}

fn mcjit_links_one_module_after_another(llvm: u32) -> Outcome {
    for host in [CLASS, CALLBACKS] {
        run(command(host, llvm)?.arg("mcjit")).assert_status(0).assert_quiet();
    }
    Ok(())
}

fn a_full_heap_fails_the_link_where_llvm_allows_and_is_named(llvm: u32) -> Outcome {
    let workshop = Workshop::new();
    let object = workshop.object("sections.c")?;
    run(command(CLASS, llvm)?.arg("full").arg(&object)).assert_status(0).assert_quiet();
    for (host, act) in [(CLASS, "full-mcjit"), (CALLBACKS, "full")] {
        let finished = run(command(host, llvm)?.arg(act).arg(&object));
        assert!(!finished.assert_complained_of("budget").status.success(), "{finished}");
    }
    Ok(())
}
