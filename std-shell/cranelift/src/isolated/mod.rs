//! The module whose code runs in another process.

// Finalizing groups the definitions into `units`, which the module and its `handles` own together.
// They also share the `supervisor`, which replaces an `executor` that has ended.
mod call;
mod components;
mod executor;
mod glue;
mod handles;
mod image;
mod imports;
mod memory;
mod supervisor;
mod units;
mod values;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cranelift_codegen::data_value::DataValue;
use cranelift_codegen::ir::{LibCall, Signature};
use cranelift_codegen::isa::OwnedTargetIsa;
use cranelift_module::{DataId, FuncId, FuncOrDataId, ModuleResult, default_libcall_names};
use jitport::controller::{Launcher, Remote};
use jitport::{Addr, Span};

pub use call::IsolatedCall;
pub use handles::{IsolatedData, IsolatedFunction};
pub use jitport::internal::isolation::Canceller;

use crate::definitions::{Binding, Definitions, Import, implement_module};
use crate::error::shown;
use crate::graph::NodeId;
use crate::object::{Code, Object, Target};
use crate::{JitError, isa};
use executor::Executor;
use imports::{HostImport, Provider, Symbol};
use supervisor::Supervisor;
use units::{Definition, Item, Link};

/// Without probes, a large frame can leap over the end of the stack and corrupt what lies there.
/// The rest lets Cranelift compile every signature.
const FLAGS: [(&str, &str); 5] = [
    ("enable_probestack", "true"),
    ("probestack_strategy", "inline"),
    ("enable_llvm_abi_extensions", "true"),
    ("enable_multi_ret_implicit_sret", "true"),
    ("preserve_frame_pointers", "true"),
];

/// A Cranelift [`Module`](cranelift_module::Module) whose code runs in an executor of its own.
///
/// Nothing that the code does can corrupt this process, so calling it is safe. A trap, a timeout or
/// a cancellation fails that call alone, with [`JitError::Crashed`].
///
/// Any other fault ends the executor, and the next use starts a fresh one. That has every finalized
/// function and constant again. Writable data is [`JitError::Lost`] until it is
/// [renewed](Self::renew_data). If an executor ends between calls, one use fails first.
///
/// Any number of threads may call at once. To call while it compiles, take a
/// [`function`](Self::function).
///
/// In the child of a `fork`, all that needs the executor fails with [`JitError::Invalid`].
///
/// # Limits
///
/// - Any calling convention of the target will do, but a function whose signature differs from its
///   declaration's is refused. The module keeps a copy of each definition in this process.
/// - Code, and data of up to 32 KiB, share a heap of 1 GiB in the executor. Larger data takes pages
///   of its own, and one finalize sends at most 1 GiB of it, not counting zeros.
/// - The addresses of code, data and buffers stay out of use for the last executor that ended, and
///   for 1,024 ranges of those before it. The exceptions are ranges that do not fit in a sixteenth
///   of `ulimit -v`, and those that a fresh executor already uses at the fourth attempt to start
///   one. No error says so, and such an address may lead to other memory.
/// - In LLVM's executor every trap, timeout and cancellation ends the process, and a crash names
///   only the function that was called. A dropped call runs on. Each finalize takes whole pages,
///   there is no [`symbol`](Self::symbol) and no buffer, and old addresses may be used again.
pub struct IsolatedModule {
    /// It is dropped first. If that ends the executor, nothing need be freed there.
    supervisor: Arc<Supervisor>,
    definitions: Definitions<Entry>,
    pending: Vec<NodeId>,
    imports: HashMap<String, Provider>,
    signatures: HashSet<Arc<Signature>>,
}

