//! One function's whole life in the runtime: its guard fails, and the interpreter finishes the call.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use jitport::heap::Section;
use jitport::runtime::deopt::Ownership::{Borrowed, Uncounted};
use jitport::runtime::deopt::Representation::{Bool, F64, I32, I64, Object, U64};
use jitport::runtime::deopt::{self, Epilogue, Registers, StackMap, Stopped, Value};
use jitport::runtime::{FrameState, Function, Hold, Key, Language, Runtime};
use jitport::{Addr, Os};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tools::Missing;

use crate::object;
use crate::rig::HOST;

pub(crate) fn tests() -> Vec<Trial> {
    jitport_tests::tests![a_failed_guard_gives_the_interpreter_its_frames_and_then_the_code_goes]
}

const INTEGER: Key = Key::new(1).unwrap();
const FLOAT: Key = Key::new(2).unwrap();
const UNBOX: Key = Key::new(3).unwrap();
const WRONG_TYPE: u32 = 7;

#[repr(C)]
struct Boxed {
    of_type: Key,
    payload: u64,
}

#[derive(Debug, PartialEq)]
enum Event {
    GuardFailed { exit: u32, count: u32 },
    Retained(Key),
    Released(Key),
    Frame { state: usize, offset: u32, locals: Vec<Option<Value>>, stack: Vec<Option<Value>> },
}

#[derive(Clone, Default)]
struct Diary(Arc<Mutex<Vec<Event>>>);

impl Diary {
    fn note(&self, event: Event) {
        self.0.lock().unwrap().push(event);
    }

    fn take(&self) -> Vec<Event> {
        mem::take(&mut self.0.lock().unwrap())
    }
}

impl Language<Os> for Diary {
    fn guard_failed(&self, function: &Function, exit: u32, count: u32) {
        self.note(Event::GuardFailed { exit, count });
        if count == 2 {
            function.retire();
        }
    }
}

struct Vm {
    runtime: Runtime,
    diary: Diary,
}

unsafe extern "C" fn deoptimize(vm: *mut c_void, registers: &mut Registers) {
    // SAFETY: the context is the machine, which outlives its code.
    let Vm { runtime, diary } = unsafe { &*vm.cast::<Vm>() };
    let lookup = runtime.lookup();
    let position = lookup.returning_to(Addr::new(registers.return_address)).unwrap();
    let (function, index) = (position.function().hold().unwrap(), position.exit().unwrap().index());
    drop(lookup);
    let exit = function.exits().get(index).unwrap();
    assert_eq!(exit.reason(), WRONG_TYPE);
    // SAFETY: the exit is the one that LLVM recorded for this return address.
    let mut stopped = unsafe { Stopped::in_this_process(registers) };

    let values: Vec<Value> = exit.read(&stopped).map(Result::unwrap).collect();
    let Value::Object(offending) = values[usize::from(exit.guilty().unwrap())] else { panic!() };
    function.guard_failed(index, offending);

    let (retain, release) = (Event::Retained, Event::Released);
    exit.transfer_references(&stopped, |it| diary.note(retain(it)), |it| diary.note(release(it)))
        .unwrap();
    let fill = |slot: Option<u16>| slot.map(|number| values[usize::from(number)]);
    for frame in exit.frames() {
        let (state, offset) = (frame.state().index(), frame.bytecode_offset());
        let (locals, stack) =
            (frame.locals().map(fill).collect(), frame.stack().map(fill).collect());
        diary.note(Event::Frame { state, offset, locals, stack });
    }

    let [Value::Object(Some(boxed)), Value::Signed(factor), ..] = values[..] else { panic!() };
    // SAFETY: the caller passed a box, and keeps it.
    let payload = unsafe { (*ptr::with_exposed_provenance::<Boxed>(boxed.get())).payload };
    let product = (f64::from_bits(payload) * factor as f64) as i64;
    stopped.return_to_caller(exit, product as u64).unwrap();
}

