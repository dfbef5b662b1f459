//! The state of a running program, and the choice between its two tiers.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use jitport::heap::CodeHeap;
use jitport::runtime::{
    Assumption, EntryCell, Function, GeneratorState, Keep, Key, Language, Profiles, Runtime,
    RuntimeError,
};
use jitport::tools::Tools;
use jitport::{Addr, Os};
use jitport_cranelift::cranelift_codegen::isa::OwnedTargetIsa;
use jitport_cranelift::{JitError, host_isa};

use crate::bytecode::{Name, Program};
use crate::interpreter::Frame;
use crate::objects::{Objects, Suspended};
use crate::value::{Tag, Value, key};
use crate::{Result, compiler, helpers};

/// Code is given up when one of its guards has failed this often.
const PATIENCE: u32 = 3;

/// The one namespace of globals.
pub(crate) const GLOBALS: Key = Key::new(1).unwrap();

/// Both tiers are entered with a function's number, and the address of its arguments. A compiled
/// generator gets that of its frame instead.
pub(crate) type Entry = unsafe extern "C" fn(&Vm, usize, Addr) -> Value;

pub(crate) struct Vm {
    pub(crate) program: Program,
    pub(crate) globals: Vec<Global>,
    pub(crate) tiers: Vec<Tier>,
    pub(crate) objects: Objects,
    pub(crate) profiles: Profiles,
    pub(crate) runtime: Runtime,
    pub(crate) isa: OwnedTargetIsa,
    /// What an entry cell falls back to.
    interpreter: Addr,
    /// How many interpreted calls get a function compiled.
    pub(crate) threshold: u32,
    /// For tests: makes code that takes the exit with this index whether or not its guard holds.
    pub(crate) forced_exit: Option<Cell<u32>>,
    /// The frame of a generator that has just left compiled code and then yielded.
    pub(crate) handed_over: Cell<Option<Frame>>,
    pub(crate) output: RefCell<Vec<String>>,
    pub(crate) events: RefCell<BTreeMap<&'static str, u64>>,
}

pub(crate) struct Global {
    pub(crate) value: Cell<Value>,
    /// That it still holds the same function.
    pub(crate) is_unchanged: Assumption,
    pub(crate) redefinitions: Cell<u32>,
}

pub(crate) struct Tier {
    pub(crate) entry: EntryCell,
    heat: Cell<u32>,
}

struct Minnow;

impl Language<Os> for Minnow {
    fn guard_failed(&self, function: &Function, _exit: u32, count: u32) {
        // The interpreter has seen the new types by now, so the next version will allow for them.
        if count == PATIENCE {
            function.invalidate();
        }
    }
}

impl Vm {
    pub(crate) fn new(program: Program, threshold: u32) -> Result<Self> {
        let tools = Tools::new().unwinder(true).gdb(true);
        let runtime = Runtime::observed(CodeHeap::new()?, Minnow, tools)?;
        let global = |_| {
            let is_unchanged = runtime.assumption()?;
            Ok(Global { value: Cell::default(), is_unchanged, redefinitions: Cell::default() })
        };
        let interpreter = Addr::from_ptr(helpers::interpret as Entry as *const ());
        let tier = |_| Ok(Tier { entry: runtime.entry_cell(interpreter)?, heat: Cell::default() });
        let vm = Self {
            globals: program.names.iter().map(global).collect::<Result<_>>()?,
            tiers: program.functions.iter().map(tier).collect::<Result<_>>()?,
            objects: Objects::default(),
            profiles: Profiles::new(&Os, Keep::First),
            program,
            runtime,
            isa: host_isa(&[("opt_level", "speed")])?,
            interpreter,
            threshold,
            forced_exit: None,
            handed_over: Cell::default(),
            output: RefCell::default(),
            events: RefCell::default(),
        };
        for (function, number) in vm.program.functions.iter().zip(0..) {
            vm.assign(function.name, Value::new(Tag::Function, number));
        }
        Ok(vm)
    }

    /// Calls `main`, collects garbage, and gives what was printed.
    pub(crate) fn run(&self) -> Result<Vec<String>> {
        let main = self.program.names.iter().position(|name| name == "main");
        self.call(main.ok_or("there is no `main`")?, &[]);
        self.objects.collect(self.globals.iter().map(|global| global.value.get()).collect());
        Ok(self.output.take())
    }

