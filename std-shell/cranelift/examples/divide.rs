//! Runs a function in a second process, survives its trap, and carries on.

use cranelift_codegen::ir::{AbiParam, InstBuilder, types::I32};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_module::{Linkage, Module};
use jitport::controller::{self, Launcher};
use jitport_cranelift::IsolatedModule;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    controller::serve_if_spawned();
    let mut module = IsolatedModule::new(Launcher::this_program())?;

    let (mut context, mut scratch) = (module.make_context(), FunctionBuilderContext::new());
    context.func.signature.params = vec![AbiParam::new(I32); 2];
    context.func.signature.returns = vec![AbiParam::new(I32)];
    let divide = module.declare_function("divide", Linkage::Export, &context.func.signature)?;

    let mut builder = FunctionBuilder::new(&mut context.func, &mut scratch);
    let block = builder.create_block();
    builder.append_block_params_for_function_params(block);
    builder.switch_to_block(block);
    let operands = builder.block_params(block).to_vec();
    let quotient = builder.ins().sdiv(operands[0], operands[1]);
    builder.ins().return_(&[quotient]);
    module.define_function(divide, &mut context)?;
    module.finalize_definitions()?;

    for divisor in [2, 0, 7] {
        match module.call(divide, &[84.into(), divisor.into()]) {
            Ok(results) => println!("84 / {divisor} = {}", results[0]),
            Err(error) => println!("84 / {divisor}: {error}"), // trap int_divz in divide
        }
    }
    Ok(())
}
