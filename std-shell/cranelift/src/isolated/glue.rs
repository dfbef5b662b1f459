//! The functions that an executor needs besides the module's own.
//!
//! A *trampoline* turns a message of [`Slots`] into a call of a module's function, and a *thunk* turns
//! a call of a host function into such a message. An executor without jitport's isolation service
//! needs a wrapper function for a trampoline, whose result is in memory from `malloc`.

use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{
    AbiParam, Function, InstBuilder, MemFlagsData, Signature, StackSlotData, StackSlotKind,
    TrapCode, Type, UserFuncName, Value, condcodes::IntCC, types,
};
use cranelift_codegen::isa::TargetIsa;
use jitport::Addr;

use super::values::{SLOT_LEN, Slots};

/// The trap for a failed `malloc`, or a host function that gave no results.
const NO_MESSAGE: TrapCode = TrapCode::unwrap_user(1);

/// A `void (void *function, const void *args, void *results)`, for a function of `signature`.
pub(super) fn trampoline(isa: &dyn TargetIsa, signature: &Signature) -> Function {
    build(isa, c_signature(isa, 3, 0), |code, params| {
        let args = code.load(&signature.params, params[1], 0);
        let results = code.enter(signature, params[0], &args);
        code.store(&results, params[2]);
        Vec::new()
    })
}

/// A wrapper function that calls a function of `signature`. Its arguments are that function's
/// address, and then the slots.
pub(super) fn wrapper(isa: &dyn TargetIsa, signature: &Signature, malloc: Addr) -> Function {
    build(isa, c_signature(isa, 2, 2), |code, params| {
        let callee = code.cursor.ins().load(code.pointer, unaligned(), params[0], 0);
        let args = code.load(&signature.params, params[0], size_of::<Addr>());
        let results = code.enter(signature, callee, &args);

        let len = code.constant(Slots::len(&signature.returns) as u64);
        let message = code.call_c(malloc, &[len], 1)[0];
        code.cursor.ins().trapz(message, NO_MESSAGE);
        code.store(&results, message);
        vec![message, len]
    })
}

/// The addresses that a thunk needs to reach its callback.
pub(super) struct CallbackAddresses {
    pub(super) dispatch: Addr,
    pub(super) context: Addr,
    pub(super) tag: Addr,
    pub(super) relay: Relay,
}

/// Who calls the dispatch function, and frees its answer.
#[derive(Clone, Copy)]
pub(super) enum Relay {
    /// This function of the isolation service, since a thunk may be stopped at any instruction.
    Service(Addr),
    Direct {
        free: Addr,
    },
}

/// A function of `signature` that the host carries out. It traps if the host has no results.
pub(super) fn thunk(
    isa: &dyn TargetIsa,
    signature: &Signature,
    callback: &CallbackAddresses,
) -> Function {
    build(isa, signature.clone(), |code, params| {
        let (message, len) = (code.on_stack(params), Slots::len(&signature.params));
        let [context, tag, len] = [callback.context.get(), callback.tag.get(), len as u64]
            .map(|value| code.constant(value));
        let expected = code.constant(Slots::len(&signature.returns) as u64);
        match callback.relay {
            Relay::Service(relay) => {
                let dispatch = code.constant(callback.dispatch.get());
                let answer = code.slots_for(&signature.returns);
                let args = [dispatch, context, tag, message, len, answer, expected];
                let is_whole = code.call_c(relay, &args, 1)[0];
                code.cursor.ins().trapz(is_whole, NO_MESSAGE);
                code.load(&signature.returns, answer, 0)
            }
            Relay::Direct { free } => {
                let answer = code.call_c(callback.dispatch, &[context, tag, message, len], 2);
                let is_whole = code.cursor.ins().icmp(IntCC::Equal, answer[1], expected);
                code.cursor.ins().trapz(is_whole, NO_MESSAGE);
                let results = code.load(&signature.returns, answer[0], 0);
                code.call_c(free, &[answer[0]], 0);
                results
            }
        }
    })
}

