//! A file's functions, compiled and loaded into an executor.

use std::collections::HashMap;

use cranelift_reader::{Details, TestFile};
use jitport::controller::Launcher;
use jitport_cranelift::cranelift_codegen::data_value::DataValue;
use jitport_cranelift::cranelift_codegen::ir::entities::AnyEntity;
use jitport_cranelift::cranelift_codegen::ir::{
    ExternalName, Function, GlobalValueData, Inst, InstructionData, Signature, SourceLoc,
    UserExternalName,
};
use jitport_cranelift::cranelift_codegen::isa::OwnedTargetIsa;
use jitport_cranelift::cranelift_codegen::{CodegenError, Context};
use jitport_cranelift::cranelift_module::{FuncId, FuncOrDataId, Linkage, Module, ModuleError};
use jitport_cranelift::{IsolatedModule, JitError};

use super::{FileError, catch_panic};

pub(super) struct Program {
    module: IsolatedModule,
    /// In the file's order. Each has its name as the file spells it, such as `%f` or `u0:1`.
    functions: Vec<FuncId>,
    /// For each imported symbol, without its `%`, the first line that names it.
    imports: HashMap<String, usize>,
}

impl Program {
    pub(super) fn load(file: &TestFile<'_>, isa: OwnedTargetIsa) -> Result<Self, FileError> {
        let module = IsolatedModule::with_isa(Launcher::this_program(), isa);
        let module = module.map_err(FileError::new)?;
        let mut this = Self { module, functions: Vec::new(), imports: HashMap::new() };
        for (function, details) in &file.functions {
            let (name, line) = (function.name.to_string(), details.location.line_number);
            if this.module.get_name(&name).is_some() {
                return Err(FileError::at(line, format!("{name} is defined twice")));
            }
            let id = this.module.declare_function(&name, Linkage::Export, &function.signature);
            this.functions.push(id.map_err(|error| FileError::at(line, reason(&error)))?);
        }
        for ((function, details), id) in file.functions.iter().zip(this.functions.clone()) {
            this.define(id, function, details)?;
        }
        this.module.finalize_definitions().map_err(|error| this.link_error(&error))?;
        Ok(this)
    }

    /// Calls the file's function at `index`. An error is the rest of a sentence about the call.
    pub(super) fn call(&self, index: usize, args: &[DataValue]) -> Result<Vec<DataValue>, String> {
        let outcome = catch_panic(|| self.module.call(self.functions[index], args));
        outcome.map_err(|panic| format!("cannot be called: {panic}"))?.map_err(
            |error| match error {
                JitError::Crashed(mut crash) => match crash.source.take() {
                    Some(line) => format!("stopped at line {}: {crash}", line.bits()),
                    None => format!("stopped: {crash}"),
                },
                other => format!("cannot be called: {other}"),
            },
        )
    }

    fn define(
        &mut self,
        id: FuncId,
        parsed: &Function,
        details: &Details<'_>,
    ) -> Result<(), FileError> {
        let line = |entity| details.map.location(entity).unwrap_or(details.location).line_number;
        // The reader places a declaration on the line that follows it, so a use is a better guide.
        let uses = first_uses(parsed);
        let line = |entity| line(uses.get(&entity).map_or(entity, |&inst| inst.into()));
        let refusal =
            |line, reason| FileError::at(line, format!("cannot compile {}: {reason}", parsed.name));
        let mut context = Context::for_function(parsed.clone());
        self.check_calls(parsed, line)?;
        self.rename_references(&mut context.func, line)?;
        for inst in instructions(parsed) {
            context.func.set_srcloc(inst, SourceLoc::new(line(inst.into()) as u32));
        }
        #[expect(clippy::result_large_err, reason = "the type is Cranelift's")]
        let outcome = catch_panic(|| self.module.define_function(id, &mut context));
        match outcome {
            Ok(Ok(())) => Ok(()),
            Ok(Err(ModuleError::Compilation(CodegenError::Verifier(errors))))
                if !errors.is_empty() =>
            {
                Err(refusal(line(errors.0[0].location), errors.0[0].message.clone()))
            }
            Ok(Err(error)) => Err(refusal(details.location.line_number, reason(&error))),
            Err(panic) => Err(refusal(details.location.line_number, panic)),
        }
    }

