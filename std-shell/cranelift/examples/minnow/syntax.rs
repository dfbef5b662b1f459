//! From text to bytecode.
//!
//! | Form | Meaning |
//! |---|---|
//! | `(def NAME (PARAMETER...) BODY...)` | A global function. If it has a `(yield VALUE)`, calling it makes a generator. |
//! | `(NAME ARGUMENT...)` | Calls whichever function the global holds now. |
//! | `(set NAME VALUE)`, `(global NAME VALUE)` | Assigns a variable, or a global. |
//! | `(+ A B)`, `-`, `*`, `<` | On 32-bit integers, which become floats when they overflow. |
//! | `(if TEST THEN ELSE)`, `(while TEST BODY...)`, `(do BODY...)` | Only `nil` is false. |
//! | `(new (FIELD...) VALUE...)`, `(get FIELD OBJECT)`, `(put FIELD OBJECT VALUE)` | Objects of up to four fields. |
//! | `(next GENERATOR)`, `(print VALUE)` | `next` gives `nil` at the end. |
//!
//! An operation on the wrong type gives `nil`. Garbage is collected only when `main` returns, and
//! endless recursion overflows the stack.

use std::iter::Peekable;

use crate::bytecode::{Function, Name, Op, Operator, Program, Register};
use crate::objects::MAX_FIELDS;
use crate::value::Value;

const MAX_NESTING: usize = 100;

enum Form<'a> {
    Atom(&'a str),
    List(Vec<Form<'a>>),
}
use Form::{Atom, List};

pub(crate) fn parse(source: &str) -> Result<Program, String> {
    let source = source.trim_start_matches('\u{feff}');
    let lines = source.lines().map(|line| line.split(';').next().unwrap_or_default());
    let text = lines.collect::<Vec<_>>().join(" ").replace('(', " ( ").replace(')', " ) ");
    let (mut tokens, mut program) = (text.split_whitespace().peekable(), Program::default());
    while tokens.peek().is_some() {
        let function = match &read(&mut tokens, 0)? {
            List(forms)
                if let [Atom("def"), Atom(name), List(parameters), body @ ..] = &forms[..] =>
            {
                define(&mut program, name, parameters, body).map_err(|why| format!("{name}: {why}"))
            }
            _ => Err("expected (def NAME (PARAMETER...) BODY...)".into()),
        }?;
        program.functions.push(function);
    }
    Ok(program)
}

fn read<'a>(
    tokens: &mut Peekable<impl Iterator<Item = &'a str>>,
    depth: usize,
) -> Result<Form<'a>, String> {
    match tokens.next().ok_or("a `)` is missing")? {
        ")" => Err("there is a `)` too many".into()),
        "(" if depth == MAX_NESTING => Err(format!("forms nest over {MAX_NESTING} deep")),
        "(" => {
            let mut forms = Vec::new();
            while tokens.next_if_eq(&")").is_none() {
                forms.push(read(tokens, depth + 1)?);
            }
            Ok(List(forms))
        }
        atom => Ok(Atom(atom)),
    }
}

fn define(
    program: &mut Program,
    name: &str,
    parameters: &[Form<'_>],
    body: &[Form<'_>],
) -> Result<Function, String> {
    let mut variables = parameters.iter().map(word).collect::<Result<_, _>>()?;
    find_variables(body, &mut variables);
    let result = variables.len();
    let mut emitter = Emitter { program, variables, code: Vec::new() };
    emitter.sequence(body, result)?;
    emitter.code.push((Op::Return, result));
    let (name, code) = (emitter.name(name), emitter.code);
    Ok(Function {
        name,
        parameters: parameters.len(),
        registers: code.iter().map(|(_, register)| register + 1).max().unwrap_or_default(),
        is_generator: code.iter().any(|(op, _)| matches!(op, Op::Yield)),
        code,
    })
}

/// Whatever is `set` anywhere in a function is a variable all through it.
fn find_variables<'a>(forms: &[Form<'a>], variables: &mut Vec<&'a str>) {
    if let [Atom("set"), Atom(name), ..] = forms {
        number_in(variables, name);
    }
    for form in forms {
        if let List(forms) = form {
            find_variables(forms, variables);
        }
    }
}

fn word<'a>(form: &Form<'a>) -> Result<&'a str, String> {
    if let Atom(word) = form { Ok(word) } else { Err("expected a name".into()) }
}

fn number_in<T: PartialEq>(table: &mut Vec<T>, item: T) -> usize {
    table.iter().position(|known| *known == item).unwrap_or_else(|| {
        table.push(item);
        table.len() - 1
    })
}

