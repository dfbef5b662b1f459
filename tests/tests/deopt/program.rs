//! Random functions in LLVM IR, with many values live at their exits.
//!
//! Each is `{ i64, double } (ptr cells, ptr clobber, i64 exit)`. It loads a value from each cell
//! but the first, where it puts the address of a local. It calls `clobber`, and then takes the exit
//! with that number, if it has one. If it goes on, it stores each value 64 cells further on.

use std::fmt::Write;

use fastrand::Rng;
use jitport::runtime::Key;
use jitport::runtime::deopt::{Representation, Value};

pub(crate) const CELLS: usize = 64;
pub(crate) const EXITS: usize = 3;

const TYPES: [(&str, Representation); 10] = [
    ("ptr", Representation::Object),
    ("i1", Representation::Bool),
    ("i8", Representation::I8),
    ("i16", Representation::U16),
    ("i32", Representation::I32),
    ("i64", Representation::I64),
    ("i64", Representation::U64),
    ("float", Representation::F32),
    ("double", Representation::F64),
    ("<2 x i64>", Representation::V128),
];

const DECLARATIONS: &str = "
declare { i64, double } @llvm.experimental.deoptimize.sl_i64f64s(...)
declare void @llvm.experimental.stackmap(i64, i32, ...)
declare void @llvm.experimental.patchpoint.void(i64, i32, ptr, i32, ...)
";

/// The intrinsic that a program's exits are made of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Intrinsic {
    Deoptimize,
    StackMap,
    Patchpoint,
}

#[derive(Clone, Copy)]
pub(crate) enum Operand {
    Cell(usize, Representation),
    Constant(i64),
    Local,
}

pub(crate) struct Program {
    /// The type of each cell from 1.
    types: Vec<(&'static str, Representation)>,
    pub(crate) exits: [Vec<Operand>; EXITS],
    attributes: String,
    local: &'static str,
}

impl Operand {
    pub(crate) fn representation(self) -> Representation {
        match self {
            Self::Cell(_, representation) => representation,
            Self::Constant(_) => Representation::I64,
            Self::Local => Representation::U64,
        }
    }

