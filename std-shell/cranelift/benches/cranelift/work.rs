//! One round of each kind of work, on either side, with its results checked.

use std::fs;
use std::time::Instant;

use cranelift_codegen::Context;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::Function;
use cranelift_codegen::isa::{OwnedTargetIsa, TargetIsa};
use cranelift_module::{FuncId, Linkage, Module, ModuleReloc};
use jitport_cranelift::host_isa;

use crate::sides::{Side, as_function};

const FUNCTIONS: usize = 20_000;
const REDEFINITIONS: usize = 200_000;

pub(crate) fn measure<S: Side>(work: &str) -> f64 {
    let isa = &host_isa(&[("opt_level", "speed")]).unwrap();
    let shapes = Vec::from_iter((0..16).map(|steps| Shape::new(&**isa, steps)));
    // What a side sets up once for the process counts as its memory too.
    let at_first = resident_bytes();
    let mut module = S::new(isa);
    let redefine = |module: &mut S, count| redefine(module, isa, &shapes, count);
    let (work, batch) = work.split_once('/').unwrap_or((work, "1"));
    let batch = batch.parse().unwrap();
    match work {
        "define" | "compile" => define_all(&mut module, &shapes, work == "compile", batch).1,
        "memory" => {
            define_all(&mut module, &shapes, false, batch);
            resident_bytes() - at_first
        }
        "run-all" => run_all(&mut module, &shapes),
        "run-recursive" | "run-replaceable" => {
            run_recursive(&mut module, isa, work == "run-replaceable")
        }
        "redefine" => seconds_each(FUNCTIONS, || redefine(&mut module, FUNCTIONS)),
        "growth" => {
            redefine(&mut module, FUNCTIONS);
            let before = resident_bytes();
            redefine(&mut module, REDEFINITIONS);
            (resident_bytes() - before).max(0.0)
        }
        _ => panic!("no work is called {work}"),
    }
}

/// A small function: some rounds of arithmetic, and for every other one a call of function 0.
struct Shape {
    steps: i64,
    ir: Function,
    align: u64,
    code: Vec<u8>,
    relocs: Vec<ModuleReloc>,
}

impl Shape {
    fn new(isa: &dyn TargetIsa, steps: i64) -> Self {
        let step = |at| {
            let [last, factor, product, next] = [0, 1, 2, 3].map(|by| 3 * at + by);
            format!(
                "v{factor} = iconst.i64 {}  v{product} = imul v{last}, v{factor}
                 v{next} = bxor v{product}, v0\n",
                factor_of(at)
            )
        };
        let (body, last) = (String::from_iter((0..steps).map(step)), 3 * steps);
        let end = match steps % 2 {
            0 => format!("return v{last}"),
            _ => format!("v99 = call fn0(v{last})  return v99"),
        };
        let ir = parse(&format!("block0(v0: i64): {body} {end}"));
        let mut context = Context::for_function(ir.clone());
        context.compile(isa, &mut ControlPlane::default()).unwrap();
        let buffer = &context.compiled_code().unwrap().buffer;
        let reloc = |it| ModuleReloc::from_mach_reloc(it, &context.func, FuncId::from_u32(0));
        let relocs = buffer.relocs().iter().map(reloc).collect();
        Self { steps, ir, align: buffer.alignment.into(), code: buffer.data().into(), relocs }
    }

    /// Function 0 has no steps, and so returns its argument.
    fn expected(&self, argument: i64) -> i64 {
        (0..self.steps).fold(argument, |value, at| value.wrapping_mul(factor_of(at)) ^ argument)
    }

    fn define(&self, module: &mut impl Side, id: FuncId) {
        module.define_function_bytes(id, self.align, &self.code, &self.relocs).unwrap();
    }
}

fn factor_of(step: i64) -> i64 {
    1001 + 2 * step
}

/// An `(i64) -> i64`, in which `fn0` is function 0.
fn parse(body: &str) -> Function {
    let signature = "(i64) -> i64 system_v";
    let text = format!("function %f{signature} {{ fn0 = colocated u0:0{signature} {body} }}");
    cranelift_reader::parse_functions(&text).unwrap().remove(0)
}

