//! Fast paths for the types that the interpreter has seen. Each gives none if it saw a mixture.

use std::mem::offset_of;

use jitport::Addr;
use jitport::runtime::{CacheEntry, CacheKind, InlineCache};
use jitport_cranelift::cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use jitport_cranelift::cranelift_codegen::ir::types::{F32, I32, I64};
use jitport_cranelift::cranelift_codegen::ir::{self, InstBuilder, MemFlagsData};

use super::Translator;
use crate::Result;
use crate::bytecode::{Name, Operator};
use crate::helpers::{self, Reason};
use crate::objects::Object;
use crate::value::{Tag, Value};

/// From a shape to the offset of a field.
const FIELD_CACHE: CacheKind = CacheKind::new(0, 4);

impl Translator<'_, '_> {
    pub(super) fn arithmetic(
        &mut self,
        operator: Operator,
        left: ir::Value,
        right: ir::Value,
    ) -> Result<Option<ir::Value>> {
        let Some(tag) =
            [Tag::Int, Tag::Float].into_iter().find(|&tag| self.has_only_seen(&[tag; 2]))
        else {
            return Ok(None);
        };
        let (left, right) = (self.unbox(left, tag)?, self.unbox(right, tag)?);
        let ins = self.ir.ins();
        let (result, overflowed) = match (tag, operator) {
            (Tag::Int, Operator::Add) => checked(ins.sadd_overflow(left, right)),
            (Tag::Int, Operator::Subtract) => checked(ins.ssub_overflow(left, right)),
            (Tag::Int, Operator::Multiply) => checked(ins.smul_overflow(left, right)),
            (Tag::Int, Operator::Less) => (ins.icmp(IntCC::SignedLessThan, left, right), None),
            (_, Operator::Add) => (ins.fadd(left, right), None),
            (_, Operator::Subtract) => (ins.fsub(left, right), None),
            (_, Operator::Multiply) => (ins.fmul(left, right), None),
            (_, Operator::Less) => (ins.fcmp(FloatCC::LessThan, left, right), None),
        };
        if let Some(overflowed) = overflowed {
            self.exit_if(overflowed, Reason::Overflow, None)?;
        }
        if operator == Operator::Less {
            let (yes, no) = (self.word(Value::TRUE.0), self.word(Value::NIL.0));
            return Ok(Some(self.ir.ins().select(result, yes, no)));
        }
        let bits = self.ir.ins().bitcast(I32, MemFlagsData::new(), result);
        let low = self.ir.ins().uextend(I64, bits);
        let high = self.ir.ins().ishl_imm_s(low, 32);
        Ok(Some(self.ir.ins().bor_imm_s(high, tag as i64)))
    }

    fn unbox(&mut self, value: ir::Value, tag: Tag) -> Result<ir::Value> {
        self.guard_type(value, tag)?;
        let low = self.ir.ins().ushr_imm_s(value, 32);
        let bits = self.ir.ins().ireduce(I32, low);
        let kind = if tag == Tag::Int { I32 } else { F32 };
        Ok(self.ir.ins().bitcast(kind, MemFlagsData::new(), bits))
    }

    /// Gets a field of the first operand, or puts the second there.
    pub(super) fn field(
        &mut self,
        name: Name,
        operands: &[ir::Value],
    ) -> Result<Option<ir::Value>> {
        if !self.has_only_seen(&[Tag::Object]) {
            return Ok(None);
        }
        self.guard_type(operands[0], Tag::Object)?;
        let object = self.ir.ins().iadd_imm_s(operands[0], -(Tag::Object as i64));
        let shape = self.load(I64, object, offset_of!(Object, shape) as i32);
        let offset = self.cached_offset(shape, name)?;
        let is_missing = self.ir.ins().icmp_imm_s(IntCC::Equal, offset, 0);
        self.exit_if(is_missing, Reason::MissingField, None)?;

        let field = self.ir.ins().iadd(object, offset);
        if let Some(&value) = operands.get(1) {
            self.ir.ins().store(MemFlagsData::trusted(), value, field, 0);
        }
        Ok(Some(self.load(I64, field, 0)))
    }

    /// Tries the first way of a new inline cache, and leaves the others to a helper.
    fn cached_offset(&mut self, shape: ir::Value, name: Name) -> Result<ir::Value> {
        self.builder.cache_pool(FIELD_CACHE, 1)?;
        let cache = self.builder.cache(FIELD_CACHE)?.get();
        let entry = self.load_at(I64, Addr::new(cache + InlineCache::WAYS_OFFSET as u64));
        let known = self.load(I64, entry, CacheEntry::KEY_OFFSET as i32);
        let offset = self.load(I64, entry, CacheEntry::PAYLOAD_OFFSET as i32);
        let hits = self.ir.ins().icmp(IntCC::Equal, known, shape);
        let (miss, done) = (self.ir.create_block(), self.ir.create_block());
        self.ir.ins().brif(hits, done, &[offset.into()], miss, &[]);

        self.ir.switch_to_block(miss);
        let words = [self.word(cache), shape, self.word(name as u64)];
        let offset = self.call_helper(helpers::find_field as *const (), &words);
        self.ir.ins().jump(done, &[offset.into()]);
        self.ir.switch_to_block(done);
        Ok(self.ir.append_block_param(done, I64))
    }

    fn has_only_seen(&self, types: &[Tag]) -> bool {
        self.vm.has_only_seen(self.scope().function, self.scope().pc, types)
    }
}

fn checked((result, overflowed): (ir::Value, ir::Value)) -> (ir::Value, Option<ir::Value>) {
    (result, Some(overflowed))
}
