//! Random programs, whose values are wherever LLVM's register allocator puts them.

use std::collections::BTreeSet;
use std::fmt::{self, Write};
use std::hint::black_box;

use fastrand::Rng;
use jitport::heap::{Block, CodeHeap, Section};
use jitport::runtime::deopt::{
    Architecture, Epilogue, ExitError, Exits, Location, Ownership, Register, StackMap, Stopped,
};
use jitport::{Addr, Os};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::stdout_of;
use jitport_tests::tools::{LLVM_READOBJ, Missing};

use crate::object::Object;
use crate::program::{CELLS, EXITS, Intrinsic, Program, module};
use crate::rig::{HOST, Trampoline};

const EVERY_PLACE: [&str; 5] =
    ["address", "constant", "general register", "stack", "vector register"];

pub(crate) fn tests() -> Vec<Trial> {
    jitport_tests::tests![
        deoptimize_calls_give_up_every_value_and_return_to_the_caller,
        so_do_those_of_unoptimized_code,
        so_do_those_that_leave_values_in_registers,
        a_call_written_over_a_stackmap_does_the_same,
        a_patchpoint_gives_up_every_value_and_goes_on,
        stack_maps_of_both_architectures_read_as_llvm_readobj_reads_them,
        code_without_an_unwind_table_or_with_signed_returns_has_no_epilogue,
    ]
}

fn deoptimize_calls_give_up_every_value_and_return_to_the_caller() -> Outcome {
    let places = take_every_exit(Intrinsic::Deoptimize, &["-O2"])?;
    assert!(places.is_superset(&["address", "constant", "stack"].into()), "{places:?}");
    Ok(())
}

fn so_do_those_of_unoptimized_code() -> Outcome {
    take_every_exit(Intrinsic::Deoptimize, &["-O0"]).map(drop)
}

fn so_do_those_that_leave_values_in_registers() -> Outcome {
    let places = take_every_exit(Intrinsic::Deoptimize, &["-use-registers-for-deopt-values"])?;
    assert!(places.contains("general register"), "{places:?}");
    Ok(())
}

fn a_call_written_over_a_stackmap_does_the_same() -> Outcome {
    assert_eq!(take_every_exit(Intrinsic::StackMap, &["-O2"])?, EVERY_PLACE.into());
    Ok(())
}

fn a_patchpoint_gives_up_every_value_and_goes_on() -> Outcome {
    assert_eq!(take_every_exit(Intrinsic::Patchpoint, &["-O2"])?, EVERY_PLACE.into());
    Ok(())
}

fn programs(random: &mut Rng) -> Vec<Program> {
    (0..16).map(|_| Program::random(random)).collect()
}

/// Runs each exit of each program, and returns the kinds of place that values were in.
fn take_every_exit(
    intrinsic: Intrinsic,
    flags: &[&str],
) -> Result<BTreeSet<&'static str>, Missing> {
    let mut random = Rng::with_seed(1);
    let programs = programs(&mut random);
    let heap = CodeHeap::new().unwrap();
    let (trampoline, caller) = (Trampoline::new(&heap), Caller::new(&heap)?);
    let object = Object::compile(&module(&programs, intrinsic), HOST, flags)?;
    let (_code, functions) = load(&heap, &object, trampoline.addr(), &programs, intrinsic);

    let mut places = BTreeSet::new();
    for (program, (entry, exits)) in programs.iter().zip(&functions) {
        for (number, operands) in (1..).zip(&program.exits) {
            let (mut cells, result) = (program.random_cells(&mut random), random.u64(1..));
            let mut taken = Vec::new();
            let handler = |registers: &mut _| {
                // SAFETY: the exit is the one that LLVM recorded for this return address.
                let mut stopped = unsafe { Stopped::in_this_process(registers) };
                let offset = stopped.registers().return_address - entry.get();
                let exit = exits.at_return_offset(offset as u32).unwrap();
                taken.push((exit.reason(), exit.read(&stopped).collect::<Vec<_>>()));
                if intrinsic != Intrinsic::Patchpoint {
                    stopped.return_to_caller(exit, result).unwrap();
                }
            };
            let returned = trampoline.handling(handler, || caller.call(*entry, &mut cells, number));

            let expected = operands.iter().map(|operand| Ok(operand.value(&cells))).collect();
            assert_eq!(taken, [(number, expected)]);
            if intrinsic == Intrinsic::Patchpoint {
                assert_eq!((returned, &cells[CELLS + 1..]), ([0; 2], &cells[1..CELLS]));
            } else {
                assert_eq!((returned, &cells[CELLS..]), ([result; 2], &[0; CELLS][..]));
            }
        }
        places.extend(exits.iter().flat_map(|exit| exit.values()).map(|it| place(it.location)));
    }
    Ok(places)
}

