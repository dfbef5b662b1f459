//! From bytecode to Cranelift's IR: control flow, calls and generators.

mod guards;
mod speculation;

use std::collections::BTreeMap;

use jitport::Addr;
use jitport::runtime::{Builder, Footer, FrameState, GeneratorState};
use jitport_cranelift::CompiledFunction;
use jitport_cranelift::cranelift_codegen::Context;
use jitport_cranelift::cranelift_codegen::ir::types::{I32, I64};
use jitport_cranelift::cranelift_codegen::ir::{
    self, AbiParam, InstBuilder, MemFlagsData, Signature, StackSlotData, StackSlotKind,
};
use jitport_cranelift::cranelift_codegen::isa::CallConv;
use jitport_cranelift::cranelift_frontend::{
    FunctionBuilder, FunctionBuilderContext, Switch, Variable,
};

use crate::bytecode::{Name, Op};
use crate::value::{Value, key};
use crate::vm::{GLOBALS, Vm};
use crate::{Result, helpers};

/// How many operations may be inlined into one function.
const INLINING_BUDGET: usize = 150;
/// A global whose function has been replaced this often is no longer assumed to stay.
const MAX_REDEFINITIONS: u32 = 3;

const WORD: usize = size_of::<Value>();

/// Compiles `function` and installs it in its entry cell.
pub(crate) fn compile(vm: &Vm, function: usize) -> Result<()> {
    let source = &vm.program.functions[function];
    let mut builder = vm.runtime.builder(&vm.program.names[source.name])?;
    builder.key(key(function));
    builder.install_in(&vm.tiers[function].entry)?;

    let (mut context, mut scratch) = (Context::new(), FunctionBuilderContext::new());
    let convention = vm.isa.default_call_conv();
    context.func.signature = signature(convention, 3);
    let mut ir = FunctionBuilder::new(&mut context.func, &mut scratch);
    let entry = ir.create_block();
    ir.append_block_params_for_function_params(entry);
    ir.switch_to_block(entry);
    let &[vm_addr, _, arguments] = ir.block_params(entry) else { unreachable!("see `Entry`") };

    let mut translator = Translator {
        vm,
        builder,
        ir,
        vm_addr,
        arguments,
        spill_len: 0,
        scopes: Vec::new(),
        resumptions: Vec::new(),
        places: Vec::new(),
        budget: INLINING_BUDGET,
    };
    translator.function(function)?;
    translator.ir.seal_all_blocks();
    let Translator { builder, ir, places, .. } = translator;
    ir.finalize(vm.isa.frontend_config());
    CompiledFunction::new(&vm.runtime, &*vm.isa, &mut context)?
        .locations(|place| places[place.bits() as usize])
        .publish(builder)?;
    Ok(())
}

fn signature(convention: CallConv, words: usize) -> Signature {
    let word = AbiParam::new(I64);
    Signature { params: vec![word; words], returns: vec![word], call_conv: convention }
}

struct Translator<'vm, 'ir> {
    vm: &'vm Vm,
    builder: Builder<'vm>,
    ir: FunctionBuilder<'ir>,
    vm_addr: ir::Value,
    /// Where the arguments are, or a generator's footer.
    arguments: ir::Value,
    /// How far below its footer a generator's registers are saved.
    spill_len: i32,
    /// The function, and each callee that is being inlined.
    scopes: Vec<Scope>,
    /// Where the code goes on from each yield point.
    resumptions: Vec<ir::Block>,
    /// What each of Cranelift's source locations stands for.
    places: Vec<(FrameState, u32)>,
    budget: usize,
}

struct Scope {
    function: usize,
    state: FrameState,
    pc: usize,
    registers: Vec<Variable>,
}

impl Translator<'_, '_> {
    fn function(&mut self, function: usize) -> Result<()> {
        let source = &self.vm.program.functions[function];
        self.open(function, FrameState::OUTERMOST);
        let dispatch = source.is_generator.then(|| self.ir.create_block());
        if let Some(dispatch) = dispatch {
            self.spill_len = self.builder.generator((source.registers * WORD) as u32, 0)? as i32;
            self.ir.ins().jump(dispatch, &[]);
            self.resume_here(source.parameters)?;
        } else {
            self.load_registers(source.parameters, 0);
        }
        let result = self.body()?;
        self.ir.ins().return_(&[result]);
        dispatch.into_iter().for_each(|dispatch| self.dispatch(dispatch));
        Ok(())
    }

