//! LLJIT on `jitport::HeapMemoryManager`, against LLJIT as it comes.

use std::process::Command;

use jitport_tests::c_library::Library;
use jitport_tests::process::stdout_of;
use jitport_tests::report::{Figure, Report, Target, Unit};
use jitport_tests::tools::{Missing, llvm_flags};
use jitport_tests::workshop::Workshop;

pub(crate) fn measure(report: &mut Report) -> Result<(), Missing> {
    let workshop = Workshop::new();
    let flags = [llvm_flags()?, Library::Plain.flags()?, vec!["-O2".into()]].concat();
    let program = workshop.compile("lljit/in_process.cpp", "", flags)?;
    let module = workshop.compile("lljit/module.c", "o", ["-c", "-O2"])?;
    let cost = |manager: &str, column: usize| {
        let printed = stdout_of(Command::new(&program).args([manager, "modules"]).arg(&module));
        printed.split_whitespace().nth(column).and_then(|it| it.parse().ok()).expect("a number")
    };

    report.against("LLJIT 22's default memory manager");
    let figures = [
        Figure::bytes("LLJIT: memory for 20,000 modules", Target::Ratio(10.0)),
        Figure::new("LLJIT: mappings for them", Unit::Count, Target::AtMost(99.0)),
        Figure::seconds("LLJIT: link and call one", Target::Ratio(1.0)),
    ];
    for (column, figure) in figures.into_iter().enumerate() {
        report.compare(figure, || cost("heap", column), || cost("default", column));
    }
    Ok(())
}
