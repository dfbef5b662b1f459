//! The module whose code runs in another process.

mod ending;
mod executor;
mod glue;
mod image;
mod values;

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cranelift_codegen::data_value::DataValue;
use cranelift_codegen::ir::{LibCall, Signature};
use cranelift_codegen::isa::OwnedTargetIsa;
use cranelift_module::{DataId, FuncId, FuncOrDataId, ModuleResult, default_libcall_names};
use jitport::Span;
use jitport::controller::{Launcher, Remote};
use jitport::internal::process_generation;

use crate::definitions::{Binding, Definitions, Import, implement_module};
use crate::error::shown;
use crate::graph::NodeId;
use crate::object::{Object, Target};
use crate::{JitError, isa};
use executor::Executor;

/// Without probes, a large frame can leap over the end of the stack and corrupt what lies there.
/// The rest lets Cranelift compile every signature.
const FLAGS: [(&str, &str); 5] = [
    ("enable_probestack", "true"),
    ("probestack_strategy", "inline"),
    ("enable_llvm_abi_extensions", "true"),
    ("enable_multi_ret_implicit_sret", "true"),
    ("preserve_frame_pointers", "true"),
];

type HostFunction =
    dyn Fn(&Remote, &[DataValue]) -> Result<Vec<DataValue>, HostError> + Send + Sync;
type HostError = Box<dyn std::error::Error + Send + Sync>;

/// A Cranelift [`Module`](cranelift_module::Module) whose code runs in an executor of its own.
///
/// Nothing that the code does can corrupt this process, so calling it is safe. When a call ends the
/// executor, it returns [`JitError::Crashed`]. The next use starts a fresh executor, which has every
/// finalized function again, and all data as it was first defined. If an executor ends between
/// calls, one use fails first, so that the loss of its data is noticed.
///
/// Any number of threads may call at once. A crash fails all the calls that are in flight.
///
/// In the child of a `fork`, all that needs the executor fails with [`JitError::Invalid`].
pub struct IsolatedModule {
    definitions: Definitions<Definition>,
    pending: Vec<NodeId>,
    launcher: Launcher,
    host_functions: HashMap<String, Arc<HostFunction>>,
    libraries: Vec<PathBuf>,
    /// Absent between a crash and the next use.
    executor: Mutex<Option<Arc<Executor>>>,
    /// The [`process_generation`] of the process that made it.
    owner: u32,
}

/// All that it takes to load a function or data again.
struct Definition {
    name: Arc<str>,
    object: Object,
    /// Where each fixup leads, once it is finalized.
    bindings: Option<Box<[Binding<Symbol>]>>,
    /// Its index in `pending`, until it is finalized.
    index: usize,
}

/// A target outside the module. Its address is looked up again in each new executor.
#[derive(Clone)]
enum Symbol {
    Host(FuncId, Arc<HostFunction>),
    InExecutor(Box<str>),
    ShuffleBytes,
    Null,
}

impl IsolatedModule {
    /// Starts an executor, and compiles for this CPU with `opt_level` at `speed`.
    ///
    /// The launcher's [options](jitport::controller::Options) set the time and memory limits.
    ///
    /// # Errors
    ///
    /// As for [`with_isa`](Self::with_isa).
    pub fn new(launcher: Launcher) -> Result<Self, JitError> {
        Self::with_isa(launcher, isa::host_isa(&[("opt_level", "speed")])?)
    }

    /// Starts an executor, and compiles for `isa`.
    ///
    /// Either way, inline stack probes and frame pointers are turned on, and so are the flags that
    /// allow 128-bit arguments and any number of results.
    ///
    /// # Errors
    ///
    /// If the executor does not start, or runs on another kind of CPU.
    pub fn with_isa(launcher: Launcher, isa: OwnedTargetIsa) -> Result<Self, JitError> {
        let this = Self {
            definitions: Definitions::new(isa::with_flags(&*isa, &FLAGS)?, default_libcall_names()),
            pending: Vec::new(),
            launcher,
            host_functions: HashMap::new(),
            libraries: Vec::new(),
            executor: Mutex::new(None),
            owner: process_generation(),
        };
        this.running()?;
        Ok(this)
    }

