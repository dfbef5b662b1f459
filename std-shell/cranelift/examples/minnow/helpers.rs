//! What compiled code calls. Each takes the [`Vm`], and words.

use std::mem::offset_of;
use std::slice;

use jitport::Addr;
use jitport::runtime::{Function, InlineCache, Key, deopt};

use crate::bytecode::Name;
use crate::interpreter::Frame;
use crate::objects::Object;
use crate::value::{Value, key};
use crate::vm::Vm;

/// Why an exit is taken.
#[derive(Clone, Copy)]
pub(crate) enum Reason {
    WrongType,
    Overflow,
    MissingField,
    Invalidated,
}

const REASONS: [&str; 4] = [
    "exits for a wrong type",
    "exits for an overflow",
    "exits for a missing field",
    "exits after an invalidation",
];

/// What an entry cell holds while its function has no code.
///
/// # Safety
///
/// All the function's arguments are at `arguments`.
pub(crate) unsafe extern "C" fn interpret(vm: &Vm, function: usize, arguments: Addr) -> Value {
    let count = vm.program.functions[function].parameters;
    // SAFETY: the caller's promise.
    let frame = vm.frame(function, 0, unsafe { slice::from_raw_parts(arguments.as_ptr(), count) });
    vm.warm(function);
    vm.interpret(frame).0
}

/// The slow path of any operation.
///
/// # Safety
///
/// All the operation's operands are at `operands`.
pub(crate) unsafe extern "C" fn perform(
    vm: &Vm,
    function: usize,
    pc: usize,
    operands: Addr,
) -> Value {
    let count = vm.program.functions[function].code[pc].0.operands();
    // SAFETY: the caller's promise.
    vm.perform(function, pc, unsafe { slice::from_raw_parts(operands.as_ptr(), count) })
}

/// Where objects of `shape` keep the field `name`, or zero, when a cache's first way has missed.
///
/// # Safety
///
/// `cache` is the calling function's.
pub(crate) unsafe extern "C" fn find_field(vm: &Vm, cache: Addr, shape: Key, name: Name) -> usize {
    // SAFETY: the caller's promise.
    let cache = unsafe { InlineCache::from_addr(cache) };
    let resolve = || {
        vm.count("cache misses");
        Some(offset_of!(Object, fields) + vm.field(shape, name)? * size_of::<Value>())
    };
    let known = vm.runtime.enter().ok().and_then(|guard| cache.get(&guard, shape));
    known.or_else(|| cache.fill(shape, resolve)).unwrap_or(0)
}

/// Rebuilds the frames of an exit and interprets them. Compiled code returns the result at once.
///
/// # Safety
///
/// `code` is the calling function's record, and the values of its exit `index` are at `stored`.
pub(crate) unsafe extern "C" fn deoptimize(
    vm: &Vm,
    code: Addr,
    index: usize,
    stored: Addr,
) -> Value {
    // SAFETY: the caller's promise.
    let (code, index) = (unsafe { Function::from_addr(code) }, index as u32);
    let exit = code.exits().get(index).expect("the compiler made this exit");
    // SAFETY: the caller's promise.
    let stored: &[u8] = unsafe { slice::from_raw_parts(stored.as_ptr(), exit.stored_len()) };
    let read = |value| match value {
        Ok(deopt::Value::Unsigned(word)) => Value(word),
        other => unreachable!("the compiler stores only words, not {other:?}"),
    };
    let values: Vec<_> = exit.read(stored).map(read).collect();
    let value = |number: Option<u16>| number.map_or(Value::NIL, |it| values[usize::from(it)]);

    vm.count(REASONS[exit.reason() as usize]);
    if vm.forced_exit.as_ref().is_none_or(|forced| forced.get() != index) {
        code.guard_failed(index, exit.guilty().map(|it| key(value(Some(it)).tag() as usize)));
    }

    // The innermost frame redoes its operation. Each of the others was in a call.
    let mut outcome: Option<(Value, Option<Frame>)> = None;
    for saved in exit.frames().rev() {
        let function = code.key_of(saved.state()).expect("every frame has a key").get() - 1;
        let registers: Vec<_> = saved.locals().map(value).collect();
        let mut frame = vm.frame(function, saved.bytecode_offset() as usize, &registers);
        if let Some((result, _)) = outcome {
            vm.count("inlined calls finished by the interpreter");
            frame.registers[vm.program.functions[function].code[frame.pc].1] = result;
            frame.pc += 1;
        }
        outcome = Some(vm.interpret(frame));
    }
    let (result, suspended) = outcome.expect("an exit has a frame");
    if suspended.is_some() {
        vm.count("generators taken over by the interpreter");
    }
    vm.handed_over.set(suspended);
    result
}
