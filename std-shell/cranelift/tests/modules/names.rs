//! A module's own names never lead to the host's symbols, in either module.

use cranelift_codegen::Context;
use cranelift_module::{DataDescription, FuncOrDataId, Linkage, Module, ModuleResult};
use jitport_cranelift::{IsolatedModule, JitModule};
use jitport_tests::emulator::own_executor;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;

use crate::ir::{accumulates, adds, calls, declare, define, parse};
use crate::jit;

pub(crate) fn tests() -> Vec<Trial> {
    tests![for ["jit", "isolated"] => only_an_import_binds_to_the_host]
}

/// What the two modules have in common beyond Cranelift's trait.
trait Either: Module {
    fn create() -> Self;
    #[expect(clippy::result_large_err, reason = "the type is Cranelift's")]
    fn finalize(&mut self) -> ModuleResult<()>;
    fn free(&mut self, item: FuncOrDataId);
}

impl Either for JitModule {
    fn create() -> Self {
        jit::module()
    }

    fn finalize(&mut self) -> ModuleResult<()> {
        self.finalize_definitions()
    }

    fn free(&mut self, item: FuncOrDataId) {
        match item {
            FuncOrDataId::Func(id) => jit::free(self, id),
            // SAFETY: no pointer to it was given.
            FuncOrDataId::Data(id) => unsafe { self.free_data(id) }.unwrap(),
        }
    }
}

impl Either for IsolatedModule {
    fn create() -> Self {
        Self::new(own_executor()).unwrap()
    }

    fn finalize(&mut self) -> ModuleResult<()> {
        self.finalize_definitions()
    }

    fn free(&mut self, item: FuncOrDataId) {
        match item {
            FuncOrDataId::Func(id) => self.free_function(id).unwrap(),
            FuncOrDataId::Data(id) => self.free_data(id).unwrap(),
        }
    }
}

fn only_an_import_binds_to_the_host(kind: &str) -> Outcome {
    if kind == "jit" {
        check::<JitModule>()
    } else {
        check::<IsolatedModule>()
    }
    Ok(())
}

fn check<M: Either>() {
    use Linkage::{Export, Hidden, Import, Local, Preemptible};
    for linkage in [Import, Preemptible, Local, Hidden, Export] {
        let mut module = M::create();
        // The C library has both names.
        let function = declare(&mut module, "labs", linkage, "(i64) -> i64");
        let data = module.declare_data("environ", linkage, true, false).unwrap();
        assert_users_link(&mut module, matches!(linkage, Import | Preemptible));
        if linkage == Import {
            continue;
        }

        let (mut code, mut zeros) =
            (Context::for_function(parse(&module, &adds(1))), DataDescription::new());
        zeros.define_zeroinit(8);
        module.define_function(function, &mut code).unwrap();
        module.define_data(data, &zeros).unwrap();
        assert_users_link(&mut module, true);
        module.free(FuncOrDataId::Func(function));
        module.free(FuncOrDataId::Data(data));
        assert_users_link(&mut module, false);
    }
}

#[track_caller]
fn assert_users_link(module: &mut impl Either, should_link: bool) {
    for (name, text) in [("labs", calls("labs")), ("environ", accumulates("environ"))] {
        let user = define(module, "user", &text);
        let refusal = format!("user refers to {name}, which is not defined");
        match module.finalize() {
            Ok(()) => assert!(should_link, "{name} was found"),
            Err(error) => assert!(!should_link && error.to_string().ends_with(&refusal), "{error}"),
        }
        module.free(FuncOrDataId::Func(user));
    }
}