    /// Makes `function` of this process the meaning of the import `name`, for code that is
    /// finalized from now on. It takes and returns what the import's signature says.
    ///
    /// It runs on a thread of jitport's, and can reach the executor's memory through the
    /// [`Remote`]. Machine code has no way to receive an error, so one crashes the call.
    pub fn host_function(
        &mut self,
        name: impl Into<String>,
        function: impl Fn(
            &Remote,
            &[DataValue],
        ) -> Result<Vec<DataValue>, Box<dyn std::error::Error + Send + Sync>>
        + Send
        + Sync
        + 'static,
    ) -> &mut Self {
        self.host_functions.insert(name.into(), Arc::new(function));
        self
    }

    /// Opens a shared library in this executor and every later one, so that imports find its
    /// symbols. The C library and libm are there without asking.
    ///
    /// # Errors
    ///
    /// [`JitError::Executor`], if the executor cannot open it.
    pub fn open_library(&mut self, path: impl Into<PathBuf>) -> Result<(), JitError> {
        let path = path.into();
        self.with_executor(|executor| Ok(executor.open(&path)?))?;
        self.libraries.push(path);
        Ok(())
    }

    /// Links and loads all that was defined since the last time.
    ///
    /// # Errors
    ///
    /// If a name is not defined, a relocation does not fit, or the executor fails. All is then
    /// still waiting, and can be completed or freed.
    pub fn finalize_definitions(&mut self) -> ModuleResult<()> {
        let bindings = self.with_executor(|executor| {
            executor.remote().check()?;
            let bind = |&node: &NodeId| self.bind(executor, &self.definitions.graph[node]);
            let bindings: Vec<_> = self.pending.iter().map(bind).collect::<Result<_, _>>()?;
            let batch = self.pending.iter().zip(&bindings).map(|(&node, it)| (node, &it[..]));
            executor.load(&self.definitions, &Vec::from_iter(batch))?;
            Ok(bindings)
        })?;
        for (node, bindings) in self.pending.drain(..).zip(bindings) {
            self.definitions.graph.refer(node, bindings.iter().filter_map(Binding::node));
            self.definitions.graph[node].bindings = Some(bindings);
        }
        Ok(())
    }

    /// Calls a finalized function, and returns its results.
    ///
    /// Every scalar type will do, and vectors of up to 128 bits. A pointer is an integer.
    ///
    /// # Errors
    ///
    /// [`JitError::Crashed`] if the executor ends, [`JitError::Undefined`] if the function is not
    /// finalized, and [`JitError::Invalid`] if `args` do not fit its signature.
    pub fn call(&self, function: FuncId, args: &[DataValue]) -> Result<Vec<DataValue>, JitError> {
        let node = self.finalized(FuncOrDataId::Func(function))?;
        let signature = &self.definitions.declarations.get_function_decl(function).signature;
        self.with_executor(|executor| executor.call(&self.definitions, node, signature, args))
    }

    /// Frees a function, which may then be defined anew. Code and data that were finalized against
    /// it keep the old one until they are freed too.
    ///
    /// # Errors
    ///
    /// [`JitError::Undefined`], if it has no definition.
    pub fn free_function(&mut self, function: FuncId) -> Result<(), JitError> {
        self.free(FuncOrDataId::Func(function))
    }

    /// Frees data, as [`free_function`](Self::free_function) does a function.
    ///
    /// # Errors
    ///
    /// [`JitError::Undefined`], if it has no definition.
    pub fn free_data(&mut self, data: DataId) -> Result<(), JitError> {
        self.free(FuncOrDataId::Data(data))
    }

    /// Where finalized data lies in the present executor, for its [`Remote`] to read and write.
    ///
    /// # Errors
    ///
    /// [`JitError::Undefined`] if it is not finalized, or as for [`executor`](Self::executor).
    pub fn data_span(&self, data: DataId) -> Result<Span, JitError> {
        let node = self.finalized(FuncOrDataId::Data(data))?;
        self.with_executor(|executor| {
            Ok(executor.remote().check().map(|()| executor.span(node))?)
        })
    }

    /// The present executor, for its memory, its process id, or to interrupt a call.
    ///
    /// # Errors
    ///
    /// [`JitError::Executor`], if it has ended since the last use or a fresh one does not start.
    pub fn executor(&self) -> Result<Remote, JitError> {
        self.with_executor(|executor| {
            Ok(executor.remote().check().map(|()| executor.remote().clone())?)
        })
    }

    fn is_replaceable(&self, _: FuncId) -> bool {
        false
    }

