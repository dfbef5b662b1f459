//! Random programs that end, and whose types change as `main` is called again and again.
//!
//! The global `fN` holds one of two functions of rank N, which call only lower ranks.

use fastrand::Rng;

const RANKS: usize = 4;
const GENERATOR_RANK: usize = 2;
const SHAPES: [&str; 6] = ["x y", "y x", "x z", "z x", "y z", "z y"];

pub(super) fn program(seed: u64) -> String {
    let mut writer = Writer { random: Rng::with_seed(seed), rank: 0, loops: 0 };
    let mut text = String::new();
    for rank in 0..RANKS {
        writer.rank = rank;
        for name in ["f", "other"] {
            let (object, body, result) = (writer.object(), writer.block(2), writer.number(2));
            let last = if rank == GENERATOR_RANK { "(yield a) (yield b)" } else { "" };
            text += &format!("(def {name}{rank} (a b) (set o {object}) {body} {last} {result})\n");
        }
    }
    writer.rank = RANKS;
    let body = writer.block(3);
    text + &format!(
        "(def main ()
           (global round (if round (+ round 1) (do (global shared 0) 0)))
           (set a round) (set b 3) (set o (new (x y) 1 2))
           {body} (print (f3 a b)) (print (next kept)) (global kept (f2 a b)) (next kept))"
    )
}

struct Writer {
    random: Rng,
    rank: usize,
    loops: usize,
}

impl Writer {
    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.random.usize(..choices.len())]
    }

    fn block(&mut self, depth: u32) -> String {
        (0..self.random.usize(1..4)).map(|_| self.statement(depth)).collect::<Vec<_>>().join(" ")
    }

    fn statement(&mut self, depth: u32) -> String {
        let (number, field) = (self.number(2), self.pick(&["x", "y"]));
        match self.random.u8(..if depth == 0 { 7 } else { 11 }) {
            0 => format!("(set {} {number})", self.pick(&["a", "b"])),
            1 => format!("(put {field} o {number})"),
            2 => format!("(global shared {number})"),
            3 => format!("(set o {})", self.object()),
            4 => {
                let (when, rank) = (self.random.u8(2..12), self.random.usize(..RANKS));
                let value = if self.random.u8(..8) == 0 { "7" } else { &format!("other{rank}") };
                format!(
                    "(if (< {when} round) (if (< round {}) (global f{rank} {value}) 0) 0)",
                    when + 2
                )
            }
            5 | 6 if self.rank == GENERATOR_RANK => format!("(yield {number})"),
            5 | 6 => format!("(print {number})"),
            7 => {
                let (then, otherwise) = (self.block(depth - 1), self.block(depth - 1));
                format!("(if (< {number} {}) (do {then}) (do {otherwise}))", self.number(1))
            }
            8 | 9 if self.rank > GENERATOR_RANK => {
                let body = self.block(0);
                format!(
                    "(set g (f{GENERATOR_RANK} {number} b)) (while (set a (next g)) {body}) (set a 1)"
                )
            }
            _ => {
                self.loops += 1;
                let (i, body) = (format!("i{}", self.loops), self.block(depth - 1));
                format!("(set {i} 0) (while (< {i} 2) {body} (set {i} (+ {i} 1)))")
            }
        }
    }

    /// Usually an integer.
    fn number(&mut self, depth: u32) -> String {
        match self.random.u8(..if depth == 0 { 4 } else { 14 }) {
            0 => self.random.i32(-9..10).to_string(),
            1..4 => self.pick(&["a", "b", "a", "b", "round", "shared"]).into(),
            4 | 5 => format!("(get {} o)", self.pick(&["x", "y"])),
            6 => {
                let late = self.pick(&["1.5", "2147483647", "-2147483648", "70000", "nil", "o"]);
                format!("(if (< round {}) {} {late})", self.random.u8(2..12), self.number(0))
            }
            7 => {
                let operator = self.pick(&["+", "-", "*", "<"]);
                format!("({operator} (* 0.5 {}) (+ 0.25 {}))", self.number(0), self.number(0))
            }
            8..11 if self.rank > 0 => {
                let rank = self.random.usize(..self.rank);
                let extra = if self.random.u8(..20) == 0 { "0" } else { "" };
                let call =
                    format!("(f{rank} {} {} {extra})", self.number(depth - 1), self.number(0));
                if rank == GENERATOR_RANK { format!("(next {call})") } else { call }
            }
            _ => {
                let operator = self.pick(&["+", "+", "-", "*"]);
                format!("({operator} {} {})", self.number(depth - 1), self.number(depth - 1))
            }
        }
    }

    /// One site may see more shapes than a cache holds.
    fn object(&mut self) -> String {
        let mut object = format!("(new ({}) a b)", self.pick(&SHAPES[..2]));
        for (round, shape) in (3..3 + self.random.usize(..=SHAPES.len())).zip(SHAPES) {
            object = format!("(if (< round {round}) {object} (new ({shape}) b {round}))");
        }
        object
    }
}
