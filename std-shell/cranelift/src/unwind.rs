//! Unwind tables and exception tables.

use cranelift_codegen::CompiledCode;
use cranelift_codegen::gimli::NativeEndian;
use cranelift_codegen::gimli::write::{Address, EhFrame, EndianVec, FrameTable};
use cranelift_codegen::isa::TargetIsa;
use cranelift_codegen::isa::unwind::UnwindInfo;
pub(crate) use cranelift_codegen::isa::unwind::systemv::UnwindInfo as FrameInfo;
use jitport::Addr;

use crate::JitError;

/// How to unwind `code`, unless the target's `unwind_info` flag is off.
pub(crate) fn describe(
    code: &CompiledCode,
    isa: &dyn TargetIsa,
) -> Result<Option<FrameInfo>, JitError> {
    Ok(match code.create_unwind_info(isa)? {
        Some(UnwindInfo::SystemV(info)) if isa.flags().unwind_info() => Some(info),
        _ => None,
    })
}

/// Where the handlers of each `try_call` are.
#[cfg(feature = "wasmtime-unwinder")]
pub(crate) fn exception_table(code: &CompiledCode) -> Result<Box<[u8]>, JitError> {
    let mut table = wasmtime_unwinder::ExceptionTableBuilder::default();
    let unwritable = |error| JitError::Invalid(format!("cannot write an exception table: {error}"));
    table.add_func(0, code.buffer.call_sites()).map_err(unwritable)?;
    Ok(table.to_vec().into())
}

#[cfg(not(feature = "wasmtime-unwinder"))]
#[allow(clippy::unnecessary_wraps, reason = "with the feature it can fail")]
pub(crate) fn exception_table(_: &CompiledCode) -> Result<Box<[u8]>, JitError> {
    Ok(Box::default())
}

/// An `.eh_frame` section for the function at `addr`, which is empty without a `frame`. It may lie
/// anywhere.
pub(crate) fn table(
    isa: &dyn TargetIsa,
    addr: Addr,
    frame: Option<&FrameInfo>,
) -> Result<Vec<u8>, JitError> {
    let Some((frame, common)) = frame.and_then(|it| Some((it, isa.create_systemv_cie()?))) else {
        return Ok(Vec::new());
    };
    let mut table = FrameTable::default();
    let common = table.add_cie(common);
    table.add_fde(common, frame.to_fde(Address::Constant(addr.get())));
    let mut section = EhFrame(EndianVec::new(NativeEndian::default()));
    let unwritable = |error| JitError::Invalid(format!("cannot write an unwind table: {error}"));
    table.write_eh_frame(&mut section).map_err(unwritable)?;
    let mut bytes = section.0.into_vec();
    // Unwinders read entries until one has no length.
    bytes.extend([0; 4]);
    Ok(bytes)
}
