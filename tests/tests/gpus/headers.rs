//! The bindings that ship, held against the vendors' headers by a C compiler.
//!
//! Each `abi.rs` is compiled here with other definitions of its two macros, which write a C
//! assertion for each of its lines. So nothing can be added there without being checked.

#[path = "../../../std-shell/cli/src/gpu/abi.rs"]
mod check_abi;
#[path = "../../../std-shell/src/device/backend/cuda/abi.rs"]
mod cuda_abi;
#[allow(dead_code, reason = "only the layouts of its records are looked at")]
#[path = "../../../std-shell/src/device/backend/hsa/abi.rs"]
mod hsa_abi;

use std::ffi::c_void;
use std::mem::offset_of;

use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::{Finished, run};
use jitport_tests::tests;
use jitport_tests::tools::{self, CLANG, Missing};
use jitport_tests::workshop::Workshop;

use crate::rig::cuda_include;

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        the_hsa_bindings_agree_with_the_headers,
        the_cuda_bindings_agree_with_the_header,
        a_binding_that_is_wrong_is_refused,
    ]
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        pub(super) fn constants() -> Vec<String> {
            vec![$(format!("{} == {}", stringify!($name), <$type>::to_string(&$value))),*]
        }
    };
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*) => {
        /// Each function's name, and its type in C.
        pub(super) fn functions() -> Vec<(&'static str, String)> {
            use super::InC;
            vec![$((stringify!($name), format!(
                "{} ({})",
                [$(<$result>::in_c(),)? String::from("void")][0],
                <[String]>::join(&[$(<$type>::in_c()),*], ", "),
            ))),*]
        }
    };
}

use {constants, functions};

/// A type's name in C.
trait InC {
    fn in_c() -> String;
}

macro_rules! in_c {
    ($($type:ty => $name:literal,)*) => {
        $(impl InC for $type {
            fn in_c() -> String {
                $name.into()
            }
        })*
    };
}

in_c! {
    c_void => "void",
    std::ffi::c_char => "char",
    i32 => "int",
    u32 => "unsigned",
    i64 => "int64_t",
    u64 => "u64",
    usize => "size_t",
    hsa_abi::hsa_agent_t => "hsa_agent_t",
    hsa_abi::hsa_amd_memory_pool_t => "hsa_amd_memory_pool_t",
    hsa_abi::hsa_executable_t => "hsa_executable_t",
    hsa_abi::hsa_executable_symbol_t => "hsa_executable_symbol_t",
    hsa_abi::hsa_signal_t => "hsa_signal_t",
    cuda_abi::CUctx_st => "struct CUctx_st",
    cuda_abi::CUmod_st => "struct CUmod_st",
    cuda_abi::CUstream_st => "struct CUstream_st",
    check_abi::CUctx_st => "struct CUctx_st",
    check_abi::CUfunc_st => "struct CUfunc_st",
    check_abi::CUmod_st => "struct CUmod_st",
    check_abi::CUstream_st => "struct CUstream_st",
}

impl<T: InC> InC for *mut T {
    fn in_c() -> String {
        format!("{} *", T::in_c())
    }
}

impl<T: InC> InC for *const T {
    fn in_c() -> String {
        format!("{} const *", T::in_c())
    }
}

impl<A: InC, B: InC, R: InC> InC for unsafe extern "C" fn(A, B) -> R {
    fn in_c() -> String {
        format!("{} (*)({}, {})", R::in_c(), A::in_c(), B::in_c())
    }
}

impl<A: InC, B: InC, C: InC, D: InC, R: InC> InC for unsafe extern "C" fn(A, B, C, D) -> R {
    fn in_c() -> String {
        format!("{} (*)({})", R::in_c(), [A::in_c(), B::in_c(), C::in_c(), D::in_c()].join(", "))
    }
}

/// The functions of the HSA back end that can fail.
pub(crate) fn fallible_hsa_functions() -> impl Iterator<Item = String> {
    let has_status = |(_, its_type): &(_, String)| its_type.starts_with("unsigned");
    hsa_abi::functions().into_iter().filter(has_status).map(|(name, _)| name.into())
}