fn place(location: Location) -> &'static str {
    match location {
        Location::Register(register) if register.is_vector() => "vector register",
        Location::Register(_) => "general register",
        Location::Stack(..) => "stack",
        Location::Address(..) => "address",
        Location::Constant(_) => "constant",
        other => panic!("LLVM has no {other:?}"),
    }
}

/// Publishes `object`, and returns each function's entry and exits.
fn load<'heap>(
    heap: &'heap CodeHeap,
    object: &Object,
    trampoline: Addr,
    programs: &[Program],
    intrinsic: Intrinsic,
) -> (Block<'heap>, Vec<(Addr, Exits<Os>)>) {
    let mut code = heap.draft(Section::Code, object.section(".text").len()).unwrap();
    let mut linked = object.link(code.addr(), trampoline);
    let section = linked.stack_map.clone();
    let map = StackMap::parse(&section, HOST).unwrap();
    assert_eq!(map.functions().len(), programs.len());

    let functions = map.functions().zip(programs).map(|(function, program)| {
        let start = (function.addr().get() - linked.addr.get()) as u32;
        let mut exits = Exits::new(&Os);
        for record in function.records() {
            let (operands, return_offset) = if intrinsic == Intrinsic::Deoptimize {
                (record.deopt_operands().unwrap(), record.offset())
            } else {
                (record.operands(), linked.put_call(start + record.offset(), trampoline) - start)
            };
            let described = program.exits[record.id() as usize - 1].iter();
            let meanings = described.map(|it| (it.representation(), Ownership::Uncounted));
            let after_call = Addr::new(function.addr().get() + u64::from(return_offset));

            let mut exit = exits.draft(record.id() as u32).unwrap();
            exit.import(operands, &meanings.collect::<Vec<_>>()).unwrap();
            exit.return_offset(return_offset).unwrap();
            exit.epilogue(
                Epilogue::from_eh_frame(HOST, &linked.eh_frame, linked.addr, after_call).unwrap(),
            );
            exit.finish().unwrap();
        }
        assert!(exits.len() >= EXITS);
        (function.addr(), exits)
    });
    let functions = functions.collect();
    code.write_at(0, &linked.code).unwrap();
    (code.publish().unwrap(), functions)
}

/// Code that checks that a call leaves the callee-saved registers as they were.
struct Caller<'heap>(Block<'heap>);

impl<'heap> Caller<'heap> {
    fn new(heap: &'heap CodeHeap) -> Result<Self, Missing> {
        let object = Object::compile(include_str!("../../programs/keeps_registers.ll"), HOST, &[])?;
        Ok(Self(heap.publish(object.section(".text")).unwrap()))
    }

    /// Runs a [`Program`], and returns what was in the integer and floating-point results.
    fn call(&self, function: Addr, cells: &mut [u128], exit: u32) -> [u64; 2] {
        type Entry = extern "C" fn(u64, *mut u128, extern "C" fn(), u64, *const u64, *mut u64);
        extern "C" fn clobber() {
            black_box(format!("{:?}", black_box([0.1f64; 4])));
        }

        let before: [u64; 24] = std::array::from_fn(|index| 0x4141_4141_0000 + index as u64);
        let mut after = [0; 26];
        // SAFETY: that is the signature in the source, and the arrays are as long as it takes.
        let entry = unsafe { self.0.entry::<Entry>() };
        let cells = cells.as_mut_ptr();
        entry(function.get(), cells, clobber, exit.into(), before.as_ptr(), after.as_mut_ptr());
        assert_eq!(after[..24], before, "callee-saved registers");
        [after[24], after[25]]
    }
}