fn compile(vm: &Vm) -> Result<Hold, Missing> {
    let object = object::Object::compile(include_str!("../../programs/guarded.ll"), HOST, &[])?;
    let heap = vm.runtime.heap();
    let mut builder = vm.runtime.builder("scale").unwrap();
    let trampoline = deopt::trampoline(deoptimize, ptr::from_ref(vm).cast_mut().cast());
    let trampoline = builder.owns(heap.publish(&trampoline).unwrap()).unwrap();
    let mut code = heap.draft(Section::Code, object.section(".text").len()).unwrap();
    let linked = object.link(code.addr(), trampoline);
    code.write_at(0, &linked.code).unwrap();

    let map = StackMap::parse(&linked.stack_map, HOST).unwrap();
    let record = map.functions().next().unwrap().records().next().unwrap();
    let after_call = Addr::new(code.addr().get() + u64::from(record.offset()));
    let unbox = builder.inline(FrameState::OUTERMOST, 12, UNBOX).unwrap();
    let meanings = [Object, I32, F64, I64, Bool, Object, I64, U64];
    let mut meanings = meanings.map(|representation| (representation, Uncounted));
    meanings[0].1 = Borrowed;

    let mut exit = builder.exits().draft(WRONG_TYPE).unwrap();
    exit.import(record.deopt_operands().unwrap(), &meanings).unwrap();
    let locals = [Some(0), Some(1), Some(2), None, Some(3)];
    exit.frame(FrameState::OUTERMOST, 12, locals, [Some(4), Some(6)]).unwrap();
    exit.frame(unbox, 4, [Some(0)], [Some(5), Some(7)]).unwrap();
    exit.guilty(5).unwrap();
    exit.return_offset(record.offset()).unwrap();
    exit.epilogue(
        Epilogue::from_eh_frame(HOST, &linked.eh_frame, linked.addr, after_call).unwrap(),
    );
    exit.finish().unwrap();
    Ok(builder.publish(code.publish().unwrap()).unwrap())
}

fn a_failed_guard_gives_the_interpreter_its_frames_and_then_the_code_goes() -> Outcome {
    type Scale = extern "C" fn(&Boxed, i32, f64, extern "C" fn() -> i64) -> i64;
    extern "C" fn ticks() -> i64 {
        1234
    }

    let diary = Diary::default();
    let vm = Vm { runtime: Runtime::new(diary.clone()).unwrap(), diary };
    let function = compile(&vm)?;
    let entry = function.code().start();
    let guard = vm.runtime.enter().unwrap();
    // SAFETY: that is its signature in the source, and it runs under the guard.
    let scale = unsafe { entry.as_function::<Scale>() };

    assert_eq!(scale(&Boxed { of_type: INTEGER, payload: 6 }, -7, 0.5, ticks), -42);
    assert_eq!(vm.diary.take(), []);

    let float = Boxed { of_type: FLOAT, payload: 2.5f64.to_bits() };
    let key = Key::new(ptr::from_ref(&float).expose_provenance()).unwrap();
    assert_eq!(scale(&float, -4, 0.25, ticks), -10);
    let boxed = Some(Value::Object(Some(key)));
    let (factor, weight, now) = (Value::Signed(-4), Value::F64(0.25), Value::Signed(1234));
    let outer = Event::Frame {
        state: 0,
        offset: 12,
        locals: vec![boxed, Some(factor), Some(weight), None, Some(now)],
        stack: vec![Some(Value::Bool(true)), Some(Value::Signed(-3))],
    };
    let inner = Event::Frame {
        state: 1,
        offset: 4,
        locals: vec![boxed],
        stack: vec![Some(Value::Object(Some(FLOAT))), Some(Value::Unsigned(0x0123_4567_89ab_cdef))],
    };
    let failed = Event::GuardFailed { exit: 0, count: 1 };
    assert_eq!(vm.diary.take(), [failed, Event::Retained(key), Event::Retained(key), outer, inner]);
    assert!(function.exits().get(0).unwrap().offenders().iter().eq([(&[FLOAT][..], 1)]));

    // The second failure retires the function while it is on the stack.
    drop(function);
    assert_eq!(scale(&float, 2, 0.0, ticks), 5);
    assert_eq!(vm.diary.take()[0], Event::GuardFailed { exit: 0, count: 2 });
    assert!(vm.runtime.reclaim().bytes > 0);
    drop(guard);
    assert_eq!(vm.runtime.reclaim().bytes, 0);
    assert!(vm.runtime.lookup().at(entry).is_none());
    Ok(())
}
