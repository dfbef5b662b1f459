//! The module whose code runs in this process.

#![allow(unsafe_code, reason = "owns code and data that raw pointers reach")]

mod builder;
mod entry;
mod finalize;
mod function;
mod placing;
mod symbols;

use std::collections::BTreeMap;
use std::fmt;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;

use cranelift_codegen::ir::Signature;
use cranelift_module::{DataId, FuncId, FuncOrDataId, ModuleRelocTarget, ModuleResult};
use jitport::Addr;
use jitport::heap::Block;
use jitport::runtime::{Hold, Runtime};
use once_cell::race::OnceBox;

pub use builder::JitBuilder;
pub use function::CompiledFunction;
pub use placing::trap_code;

use crate::JitError;
use crate::definitions::{Binding, Definitions, implement_module};
use crate::graph::NodeId;
use crate::object::{Object, Target};
use entry::Entry;
use symbols::Symbols;

/// A Cranelift [`Module`](cranelift_module::Module) whose code runs in this process. It stands in
/// for cranelift-jit's `JITModule`, and can also free and replace single functions.
///
/// A pointer that it gives stays valid until its function or data is freed, even after the module
/// is dropped. To give the memory back, call [`free_memory`](Self::free_memory).
///
/// # Guards
///
/// Code that is never freed or replaced while it runs needs no care. Any other must be run under a
/// [guard](Runtime::enter) of the module's [`runtime`](Self::runtime), which may be one that an
/// outer caller took. What is freed or replaced stays until the guards from before then are dropped.
/// It is reclaimed when the next definition is finalized, or by `reclaim` on the runtime.
pub struct JitModule {
    definitions: Definitions<Placed>,
    pending: Vec<Pending>,
    /// Each has an entry while it is defined. References to it then bind to the entry's jump.
    replaceable: BTreeMap<FuncId, Option<Entry>>,
    symbols: Symbols,
    runtime: Arc<Runtime>,
}

/// A definition that is not finalized.
struct Pending {
    item: FuncOrDataId,
    node: NodeId,
    object: Object,
}

/// Where a definition is in memory. Only [`retire`](Self::retire) frees that; dropping does not.
enum Placed {
    /// Its index in `pending`, and its draft's address, which is valid only during finalizing.
    Pending(usize, Addr),
    Code(Hold),
    Data(ManuallyDrop<Block<'static>>),
}

impl Placed {
    fn addr(&self) -> Addr {
        match self {
            Self::Pending(_, addr) => *addr,
            Self::Code(function) => function.code().start(),
            Self::Data(block) => block.addr(),
        }
    }

    fn retire(self, runtime: &Runtime) {
        match self {
            Self::Pending(..) => {}
            Self::Code(function) => function.retire(),
            // If there is no memory to record the retirement, the block leaks, which is safe.
            Self::Data(block) => _ = runtime.retire_block(ManuallyDrop::into_inner(block)),
        }
    }
}

impl JitModule {
    /// An empty module.
    ///
    /// # Errors
    ///
    /// If the host refuses a heap for the shared runtime.
    pub fn new(builder: JitBuilder) -> Result<Self, JitError> {
        let JitBuilder { isa, libcall_names, symbols, runtime } = builder;
        Ok(Self {
            definitions: Definitions::new(isa, libcall_names),
            pending: Vec::new(),
            replaceable: BTreeMap::new(),
            symbols,
            runtime: runtime.map_or_else(shared_runtime, Ok)?,
        })
    }

    /// Where the code is: for guards, and to [look addresses up](jitport::runtime::Lookup).
    ///
    /// A position's bytecode offset is Cranelift's source location, [`trap_code`] gives its trap
    /// code, and the slots of its safepoint are the stack map's offsets from the stack pointer.
    pub fn runtime(&self) -> &Arc<Runtime> {
        &self.runtime
    }

    /// Lets a function be defined any number of times. Call it before the first.
    ///
    /// Each version takes over when it is finalized. The function keeps one address, which jumps
    /// through an entry cell, so callers and pointers need no update. It must be called under a
    /// [guard](Self#guards).
    ///
    /// # Errors
    ///
    /// If it is an import, is not declared, or has a definition that is not replaceable.
    pub fn make_replaceable(&mut self, function: FuncId) -> ModuleResult<()> {
        self.definitions
            .begin_definition(FuncOrDataId::Func(function), self.is_replaceable(function))?;
        self.replaceable.entry(function).or_default();
        Ok(())
    }

    /// The address of a function.
    ///
    /// # Panics
    ///
    /// If it is not defined and finalized.
    #[track_caller]
    pub fn get_finalized_function(&self, function: FuncId) -> *const u8 {
        self.finalized(FuncOrDataId::Func(function)).addr().as_ptr()
    }

    /// The address and length of data.
    ///
    /// # Panics
    ///
    /// If it is not defined and finalized.
    #[track_caller]
    pub fn get_finalized_data(&self, data: DataId) -> (*const u8, usize) {
        let Placed::Data(block) = self.finalized(FuncOrDataId::Data(data)) else {
            unreachable!("data is placed as data")
        };
        (block.addr().as_ptr(), block.span().len())
    }

