//! The printf engine against glibc for its text, and against clang for its argument blocks.

use std::fmt::Write;

use fastrand::Rng;
use jitport_core::internal::mailbox::printf::{Format, Packing};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::stdout_of;
use jitport_tests::tests;
use jitport_tests::tools::{CLANG, Tool};
use jitport_tests::workshop::Workshop;

use crate::formats::{Call, pick};

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![generated_formats_print_as_the_c_library_prints_them];
    tests.extend(tests![for ["nvptx64-nvidia-cuda", "amdgcn-amd-amdhsa"] =>
        arguments_are_read_from_where_clang_puts_them]);
    tests
}

fn generated_formats_print_as_the_c_library_prints_them() -> Outcome {
    let mut rng = Rng::with_seed(1);
    for _ in 0..50_000 {
        let (call, expected) = Call::draw(&mut rng, 3);
        let packing = pick(&mut rng, &[Packing::Aligned, Packing::Packed]);
        let (format, block) = (Format::new(call.format.as_bytes(), packing), call.block(packing));
        assert_eq!(format.block_len(), block.len(), "{call:?}");

        let mut text = Vec::new();
        let strings = format.strings(&block).map(|string| call.bytes_at(string.address()));
        let len = format.print(&block, strings, usize::MAX, |part| text.extend(part));
        let (ours, theirs) = (text.escape_ascii(), expected.escape_ascii());
        assert!(text == expected, "{call:?}\n ours: {ours}\nglibc: {theirs}");
        assert_eq!(len, Ok(expected.len()));
    }
    Ok(())
}

/// A conversion and the C type that it takes.
const CONVERSIONS: &[(&str, &str)] = &[
    ("%c", "char"),
    ("%hhd", "signed char"),
    ("%hu", "unsigned short"),
    ("%d", "int"),
    ("%lc", "__WINT_TYPE__"),
    ("%ld", "long"),
    ("%llu", "unsigned long long"),
    ("%jd", "__INTMAX_TYPE__"),
    ("%zu", "__SIZE_TYPE__"),
    ("%td", "__PTRDIFF_TYPE__"),
    ("%f", "float"),
    ("%g", "double"),
    ("%Lf", "long double"),
    ("%p", "void *"),
];

/// Each call ends with a `%s`, whose address the engine finds only if all before it has the right
/// size and place.
fn arguments_are_read_from_where_clang_puts_them(target: &str) -> Outcome {
    let packing = if target.starts_with("amdgcn") { Packing::Packed } else { Packing::Aligned };
    let mut rng = Rng::with_seed(2);
    let mut source = "__attribute__((format(printf, 1, 2))) int say(const char *, ...);".to_owned();
    let mut formats = Vec::new();
    for index in 0..200 {
        let (mut format, mut values) = (String::new(), String::new());
        for _ in 0..rng.usize(..7) {
            let (conversion, c_type) = pick(&mut rng, CONVERSIONS);
            let has_star = rng.u8(..4) == 0;
            format += &conversion.replace('%', if has_star { "%*" } else { "%" });
            write!(values, "{}({c_type})1, ", if has_star { "1, " } else { "" }).unwrap();
        }
        format += "%s";
        writeln!(source, "void call{index}(void) {{ say(\"{format}\", {values}\"\"); }}").unwrap();
        formats.push(format);
    }

    let workshop = Workshop::new();
    let (source, ir) = (workshop.write("calls.c", source), workshop.path().join("calls.ll"));
    let flags = ["-target", target, "-nogpulib", "-Werror=format", "-O1", "-S", "-emit-llvm", "-o"];
    stdout_of(CLANG.command()?.args(flags).args([&ir, &source]));
    let mut opt = Tool::llvm("opt", 22, "llvm").command()?;
    opt.args(["-S", "-passes=expand-variadics", "-expand-variadics-override=lowering"]);
    let lowered = stdout_of(opt.arg(&ir));

    for (index, text) in formats.iter().enumerate() {
        let (_, rest) = lowered.split_once(&format!("%call{index}.vararg = type <{{ ")).unwrap();
        let fields = rest.split_once(" }>").unwrap().0.split(", ");
        let len: usize = fields.map(size_of_field).sum();
        let mut block = vec![0xff; len - 8];
        block.extend(77u64.to_le_bytes());

        let format = Format::new(text.as_bytes(), packing);
        assert_eq!(format.block_len(), len, "{text}");
        assert!(format.strings(&block).map(|string| string.address()).eq([77]), "{text}");
    }
    Ok(())
}

fn size_of_field(ir_type: &str) -> usize {
    match ir_type {
        "i32" | "[4 x i8]" => 4,
        "i64" | "double" | "ptr" => 8,
        _ => panic!("clang passes a {ir_type}"),
    }
}
