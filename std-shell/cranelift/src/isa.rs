//! Targets to compile for.

use cranelift_codegen::isa::{self, OwnedTargetIsa, TargetIsa};
use cranelift_codegen::settings::{self, Configurable, Flags};
use cranelift_module::ModuleResult;

use crate::JitError;

/// This CPU with all that it supports, and Cranelift's default flags except for `flags`.
pub fn host_isa(flags: &[(&str, &str)]) -> ModuleResult<OwnedTargetIsa> {
    let unsupported =
        |reason| JitError::Invalid(format!("Cranelift cannot target this host: {reason}"));
    finish(&cranelift_native::builder().map_err(unsupported)?, settings::builder(), flags)
}

/// `isa`, with some of its flags changed.
pub(crate) fn with_flags(
    isa: &dyn TargetIsa,
    flags: &[(&str, &str)],
) -> ModuleResult<OwnedTargetIsa> {
    let mut present = settings::builder();
    isa.flags().iter().try_for_each(|flag| present.set(flag.name, &flag.value_string()))?;
    finish(&isa::Builder::from_target_isa(isa), present, flags)
}

fn finish(
    target: &isa::Builder,
    mut settings: settings::Builder,
    flags: &[(&str, &str)],
) -> ModuleResult<OwnedTargetIsa> {
    flags.iter().try_for_each(|(name, value)| settings.set(name, value))?;
    Ok(target.finish(Flags::new(settings))?)
}