/// What a name is defined as.
enum Entry {
    /// With its index in `pending`.
    Pending(Arc<Definition>, usize),
    Finalized(Item),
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
        let isa = isa::with_flags(&*isa, &FLAGS)?;
        let supervisor = Arc::new(Supervisor::new(launcher, Arc::clone(&isa)));
        supervisor.with_executor(|_| Ok(()))?;
        Ok(Self {
            supervisor,
            definitions: Definitions::new(isa, default_libcall_names()),
            pending: Vec::new(),
            imports: HashMap::new(),
            signatures: HashSet::new(),
        })
    }

    /// Makes a function or a constant of this program, or of a library that it has loaded, the
    /// meaning of the import `name`, for code that is finalized from now on.
    ///
    /// The code calls the executor's copy, as fast as any function. That sees the executor's statics,
    /// which `main` has not set. For the program's own functions, the executor must come from
    /// [`Launcher::this_program`], or finalizing fails.
    pub fn symbol(&mut self, name: impl Into<String>, address: *const u8) -> &mut Self {
        self.imports.insert(name.into(), Provider::Native(Addr::from_ptr(address)));
        self
    }

    /// Makes `function` of this process the meaning of the import `name`, for code that is
    /// finalized from now on. It takes and returns what the import's signature says.
    ///
    /// It runs on a thread of jitport's, and can reach the executor's memory through the
    /// [`Remote`]. Machine code has no way to receive an error, so one fails the call, as does a
    /// panic. It may call the module again. It is never interrupted: a call stops when it returns.
    ///
    /// A closure that owns one of the module's handles keeps the executor for ever. Give it a `Weak`.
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
        self.imports.insert(name.into(), Provider::Closure(Arc::new(function)));
        self
    }

    /// Opens a shared library in this executor and every later one, so that imports find its
    /// symbols. The C library and libm are there without asking.
    ///
    /// # Errors
    ///
    /// [`JitError::Executor`], if the executor cannot open it.
    pub fn open_library(&mut self, path: impl Into<PathBuf>) -> Result<(), JitError> {
        self.supervisor.open_library(path.into())
    }

    /// Links and loads all that was defined since the last time.
    ///
    /// # Errors
    ///
    /// If a name is not defined or is lost, a relocation does not fit, or the executor fails. All is
    /// then still waiting, and can be completed or freed.
    pub fn finalize_definitions(&mut self) -> ModuleResult<()> {
        let items = self.with_checked_executor(|executor| {
            let batch = self.pending.iter().map(|&node| self.bind(executor, node));
            let batch: Vec<_> = batch.collect::<Result<_, _>>()?;
            let earlier = batch.iter().flat_map(|(_, links)| links).filter_map(Link::item);
            let missing = Vec::from_iter(earlier.filter(|item| item.addr_in(executor).is_none()));
            if !missing.is_empty() {
                self.supervisor.reload(executor, missing)?;
            }
            let (items, units) = units::group(batch);
            executor.load(&units).map(|()| items)
        })?;
        for (node, item) in self.pending.drain(..).zip(items) {
            self.definitions.graph[node] = Entry::Finalized(item);
        }
        Ok(())
    }

    /// Calls a finalized function, as [`IsolatedFunction::call`] does, in the present executor.
    ///
    /// # Errors
    ///
    /// As for that, and for [`function`](Self::function).
    pub fn call(&self, function: FuncId, args: &[DataValue]) -> Result<Vec<DataValue>, JitError> {
        let item = self.finalized(FuncOrDataId::Func(function))?;
        let call = self.supervisor.with_executor(|executor| {
            IsolatedFunction::new(&self.supervisor, executor, item)?.start_in(executor, args)
        });
        match call {
            Err(JitError::Executor(ending)) if ending.is_ending() => {
                Err(JitError::Bystander(ending))
            }
            call => call?.wait(),
        }
    }

    /// A handle on a finalized function. It keeps this definition, even if that is freed here.
    ///
    /// # Errors
    ///
    /// [`JitError::Undefined`] if it is not finalized, [`JitError::Lost`] if it leads to data that is
    /// lost, or as for [`executor`](Self::executor).
    pub fn function(&self, function: FuncId) -> Result<IsolatedFunction, JitError> {
        let item = self.finalized(FuncOrDataId::Func(function))?;
        self.with_checked_executor(|executor| {
            IsolatedFunction::new(&self.supervisor, executor, item)
        })
    }

    /// A handle on finalized data.
    ///
    /// # Errors
    ///
    /// As for [`function`](Self::function).
    pub fn data(&self, data: DataId) -> Result<IsolatedData, JitError> {
        let item = self.finalized(FuncOrDataId::Data(data))?;
        self.with_checked_executor(|executor| IsolatedData::new(&self.supervisor, executor, item))
    }

    /// If `data` was lost with an executor, lets it start again as it was first defined.
    ///
    /// # Errors
    ///
    /// [`JitError::Undefined`] if it is not finalized, or if a fresh executor does not start.
    pub fn renew_data(&self, data: DataId) -> Result<(), JitError> {
        let item = self.finalized(FuncOrDataId::Data(data))?;
        self.supervisor.with_live_executor(|executor| {
            item.accept_loss(executor);
            Ok(())
        })
    }

    /// Renews all data that is lost, for a program that has just one user.
    ///
    /// # Errors
    ///
    /// If a fresh executor does not start.
    pub fn renew_all_data(&self) -> Result<(), JitError> {
        self.supervisor.with_live_executor(|executor| {
            self.supervisor.accept_all_losses(executor);
            Ok(())
        })
    }

    /// Frees a function, which may then be defined anew. Code and data that were finalized against
    /// it keep the old one until they are freed too, as do handles and calls.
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
    /// As for [`data`](Self::data).
    pub fn data_span(&self, data: DataId) -> Result<Span, JitError> {
        self.data(data)?.span()
    }

    /// The present executor, for its memory, its process id, to share buffers with it, or to end it.
    ///
    /// # Errors
    ///
    /// [`JitError::Executor`], if it has ended since the last use or a fresh one does not start.
    pub fn executor(&self) -> Result<Remote, JitError> {
        self.with_checked_executor(|executor| Ok(Remote::clone(executor.remote())))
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

    /// The executor walks the code's frames by their frame pointers.
    fn wants_unwind_tables(&self) -> bool {
        false
    }

    fn add_code(&mut self, id: FuncId, code: Code<'_>) -> Result<(), JitError> {
        self.add(FuncOrDataId::Func(id), code.into())
    }

    fn add(&mut self, id: FuncOrDataId, object: Object) -> Result<(), JitError> {
        let signature =
            if let FuncOrDataId::Func(id) = id { Some(self.signature(id)) } else { None };
        let definition = Definition { name: self.definitions.name(id).into(), object, signature };
        let node =
            self.definitions.graph.add(Entry::Pending(definition.into(), self.pending.len()));
        self.definitions.replace(id, Some(node));
        self.pending.push(node);
        Ok(())
    }

    fn signature(&mut self, function: FuncId) -> Arc<Signature> {
        let declared = &self.definitions.declarations.get_function_decl(function).signature;
        self.signatures.get(declared).cloned().unwrap_or_else(|| {
            let signature = Arc::new(declared.clone());
            self.signatures.insert(Arc::clone(&signature));
            signature
        })
    }

    fn free(&mut self, id: FuncOrDataId) -> Result<(), JitError> {
        self.supervisor.check_process()?;
        let node = self.definitions.take(id)?;
        if let Entry::Pending(_, index) = self.definitions.graph[node] {
            self.pending.swap_remove(index);
            if let Some(&moved) = self.pending.get(index)
                && let Entry::Pending(_, moved) = &mut self.definitions.graph[moved]
            {
                *moved = index;
            }
        }
        self.definitions.graph.release(node, drop);
        Ok(())
    }

    fn finalized(&self, id: FuncOrDataId) -> Result<&Item, JitError> {
        match self.definitions.node(id).map(|node| &self.definitions.graph[node]) {
            Some(Entry::Finalized(item)) => Ok(item),
            _ => Err(self.definitions.undefined(id)),
        }
    }

    /// The pending definition at `node`, and where each of its fixups leads.
    fn bind(
        &self,
        executor: &Executor,
        node: NodeId,
    ) -> Result<(Arc<Definition>, Box<[Link]>), JitError> {
        let Entry::Pending(definition, own) = &self.definitions.graph[node] else {
            unreachable!("finalizing empties the list of pending nodes")
        };
        let link = |&target: &Target| {
            let resolve = |import: Import<'_>| self.resolve(executor, import);
            Ok(match self.definitions.bind(&definition.name, target, resolve)? {
                Binding::Itself => Link::Sibling(*own),
                Binding::Symbol(symbol) => Link::Symbol(symbol),
                Binding::Node(node) => match &self.definitions.graph[node] {
                    Entry::Pending(_, index) => Link::Sibling(*index),
                    Entry::Finalized(item) => Link::Item(item.clone()),
                },
            })
        };
        let links: Result<_, JitError> = definition.object.targets.iter().map(link).collect();
        Ok((Arc::clone(definition), links?))
    }

    fn resolve(
        &self,
        executor: &Executor,
        Import { name, is_weak, target }: Import<'_>,
    ) -> Result<Option<Symbol>, JitError> {
        Ok(match (target, self.imports.get(name)) {
            (_, Some(&Provider::Native(addr))) => match executor.translate(addr) {
                Err(JitError::Executor(why)) if !why.is_ending() => {
                    return Err(JitError::Invalid(format!("cannot import {}: {why}", shown(name))));
                }
                found => found.map(|_| Some(Symbol::Native(addr)))?,
            },
            (Target::Declared(FuncOrDataId::Func(id)), Some(Provider::Closure(function))) => {
                let signature =
                    self.definitions.declarations.get_function_decl(id).signature.clone();
                let function = Arc::clone(function);
                Some(Symbol::Host(HostImport { id, name: name.into(), signature, function }.into()))
            }
            (Target::LibCall(LibCall::X86Pshufb), _) => Some(Symbol::ShuffleBytes),
            _ if executor.lookup(name)?.is_some() => Some(Symbol::InExecutor(name.into())),
            _ => is_weak.then_some(Symbol::Null),
        })
    }

    /// Runs `operation` on an executor that is not known to have ended.
    fn with_checked_executor<R>(
        &self,
        operation: impl FnOnce(&Arc<Executor>) -> Result<R, JitError>,
    ) -> Result<R, JitError> {
        self.supervisor.with_executor(|executor| {
            executor.remote().check()?;
            operation(executor)
        })
    }
}

implement_module!(IsolatedModule);

impl fmt::Debug for IsolatedModule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let launcher = &self.supervisor.launcher;
        f.debug_struct("IsolatedModule").field("launcher", launcher).finish_non_exhaustive()
    }
}

/// Ignores poisoning, since nothing under these locks panics.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    jitport::controller::serve_before_main!();

    #[test]
    fn a_test_under_the_standard_harness_is_its_own_executor() {
        if jitport_tests::emulator::is_in_use() {
            return;
        }
        let executor = IsolatedModule::new(Launcher::this_program()).unwrap();
        let executor = executor.executor().unwrap().process_id().unwrap();
        assert_ne!(executor, std::process::id());
    }
}