fn declare(module: &mut impl Module, index: usize, like: &Function) -> FuncId {
    module.declare_function(&format!("function_{index}"), Linkage::Export, &like.signature).unwrap()
}

/// The functions, and the time to define, finalize and call each. `batch` are finalized together.
fn define_all(
    module: &mut impl Side,
    shapes: &[Shape],
    compile: bool,
    batch: usize,
) -> (Vec<FuncId>, f64) {
    let ids = Vec::from_iter((0..FUNCTIONS).map(|index| declare(module, index, &shapes[0].ir)));
    let mut context = module.make_context();
    let time = seconds_each(FUNCTIONS, || {
        for first in (0..FUNCTIONS).step_by(batch) {
            let members = (first..first + batch).map(|at| (ids[at], &shapes[at % shapes.len()]));
            for (id, shape) in members.clone() {
                if compile {
                    context.clear();
                    context.func.clone_from(&shape.ir);
                    module.define_function(id, &mut context).unwrap();
                } else {
                    shape.define(module, id);
                }
            }
            module.finalize();
            for ((id, shape), argument) in members.zip(first as i64 + 1..) {
                assert_eq!(module.call(id, argument), shape.expected(argument));
            }
        }
    });
    (ids, time)
}

fn run_all(module: &mut impl Side, shapes: &[Shape]) -> f64 {
    const PASSES: i64 = 50;
    let ids = define_all(module, shapes, false, 1).0;
    let functions = Vec::from_iter(ids.iter().map(|&id| as_function(module.code(id))));
    let expected = |pass| {
        let results = shapes.iter().cycle().take(FUNCTIONS).map(|shape| shape.expected(pass));
        results.fold(0, i64::wrapping_add)
    };
    let expected = Vec::from_iter((0..PASSES).map(expected));
    seconds_each(FUNCTIONS * PASSES as usize, || {
        for (pass, expected) in (0..).zip(expected) {
            // SAFETY: each has this type.
            let results = functions.iter().map(|function| unsafe { function(pass) });
            assert_eq!(results.fold(0, i64::wrapping_add), expected);
        }
    })
}

fn run_recursive<S: Side>(module: &mut S, isa: &OwnedTargetIsa, replaceable: bool) -> f64 {
    let fibonacci = parse(
        "block0(v0: i64): v1 = iconst.i64 1  v2 = icmp sgt v0, v1  brif v2, block1, block2
         block1: v3 = isub v0, v1  v4 = call fn0(v3)  v5 = isub v3, v1  v6 = call fn0(v5)
                 v7 = iadd v4, v6  return v7
         block2: return v0",
    );
    let id = declare(module, 0, &fibonacci);
    if replaceable {
        module.allow_redefinition(id, isa, |module| declare(module, 0, &fibonacci));
    }
    module.define_function(id, &mut Context::for_function(fibonacci)).unwrap();
    module.finalize();
    const CALLS: usize = 2 * 24_157_817 - 1;
    seconds_each(CALLS, || assert_eq!(module.entered(|| module.call(id, 36)), 14_930_352))
}

fn redefine<S: Side>(module: &mut S, isa: &OwnedTargetIsa, shapes: &[Shape], count: usize) {
    let declare = |module: &mut S| declare(module, 0, &shapes[0].ir);
    let (id, leaves) = (declare(module), shapes.iter().step_by(2).cycle());
    for (version, shape) in (0..count).zip(leaves) {
        module.allow_redefinition(id, isa, declare);
        shape.define(module, id);
        module.finalize();
        let argument = version as i64;
        assert_eq!(module.entered(|| module.call(id, argument)), shape.expected(argument));
    }
}

fn seconds_each(count: usize, work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() / count as f64
}

/// PSS without the program's and the libraries' own files.
fn resident_bytes() -> f64 {
    let rollup = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let kib = |name| rollup.split(name).nth(1)?.split_whitespace().next()?.parse::<f64>().ok();
    (kib("Pss_Anon:").unwrap() + kib("Pss_Shmem:").unwrap()) * 1024.0
}