/// `pshufb`, for code that may not use SSSE3. No library has it.
pub(super) fn shuffle_bytes(isa: &dyn TargetIsa) -> Function {
    let vectors = |count| vec![AbiParam::new(types::I8X16); count];
    let signature = Signature { params: vectors(2), returns: vectors(1), ..c_signature(isa, 0, 0) };
    build(isa, signature, |code, params| {
        let bytes = code.on_stack(params);
        for offset in 16..32 {
            let pick = code.cursor.ins().sload8(code.pointer, unaligned(), bytes, offset);
            let index = code.cursor.ins().band_imm_s(pick, 15);
            let source = code.cursor.ins().iadd(bytes, index);
            let byte = code.cursor.ins().uload8(code.pointer, unaligned(), source, 0);
            let is_cleared = code.cursor.ins().sshr_imm_s(pick, 7);
            let byte = code.cursor.ins().band_not(byte, is_cleared);
            code.cursor.ins().istore8(unaligned(), byte, bytes, offset);
        }
        code.load(&vectors(1), bytes, SLOT_LEN)
    })
}

/// A function of one block. `body` takes the parameters, and gives the results.
fn build(
    isa: &dyn TargetIsa,
    signature: Signature,
    body: impl FnOnce(&mut Emitter<'_>, &[Value]) -> Vec<Value>,
) -> Function {
    let mut function = Function::with_name_signature(UserFuncName::default(), signature.clone());
    let block = function.dfg.make_block();
    let params = signature.params.iter();
    let params: Vec<_> =
        params.map(|param| function.dfg.append_block_param(block, param.value_type)).collect();
    let mut code =
        Emitter { cursor: FuncCursor::new(&mut function), isa, pointer: isa.pointer_type() };
    code.cursor.insert_block(block);
    let results = body(&mut code, &params);
    code.cursor.ins().return_(&results);
    function
}

struct Emitter<'a> {
    cursor: FuncCursor<'a>,
    isa: &'a dyn TargetIsa,
    pointer: Type,
}

impl Emitter<'_> {
    fn constant(&mut self, value: u64) -> Value {
        self.cursor.ins().iconst(self.pointer, value as i64)
    }

    fn load(&mut self, types: &[AbiParam], message: Value, start: usize) -> Vec<Value> {
        let offsets = (start as i32..).step_by(SLOT_LEN);
        let load = |(param, offset): (&AbiParam, i32)| {
            self.cursor.ins().load(param.value_type, unaligned(), message, offset)
        };
        types.iter().zip(offsets).map(load).collect()
    }

    fn store(&mut self, values: &[Value], message: Value) {
        for (&value, offset) in values.iter().zip((0i32..).step_by(SLOT_LEN)) {
            self.cursor.ins().store(unaligned(), value, message, offset);
        }
    }

    /// The address of room on the stack for a message of `values`.
    fn slots_for<T>(&mut self, values: &[T]) -> Value {
        let slot = StackSlotData::new(StackSlotKind::ExplicitSlot, Slots::len(values) as u32, 4);
        let slot = self.cursor.func.create_sized_stack_slot(slot);
        self.cursor.ins().stack_addr(self.pointer, slot, 0)
    }

    /// Stores `values` in slots on the stack, and gives their address.
    fn on_stack(&mut self, values: &[Value]) -> Value {
        let start = self.slots_for(values);
        self.store(values, start);
        start
    }

    /// Calls the module's code. That may change the pinned register, which C expects to be kept.
    fn enter(&mut self, signature: &Signature, callee: Value, args: &[Value]) -> Vec<Value> {
        let pinned = self.isa.flags().enable_pinned_reg();
        let pinned = pinned.then(|| self.cursor.ins().get_pinned_reg(self.pointer));
        let results = self.call(signature.clone(), callee, args);
        pinned.map(|value| self.cursor.ins().set_pinned_reg(value));
        results
    }

    fn call(&mut self, signature: Signature, callee: Value, args: &[Value]) -> Vec<Value> {
        let signature = self.cursor.func.import_signature(signature);
        let call = self.cursor.ins().call_indirect(signature, callee, args);
        self.cursor.func.dfg.inst_results(call).to_vec()
    }

    fn call_c(&mut self, function: Addr, args: &[Value], results: usize) -> Vec<Value> {
        let callee = self.constant(function.get());
        self.call(c_signature(self.isa, args.len(), results), callee, args)
    }
}

/// A C function that takes and returns pointer-sized integers. A structure of two such integers is
/// returned in the same registers as two results.
fn c_signature(isa: &dyn TargetIsa, params: usize, results: usize) -> Signature {
    let words = |count| vec![AbiParam::new(isa.pointer_type()); count];
    Signature { params: words(params), returns: words(results), call_conv: isa.default_call_conv() }
}

fn unaligned() -> MemFlagsData {
    MemFlagsData::new().with_notrap()
}