fn stack_maps_of_both_architectures_read_as_llvm_readobj_reads_them() -> Outcome {
    let programs = programs(&mut Rng::with_seed(2));
    for architecture in [Architecture::X86_64, Architecture::Aarch64] {
        let object = Object::compile(&module(&programs, Intrinsic::Patchpoint), architecture, &[])?;
        let theirs = stdout_of(LLVM_READOBJ.command()?.arg("--stackmap").arg(object.path()));
        let map = StackMap::parse(object.section(".llvm_stackmaps"), architecture).unwrap();
        assert!(map.rest().is_empty());

        let mut ours = String::new();
        describe(&mut ours, &map, architecture).unwrap();
        let listed = |line: &&str| {
            line.starts_with("  Function")
                || line.starts_with("  Record")
                || line.starts_with("    ")
        };
        // Which constants are pooled, and where, is not ours to know.
        let theirs = theirs.lines().filter(listed).map(|line| match line.split_once("Index #") {
            Some((head, tail)) => {
                format!("{head} {}", tail.split(['(', ')']).skip(1).collect::<String>())
            }
            None => line.to_owned(),
        });
        assert_eq!(ours.lines().collect::<Vec<_>>(), theirs.collect::<Vec<_>>());
    }
    Ok(())
}

/// Writes `map` out as `llvm-readobj` does.
fn describe(out: &mut String, map: &StackMap, architecture: Architecture) -> fmt::Result {
    let dwarf = |register: Register| (0..).find(|&n| architecture.register(n) == Some(register));
    let dwarf = |register| dwarf(register).unwrap();
    for function in map.functions() {
        let (address, size) = (function.addr().get(), function.stack_size().unwrap_or(u64::MAX));
        write!(out, "  Function address: {address}, stack size: {size}, ")?;
        writeln!(out, "callsite record count: {}", function.records().count())?;
    }
    for record in map.functions().flat_map(|function| function.records()) {
        writeln!(out, "  Record ID: {}, instruction offset: {}", record.id(), record.offset())?;
        writeln!(out, "    {} locations:", record.operands().len())?;
        for (number, operand) in (1..).zip(record.operands()) {
            let place = match operand.location().unwrap() {
                Location::Register(register) => format!("Register R#{}", dwarf(register)),
                Location::Stack(base, by) => format!("Indirect [R#{} + {by}]", dwarf(base)),
                Location::Address(base, by) => format!("Direct R#{} + {by}", dwarf(base)),
                Location::Constant(bits) => match i32::try_from(bits as i64) {
                    Ok(small) => format!("Constant {}", small as u32),
                    Err(_) => format!("Constant {bits}"),
                },
                other => panic!("LLVM has no {other:?}"),
            };
            writeln!(out, "      #{number}: {place}, size: {}", operand.size())?;
        }
        write!(out, "    {} live-outs: [ ", record.live_outs().len())?;
        record
            .live_outs()
            .try_for_each(|(dwarf, size)| write!(out, "R#{dwarf} ({size}-bytes) "))?;
        writeln!(out, "]")?;
    }
    Ok(())
}

fn code_without_an_unwind_table_or_with_signed_returns_has_no_epilogue() -> Outcome {
    let (architecture, addr) = (Architecture::Aarch64, Addr::new(0x10_000));
    let epilogue = |attributes| {
        let ir = include_str!("../../programs/guarded.ll").replace("uwtable", attributes);
        let linked = Object::compile(&ir, architecture, &[])?.link(addr, addr);
        let end = Addr::new(addr.get() + linked.code.len() as u64);
        Ok(Epilogue::from_eh_frame(architecture, &linked.eh_frame, addr, end).map(drop))
    };
    assert_eq!(epilogue("uwtable")?, Ok(()));
    assert!(matches!(epilogue("nounwind")?, Err(ExitError::NoUnwindInfo(_))));
    assert_eq!(
        epilogue(r#"uwtable "sign-return-address"="all""#)?,
        Err(ExitError::UnwindTable("the return address is signed"))
    );
    Ok(())
}