pub(crate) fn cuda_functions() -> impl Iterator<Item = String> {
    cuda_abi::functions().into_iter().map(|(name, _)| name.into())
}

fn has_type((name, its_type): (&str, String)) -> String {
    format!("__builtin_types_compatible_p(typeof({name}), {its_type})")
}

/// Claims that C's record has the size and alignment of ours, and its fields the same places.
macro_rules! layout {
    ($record:ident { $($field:ident: $type:ty),* }) => {{
        use hsa_abi::$record;
        let name = stringify!($record);
        let (size, alignment) = (size_of::<$record>(), align_of::<$record>());
        let whole = format!("sizeof({name}) == {size} && alignof({name}) == {alignment}");
        let mut claims = vec![whole];
        $(
            let _: fn($record) -> $type = |record| record.$field;
            let (field, size) = (stringify!($field), size_of::<$type>());
            claims.push(format!("offsetof({name}, {field}) == {}", offset_of!($record, $field)));
            claims.push(format!("sizeof(({name}){{}}.{field}) == {size}"));
        )*
        claims
    }};
}

fn compile(prelude: &str, flags: &[&str], claims: &[String]) -> Result<Finished, Missing> {
    let assertions: String =
        claims.iter().map(|claim| format!("static_assert({claim});\n")).collect();
    let workshop = Workshop::new();
    let source =
        workshop.write("claims.c", format!("#include <stddef.h>\n{prelude}\n{assertions}"));
    Ok(run(CLANG.command()?.args(["-std=c23", "-fsyntax-only"]).args(flags).arg(source)))
}

fn compile_with_hsa(claims: &[String]) -> Result<Finished, Missing> {
    tools::rocr()?;
    let headers =
        ["hsa", "hsa_ext_amd", "amd_hsa_signal"].map(|it| format!("#include <hsa/{it}.h>\n"));
    compile(&(headers.concat() + "typedef uint64_t u64;"), &[], claims)
}

fn the_hsa_bindings_agree_with_the_headers() -> Outcome {
    use std::sync::atomic::AtomicI64;
    let claims = [
        hsa_abi::constants(),
        hsa_abi::functions().into_iter().map(has_type).collect(),
        layout!(hsa_agent_t { handle: u64 }),
        layout!(hsa_amd_memory_pool_t { handle: u64 }),
        layout!(hsa_executable_t { handle: u64 }),
        layout!(hsa_executable_symbol_t { handle: u64 }),
        layout!(hsa_signal_t { handle: u64 }),
        layout!(amd_signal_t {
            kind: i64,
            value: AtomicI64,
            event_mailbox_ptr: u64,
            event_id: u32
        }),
    ];
    compile_with_hsa(&claims.concat())?.assert_status(0);
    Ok(())
}

fn the_cuda_bindings_agree_with_the_header() -> Outcome {
    let functions = [cuda_abi::functions(), check_abi::functions()].concat();
    // The header renames a function that has a later version, and the old name keeps the old one.
    let is_latest = |&(name, _): &(&str, _)| {
        format!("!__builtin_strcmp(TEXT({}), \"{name}\")", name.trim_end_matches("_v2"))
    };
    let claims = [
        cuda_abi::constants(),
        check_abi::constants(),
        functions.iter().map(is_latest).collect(),
        functions.into_iter().map(has_type).collect(),
    ];
    let prelude = "#include <cuda.h>\ntypedef unsigned long long u64;\n\
                   #define QUOTE(name) #name\n#define TEXT(name) QUOTE(name)";
    compile(prelude, &[&cuda_include()?], &claims.concat())?.assert_status(0);
    Ok(())
}

fn a_binding_that_is_wrong_is_refused() -> Outcome {
    let narrow_value = has_type(("hsa_signal_add_screlease", "void (hsa_signal_t, int)".into()));
    for wrong in [narrow_value, "HSA_AGENT_INFO_DEVICE == 16".into()] {
        compile_with_hsa(&[wrong])?
            .assert_failure()
            .assert_complained_of("static assertion failed");
    }
    Ok(())
}
