//! Targets to compile for.

use cranelift_codegen::isa::{self, OwnedTargetIsa, TargetIsa};
use cranelift_codegen::settings::{self, Configurable, Flags};

use crate::JitError;

/// Without these, a large frame can step over the stack's guard page and overwrite what lies below.
const STACK_PROBES: [(&str, &str); 2] =
    [("enable_probestack", "true"), ("probestack_strategy", "inline")];

/// This CPU with all that it supports, and Cranelift's default flags except for `flags` and inline
/// stack probes.
///
/// # Errors
///
/// If Cranelift cannot target this CPU, or refuses a flag's name or value.
pub fn host_isa(flags: &[(&str, &str)]) -> Result<OwnedTargetIsa, JitError> {
    let unsupported =
        |reason| JitError::Invalid(format!("Cranelift cannot target this host: {reason}"));
    let target = cranelift_native::builder().map_err(unsupported)?;
    finish(&target, settings::builder(), &[&STACK_PROBES, flags].concat())
}

/// `isa`, with some of its flags changed.
pub(crate) fn with_flags(
    isa: &dyn TargetIsa,
    flags: &[(&str, &str)],
) -> Result<OwnedTargetIsa, JitError> {
    let mut present = settings::builder();
    isa.flags().iter().try_for_each(|flag| set(&mut present, flag.name, &flag.value_string()))?;
    finish(&isa::Builder::from_target_isa(isa), present, flags)
}

fn finish(
    target: &isa::Builder,
    mut settings: settings::Builder,
    flags: &[(&str, &str)],
) -> Result<OwnedTargetIsa, JitError> {
    flags.iter().try_for_each(|(name, value)| set(&mut settings, name, value))?;
    Ok(target.finish(Flags::new(settings))?)
}

/// Cranelift's own error does not name the flag whose value is wrong.
fn set(settings: &mut settings::Builder, name: &str, value: &str) -> Result<(), JitError> {
    let refusal = |why| format!("cannot set Cranelift's flag {name} to {value}: {why}");
    settings.set(name, value).map_err(|why| JitError::Invalid(refusal(why)))
}