    pub(crate) fn count(&self, event: &'static str) {
        *self.events.borrow_mut().entry(event).or_default() += 1;
    }

    pub(crate) fn assign(&self, name: Name, value: Value) -> Value {
        let global = &self.globals[name];
        let old = global.value.replace(value);
        self.runtime.globals().assign(GLOBALS, key(name), value.key());
        if old != value && old.tag() == Tag::Function {
            global.redefinitions.update(|count| count.saturating_add(1));
            global.is_unchanged.invalidate();
        }
        value
    }

    /// The function that the global `name` holds, if it takes `count` arguments.
    pub(crate) fn callee(&self, name: Name, count: usize) -> Option<usize> {
        let function = self.globals[name].value.get().payload(Tag::Function)? as usize;
        (self.program.functions[function].parameters == count).then_some(function)
    }

    pub(crate) fn call(&self, name: Name, arguments: &[Value]) -> Value {
        let Some(function) = self.callee(name, arguments.len()) else { return Value::NIL };
        if self.program.functions[function].is_generator {
            return self.objects.new_generator(self.start(function, arguments));
        }
        let guard = self.runtime.enter().expect("memory for a thread's record");
        let entry = self.tiers[function].entry.load(&guard);
        // A guard holds up all reclamation, so a long-lived interpreted `main` must not keep one.
        let _guard = (entry != self.interpreter).then_some(guard);
        // SAFETY: the cell holds an `Entry`, which the guard keeps, and the arguments are all there.
        unsafe { entry.as_function::<Entry>()(self, function, Addr::from_ptr(arguments)) }
    }

    /// Counts an interpreted call of `function`, and compiles it if that makes it hot.
    pub(crate) fn warm(&self, function: usize) {
        let heat = &self.tiers[function].heat;
        heat.update(|heat| heat.saturating_add(1));
        if heat.get() > self.threshold {
            heat.set(0);
            match compiler::compile(self, function) {
                Ok(()) => self.count("functions compiled"),
                Err(error)
                    if let Some(JitError::Runtime(RuntimeError::AssumptionBroken)) =
                        error.downcast_ref() =>
                {
                    self.count("compilations overtaken by an invalidation");
                }
                Err(error) => {
                    self.count("compilations failed");
                    eprintln!("minnow: {error}");
                }
            }
        }
    }

    /// A new generator's frame. A compiled one starts as if suspended at yield point 0.
    fn start(&self, function: usize, arguments: &[Value]) -> Suspended {
        let compiled = self.tiers[function].entry.function().and_then(|code| {
            let mut frame = self.runtime.enter().ok()?.generator(&code, None).ok()?;
            frame
                .spill_mut()
                .iter_mut()
                .zip(arguments)
                .for_each(|(slot, it)| *slot = it.0 as usize);
            frame.suspend(0).ok()?;
            Some(Suspended::Compiled(frame))
        });
        compiled.unwrap_or_else(|| {
            self.warm(function);
            Suspended::Interpreted(self.frame(function, 0, arguments))
        })
    }

    /// What `generator` yields next, or nil once it has ended.
    pub(crate) fn next(&self, generator: Value) -> Value {
        let Some(generator) = self.objects.generator(generator) else { return Value::NIL };
        let (value, suspended) = match generator.take() {
            None => return Value::NIL,
            Some(Suspended::Interpreted(frame)) => {
                let (value, frame) = self.interpret(frame);
                (value, frame.map(Suspended::Interpreted))
            }
            Some(Suspended::Compiled(mut frame)) => {
                let guard = self.runtime.enter().expect("memory for a thread's record");
                let entry = frame.resume().expect("it is suspended");
                // SAFETY: that is an `Entry`, which the frame keeps even if it has been invalidated.
                let value = unsafe { entry.as_function::<Entry>()(self, 0, frame.addr()) };
                if frame.state() == GeneratorState::Suspended {
                    (value, Some(Suspended::Compiled(frame)))
                } else {
                    guard.recycle(frame);
                    (value, self.handed_over.take().map(Suspended::Interpreted))
                }
            }
        };
        let value = suspended.as_ref().map_or(Value::NIL, |_| value);
        generator.replace(suspended);
        value
    }
}
