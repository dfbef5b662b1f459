//! What a module's code finds outside the module.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use cranelift_codegen::data_value::DataValue;
use cranelift_codegen::ir::Signature;
use cranelift_module::FuncId;
use jitport::Addr;
use jitport::controller::Remote;
use jitport::internal::isolation::describe_panic;

use super::values::Slots;

pub(super) type HostFunction =
    dyn Fn(&Remote, &[DataValue]) -> Result<Vec<DataValue>, HostError> + Send + Sync;
type HostError = Box<dyn std::error::Error + Send + Sync>;

/// What the user has supplied for an import.
pub(super) enum Provider {
    Closure(Arc<HostFunction>),
    Native(Addr),
}

/// A target outside the module. Its address is looked up again in each new executor.
pub(super) enum Symbol {
    Host(Arc<HostImport>),
    /// The executor's copy of what this process has at that address.
    Native(Addr),
    InExecutor(Box<str>),
    ShuffleBytes,
    Null,
}

/// A host function, as one declaration imports it.
pub(super) struct HostImport {
    pub(super) id: FuncId,
    pub(super) name: Box<str>,
    pub(super) signature: Signature,
    pub(super) function: Arc<HostFunction>,
}

impl HostImport {
    /// Gives the results, or a sentence that says why there are none.
    pub(super) fn run(&self, remote: &Remote, args: &Slots) -> Result<Slots, String> {
        let Self { name, signature, function, .. } = self;
        let run = AssertUnwindSafe(|| {
            let args =
                Slots::unpack(&args.0, &signature.params).map_err(|it| format!("failed: {it}"))?;
            let results = function(remote, &args).map_err(|it| format!("failed: {it}"))?;
            Slots::pack(&results, &signature.returns).map_err(|it| format!("returned {it}"))
        });
        let outcome = catch_unwind(run).unwrap_or_else(|payload| Err(describe_panic(&*payload)));
        outcome.map_err(|fault| format!("the host function {name} {fault}"))
    }
}
