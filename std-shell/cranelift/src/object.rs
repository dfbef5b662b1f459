//! A function or data object that is defined, and has no address yet.

use std::borrow::Cow;
use std::ops::Range;

use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::{ExternalName, LibCall, SourceLoc};
use cranelift_codegen::isa::TargetIsa;
use cranelift_codegen::{Context, FinalizedRelocTarget};
use cranelift_module::{
    DataDescription, DataId, FuncId, FuncOrDataId, Init, ModuleReloc, ModuleRelocTarget,
    ModuleResult,
};
use jitport::heap::Section;

use crate::error::shown;
use crate::link::{self, Fixup};
use crate::unwind::{self, FrameInfo};
use crate::{Error, sites};

pub(crate) struct Object {
    pub(crate) section: Section,
    pub(crate) align: usize,
    pub(crate) len: usize,
    /// Zeros follow, up to `len`. Every fixup lies inside.
    pub(crate) bytes: Box<[u8]>,
    pub(crate) fixups: Box<[Fixup]>,
    /// What each fixup refers to.
    pub(crate) targets: Box<[Target]>,
    pub(crate) notes: Notes,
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

/// What the compiler knows of a function besides its code.
#[derive(Default)]
pub(crate) struct Notes {
    /// As [`sites`] has them.
    pub(crate) sites: Box<[u8]>,
    /// In order, with gaps.
    pub(crate) sources: Box<[(Range<u32>, SourceLoc)]>,
    pub(crate) frame_size: u32,
    pub(crate) unwind: Option<FrameInfo>,
}

/// Makes the objects of one name, which is for errors.
pub(crate) struct Maker<'a> {
    pub(crate) isa: &'a dyn TargetIsa,
    pub(crate) name: Cow<'a, str>,
}

/// No declaration has it, so it can stand for the function that is being compiled.
fn anonymous() -> FuncId {
    FuncId::from_u32(u32::MAX - 1)
}

impl Maker<'_> {
    pub(crate) fn compile(
        &self,
        context: &mut Context,
        control: &mut ControlPlane,
        with_unwind: bool,
    ) -> ModuleResult<Object> {
        context.compile(self.isa, control)?;
        let code = context.compiled_code().expect("it has just been compiled");
        let buffer = &code.buffer;
        let convert =
            |reloc: &cranelift_codegen::FinalizedMachReloc| match &reloc.target {
                FinalizedRelocTarget::ExternalName(ExternalName::TestCase(name)) => Err(self
                    .invalid(format_args!("refers to {name}, which the module did not declare"))),
                _ => Ok(ModuleReloc::from_mach_reloc(reloc, &context.func, anonymous())),
            };
        let relocs: Vec<_> = buffer.relocs().iter().map(convert).collect::<Result<_, _>>()?;
        let sources = buffer.get_srclocs_sorted().iter().filter(|range| !range.loc.is_default());
        let notes = Notes {
            sites: sites::encode(code),
            sources: sources.map(|range| (range.start..range.end, range.loc)).collect(),
            frame_size: buffer.frame_layout().map_or(0, |layout| layout.frame_to_fp_offset),
            unwind: if with_unwind { unwind::describe(code, self.isa)? } else { None },
        };
        let object = self.function(anonymous(), buffer.alignment.into(), buffer.data(), &relocs)?;
        Ok(Object { notes, ..object })
    }

    pub(crate) fn function(
        &self,
        id: FuncId,
        align: u64,
        bytes: &[u8],
        relocs: &[ModuleReloc],
    ) -> Result<Object, Error> {
        let least = u64::from(self.isa.function_alignment().minimum).max(link::VENEER_LEN as u64);
        let (fixups, targets) = self.references(Some(id), bytes.len(), relocs)?;
        Ok(Object {
            section: Section::Code,
            align: self.alignment(align.max(1))?.max(least as usize),
            len: bytes.len(),
            bytes: bytes.into(),
            fixups,
            targets,
            notes: Notes::default(),
        })
    }

    pub(crate) fn data(&self, data: &DataDescription, writable: bool) -> Result<Object, Error> {
        let pointer = if self.isa.pointer_bytes() == 8 { Reloc::Abs8 } else { Reloc::Abs4 };
        let (len, contents) = match &data.init {
            Init::Uninitialized => return Err(self.invalid("is given neither bytes nor a size")),
            Init::Zeros { size } => (*size, &[][..]),
            Init::Bytes { contents } => (contents.len(), &contents[..]),
        };
        let relocs: Vec<_> = data.all_relocs(pointer).collect();
        let (fixups, targets) = self.references(None, len, &relocs)?;
        let mut bytes = contents.to_vec();
        bytes.resize(fixups.iter().map(Fixup::end).fold(contents.len(), usize::max), 0);
        Ok(Object {
            section: if writable { Section::Writable } else { Section::ReadOnly },
            align: self.alignment(data.align.unwrap_or(8))?,
            len,
            bytes: bytes.into(),
            fixups,
            targets,
            notes: Notes::default(),
        })
    }

    #[expect(clippy::type_complexity, reason = "two columns of one table")]
    fn references(
        &self,
        own: Option<FuncId>,
        len: usize,
        relocs: &[ModuleReloc],
    ) -> Result<(Box<[Fixup]>, Box<[Target]>), Error> {
        let reference = |reloc: &ModuleReloc| {
            let mut fixup = Fixup { offset: reloc.offset, kind: reloc.kind, addend: reloc.addend };
            fixup.check(len).map_err(|reason| fixup.error(&self.name, reason))?;
            let target = match reloc.name {
                ModuleRelocTarget::User { namespace: 0, index } if index != u32::MAX => {
                    Target::Declared(FuncOrDataId::Func(FuncId::from_u32(index)))
                }
                ModuleRelocTarget::User { namespace: 1, index } if index != u32::MAX => {
                    Target::Declared(FuncOrDataId::Data(DataId::from_u32(index)))
                }
                ModuleRelocTarget::LibCall(call) => Target::LibCall(call),
                ModuleRelocTarget::FunctionOffset(id, offset) => {
                    fixup.addend = fixup.addend.wrapping_add(offset.into());
                    if own == Some(id) { Target::Itself } else { Target::CodeOf(id) }
                }
                _ => return Err(fixup.error(&self.name, "its target is no function or data")),
            };
            Ok((fixup, target))
        };
        let (fixups, targets): (Vec<_>, Vec<_>) =
            relocs.iter().map(reference).collect::<Result<_, _>>()?;
        Ok((fixups.into(), targets.into()))
    }

    fn alignment(&self, align: u64) -> Result<usize, Error> {
        let valid = usize::try_from(align).ok().filter(|align| align.is_power_of_two());
        valid
            .ok_or_else(|| self.invalid(format_args!("has the alignment {align}, no power of two")))
    }

    fn invalid(&self, fault: impl std::fmt::Display) -> Error {
        Error::Invalid(format!("{} {fault}", shown(&self.name)))
    }
}