    pub(crate) fn value(self, cells: &[u128]) -> Value {
        let (bits, representation) = match self {
            Self::Cell(cell, representation) => (cells[cell], representation),
            Self::Constant(number) => return Value::Signed(number),
            Self::Local => return Value::Unsigned(cells[0] as u64),
        };
        let unused = 128 - 8 * representation.size();
        match representation {
            Representation::Object => Value::Object(Key::new(bits as usize)),
            Representation::Bool => Value::Bool(bits & 1 != 0),
            Representation::F32 => Value::F32(f32::from_bits(bits as u32)),
            Representation::F64 => Value::F64(f64::from_bits(bits as u64)),
            Representation::V128 => Value::V128(bits),
            Representation::U16 | Representation::U64 => {
                Value::Unsigned((bits << unused >> unused) as u64)
            }
            _ => Value::Signed(((bits as i128) << unused >> unused) as i64),
        }
    }
}

impl Program {
    pub(crate) fn random(random: &mut Rng) -> Self {
        let types: Vec<_> =
            (0..random.usize(1..CELLS)).map(|_| TYPES[random.usize(..10)]).collect();
        let exits = [(); EXITS].map(|()| {
            let operands = (0..random.usize(..120)).map(|_| match random.u8(..12) {
                0 => Operand::Local,
                1 => Operand::Constant(random.i64(..) >> random.u8(..64)),
                _ => {
                    let index = random.usize(..types.len());
                    Operand::Cell(index + 1, types[index].1)
                }
            });
            operands.collect()
        });
        let frame_pointer = ["all", "none"][random.usize(..2)];
        let unwind = ["", "uwtable", "nounwind uwtable(sync)"][random.usize(..3)];
        let locals = ["i64", "[9000 x i64]", "i64, align 128", "i64, i64 %exit, align 64"];
        let attributes = format!(r#"{unwind} "frame-pointer"="{frame_pointer}""#);
        Self { types, exits, attributes, local: locals[random.usize(..4)] }
    }

    /// Cells for it to load: no number is a NaN, and a truth value is 0 or 1.
    pub(crate) fn random_cells(&self, random: &mut Rng) -> Vec<u128> {
        let mut cells = vec![0; 2 * CELLS];
        for (cell, (_, representation)) in cells[1..].iter_mut().zip(&self.types) {
            *cell = match representation {
                Representation::Bool => random.u128(..2),
                Representation::F32 => (random.f32() - 0.5).to_bits().into(),
                Representation::F64 => (random.f64() - 0.5).to_bits().into(),
                other => random.u128(..) >> (128 - 8 * other.size()),
            };
        }
        cells
    }

    fn write(&self, ir: &mut String, index: usize, intrinsic: Intrinsic) -> std::fmt::Result {
        let Self { types, exits, attributes, local } = self;
        let parameters = "ptr %cells, ptr %clobber, i64 %exit";
        writeln!(ir, "define {{ i64, double }} @f{index}({parameters}) {attributes} {{")?;
        writeln!(ir, "%local = alloca {local}\n store volatile ptr %local, ptr %cells")?;
        for (cell, (name, _)) in (1..).zip(types) {
            writeln!(ir, "%from{cell} = getelementptr i128, ptr %cells, i64 {cell}")?;
            writeln!(ir, "%v{cell} = load volatile {name}, ptr %from{cell}")?;
        }
        writeln!(ir, "call void %clobber()")?;
        for (exit, operands) in (1..).zip(exits) {
            writeln!(ir, "%takes{exit} = icmp eq i64 %exit, {exit}")?;
            writeln!(ir, "br i1 %takes{exit}, label %exit{exit}, label %past{exit}\nexit{exit}:")?;
            writeln!(ir, "{}\npast{exit}:", self.exit(exit, operands, intrinsic))?;
        }
        for (cell, (name, _)) in (1..).zip(types) {
            writeln!(ir, "%to{cell} = getelementptr i128, ptr %cells, i64 {}", CELLS + cell)?;
            writeln!(ir, "store volatile {name} %v{cell}, ptr %to{cell}")?;
        }
        writeln!(ir, "ret {{ i64, double }} zeroinitializer\n}}")
    }

    fn exit(&self, exit: usize, operands: &[Operand], intrinsic: Intrinsic) -> String {
        let operands = operands.iter().map(|operand| match *operand {
            Operand::Cell(cell, _) => format!(", {} %v{cell}", self.types[cell - 1].0),
            Operand::Constant(number) => format!(", i64 {number}"),
            Operand::Local => ", ptr %local".to_owned(),
        });
        let operands: String = operands.collect();
        match intrinsic {
            Intrinsic::Deoptimize => format!(
                "%r{exit} = call {{ i64, double }} (...) \
                 @llvm.experimental.deoptimize.sl_i64f64s() \"statepoint-id\"=\"{exit}\" \
                 [ \"deopt\"({}) ]\n ret {{ i64, double }} %r{exit}",
                operands.trim_start_matches(','),
            ),
            Intrinsic::StackMap => format!(
                "call void (i64, i32, ...) @llvm.experimental.stackmap(i64 {exit}, i32 8{operands})\n \
                 br label %past{exit}"
            ),
            Intrinsic::Patchpoint => format!(
                "call anyregcc void (i64, i32, ptr, i32, ...) @llvm.experimental.patchpoint.void(\
                 i64 {exit}, i32 8, ptr null, i32 0{operands})\n br label %past{exit}"
            ),
        }
    }
}

pub(crate) fn module(programs: &[Program], intrinsic: Intrinsic) -> String {
    let mut ir = DECLARATIONS.to_owned();
    for (index, program) in programs.iter().enumerate() {
        program.write(&mut ir, index, intrinsic).unwrap();
    }
    ir
}