    /// Starts a scope, whose registers hold nil.
    fn open(&mut self, function: usize, state: FrameState) {
        let (count, nil) = (self.vm.program.functions[function].registers, self.word(0));
        let registers: Vec<_> = (0..count).map(|_| self.ir.declare_var(I64)).collect();
        registers.iter().for_each(|&register| self.ir.def_var(register, nil));
        self.scopes.push(Scope { function, state, pc: 0, registers });
    }

    /// Translates the innermost scope's function, and gives its result.
    fn body(&mut self) -> Result<ir::Value> {
        let code = &self.vm.program.functions[self.scope().function].code;
        let mut labels = BTreeMap::new();
        for (op, _) in code {
            if let Op::Jump(target) | Op::JumpIfNil(target) = *op {
                labels.entry(target).or_insert_with(|| self.ir.create_block());
            }
        }
        for (pc, &(op, at)) in code.iter().enumerate() {
            if let Some(&label) = labels.get(&pc) {
                if pc == 0 || !matches!(code[pc - 1].0, Op::Jump(_)) {
                    self.ir.ins().jump(label, &[]);
                }
                self.ir.switch_to_block(label);
            }
            self.scopes.last_mut().expect("a scope is open").pc = pc;
            self.ir.set_srcloc(ir::SourceLoc::new(self.places.len() as u32));
            self.places.push((self.scope().state, pc as u32));
            let operands: Vec<_> = (at..at + op.operands()).map(|at| self.get(at)).collect();
            match op {
                Op::Store(variable) => self.set(variable, operands[0]),
                Op::Jump(target) => _ = self.ir.ins().jump(labels[&target], &[]),
                Op::JumpIfNil(target) => {
                    let next = self.ir.create_block();
                    self.ir.ins().brif(operands[0], next, &[], labels[&target], &[]);
                    self.ir.switch_to_block(next);
                }
                Op::Yield => self.suspend(at + 1, operands[0])?,
                Op::Return => return Ok(operands[0]),
                _ => {
                    let result = self.expression(op, &operands)?;
                    self.set(at, result);
                }
            }
        }
        unreachable!("a function ends by returning")
    }

    fn expression(&mut self, op: Op, operands: &[ir::Value]) -> Result<ir::Value> {
        let fast = match op {
            Op::Constant(value) => Some(self.word(value.0)),
            Op::Load(variable) => Some(self.get(variable)),
            Op::LoadGlobal(name) => Some(self.global(name)?),
            Op::Call(name, _) => self.known_call(name, operands)?,
            Op::Binary(operator) => self.arithmetic(operator, operands[0], operands[1])?,
            Op::Get(name) | Op::Put(name) => self.field(name, operands)?,
            _ => None,
        };
        Ok(fast.unwrap_or_else(|| {
            let &Scope { function, pc, .. } = self.scope();
            let words = [self.word(function as u64), self.word(pc as u64), self.array(operands)];
            self.call_helper(helpers::perform as *const (), &words)
        }))
    }

    /// An empty cell holds zero, which is nil, so this needs no slow path.
    fn global(&mut self, name: Name) -> Result<ir::Value> {
        let look_up = |_| self.vm.globals[name].value.get().key();
        let cell = self.vm.runtime.globals().cell(GLOBALS, key(name), None, look_up)?;
        let cell = self.builder.reads(&cell)?;
        Ok(self.load_at(I64, cell))
    }

    /// Bets that the global `name` keeps its function, and inlines that or calls through its cell.
    fn known_call(&mut self, name: Name, arguments: &[ir::Value]) -> Result<Option<ir::Value>> {
        let (vm, global) = (self.vm, &self.vm.globals[name]);
        let is_plain = |&callee: &usize| !vm.program.functions[callee].is_generator;
        let callee = vm.callee(name, arguments.len()).filter(is_plain);
        let Some(callee) = callee.filter(|_| global.redefinitions.get() < MAX_REDEFINITIONS) else {
            return Ok(None);
        };
        // Only this thread assigns. If others did, this would have to precede reading the global.
        self.builder.assume(&global.is_unchanged)?;
        self.guard_still_valid()?;

        let Some(left) = self.budget.checked_sub(vm.program.functions[callee].code.len()) else {
            let cell = self.builder.calls_through(&vm.tiers[callee].entry)?;
            let entry = self.load_at(I64, cell);
            let words = [self.word(callee as u64), self.array(arguments)];
            vm.count("calls linked through an entry cell");
            return Ok(Some(self.call(entry, &words)));
        };
        self.budget = left;
        let &Scope { state, pc, .. } = self.scope();
        let state = self.builder.inline(state, pc as u32, key(callee))?;
        self.open(callee, state);
        arguments.iter().enumerate().for_each(|(at, &argument)| self.set(at, argument));
        let result = self.body()?;
        self.scopes.pop();
        vm.count("calls inlined");
        Ok(Some(result))
    }