    /// Calls use the declared signature, so a definition with another would give wrong results.
    fn check_signature(&self, function: FuncId, defined: &Signature) -> Result<(), JitError> {
        let declared = &self.definitions.declarations.get_function_decl(function).signature;
        if declared == defined {
            return Ok(());
        }
        let name = self.definitions.name(FuncOrDataId::Func(function));
        let name = shown(&name);
        Err(JitError::Invalid(format!(
            "{name} is declared as `{declared}`, and defined as `{defined}`"
        )))
    }

    /// Always, since a crash report's backtrace needs them.
    fn wants_unwind_tables(&self) -> bool {
        true
    }

    fn add(&mut self, item: FuncOrDataId, object: Object) -> Result<(), JitError> {
        let (name, index) = (self.definitions.name(item).into(), self.pending.len());
        let node = self.definitions.graph.add(Definition { name, object, bindings: None, index });
        self.definitions.replace(item, Some(node));
        self.pending.push(node);
        Ok(())
    }

    fn free(&mut self, item: FuncOrDataId) -> Result<(), JitError> {
        self.check_process()?;
        let node = self.definitions.take(item)?;
        if let Definition { bindings: None, index, .. } = self.definitions.graph[node] {
            self.pending.swap_remove(index);
            if let Some(&moved) = self.pending.get(index) {
                self.definitions.graph[moved].index = index;
            }
        }
        let executor = lock(&self.executor);
        self.definitions.graph.release(node, |dead, _| {
            executor.iter().for_each(|executor| executor.unload(dead));
        });
        Ok(())
    }

    fn finalized(&self, item: FuncOrDataId) -> Result<NodeId, JitError> {
        let node = self.definitions.node(item);
        node.filter(|&node| self.definitions.graph[node].bindings.is_some())
            .ok_or_else(|| self.definitions.undefined(item))
    }

    fn bind(
        &self,
        executor: &Executor,
        Definition { name: user, object, .. }: &Definition,
    ) -> Result<Box<[Binding<Symbol>]>, JitError> {
        let resolve = |Import { name, is_weak, target }: Import<'_>| {
            Ok(match (target, self.host_functions.get(name)) {
                (Target::Declared(FuncOrDataId::Func(id)), Some(function)) => {
                    Some(Symbol::Host(id, Arc::clone(function)))
                }
                (Target::LibCall(LibCall::X86Pshufb), _) => Some(Symbol::ShuffleBytes),
                _ if executor.lookup(name)?.is_some() => Some(Symbol::InExecutor(name.into())),
                _ => is_weak.then_some(Symbol::Null),
            })
        };
        object.targets.iter().map(|&target| self.definitions.bind(user, target, resolve)).collect()
    }

    /// Runs `operation`, and forgets the executor if that was the end of it.
    fn with_executor<R>(
        &self,
        operation: impl FnOnce(&Executor) -> Result<R, JitError>,
    ) -> Result<R, JitError> {
        let executor = self.running()?;
        operation(&executor).inspect_err(|error| {
            if ending::is_fatal(error) {
                lock(&self.executor).take_if(|present| Arc::ptr_eq(present, &executor));
            }
        })
    }

    /// Fails in a forked child, where the executor is the parent's and any lock may be held for ever.
    fn check_process(&self) -> Result<(), JitError> {
        let refusal = || "the module belongs to the parent of this forked process".into();
        if self.owner == process_generation() { Ok(()) } else { Err(JitError::Invalid(refusal())) }
    }

    fn running(&self) -> Result<Arc<Executor>, JitError> {
        self.check_process()?;
        let mut present = lock(&self.executor);
        if let Some(executor) = &*present {
            return Ok(Arc::clone(executor));
        }
        let executor = Executor::start(&self.launcher, &*self.definitions.isa)?;
        self.libraries.iter().try_for_each(|path| executor.open(path))?;
        let all = self.definitions.graph.iter();
        let finalized = all.filter_map(|(node, it)| Some((node, it.bindings.as_deref()?)));
        executor.load(&self.definitions, &Vec::from_iter(finalized))?;
        Ok(Arc::clone(present.insert(Arc::new(executor))))
    }
}

implement_module!(IsolatedModule);

impl fmt::Debug for IsolatedModule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IsolatedModule").field("launcher", &self.launcher).finish_non_exhaustive()
    }
}

/// Ignores poisoning, since no update under these locks takes more than one statement.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
