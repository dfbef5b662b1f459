//! The options of a [`JitModule`](super::JitModule).

use std::fmt;
use std::sync::Arc;

use cranelift_codegen::ir::LibCall;
use cranelift_codegen::isa::OwnedTargetIsa;
use cranelift_module::ModuleResult;
use jitport::Addr;
use jitport::runtime::Runtime;

use super::symbols::Symbols;
use crate::definitions::LibCallNames;
use crate::host_isa;

/// How to make a [`JitModule`](super::JitModule). It has the methods of cranelift-jit's `JITBuilder`,
/// with [`runtime`](Self::runtime) in the place of a memory provider.
pub struct JitBuilder {
    pub(super) isa: OwnedTargetIsa,
    pub(super) libcall_names: LibCallNames,
    pub(super) symbols: Symbols,
    pub(super) runtime: Option<Arc<Runtime>>,
}

impl JitBuilder {
    /// For this CPU. `libcall_names` is usually [`cranelift_module::default_libcall_names`].
    ///
    /// # Errors
    ///
    /// If Cranelift cannot target this CPU.
    pub fn new(libcall_names: Box<dyn Fn(LibCall) -> String + Send + Sync>) -> ModuleResult<Self> {
        Self::with_flags(&[], libcall_names)
    }

    /// For this CPU, with these of Cranelift's flags changed.
    ///
    /// # Errors
    ///
    /// As for [`host_isa`].
    pub fn with_flags(
        flags: &[(&str, &str)],
        libcall_names: Box<dyn Fn(LibCall) -> String + Send + Sync>,
    ) -> ModuleResult<Self> {
        Ok(Self::with_isa(host_isa(flags)?, libcall_names))
    }

    /// For `isa`, which may be position-independent or not.
    pub fn with_isa(
        isa: OwnedTargetIsa,
        libcall_names: Box<dyn Fn(LibCall) -> String + Send + Sync>,
    ) -> Self {
        Self { isa, libcall_names, symbols: Symbols::default(), runtime: None }
    }

    /// Gives the import `name` an address, at any distance from the code. The last one counts.
    pub fn symbol(&mut self, name: impl Into<String>, address: *const u8) -> &mut Self {
        self.symbols.known.get_mut().insert(name.into(), Addr::from_ptr(address));
        self
    }

    /// Calls [`symbol`](Self::symbol) for each.
    pub fn symbols(
        &mut self,
        symbols: impl IntoIterator<Item = (impl Into<String>, *const u8)>,
    ) -> &mut Self {
        symbols.into_iter().fold(self, |this, (name, address)| this.symbol(name, address))
    }

    /// Adds a way to find the imports that have no [`symbol`](Self::symbol). The last one is asked
    /// first, and after them all the process itself, as by `dlsym`.
    #[expect(clippy::type_complexity, reason = "it is cranelift-jit's")]
    pub fn symbol_lookup_fn(
        &mut self,
        lookup: Box<dyn Fn(&str) -> Option<*const u8> + Send>,
    ) -> &mut Self {
        self.symbols.lookups.push(lookup);
        self
    }

    /// Keeps the code in `runtime`, which has its own heap and options, such as the
    /// [tools](jitport::tools::Tools) to tell. By default all modules share one that tells none.
    pub fn runtime(&mut self, runtime: Arc<Runtime>) -> &mut Self {
        self.runtime = Some(runtime);
        self
    }
}

impl fmt::Debug for JitBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JitBuilder").field("runtime", &self.runtime).finish_non_exhaustive()
    }
}
