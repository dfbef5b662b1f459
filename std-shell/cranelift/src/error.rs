//! What can go wrong beyond Cranelift's own errors.

use cranelift_codegen::CodegenError;
use cranelift_codegen::binemit::Reloc;
use cranelift_module::ModuleError;
#[cfg(target_os = "linux")]
use jitport::controller;
use jitport::heap::HeapError;
use jitport::internal::Escaped;
use jitport::runtime::RuntimeError;

#[cfg(target_os = "linux")]
use crate::Crash;

/// An error of this crate.
///
/// What declares, defines or finalizes returns a [`ModuleError`], as with Cranelift's own modules.
/// This is then inside [`Backend`](ModuleError::Backend), and `downcast_ref` finds it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum JitError {
    /// A definition refers to an import that the host lacks, or to another name that has no
    /// definition in the module.
    #[error("{} refers to {}, which is not defined", shown(user), shown(symbol))]
    #[non_exhaustive]
    Unresolved {
        /// The function or data that has the reference.
        user: String,
        /// The name that is missing.
        symbol: String,
    },
    /// A relocation is malformed or of an unknown kind, or no veneer can make it reach.
    #[error("cannot apply the {kind:?} relocation at {}+{offset:#x}: {reason}", shown(user))]
    #[non_exhaustive]
    Relocation {
        /// The function or data that has it.
        user: String,
        /// Where it applies.
        offset: u32,
        /// Its kind.
        kind: Reloc,
        /// What is wrong.
        reason: &'static str,
    },
    /// The function or data has no finalized definition, or was freed.
    #[error("{} is not defined and finalized", shown(.0))]
    Undefined(String),
    /// The request itself is wrong, as with arguments that do not fit a signature.
    #[error("{0}")]
    Invalid(String),
    /// Cranelift cannot compile the function. As a [`ModuleError`], this is its `Compilation`.
    #[error(transparent)]
    Compilation(#[from] CodegenError),
    /// The runtime refused, as when its heap is full or an assumption has been broken.
    #[error(transparent)]
    Runtime(#[from] RuntimeError),
    /// This isolated call trapped, was stopped, or [ended its executor](Crash::is_fatal).
    #[cfg(target_os = "linux")]
    #[error(transparent)]
    Crashed(Box<Crash>),
    /// The executor ended under this call, which is not known to have caused that. The call may
    /// have done any part of its work. After the memory limit, `interrupt` or a kill, every call
    /// gets this unless it was the only one.
    #[cfg(target_os = "linux")]
    #[error("the call was cut off, since {0}")]
    Bystander(controller::ControllerError),
    /// The data or the handle that is named belonged to an executor that has ended.
    #[cfg(target_os = "linux")]
    #[error("{} was lost with its executor, and must be renewed", shown(.0))]
    Lost(String),
    /// The executor could not be started, or failed at something other than a call.
    #[cfg(target_os = "linux")]
    #[error(transparent)]
    Executor(#[from] controller::ControllerError),
}

impl From<HeapError> for JitError {
    fn from(error: HeapError) -> Self {
        Self::Runtime(error.into())
    }
}

impl From<JitError> for ModuleError {
    fn from(error: JitError) -> Self {
        match error {
            JitError::Compilation(error) => Self::Compilation(error),
            other => Self::Backend(other.into()),
        }
    }
}

/// Names are the user's text, and may hold anything.
pub(crate) fn shown(name: &str) -> Escaped<'_> {
    Escaped(name.as_bytes())
}
