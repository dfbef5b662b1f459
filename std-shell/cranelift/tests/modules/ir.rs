//! Defining things from text. In the text, `@name` is whatever the module has declared so.

use cranelift_codegen::Context;
use cranelift_codegen::ir::Function;
use cranelift_module::{DataDescription, DataId, FuncId, FuncOrDataId, Linkage, Module};
use cranelift_reader::{ParseOptions, parse_test};

/// `text` is a function from its parameters on.
pub(crate) fn parse(module: &impl Module, text: &str) -> Function {
    let mut parts = text.split('@');
    let mut text = format!("function %f{}", parts.next().unwrap());
    for part in parts {
        let end = part.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(part.len());
        let (name, rest) = part.split_at(end);
        text += &match module.get_name(name) {
            Some(FuncOrDataId::Func(id)) => format!("u0:{}{rest}", id.as_u32()),
            Some(FuncOrDataId::Data(id)) => format!("u1:{}{rest}", id.as_u32()),
            // A source location.
            None => format!("@{part}"),
        };
    }
    let default_calling_convention = module.isa().default_call_conv();
    let file = parse_test(&text, ParseOptions { default_calling_convention, ..Default::default() });
    file.unwrap_or_else(|error| panic!("{error} in {text}")).functions.remove(0).0
}

/// `signature` is as in `(i64) -> i64`.
pub(crate) fn declare(
    module: &mut impl Module,
    name: &str,
    linkage: Linkage,
    signature: &str,
) -> FuncId {
    let signature = parse(module, &format!("{signature} {{}}")).stencil.signature;
    module.declare_function(name, linkage, &signature).unwrap()
}

pub(crate) fn define(module: &mut impl Module, name: &str, text: &str) -> FuncId {
    let id = declare(module, name, Linkage::Local, text.split('{').next().unwrap());
    module.define_function(id, &mut Context::for_function(parse(module, text))).unwrap();
    id
}

pub(crate) fn define_bytes(
    module: &mut impl Module,
    name: &str,
    writable: bool,
    bytes: &[u8],
) -> DataId {
    let id = module.declare_data(name, Linkage::Local, writable, false).unwrap();
    let mut data = DataDescription::new();
    data.define(bytes.into());
    module.define_data(id, &data).unwrap();
    id
}

/// Defines `count` words of data, each of which holds its own index.
pub(crate) fn define_words(module: &mut impl Module, count: usize) -> Vec<DataId> {
    let define = |index: usize| {
        let id = module.declare_anonymous_data(false, false).unwrap();
        let mut data = DataDescription::new();
        data.define(index.to_ne_bytes().into());
        module.define_data(id, &data).unwrap();
        id
    };
    (0..count).map(define).collect()
}

/// An `(i64) -> i64` that adds `amount`.
pub(crate) fn adds(amount: i64) -> String {
    format!(
        "(i64) -> i64 {{ block0(v0: i64): v1 = iconst.i64 {amount}  v2 = iadd v0, v1  return v2 }}"
    )
}

/// An `(i64) -> i64` that calls another, which is marked as near.
pub(crate) fn calls(callee: &str) -> String {
    format!(
        "(i64) -> i64 {{ fn0 = colocated @{callee}(i64) -> i64
         block0(v0: i64): v1 = call fn0(v0)  return v1 }}"
    )
}

/// An `(i64) -> i64` that adds its argument to the word `data`, and returns the sum.
pub(crate) fn accumulates(data: &str) -> String {
    format!(
        "(i64) -> i64 {{ gv0 = symbol colocated @{data}
         block0(v0: i64):
            v1 = symbol_value.i64 gv0  v2 = load.i64 v1  v3 = iadd v0, v2  store v3, v1  return v3 }}"
    )
}

/// Defines `even` and `odd`, which count down by calling each other.
pub(crate) fn define_parity(module: &mut impl Module) -> [FuncId; 2] {
    let text = |other, at_zero| {
        format!(
            "(i64) -> i64 {{ fn0 = colocated @{other}(i64) -> i64
             block0(v0: i64): brif v0, block1, block2
             block1: v1 = iconst.i64 1  v2 = isub v0, v1  v3 = call fn0(v2)  return v3
             block2: v4 = iconst.i64 {at_zero}  return v4 }}"
        )
    };
    declare(module, "odd", Linkage::Local, "(i64) -> i64");
    [define(module, "even", &text("odd", 1)), define(module, "odd", &text("even", 0))]
}