    /// A call by another signature than its callee's would give a wrong result and no error.
    fn check_calls(
        &self,
        function: &Function,
        line: impl Fn(AnyEntity) -> usize,
    ) -> Result<(), FileError> {
        for inst in instructions(function) {
            let (InstructionData::Call { func_ref, .. }
            | InstructionData::TryCall { func_ref, .. }) = function.dfg.insts[inst]
            else {
                continue;
            };
            let callee = &function.dfg.ext_funcs[func_ref];
            let name = callee.name.display(Some(&function.params)).to_string();
            if let Some(FuncOrDataId::Func(id)) = self.module.get_name(&name)
                && let defined = &self.module.declarations().get_function_decl(id).signature
                && let Some(declared) = function.dfg.signatures.get(callee.signature)
                && declared != defined
            {
                let message =
                    format!("{name} is called as `{declared}`, and defined as `{defined}`");
                return Err(FileError::at(line(inst.into()), message));
            }
        }
        Ok(())
    }

    /// Puts the module's names for functions and symbols in the place of the file's.
    fn rename_references(
        &mut self,
        function: &mut Function,
        line: impl Fn(AnyEntity) -> usize,
    ) -> Result<(), FileError> {
        let Function { stencil, params, .. } = function;
        let stencil = &mut *stencil;
        let callees = stencil.dfg.ext_funcs.iter_mut().map(|(id, it)| (id.into(), &mut it.name));
        let symbols = stencil.global_values.iter_mut().filter_map(|(id, value)| match value {
            GlobalValueData::Symbol { name, .. } => Some((id.into(), name)),
            _ => None,
        });
        // A gap in the numbering of either is filled with an entry that has no name.
        let gap = ExternalName::testcase("");
        for (entity, name) in callees.chain(symbols) {
            let spelled = name.display(Some(params)).to_string();
            // The reader takes a name such as `%Memset` for a library call, even if the file has it.
            let is_plain = matches!(name, ExternalName::User(_) | ExternalName::TestCase(_));
            if *name != gap && (is_plain || self.module.get_name(&spelled).is_some()) {
                let id = self.declare(&spelled, line(entity))?;
                *name = ExternalName::user(
                    params.ensure_user_func_name(UserExternalName::new(0, id.as_u32())),
                );
            }
        }
        Ok(())
    }

    /// The file's function `name`, or else an import. Only its address matters.
    fn declare(&mut self, name: &str, line: usize) -> Result<FuncId, FileError> {
        let symbol = name.trim_start_matches('%');
        if let Some(FuncOrDataId::Func(id)) =
            self.module.get_name(name).or(self.module.get_name(symbol))
        {
            return Ok(id);
        }
        self.imports.insert(symbol.into(), line);
        let any = Signature::new(self.module.isa().default_call_conv());
        let id = self.module.declare_function(symbol, Linkage::Import, &any);
        id.map_err(|error| FileError::at(line, reason(&error)))
    }

    fn link_error(&self, error: &ModuleError) -> FileError {
        let line = match error {
            ModuleError::Backend(error) => match error.downcast_ref() {
                Some(JitError::Unresolved { symbol, .. }) => self.imports.get(symbol).copied(),
                _ => None,
            },
            _ => None,
        };
        FileError { line, message: reason(error) }
    }
}

fn instructions(function: &Function) -> impl Iterator<Item = Inst> {
    function.layout.blocks().flat_map(|block| function.layout.block_insts(block))
}

/// The first instruction that names each callee and symbol.
fn first_uses(function: &Function) -> HashMap<AnyEntity, Inst> {
    let mut uses = HashMap::new();
    for inst in instructions(function) {
        let entity = match function.dfg.insts[inst] {
            InstructionData::Call { func_ref, .. }
            | InstructionData::TryCall { func_ref, .. }
            | InstructionData::FuncAddr { func_ref, .. } => func_ref.into(),
            InstructionData::UnaryGlobalValue { global_value, .. } => global_value.into(),
            _ => continue,
        };
        uses.entry(entity).or_insert(inst);
    }
    uses
}

/// The message without Cranelift's prefix, such as "Backend error".
fn reason(error: &ModuleError) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}
