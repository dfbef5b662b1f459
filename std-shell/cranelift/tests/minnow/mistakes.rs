//! Programs that are wrong.

use crate::SAMPLE;
use crate::syntax::parse;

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
fn shuffled_text_is_refused_or_stays_within_its_registers() {
    let spaced = SAMPLE.replace('(', " ( ").replace(')', " ) ");
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let mut words: Vec<_> = spaced.split(' ').collect();
        let (first, second) = (random.usize(..words.len()), random.usize(..words.len()));
        words.swap(first, second);
        for function in parse(&words.join(" ")).into_iter().flat_map(|program| program.functions) {
            assert!(function.code.iter().all(|(op, at)| at + op.operands() <= function.registers));
        }
    }
}
