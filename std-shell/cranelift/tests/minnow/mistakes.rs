//! Programs that are wrong.

use jitport_tests::emulator::rounds;

use crate::syntax::parse;
use crate::vm::Vm;
use crate::{NEVER, SAMPLE, compiler};

#[test]
fn a_mistake_is_named() {
    let deep = format!("(def f () {})", "(".repeat(100_000));
    for (source, complaint) in [
        ("(def f ()", "`)` is missing"),
        ("(def f ()))", "`)` too many"),
        ("7", "expected (def"),
        ("(def f ((a)))", "f: expected a name"),
        ("(def f () (if 1 2))", "f: `if` has the wrong operands"),
        ("(def f () (new (a b c d e) 1 2 3 4 5))", "f: `new` has the wrong operands"),
        ("(def f () ())", "f: a form must start with a name"),
        (&deep, "nest over 100 deep"),
    ] {
        assert!(parse(source).err().unwrap().contains(complaint), "{complaint}");
    }
}

#[test]
fn a_byte_order_mark_and_carriage_returns_change_nothing() {
    let saved = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    assert_eq!(parse(&saved).unwrap().names, parse(SAMPLE).unwrap().names);
}

/// The sample with words swapped, and others put in their place.
fn damaged(seed: u64) -> String {
    const PIECES: &str = "|(|)|()|;|\n|é|\0|nil|-|1e99|2147483648|def|set|if|do|while|yield|new|\
        main|(do)|(yield 1)|(set set 1)|(new ())|(while nil)|(main)";
    let (mut random, pieces) = (fastrand::Rng::with_seed(seed), Vec::from_iter(PIECES.split('|')));
    let spaced = SAMPLE.replace('(', " ( ").replace(')', " ) ");
    let mut words: Vec<_> = spaced.split(' ').collect();
    for _ in 0..random.u8(1..4) {
        let (first, second) = (random.usize(..words.len()), random.usize(..words.len()));
        if random.bool() {
            words.swap(first, second);
        } else {
            words[first] = pieces[second % pieces.len()];
        }
    }
    words.join(" ")
}

#[test]
fn damaged_text_is_refused_or_stays_within_its_registers_and_compiles() {
    let mut accepted = 0;
    for seed in 0..rounds(10_000) as u64 {
        let Ok(program) = parse(&damaged(seed)) else { continue };
        for function in &program.functions {
            let fits =
                function.code.iter().all(|(op, at)| at + op.operands() <= function.registers);
            assert!(fits, "seed {seed}");
        }
        accepted += 1;
        // It may never end, so it is not run.
        if accepted % 100 == 0 {
            let vm = Vm::new(program, NEVER).unwrap();
            (0..vm.tiers.len()).for_each(|function| compiler::compile(&vm, function).unwrap());
        }
    }
    assert!(accepted > rounds(1000), "only {accepted} were programs");
}