struct Emitter<'a> {
    program: &'a mut Program,
    variables: Vec<&'a str>,
    code: Vec<(Op, Register)>,
}

impl Emitter<'_> {
    fn name(&mut self, name: &str) -> Name {
        number_in(&mut self.program.names, name.into())
    }

    fn variable(&self, name: &str) -> Option<Register> {
        self.variables.iter().position(|variable| *variable == name)
    }

    /// Adds `op`, and returns its place.
    fn emit(&mut self, op: Op, register: Register) -> usize {
        self.code.push((op, register));
        self.code.len() - 1
    }

    fn sequence(&mut self, forms: &[Form<'_>], to: Register) -> Result<(), String> {
        if forms.is_empty() {
            self.emit(Op::Constant(Value::NIL), to);
        }
        forms.iter().try_for_each(|form| self.expression(form, to))
    }

    /// Leaves the value of `form` in `to`, and may use the registers above.
    fn expression(&mut self, form: &Form<'_>, to: Register) -> Result<(), String> {
        let forms = match form {
            Atom(atom) => {
                let op = self.atom(atom);
                self.emit(op, to);
                return Ok(());
            }
            List(forms) => &forms[..],
        };
        match forms {
            [Atom("do"), body @ ..] => self.sequence(body, to)?,
            [Atom("if"), condition, then, otherwise] => {
                self.expression(condition, to)?;
                let test = self.emit(Op::JumpIfNil(0), to);
                self.expression(then, to)?;
                let skip = self.emit(Op::Jump(0), to);
                self.expression(otherwise, to)?;
                self.code[test].0 = Op::JumpIfNil(skip + 1);
                self.code[skip].0 = Op::Jump(self.code.len());
            }
            [Atom("while"), condition, body @ ..] => {
                let top = self.code.len();
                self.expression(condition, to)?;
                let test = self.emit(Op::JumpIfNil(0), to);
                self.sequence(body, to)?;
                self.code[test].0 = Op::JumpIfNil(self.emit(Op::Jump(top), to) + 1);
            }
            _ => {
                let op = self.operation(forms)?;
                let operands = &forms[forms.len() - op.operands()..];
                operands.iter().zip(to..).try_for_each(|(form, to)| self.expression(form, to))?;
                self.emit(op, to);
            }
        }
        Ok(())
    }

    fn atom(&mut self, atom: &str) -> Op {
        match atom {
            "nil" => Op::Constant(Value::NIL),
            _ if let Some(register) = self.variable(atom) => Op::Load(register),
            _ if let Ok(number) = atom.parse() => Op::Constant(Value::int(number)),
            _ if let Ok(number) = atom.parse() => Op::Constant(Value::float(number)),
            _ => Op::LoadGlobal(self.name(atom)),
        }
    }

    /// The operation of a form that evaluates all its operands, which end it.
    fn operation(&mut self, forms: &[Form<'_>]) -> Result<Op, String> {
        Ok(match forms {
            [Atom("+"), _, _] => Op::Binary(Operator::Add),
            [Atom("-"), _, _] => Op::Binary(Operator::Subtract),
            [Atom("*"), _, _] => Op::Binary(Operator::Multiply),
            [Atom("<"), _, _] => Op::Binary(Operator::Less),
            [Atom("set"), Atom(name), _] if let Some(at) = self.variable(name) => Op::Store(at),
            [Atom("global"), Atom(name), _] => Op::StoreGlobal(self.name(name)),
            [Atom("new"), List(fields), values @ ..]
                if fields.len() == values.len() && fields.len() <= MAX_FIELDS =>
            {
                let names = fields.iter().map(|field| Ok(self.name(word(field)?)));
                let shape = names.collect::<Result<_, String>>()?;
                Op::New(number_in(&mut self.program.shapes, shape), values.len())
            }
            [Atom("get"), Atom(field), _] => Op::Get(self.name(field)),
            [Atom("put"), Atom(field), _, _] => Op::Put(self.name(field)),
            [Atom("next"), _] => Op::Next,
            [Atom("print"), _] => Op::Print,
            [Atom("yield"), _] => Op::Yield,
            [Atom(word), ..] if KEYWORDS.contains(word) => {
                return Err(format!("`{word}` has the wrong operands"));
            }
            [Atom(name), arguments @ ..] => Op::Call(self.name(name), arguments.len()),
            _ => return Err("a form must start with a name".into()),
        })
    }
}

const KEYWORDS: [&str; 15] = [
    "+", "-", "*", "<", "def", "get", "global", "if", "new", "next", "print", "put", "set",
    "while", "yield",
];
