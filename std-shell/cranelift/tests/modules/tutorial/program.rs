use jitport_cranelift::cranelift_codegen::ir::types::I64;
use jitport_cranelift::cranelift_codegen::ir::{AbiParam, InstBuilder, SourceLoc};
use jitport_cranelift::cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use jitport_cranelift::cranelift_module::{FuncId, Linkage, Module, default_libcall_names};
use jitport_cranelift::{JitBuilder, JitModule};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
type Formula = extern "C" fn(i64) -> i64;

fn declare(module: &mut JitModule, name: &str) -> Result<FuncId> {
    let mut signature = module.make_signature();
    signature.params.push(AbiParam::new(I64));
    signature.returns.push(AbiParam::new(I64));
    Ok(module.declare_function(name, Linkage::Export, &signature)?)
}

fn compile(module: &mut JitModule, id: FuncId, source: &str) -> Result<Formula> {
    let (mut context, mut scratch) = (module.make_context(), FunctionBuilderContext::new());
    context.func.signature = module.declarations().get_function_decl(id).signature.clone();
    let mut builder = FunctionBuilder::new(&mut context.func, &mut scratch);
    let block = builder.create_block();
    builder.append_block_params_for_function_params(block);
    builder.switch_to_block(block);

    let x = builder.block_params(block)[0];
    let mut result = x;
    for (number, line) in (1..).zip(source.lines()) {
        builder.set_srcloc(SourceLoc::new(number));
        let (operator, operand) = line.split_once(' ').ok_or("expected OPERATOR OPERAND")?;
        let operand = match operand {
            "x" => x,
            digits => builder.ins().iconst(I64, digits.parse::<i64>()?),
        };
        result = match operator {
            "+" => builder.ins().iadd(result, operand),
            "*" => builder.ins().imul(result, operand),
            "/" => builder.ins().sdiv(result, operand),
            _ => return Err(format!("unknown operator {operator}").into()),
        };
    }
    builder.ins().return_(&[result]);

    module.define_function(id, &mut context)?;
    module.finalize_definitions()?;
    // SAFETY: the function was compiled with this signature.
    Ok(unsafe { std::mem::transmute::<*const u8, Formula>(module.get_finalized_function(id)) })
}

fn main() -> Result<()> {
    let mut module = JitModule::new(JitBuilder::new(default_libcall_names())?)?;
    let square_id = declare(&mut module, "square")?;
    let square = compile(&mut module, square_id, "* x")?;
    println!("square(12) = {}", square(12));

    let price_id = declare(&mut module, "price")?;
    module.make_replaceable(price_id)?;
    let price = compile(&mut module, price_id, "+ 1")?;
    for source in ["* 2", "+ 100\n/ x"] {
        compile(&mut module, price_id, source)?;
        let _guard = module.runtime().enter()?;
        println!("price(20) = {}", price(20));
    }

    for x in [0, 50] {
        let _guard = module.runtime().enter()?;
        // SAFETY: the closure owns nothing that must be dropped.
        match unsafe { jitport_cranelift::catch_traps(|| price(x)) } {
            Ok(result) => println!("price({x}) = {result}"),
            Err(trap) => println!("price({x}) failed: {trap}"),
        }
    }

    let report = |module: &JitModule| {
        module.runtime().reclaim();
        println!("{} bytes of code", module.runtime().heap().stats().live);
    };
    report(&module);
    for id in [square_id, price_id] {
        // SAFETY: `square` and `price` are not called again.
        unsafe { module.free_function(id) }?;
    }
    report(&module);

    use jitport::{heap::CodeHeap, runtime::Runtime, tools::Tools};

    let runtime = Runtime::observed(CodeHeap::new()?, (), Tools::new().gdb(true))?;
    let mut builder = JitBuilder::new(default_libcall_names())?;
    builder.runtime(runtime.into());
    let mut module = JitModule::new(builder)?;

    module.set_source_file("total.calc");
    let total_id = declare(&mut module, "total")?;
    let total = compile(&mut module, total_id, &std::fs::read_to_string("total.calc")?)?;
    println!("total(7) = {}", total(7));

    Ok(())
}
