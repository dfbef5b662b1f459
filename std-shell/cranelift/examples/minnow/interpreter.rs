//! The interpreter, which defines the language and notes the types that it sees.

use jitport::runtime::Key;

use crate::bytecode::{Name, Op};
use crate::value::{Tag, Value, key};
use crate::vm::Vm;

pub(crate) struct Frame {
    pub(crate) function: usize,
    pub(crate) pc: usize,
    pub(crate) registers: Vec<Value>,
}

impl Vm {
    /// A frame at `pc` whose first registers hold `values`.
    pub(crate) fn frame(&self, function: usize, pc: usize, values: &[Value]) -> Frame {
        let mut registers = values.to_vec();
        registers.resize(self.program.functions[function].registers, Value::NIL);
        Frame { function, pc, registers }
    }

    /// Runs `frame` until it returns a value, or yields one and is given back.
    pub(crate) fn interpret(&self, mut frame: Frame) -> (Value, Option<Frame>) {
        let code = &self.program.functions[frame.function].code;
        loop {
            let (pc, registers) = (frame.pc, &mut frame.registers);
            let (op, at) = code[pc];
            frame.pc += 1;
            match op {
                Op::Constant(value) => registers[at] = value,
                Op::Load(variable) => registers[at] = registers[variable],
                Op::Store(variable) => registers[variable] = registers[at],
                Op::Jump(target) => frame.pc = target,
                Op::JumpIfNil(target) if registers[at] == Value::NIL => frame.pc = target,
                Op::JumpIfNil(_) => {}
                Op::Yield => return (registers[at], Some(frame)),
                Op::Return => return (registers[at], None),
                _ => registers[at] = self.perform(frame.function, pc, &registers[at..]),
            }
        }
    }

    /// The result of an operation that needs no frame. Compiled code's slow paths come here too.
    pub(crate) fn perform(&self, function: usize, pc: usize, operands: &[Value]) -> Value {
        match self.program.functions[function].code[pc].0 {
            Op::LoadGlobal(name) => self.globals[name].value.get(),
            Op::StoreGlobal(name) => self.assign(name, operands[0]),
            Op::Binary(operator) => {
                let result = operands[0].apply(operator, operands[1]);
                let types = [operands[0].tag(), operands[1].tag()];
                self.note(function, pc, types);
                if types == [Tag::Int; 2] && result.tag() == Tag::Float {
                    // An overflow counts as a second kind of operands.
                    self.note(function, pc, [Tag::Float; 2]);
                }
                result
            }
            Op::New(shape, count) => self.objects.new_object(key(shape), &operands[..count]),
            op @ (Op::Get(name) | Op::Put(name)) => {
                let object = self.objects.object(operands[0]);
                let field = object
                    .as_ref()
                    .and_then(|object| Some(&object.fields[self.field(object.shape, name)?]));
                self.note(function, pc, [field.map_or(Tag::Nil, |_| Tag::Object)]);
                if let (Op::Put(_), Some(field)) = (op, field) {
                    field.set(operands[1]);
                }
                field.map_or(Value::NIL, |field| field.get())
            }
            Op::Call(name, count) => self.call(name, &operands[..count]),
            Op::Next => self.next(operands[0]),
            Op::Print => {
                self.output.borrow_mut().push(operands[0].to_string());
                operands[0]
            }
            op => unreachable!("{op:?} needs a frame"),
        }
    }

    /// Which field of `shape` has this name.
    pub(crate) fn field(&self, shape: Key, name: Name) -> Option<usize> {
        self.program.shapes[shape.get() - 1].iter().position(|&field| field == name)
    }

    fn note<const N: usize>(&self, function: usize, pc: usize, types: [Tag; N]) {
        // Without memory for a profile, the compiler merely makes no bet here.
        if let Ok(profile) = self.profiles.at(key(function), pc as u32, N) {
            profile.record(&types.map(|tag| key(tag as usize)));
        }
    }

    /// Whether an operation has seen `types`, and nothing else.
    pub(crate) fn has_only_seen(&self, function: usize, pc: usize, types: &[Tag]) -> bool {
        self.profiles.get(key(function), pc as u32).is_some_and(|profile| {
            let (seen, types) = (profile.read(), types.iter().map(|&tag| key(tag as usize)));
            seen.iter().map(|(seen, _)| seen).eq([types.collect::<Vec<_>>()])
        })
    }
}
