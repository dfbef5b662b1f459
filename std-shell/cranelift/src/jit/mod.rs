//! The module whose code runs in this process.

#![allow(unsafe_code, reason = "owns code and data that raw pointers reach")]

mod batch;
mod builder;
mod entry;
#[cfg(feature = "wasmtime-unwinder")]
mod exceptions;
mod finalize;
mod function;
mod pending;
mod placing;
mod shared;
mod symbols;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;

use cranelift_codegen::ir::Signature;
use cranelift_module::{DataId, FuncId, FuncOrDataId, ModuleRelocTarget, ModuleResult};
use jitport::Addr;
use jitport::heap::Block;
use jitport::runtime::{Hold, Runtime};

pub use builder::JitBuilder;
pub use function::CompiledFunction;
pub use placing::trap_code;

use crate::JitError;
use crate::definitions::{Binding, Definitions, implement_module};
use crate::graph::NodeId;
use crate::link::Fixup;
use crate::object::{Code, Metadata, Object, Target};
use entry::Entry;
use pending::{Data, Pending};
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
///
/// # Linking
///
/// Only an `Import` is looked for among the host's symbols, and so is a `Preemptible` name that has
/// never had a definition, which is null if the host lacks it. Any other name without a definition
/// is an error, even if the C library has one such as `abs`.
///
/// | CPU | Relocations |
/// |---|---|
/// | both | `Abs4`, `Abs8` |
/// | x86-64 | `X86PCRel4`, `X86CallPCRel4`, `X86CallPLTRel4`, `X86GOTPCRel4` |
/// | AArch64 | `Arm64Call`, `Aarch64AdrPrelPgHi21`, `Aarch64AddAbsLo12Nc`, `Aarch64AdrGotPage21`, `Aarch64Ld64GotLo12Nc` |
///
/// A symbol may be at any distance, even one that is marked `colocated`. A branch that cannot reach
/// goes through a veneer of 16 bytes. A `lea`, or an `adrp` and `add`, becomes a load from there, so
/// a function has the same address for everyone. Anything else that does not fit, such as `Abs4` of
/// a high address, is an error.
///
/// # Memory
///
/// Modules share a runtime and its heap of 1 GiB, unless [`JitBuilder::runtime`] gives them another.
/// If a module is dropped without being freed when a quarter of that heap is taken, later modules
/// get a new runtime. Zero-initialized data of 1 MiB or more takes memory only as it is used.
pub struct JitModule {
    definitions: Definitions<Placed>,
    pending: Pending,
    /// Each has an entry while it is defined. References to it then bind to the entry's jump.
    replaceable: BTreeMap<FuncId, Option<Entry>>,
    symbols: Symbols,
    source_file: Option<Arc<str>>,
    /// Holds on the functions whose exception tables a caller may still borrow, by address.
    lent_tables: RefCell<BTreeMap<Addr, Hold>>,
    runtime: Arc<Runtime>,
}

/// Where a definition is in memory. Only [`retire`](Self::retire) frees that; dropping does not.
enum Placed {
    /// Its index among the pending functions, and its address, which is valid only during finalizing.
    PendingCode(u32, Addr),
    /// The same, among the pending data.
    PendingData(u32, Addr),
    /// A function of a batch, which has not been released.
    Code(Addr),
    /// The jump of a replaceable function.
    Entry(Hold),
    Data(Box<ManuallyDrop<Block<'static>>>),
}

impl Placed {
    fn is_pending(&self) -> bool {
        matches!(self, Self::PendingCode(..) | Self::PendingData(..))
    }

    fn addr(&self) -> Addr {
        match self {
            Self::PendingCode(_, addr) | Self::PendingData(_, addr) | Self::Code(addr) => *addr,
            Self::Entry(jump) => jump.code().start(),
            Self::Data(block) => block.addr(),
        }
    }

    /// Gives a pending definition its address.
    fn place(&mut self, at: Addr) {
        if let Self::PendingCode(_, addr) | Self::PendingData(_, addr) = self {
            *addr = at;
        }
    }

    /// If there is no memory to record the retirement, the block leaks, which is safe.
    fn retire(self, runtime: &Runtime) {
        match self {
            Self::PendingCode(..) | Self::PendingData(..) => {}
            // SAFETY: the module published it, and this value was its one claim.
            Self::Code(addr) => _ = unsafe { runtime.release(addr) },
            Self::Entry(jump) => jump.retire(),
            Self::Data(block) => _ = runtime.retire_block(ManuallyDrop::into_inner(*block)),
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
            pending: Pending::default(),
            replaceable: BTreeMap::new(),
            symbols,
            source_file: None,
            lent_tables: RefCell::default(),
            runtime: runtime.map_or_else(shared::runtime, Ok)?,
        })
    }

    /// Where the code is: for guards, and to [look addresses up](jitport::runtime::Lookup).
    ///
    /// A position's bytecode offset is Cranelift's source location, [`trap_code`] gives its trap
    /// code, and the slots of its safepoint are the stack map's offsets from the stack pointer,
    /// without their types. A function that was defined from bytes has only its name.
    pub fn runtime(&self) -> &Arc<Runtime> {
        &self.runtime
    }

