//! A function or data object that is defined, and has no address yet.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::{ExternalName, LibCall, SourceLoc, TrapCode};
use cranelift_codegen::isa::TargetIsa;
use cranelift_codegen::{CompiledCode, Context, FinalizedMachReloc, FinalizedRelocTarget};
use cranelift_module::{
    DataDescription, DataId, FuncId, FuncOrDataId, Init, ModuleReloc, ModuleRelocTarget,
};
use jitport::heap::Section;

use crate::JitError;
use crate::error::shown;
use crate::link::{self, Fixup};
use crate::unwind::{self, FrameInfo};

pub(crate) struct Object {
    pub(crate) section: Section,
    pub(crate) align: usize,
    pub(crate) len: usize,
    /// The first bytes, which include every fixup. The rest, up to `len`, are zeros.
    pub(crate) bytes: Box<[u8]>,
    pub(crate) fixups: Box<[Fixup]>,
    /// What each fixup refers to.
    pub(crate) targets: Box<[Target]>,
    pub(crate) metadata: Metadata,
}

/// A function as a compiler gave it, with relocations that have been checked.
#[derive(Clone, Copy)]
pub(crate) struct Code<'a> {
    id: FuncId,
    pub(crate) align: usize,
    pub(crate) bytes: &'a [u8],
    relocs: &'a [ModuleReloc],
}

impl Code<'_> {
    pub(crate) fn references(self) -> impl ExactSizeIterator<Item = (Fixup, Target)> {
        self.relocs.iter().map(move |reloc| reference(Some(self.id), reloc))
    }
}

impl From<Code<'_>> for Object {
    fn from(code: Code<'_>) -> Self {
        let (fixups, targets): (Vec<_>, Vec<_>) = code.references().unzip();
        Self {
            section: Section::Code,
            align: code.align,
            len: code.bytes.len(),
            bytes: code.bytes.into(),
            fixups: fixups.into(),
            targets: targets.into(),
            metadata: Metadata::default(),
        }
    }
}

/// A checked relocation of the function `own`, or of data.
fn reference(own: Option<FuncId>, reloc: &ModuleReloc) -> (Fixup, Target) {
    let (target, offset) = Target::of(&reloc.name).expect("it was checked");
    let addend = reloc.addend.wrapping_add(offset.into());
    let is_own = matches!(target, Target::CodeOf(id) if own == Some(id));
    let fixup = Fixup { offset: reloc.offset, kind: reloc.kind, addend };
    (fixup, if is_own { Target::Itself } else { target })
}

#[derive(Clone, Copy)]
pub(crate) enum Target {
    /// The object's own first byte, even where calls to it go through an entry cell.
    Itself,
    /// The first byte of another function's code.
    CodeOf(FuncId),
    Declared(FuncOrDataId),
    LibCall(LibCall),
}

impl Target {
    /// What `name` stands for, and how far into that.
    pub(crate) fn of(name: &ModuleRelocTarget) -> Option<(Self, u32)> {
        let declared = |item| Some((Self::Declared(item), 0));
        match *name {
            // No id has this number.
            ModuleRelocTarget::User { index: u32::MAX, .. } => None,
            ModuleRelocTarget::User { namespace: 0, index } => {
                declared(FuncOrDataId::Func(FuncId::from_u32(index)))
            }
            ModuleRelocTarget::User { namespace: 1, index } => {
                declared(FuncOrDataId::Data(DataId::from_u32(index)))
            }
            ModuleRelocTarget::LibCall(call) => Some((Self::LibCall(call), 0)),
            ModuleRelocTarget::FunctionOffset(id, offset) => Some((Self::CodeOf(id), offset)),
            ModuleRelocTarget::User { .. } | ModuleRelocTarget::KnownSymbol(_) => None,
        }
    }
}

/// What the compiler knows of a function besides its code. Offsets ascend.
#[derive(Default)]
pub(crate) struct Metadata {
    pub(crate) traps: Box<[(u32, TrapCode)]>,
    /// For each return address, the offsets of the live references from the stack pointer.
    pub(crate) stack_maps: Box<[(u32, Box<[u32]>)]>,
    pub(crate) sources: Box<[(Range<u32>, SourceLoc)]>,
    /// The file whose line numbers those source locations are.
    pub(crate) source_file: Option<Arc<str>>,
    pub(crate) frame_size: u32,
    pub(crate) unwind: Option<FrameInfo>,
    /// In the format of Wasmtime's unwinder, or nothing without that feature.
    pub(crate) exception_table: Box<[u8]>,
}

