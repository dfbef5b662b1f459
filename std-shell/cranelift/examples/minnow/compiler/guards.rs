//! Guards, and the exits behind them.

use jitport::Addr;
use jitport::runtime::deopt::{Ownership, Representation};
use jitport_cranelift::cranelift_codegen::ir::condcodes::IntCC;
use jitport_cranelift::cranelift_codegen::ir::types::I32;
use jitport_cranelift::cranelift_codegen::ir::{self, InstBuilder};

use super::Translator;
use crate::Result;
use crate::helpers::{self, Reason};
use crate::value::{TAG_MASK, Tag};

impl Translator<'_, '_> {
    pub(super) fn guard_type(&mut self, value: ir::Value, tag: Tag) -> Result<()> {
        let found = self.ir.ins().band_imm_s(value, TAG_MASK as i64);
        let fails = self.ir.ins().icmp_imm_s(IntCC::NotEqual, found, tag as i64);
        self.exit_if(fails, Reason::WrongType, Some(value))
    }

    /// Precedes whatever relies on an assumption, which may have broken since the function began.
    pub(super) fn guard_still_valid(&mut self) -> Result<()> {
        let word = self.load_at(I32, self.builder.guard_word());
        let fails = self.ir.ins().icmp_imm_s(IntCC::NotEqual, word, 0);
        self.exit_if(fails, Reason::Invalidated, None)
    }

    /// Makes the interpreter redo the current operation and finish the function, if `fails`.
    pub(super) fn exit_if(
        &mut self,
        mut fails: ir::Value,
        reason: Reason,
        guilty: Option<ir::Value>,
    ) -> Result<()> {
        let (index, values) = self.describe_exit(reason, guilty)?;
        if let Some(forced) = &self.vm.forced_exit {
            let forced = self.load_at(I32, Addr::from_ptr(forced));
            let is_forced = self.ir.ins().icmp_imm_s(IntCC::Equal, forced, i64::from(index));
            fails = self.ir.ins().bor(fails, is_forced);
        }
        let (exit, next) = (self.ir.create_block(), self.ir.create_block());
        self.ir.ins().brif(fails, exit, &[], next, &[]);

        self.ir.set_cold_block(exit);
        self.ir.switch_to_block(exit);
        let code = self.word(self.builder.addr().get());
        let words = [code, self.word(index.into()), self.array(&values)];
        let result = self.call_helper(helpers::deoptimize as *const (), &words);
        self.ir.ins().return_(&[result]);
        self.ir.switch_to_block(next);
        Ok(())
    }

    /// Records the live registers of every scope. Gives the exit's index and the words to store.
    fn describe_exit(
        &mut self,
        reason: Reason,
        guilty: Option<ir::Value>,
    ) -> Result<(u32, Vec<ir::Value>)> {
        let (mut exit, mut values) = (self.builder.exits().draft(reason as u32)?, Vec::new());
        for scope in &self.scopes {
            let (op, at) = self.vm.program.functions[scope.function].code[scope.pc];
            let mut locals = Vec::new();
            for &register in &scope.registers[..at + op.operands()] {
                let value = self.ir.use_var(register);
                // A value that several registers hold is stored once.
                let number = match values.iter().position(|&known| known == value) {
                    Some(number) => number as u16,
                    None => {
                        values.push(value);
                        exit.stored(Representation::U64, Ownership::Uncounted)?.0
                    }
                };
                if Some(value) == guilty {
                    exit.guilty(number)?;
                }
                locals.push(Some(number));
            }
            exit.frame(scope.state, scope.pc as u32, locals, [])?;
        }
        Ok((exit.finish()?, values))
    }
}