    /// Yields `value`, with the first `live` registers saved in the generator's frame.
    fn suspend(&mut self, live: usize, value: ir::Value) -> Result<()> {
        let (footer, flags) = (self.arguments, MemFlagsData::trusted());
        for at in 0..live {
            let (register, offset) = (self.get(at), (at * WORD) as i32 - self.spill_len);
            self.ir.ins().store(flags, register, footer, offset);
        }
        for (offset, number) in [
            (Footer::STATE_OFFSET, GeneratorState::Suspended as i64),
            (Footer::YIELD_POINT_OFFSET, self.resumptions.len() as i64),
        ] {
            let number = self.ir.ins().iconst(I32, number);
            self.ir.ins().store(flags, number, footer, offset as i32);
        }
        self.ir.ins().return_(&[value]);
        self.resume_here(live)
    }

    fn resume_here(&mut self, live: usize) -> Result<()> {
        let slots: Vec<_> = (0..live).map(|at| (at * WORD) as u32).collect();
        self.builder.yield_point(0, &slots, None)?;
        let block = self.ir.create_block();
        self.resumptions.push(block);
        self.ir.switch_to_block(block);
        self.load_registers(live, -self.spill_len);
        Ok(())
    }

    /// Cranelift's functions have one entry, so a generator's branches on its yield point.
    fn dispatch(&mut self, block: ir::Block) {
        self.ir.switch_to_block(block);
        let point = self.load(I32, self.arguments, Footer::YIELD_POINT_OFFSET as i32);
        let mut switch = Switch::new();
        (0..).zip(&self.resumptions).for_each(|(point, &block)| switch.set_entry(point, block));
        switch.emit(&mut self.ir, point, self.resumptions[0]);
    }

    fn load_registers(&mut self, count: usize, offset: i32) {
        for at in 0..count {
            let value = self.load(I64, self.arguments, offset + (at * WORD) as i32);
            self.set(at, value);
        }
    }

    fn scope(&self) -> &Scope {
        self.scopes.last().expect("a scope is open")
    }

    fn get(&mut self, register: usize) -> ir::Value {
        self.ir.use_var(self.scope().registers[register])
    }

    fn set(&mut self, register: usize, value: ir::Value) {
        self.ir.def_var(self.scope().registers[register], value);
    }

    fn word(&mut self, word: u64) -> ir::Value {
        self.ir.ins().iconst(I64, word.cast_signed())
    }

    fn load(&mut self, kind: ir::Type, base: ir::Value, offset: i32) -> ir::Value {
        self.ir.ins().load(kind, MemFlagsData::trusted(), base, offset)
    }

    /// Loads what another thread may store.
    fn load_at(&mut self, kind: ir::Type, addr: Addr) -> ir::Value {
        let addr = self.word(addr.get());
        self.ir.ins().atomic_load(kind, MemFlagsData::trusted(), addr)
    }

    /// Puts `words` on the stack, and gives their address.
    fn array(&mut self, words: &[ir::Value]) -> ir::Value {
        let slot = StackSlotData::new(StackSlotKind::ExplicitSlot, (words.len() * WORD) as u32, 3);
        let slot = self.ir.create_sized_stack_slot(slot);
        let start = self.ir.ins().stack_addr(I64, slot, 0);
        for (at, &word) in words.iter().enumerate() {
            self.ir.ins().store(MemFlagsData::trusted(), word, start, (at * WORD) as i32);
        }
        start
    }

    fn call(&mut self, callee: ir::Value, words: &[ir::Value]) -> ir::Value {
        let words = [&[self.vm_addr], words].concat();
        let signature = signature(self.ir.func.signature.call_conv, words.len());
        let signature = self.ir.import_signature(signature);
        let call = self.ir.ins().call_indirect(signature, callee, &words);
        self.ir.inst_results(call)[0]
    }

    fn call_helper(&mut self, helper: *const (), words: &[ir::Value]) -> ir::Value {
        let helper = self.word(Addr::from_ptr(helper).get());
        self.call(helper, words)
    }
}
