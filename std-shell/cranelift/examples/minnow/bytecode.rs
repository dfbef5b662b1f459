//! What a program is compiled to: functions for a register machine.

use crate::value::Value;

pub(crate) type Register = usize;

/// The number of a global's or a field's name.
pub(crate) type Name = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    Add,
    Subtract,
    Multiply,
    Less,
}

/// An operation has one register, which takes its result. Its operands are there and just above.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Op {
    Constant(Value),
    Load(Register),
    Store(Register),
    LoadGlobal(Name),
    StoreGlobal(Name),
    Binary(Operator),
    /// Makes an object of this shape, which has this many fields.
    New(usize, usize),
    Get(Name),
    Put(Name),
    /// Calls a global with this many arguments.
    Call(Name, usize),
    Next,
    Print,
    Jump(usize),
    JumpIfNil(usize),
    Yield,
    Return,
}

impl Op {
    pub(crate) fn operands(self) -> usize {
        match self {
            Self::Constant(_) | Self::Load(_) | Self::LoadGlobal(_) | Self::Jump(_) => 0,
            Self::Binary(_) | Self::Put(_) => 2,
            Self::New(_, count) | Self::Call(_, count) => count,
            _ => 1,
        }
    }
}

/// The registers hold the parameters, the other variables, and then operands.
pub(crate) struct Function {
    pub(crate) name: Name,
    pub(crate) parameters: usize,
    pub(crate) registers: usize,
    /// Whether it yields, so that a call makes a generator.
    pub(crate) is_generator: bool,
    /// Each operation, with its register.
    pub(crate) code: Vec<(Op, Register)>,
}

#[derive(Default)]
pub(crate) struct Program {
    pub(crate) functions: Vec<Function>,
    pub(crate) names: Vec<String>,
    /// The names of each kind of object's fields, in order.
    pub(crate) shapes: Vec<Vec<Name>>,
}