    /// Says that in the functions that are defined from now on, each source location is a line
    /// number of the file at `path`, counting from 1. An empty path says that they are not.
    ///
    /// If the [runtime](JitBuilder::runtime) tells gdb of its functions, `break FILE:LINE`, `next`
    /// and `step` then work in them. gdb knows no variables, and `step` goes over a call to a
    /// replaceable function, so use a breakpoint to stop there.
    pub fn set_source_file(&mut self, path: &str) {
        self.source_file = Some(path.into());
    }

    /// Lets a function be defined any number of times. Call it before the first.
    ///
    /// Each version takes over when it is finalized. The function keeps one address, which jumps
    /// through an entry cell, so callers and pointers need no update. It must be called under a
    /// [guard](Self#guards). Its calls to itself reach the newest version too. Functions that are
    /// not replaceable are still called directly.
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
    /// it keep the old one until they are freed too. Small functions that were finalized together
    /// share a block of up to 4 KiB, which is reused once they are all freed. Until then, look-ups
    /// find the freed ones as retired. A replaceable function has a block to itself, and so has each
    /// function of a runtime with tools. Items that refer to each other in a cycle go together.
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
        self.lent_tables.get_mut().clear();
        self.definitions.graph.drain().for_each(|placed| placed.retire(&self.runtime));
        self.runtime.collect();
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
        match item {
            FuncOrDataId::Func(id) => {
                let Object { align, bytes, fixups, targets, mut metadata, .. } = object;
                metadata.source_file.clone_from(&self.source_file);
                let references = fixups.iter().copied().zip(targets);
                self.add_function(id, align, &bytes, references, Some(Box::new(metadata)))
            }
            FuncOrDataId::Data(id) => {
                let index = self.pending.data.len() as u32;
                let node = self.definitions.graph.add(Placed::PendingData(index, Addr::NULL));
                self.pending.data.push(Data { id, node, object });
                self.definitions.replace(item, Some(node));
                Ok(())
            }
        }
    }

    fn add_code(&mut self, id: FuncId, code: Code<'_>) -> Result<(), JitError> {
        self.add_function(id, code.align, code.bytes, code.references(), None)
    }

    fn add_function(
        &mut self,
        id: FuncId,
        align: usize,
        code: &[u8],
        references: impl ExactSizeIterator<Item = (Fixup, Target)>,
        metadata: Option<Box<Metadata>>,
    ) -> Result<(), JitError> {
        self.pending.reserve(code.len(), references.len())?;
        if self.pending.functions.is_empty() {
            let declared = self.definitions.declarations.get_functions().size_hint().0;
            self.definitions.graph.reserve_total(declared);
        }
        let item = FuncOrDataId::Func(id);
        let entry = match self.replaceable.get_mut(&id) {
            None => None,
            Some(Some(entry)) => Some(entry),
            Some(vacant) => {
                let (entry, jump) = Entry::new(&self.runtime, &self.definitions.name(item))?;
                let node = self.definitions.graph.add(Placed::Entry(jump));
                self.definitions.replace(item, Some(node));
                Some(vacant.insert(entry))
            }
        };
        let index = self.pending.functions.len() as u32;
        let node = self.definitions.graph.add(Placed::PendingCode(index, Addr::NULL));
        self.pending.push((id, node), align, code, references, metadata);
        let superseded = match entry {
            Some(entry) => entry.next.replace(node),
            None => self.definitions.replace(item, Some(node)),
        };
        superseded.into_iter().for_each(|version| self.release(version));
        Ok(())
    }

    fn release(&mut self, node: NodeId) {
        let (graph, pending) = (&mut self.definitions.graph, &mut self.pending);
        match graph[node] {
            Placed::PendingCode(index, addr) => {
                pending.swap_remove(index as usize);
                if let Some(moved) = pending.functions.get(index as usize) {
                    graph[moved.node] = Placed::PendingCode(index, addr);
                }
            }
            Placed::PendingData(index, addr) => {
                pending.data.swap_remove(index as usize);
                if let Some(moved) = pending.data.get(index as usize) {
                    graph[moved.node] = Placed::PendingData(index, addr);
                }
            }
            _ => self.lent_tables.get_mut().clear(),
        }
        graph.release(node, |dead| dead.retire(&self.runtime));
    }

    #[track_caller]
    fn finalized(&self, item: FuncOrDataId) -> &Placed {
        let has_no_version = matches!(item, FuncOrDataId::Func(id)
            if matches!(self.replaceable.get(&id), Some(Some(Entry { current: None, .. }))));
        match self.definitions.node(item).map(|node| &self.definitions.graph[node]) {
            Some(placed) if !placed.is_pending() && !has_no_version => placed,
            _ => panic!("{}", self.definitions.undefined(item)),
        }
    }
}

implement_module!(JitModule);

impl Drop for JitModule {
    fn drop(&mut self) {
        // Pointers may still be in use, and a runtime that is dropped frees its code.
        if self.definitions.graph.iter().any(|placed| !placed.is_pending()) {
            shared::note_leak(&self.runtime);
            mem::forget(Arc::clone(&self.runtime));
        }
    }
}

impl fmt::Debug for JitModule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JitModule").field("runtime", &self.runtime).finish_non_exhaustive()
    }
}