impl Metadata {
    fn of(code: &CompiledCode, unwind: Option<FrameInfo>) -> Result<Self, JitError> {
        let buffer = &code.buffer;
        let mut traps: Box<[_]> = buffer.traps().iter().map(|it| (it.offset, it.code)).collect();
        traps.sort_by_key(|&(offset, _)| offset);
        let stack_maps = buffer.user_stack_maps().iter();
        let sources = buffer.get_srclocs_sorted().iter().filter(|it| !it.loc.is_default());
        Ok(Self {
            traps,
            stack_maps: stack_maps
                .map(|(offset, _, map)| (*offset, map.entries().map(|(_, slot)| slot).collect()))
                .collect(),
            sources: sources.map(|it| (it.start..it.end, it.loc)).collect(),
            source_file: None,
            frame_size: buffer.frame_layout().map_or(0, |layout| layout.frame_to_fp_offset),
            unwind,
            exception_table: unwind::exception_table(code)?,
        })
    }
}

/// Makes an [`Object`] from what Cranelift gives. `name` is for error messages.
pub(crate) struct ObjectBuilder<'a> {
    pub(crate) isa: &'a dyn TargetIsa,
    pub(crate) name: Cow<'a, str>,
}

/// An id that no declaration has, which stands for the function that is being compiled.
fn anonymous() -> FuncId {
    FuncId::from_u32(u32::MAX - 1)
}

impl ObjectBuilder<'_> {
    pub(crate) fn compile(
        &self,
        context: &mut Context,
        control: &mut ControlPlane,
        with_unwind: bool,
    ) -> Result<Object, JitError> {
        context.compile(self.isa, control).map_err(|error| error.inner)?;
        self.compiled(context, with_unwind)
    }

    pub(crate) fn compiled(
        &self,
        context: &Context,
        with_unwind: bool,
    ) -> Result<Object, JitError> {
        let code = context.compiled_code().ok_or_else(|| self.invalid("has not been compiled"))?;
        let buffer = &code.buffer;
        let convert =
            |reloc: &FinalizedMachReloc| match &reloc.target {
                FinalizedRelocTarget::ExternalName(ExternalName::TestCase(name)) => Err(self
                    .invalid(format_args!("refers to {name}, which the module did not declare"))),
                _ => Ok(ModuleReloc::from_mach_reloc(reloc, &context.func, anonymous())),
            };
        let relocs: Vec<_> = buffer.relocs().iter().map(convert).collect::<Result<_, _>>()?;
        let unwind = if with_unwind { unwind::describe(code, self.isa)? } else { None };
        let object = self.function(anonymous(), buffer.alignment.into(), buffer.data(), &relocs)?;
        Ok(Object { metadata: Metadata::of(code, unwind)?, ..object.into() })
    }

    pub(crate) fn function<'a>(
        &self,
        id: FuncId,
        align: u64,
        bytes: &'a [u8],
        relocs: &'a [ModuleReloc],
    ) -> Result<Code<'a>, JitError> {
        self.check(bytes.len(), relocs)?;
        let least = (self.isa.function_alignment().minimum as usize).max(link::VENEER_LEN);
        Ok(Code { id, align: self.alignment(align.max(1))?.max(least), bytes, relocs })
    }

    pub(crate) fn data(&self, data: &DataDescription, writable: bool) -> Result<Object, JitError> {
        let pointer = if self.isa.pointer_bytes() == 8 { Reloc::Abs8 } else { Reloc::Abs4 };
        let (len, contents) = match &data.init {
            Init::Uninitialized => return Err(self.invalid("is given neither bytes nor a size")),
            Init::Zeros { size } => (*size, &[][..]),
            Init::Bytes { contents } => (contents.len(), &contents[..]),
        };
        let relocs: Vec<_> = data.all_relocs(pointer).collect();
        self.check(len, &relocs)?;
        let (fixups, targets): (Vec<_>, Vec<_>) =
            relocs.iter().map(|reloc| reference(None, reloc)).unzip();
        let mut bytes = contents.to_vec();
        bytes.resize(fixups.iter().map(Fixup::end).fold(contents.len(), usize::max), 0);
        Ok(Object {
            section: if writable { Section::Writable } else { Section::ReadOnly },
            align: self.alignment(data.align.unwrap_or(8))?,
            len,
            bytes: bytes.into(),
            fixups: fixups.into(),
            targets: targets.into(),
            metadata: Metadata::default(),
        })
    }

    fn check(&self, len: usize, relocs: &[ModuleReloc]) -> Result<(), JitError> {
        for &ModuleReloc { offset, kind, addend, ref name } in relocs {
            let fixup = Fixup { offset, kind, addend };
            fixup.check(len).map_err(|reason| fixup.error(&self.name, reason))?;
            if Target::of(name).is_none() {
                return Err(fixup.error(&self.name, "its target is no function or data"));
            }
        }
        Ok(())
    }

    fn alignment(&self, align: u64) -> Result<usize, JitError> {
        let valid = usize::try_from(align).ok().filter(|align| align.is_power_of_two());
        valid
            .ok_or_else(|| self.invalid(format_args!("has the alignment {align}, no power of two")))
    }

    fn invalid(&self, fault: impl std::fmt::Display) -> JitError {
        JitError::Invalid(format!("{} {fault}", shown(&self.name)))
    }
}
