//! What the two modules have in common beyond Cranelift's trait.

use cranelift_codegen::isa::OwnedTargetIsa;
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{FuncId, Module, default_libcall_names};
use jitport_cranelift::{JitBuilder, JitModule};

pub(crate) trait Side: Module + Sized {
    fn new(isa: &OwnedTargetIsa) -> Self;

    fn finalize(&mut self);

    fn code(&self, function: FuncId) -> *const u8;

    /// Readies the module to define `function`, whether or not it has before.
    fn allow_redefinition(
        &mut self,
        function: FuncId,
        isa: &OwnedTargetIsa,
        declare: impl Fn(&mut Self) -> FuncId,
    );

    /// Runs `call` as code that may be replaced must be run.
    fn entered<R>(&self, call: impl FnOnce() -> R) -> R;

    fn call(&self, function: FuncId, argument: i64) -> i64 {
        // SAFETY: every function of the benchmark has this type.
        unsafe { as_function(self.code(function))(argument) }
    }
}

pub(crate) fn as_function(code: *const u8) -> unsafe extern "C" fn(i64) -> i64 {
    // SAFETY: it is not null, and calling it is unsafe.
    unsafe { std::mem::transmute(code) }
}

impl Side for JitModule {
    fn new(isa: &OwnedTargetIsa) -> Self {
        Self::new(JitBuilder::with_isa(isa.clone(), default_libcall_names())).unwrap()
    }

    fn finalize(&mut self) {
        self.finalize_definitions().unwrap();
    }

    fn code(&self, function: FuncId) -> *const u8 {
        self.get_finalized_function(function)
    }

    fn allow_redefinition(
        &mut self,
        function: FuncId,
        _: &OwnedTargetIsa,
        _: impl Fn(&mut Self) -> FuncId,
    ) {
        self.make_replaceable(function).unwrap();
    }

    fn entered<R>(&self, call: impl FnOnce() -> R) -> R {
        let _inside = self.runtime().enter().unwrap();
        call()
    }
}

impl Side for JITModule {
    fn new(isa: &OwnedTargetIsa) -> Self {
        Self::new(JITBuilder::with_isa(isa.clone(), default_libcall_names()))
    }

    fn finalize(&mut self) {
        self.finalize_definitions().unwrap();
    }

    fn code(&self, function: FuncId) -> *const u8 {
        self.get_finalized_function(function)
    }

    /// It cannot redefine, so its users keep a module for each version.
    fn allow_redefinition(
        &mut self,
        function: FuncId,
        isa: &OwnedTargetIsa,
        declare: impl Fn(&mut Self) -> FuncId,
    ) {
        // SAFETY: no code of the old module runs any more.
        unsafe { std::mem::replace(self, Side::new(isa)).free_memory() };
        assert_eq!(declare(self), function);
    }

    fn entered<R>(&self, call: impl FnOnce() -> R) -> R {
        call()
    }
}