    /// The address that a relocation to `target` gets, in this module or outside it.
    ///
    /// # Panics
    ///
    /// If there is none, or its definition is not finalized.
    #[track_caller]
    pub fn get_address(&self, target: &ModuleRelocTarget) -> *const u8 {
        let Some((target, offset)) = Target::of(target) else { panic!("{target} has no address") };
        let addr = match (self.bind_one("a relocation", target), target) {
            (Ok(Binding::Symbol(addr)), _) => addr,
            (Ok(_), Target::Declared(item)) => self.finalized(item).addr(),
            (Ok(_), Target::CodeOf(id)) => self.finalized(FuncOrDataId::Func(id)).addr(),
            (Ok(_), _) => unreachable!("a library call is a symbol"),
            (Err(error), _) => panic!("{error}"),
        };
        addr.as_ptr::<u8>().wrapping_add(offset as usize)
    }

    /// Frees a function, which may then be defined anew. Code and data that were finalized against
    /// it keep the old one until they are freed too.
    ///
    /// # Errors
    ///
    /// [`JitError::Undefined`], if it has no definition.
    ///
    /// # Safety
    ///
    /// No call starts through a pointer that was given for it, and every thread that is running it
    /// has a [guard](Self#guards).
    pub unsafe fn free_function(&mut self, function: FuncId) -> Result<(), JitError> {
        let node = self.definitions.take(FuncOrDataId::Func(function))?;
        if let Some(Entry { current, next, .. }) =
            self.replaceable.get_mut(&function).and_then(Option::take)
        {
            self.definitions.graph.refer(node, current);
            current.into_iter().chain(next).for_each(|version| self.release(version));
        }
        self.release(node);
        Ok(())
    }

    /// Frees data, as [`free_function`](Self::free_function) does a function.
    ///
    /// # Errors
    ///
    /// [`JitError::Undefined`], if it has no definition.
    ///
    /// # Safety
    ///
    /// A pointer that was given for it is used only under a [guard](Self#guards) from before now.
    pub unsafe fn free_data(&mut self, data: DataId) -> Result<(), JitError> {
        self.definitions.take(FuncOrDataId::Data(data)).map(|node| self.release(node))
    }

    /// Frees all the functions and data.
    ///
    /// # Safety
    ///
    /// As for freeing each.
    pub unsafe fn free_memory(mut self) {
        self.definitions.graph.drain().for_each(|placed| placed.retire(&self.runtime));
        self.runtime.reclaim();
    }

    fn is_replaceable(&self, function: FuncId) -> bool {
        self.replaceable.contains_key(&function)
    }

    /// Callers choose the type of a pointer, so a definition may differ from its declaration.
    fn check_signature(&self, _: FuncId, _: &Signature) -> Result<(), JitError> {
        Ok(())
    }

    fn wants_unwind_tables(&self) -> bool {
        self.runtime.wants_unwind_tables()
    }

    fn add(&mut self, item: FuncOrDataId, object: Object) -> Result<(), JitError> {
        let entry = match item {
            FuncOrDataId::Func(id) => self.replaceable.get_mut(&id),
            FuncOrDataId::Data(_) => None,
        };
        let entry = match entry {
            None => None,
            Some(Some(entry)) => Some(entry),
            Some(vacant) => {
                let (entry, code) = Entry::new(&self.runtime, &self.definitions.name(item))?;
                let node = self.definitions.graph.add(Placed::Code(code));
                self.definitions.replace(item, Some(node));
                Some(vacant.insert(entry))
            }
        };
        let node = self.definitions.graph.add(Placed::Pending(self.pending.len(), Addr::NULL));
        self.pending.push(Pending { item, node, object });
        let superseded = match entry {
            Some(entry) => entry.next.replace(node),
            None => self.definitions.replace(item, Some(node)),
        };
        superseded.into_iter().for_each(|version| self.release(version));
        Ok(())
    }

    fn release(&mut self, node: NodeId) {
        if let Placed::Pending(index, _) = self.definitions.graph[node] {
            self.pending.swap_remove(index);
            if let Some(moved) = self.pending.get(index) {
                self.definitions.graph[moved.node] = Placed::Pending(index, Addr::NULL);
            }
        }
        self.definitions.graph.release(node, |_, dead| dead.retire(&self.runtime));
    }

    #[track_caller]
    fn finalized(&self, item: FuncOrDataId) -> &Placed {
        let has_no_version = matches!(item, FuncOrDataId::Func(id)
            if matches!(self.replaceable.get(&id), Some(Some(Entry { current: None, .. }))));
        match self.definitions.node(item).map(|node| &self.definitions.graph[node]) {
            Some(placed @ (Placed::Code(_) | Placed::Data(_))) if !has_no_version => placed,
            _ => panic!("{}", self.definitions.undefined(item)),
        }
    }
}

implement_module!(JitModule);

impl Drop for JitModule {
    fn drop(&mut self) {
        // Pointers may still be in use, and a runtime that is dropped frees its code.
        if self.definitions.graph.iter().any(|(_, placed)| !matches!(placed, Placed::Pending(..))) {
            mem::forget(Arc::clone(&self.runtime));
        }
    }
}

impl fmt::Debug for JitModule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JitModule").field("runtime", &self.runtime).finish_non_exhaustive()
    }
}

/// The default runtime. Programs make a module for each query or file, and a heap for each of those
/// would take too much address space.
fn shared_runtime() -> Result<Arc<Runtime>, JitError> {
    // Not a `OnceLock`: the child of a `fork` would wait for ever for a thread that was setting it.
    static SHARED: OnceBox<Arc<Runtime>> = OnceBox::new();
    SHARED.get_or_try_init(|| Ok(Box::new(Arc::new(Runtime::new(())?)))).cloned()
}
