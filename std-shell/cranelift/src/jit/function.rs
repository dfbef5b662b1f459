//! One function for a runtime, without a module.

use std::collections::HashMap;
use std::fmt;

use cranelift_codegen::Context;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::{SourceLoc, UserExternalName};
use cranelift_codegen::isa::TargetIsa;
use cranelift_module::FuncOrDataId;
use jitport::Addr;
use jitport::runtime::{Builder, FrameState, Hold, Runtime};

use super::{placing, symbols};
use crate::object::{Object, ObjectBuilder, Target};
use crate::{JitError, link};

/// Its name in error messages. The real one is in the runtime's builder, which has no getter.
const NAME: &str = "the function";

/// Compiled code on its way into a function of a [`Runtime`].
///
/// This is for a JIT that uses the runtime's caches, exits and assumptions. It starts a [`Builder`],
/// puts the addresses that it hands out into the IR, and then compiles and publishes, on any thread.
/// No module is involved, so nothing is left once the runtime has reclaimed the function.
///
/// ```
/// # use cranelift_codegen::Context;
/// use jitport::runtime::Runtime;
/// use jitport_cranelift::{CompiledFunction, host_isa};
///
/// let (runtime, isa) = (Runtime::new(())?, host_isa(&[("opt_level", "speed")])?);
/// let is_constant = runtime.assumption()?;
///
/// let mut builder = runtime.builder("answer")?;
/// builder.assume(&is_constant)?;
/// # let text = "function %f() -> i32 system_v { block0: v0 = iconst.i32 42  return v0 }";
/// # let mut context = Context::for_function(cranelift_reader::parse_functions(text)?.remove(0));
/// let answer = CompiledFunction::new(&runtime, &*isa, &mut context)?.publish(builder)?;
///
/// // SAFETY: that is its signature, and it is held.
/// assert_eq!(unsafe { answer.entry::<extern "C" fn() -> u32>() }(), 42);
/// is_constant.invalidate();
/// assert!(answer.is_retired());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct CompiledFunction<'a> {
    runtime: &'a Runtime,
    isa: &'a dyn TargetIsa,
    object: Object,
    symbols: HashMap<UserExternalName, Addr>,
    locate: Box<dyn Fn(SourceLoc) -> (FrameState, u32) + 'a>,
}

impl<'a> CompiledFunction<'a> {
    /// Compiles the function in `context`, which then has Cranelift's own account of the code.
    ///
    /// # Errors
    ///
    /// If Cranelift cannot compile it, or it has a relocation that is not supported.
    pub fn new(
        runtime: &'a Runtime,
        isa: &'a dyn TargetIsa,
        context: &mut Context,
    ) -> Result<Self, JitError> {
        let (builder, control) =
            (ObjectBuilder { isa, name: NAME.into() }, &mut ControlPlane::default());
        let object = builder.compile(context, control, runtime.wants_unwind_tables())?;
        let locate = Box::new(placing::outermost);
        Ok(Self { runtime, isa, object, symbols: HashMap::new(), locate })
    }

    /// Gives an address, at any distance, to a name of namespace 0 or 1 that the IR calls or takes
    /// the address of. Library calls need none. [`Builder::calls`] keeps a callee alive.
    pub fn symbol(mut self, name: UserExternalName, addr: Addr) -> Self {
        self.symbols.insert(name, addr);
        self
    }

    /// Says which frame state and bytecode offset each source location stands for. Otherwise its
    /// bits are an offset in the outermost frame.
    pub fn locations(self, locate: impl Fn(SourceLoc) -> (FrameState, u32) + 'a) -> Self {
        Self { locate: Box::new(locate), ..self }
    }

    /// Links the code, gives `builder` its locations, traps, stack maps and unwind table, and
    /// publishes.
    ///
    /// # Errors
    ///
    /// [`JitError::Unresolved`] for a name without a [`symbol`](Self::symbol), and
    /// [`JitError::Runtime`] for what the runtime refuses, such as a broken assumption.
    pub fn publish(self, builder: Builder<'_>) -> Result<Hold, JitError> {
        let Self { runtime, isa, object, locate, .. } = &self;
        let targets = object.targets.iter().map(|&target| self.resolve(target));
        let targets: Vec<_> = targets.collect::<Result<_, _>>()?;
        let fixups = object.fixups.iter().zip(targets.iter().copied());
        let draft = placing::draft(runtime.heap(), object.len, object.align, fixups)?;
        let targets = targets.iter().map(|it| it.unwrap_or(draft.addr()));
        let bytes = link::link(NAME, &object.bytes, draft.addr(), &object.fixups, targets)?;
        let code = placing::fill(draft, &bytes)?;
        placing::publish(builder, code, &object.metadata, *isa, locate)
    }

    /// The address of `target`, or `None` for the function itself, which has no address yet.
    fn resolve(&self, target: Target) -> Result<Option<Addr>, JitError> {
        let unresolved = |symbol: &dyn fmt::Display| JitError::Unresolved {
            user: NAME.into(),
            symbol: symbol.to_string(),
        };
        let name = match target {
            Target::Itself => return Ok(None),
            Target::LibCall(call) => {
                return symbols::library_call(call).map(Some).ok_or_else(|| unresolved(&call));
            }
            Target::Declared(FuncOrDataId::Func(id)) | Target::CodeOf(id) => {
                UserExternalName::new(0, id.as_u32())
            }
            Target::Declared(FuncOrDataId::Data(id)) => UserExternalName::new(1, id.as_u32()),
        };
        self.symbols.get(&name).copied().map(Some).ok_or_else(|| unresolved(&name))
    }
}

impl fmt::Debug for CompiledFunction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CompiledFunction({} bytes)", self.object.len)
    }
}
