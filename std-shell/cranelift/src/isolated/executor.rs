//! One executor, and the addresses of the module's functions, imports and glue in it.
//!
//! No lock here is held while anything is compiled, or while the executor is waited for.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::sync::{Arc, Mutex, OnceLock};

use cranelift_codegen::Context;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::{Function, Signature};
use cranelift_codegen::isa::OwnedTargetIsa;
use cranelift_module::FuncId;
use jitport::controller::{Callback, ControllerError, Launcher, Library};
use jitport::heap::Section;
use jitport::internal::isolation::{HEAP_SIZE, IsolatedExecutor};
use jitport::internal::process_generation;
use jitport::{Addr, Span};

use super::glue::{self, CallbackAddresses, Relay};
use super::imports::{HostImport, Symbol};
use super::lock;
use super::memory::Memory;
use super::units::{Definition, Link, Member, Unit};
use super::values::{self, Slots};
use crate::error::shown;
use crate::object::ObjectBuilder;
use crate::{JitError, link};

pub(super) struct Executor {
    memory: Memory,
    /// How many executors the module has had before it.
    pub(super) serial: u64,
    /// The [`process_generation`] of the process that started it.
    owner: u32,
    isa: OwnedTargetIsa,
    process: Library,
    /// The functions that are loaded, for naming the frames of a crash.
    functions: Mutex<BTreeMap<Addr, Arc<Definition>>>,
    symbols: Mutex<HashMap<Box<str>, Addr>>,
    natives: Mutex<HashMap<Addr, Addr>>,
    trampolines: Mutex<HashMap<Arc<Signature>, Addr>>,
    /// By declaration, and by the address of the closure, which its callback keeps alive.
    thunks: Mutex<HashMap<(FuncId, Addr), Addr>>,
    callbacks: Mutex<Vec<Callback>>,
    shuffle_bytes: OnceLock<Addr>,
    /// Why a host function failed, in an executor that its thunk's trap then ends.
    pub(super) host_failure: Arc<OnceLock<String>>,
}

impl Executor {
    pub(super) fn start(
        launcher: &Launcher,
        isa: OwnedTargetIsa,
        serial: u64,
        vacant: &[Span],
    ) -> Result<Self, JitError> {
        let executor = IsolatedExecutor::spawn(launcher, vacant)?;
        let (ours, theirs) = (isa.triple().architecture.to_string(), executor.triple());
        if theirs.split('-').next() != Some(&ours) {
            let theirs = shown(theirs);
            return Err(JitError::Invalid(format!(
                "the code is for {ours}, and the executor is {theirs}"
            )));
        }
        Ok(Self {
            process: executor.process()?,
            memory: Memory::new(executor),
            serial,
            owner: process_generation(),
            isa,
            functions: Mutex::default(),
            symbols: Mutex::default(),
            natives: Mutex::default(),
            trampolines: Mutex::default(),
            thunks: Mutex::default(),
            callbacks: Mutex::default(),
            shuffle_bytes: OnceLock::new(),
            host_failure: Arc::default(),
        })
    }

    pub(super) fn remote(&self) -> &IsolatedExecutor {
        &self.memory.executor
    }

    pub(super) fn lookup(&self, name: &str) -> Result<Option<Addr>, ControllerError> {
        if let Some(&addr) = lock(&self.symbols).get(name) {
            return Ok(Some(addr));
        }
        let found = self.process.lookup(name)?;
        Ok(found.inspect(|&addr| _ = lock(&self.symbols).insert(name.into(), addr)))
    }

    /// Loads all of `units` or none. What they refer to is among them, or has been loaded.
    pub(super) fn load(self: &Arc<Self>, units: &[Arc<Unit>]) -> Result<(), JitError> {
        // Each member, with the index of its unit's first.
        let (mut members, mut firsts) = (Vec::new(), HashMap::with_capacity(units.len()));
        for unit in units {
            let first = members.len();
            firsts.insert(Arc::as_ptr(unit), first);
            members.extend(unit.members.iter().map(|member| (member, first)));
        }
        let objects = members.iter().map(|(it, _)| (&it.definition.object, self.max_veneers(it)));
        let addrs = self.memory.load(&Vec::from_iter(objects), |index, addrs| {
            let (Member { definition, links, .. }, first) = members[index];
            let Definition { name, object, .. } = &**definition;
            let address = |link: &Link| match link {
                Link::Sibling(index) => Ok(addrs[first + index]),
                Link::Item(item) => match firsts.get(&Arc::as_ptr(&item.unit)) {
                    Some(first) => Ok(addrs[first + item.index]),
                    None => item.addr_in(self).ok_or_else(|| self.ending()),
                },
                Link::Symbol(symbol) => self.resolve(name, symbol),
            };
            let targets: Vec<_> = links.iter().map(address).collect::<Result<_, _>>()?;
            link::link(name, &object.bytes, addrs[index], &object.fixups, targets)
        })?;
        for ((Member { definition, .. }, _), &addr) in members.iter().zip(&addrs) {
            if definition.object.section == Section::Code {
                lock(&self.functions).insert(addr, Arc::clone(definition));
            }
        }
        for unit in units {
            unit.place(self, &addrs[firsts[&Arc::as_ptr(unit)]..][..unit.members.len()]);
        }
        Ok(())
    }

    /// Why it has ended. Ask only once a later executor is known to exist.
    pub(super) fn ending(&self) -> JitError {
        self.remote().check().err().unwrap_or(ControllerError::Interrupted).into()
    }

    pub(super) fn unload(&self, addrs: &[Addr]) {
        if self.owner == process_generation() {
            addrs.iter().for_each(|addr| _ = lock(&self.functions).remove(addr));
            self.memory.free(addrs);
        }
    }

    /// The function that holds `addr`, and the offset into it.
    pub(super) fn locate(&self, addr: Addr) -> Option<(Arc<Definition>, u32)> {
        let functions = lock(&self.functions);
        let (start, function) = functions.range(..=addr).next_back()?;
        let offset = u32::try_from(addr.get() - start.get()).ok()?;
        ((offset as usize) < function.object.len).then(|| (Arc::clone(function), offset))
    }

    pub(super) fn trampoline(
        &self,
        name: &str,
        signature: &Arc<Signature>,
    ) -> Result<Addr, JitError> {
        cached(&self.trampolines, signature, || {
            check_signature(name, signature)?;
            let function = match self.remote().has_heap() {
                true => glue::trampoline(&*self.isa, signature),
                false => glue::wrapper(&*self.isa, signature, self.require(name, "malloc")?),
            };
            self.load_glue(name, function)
        })
    }

    /// The most veneers that `member` needs, if it goes on the heap.
    fn max_veneers(&self, Member { definition, links, .. }: &Member) -> usize {
        let distance = |link: &Link| match link {
            Link::Item(to) if self.memory.suits_heap(&to.definition().object) => HEAP_SIZE as u64,
            _ => u64::MAX,
        };
        let fixups = definition.object.fixups.iter().zip(links);
        fixups.filter(|(fixup, link)| fixup.may_need_veneer(distance(link))).count()
    }

    fn resolve(&self, user: &str, symbol: &Symbol) -> Result<Addr, JitError> {
        match symbol {
            Symbol::Null => Ok(Addr::NULL),
            Symbol::InExecutor(name) => self.require(user, name),
            Symbol::Native(addr) => self.translate(*addr),
            Symbol::Host(import) => self.thunk(import),
            Symbol::ShuffleBytes => {
                if let Some(&addr) = self.shuffle_bytes.get() {
                    return Ok(addr);
                }
                let addr = self.load_glue("pshufb", glue::shuffle_bytes(&*self.isa))?;
                Ok(*self.shuffle_bytes.get_or_init(|| addr))
            }
        }
    }

    pub(super) fn translate(&self, native: Addr) -> Result<Addr, JitError> {
        cached(&self.natives, &native, || Ok(self.remote().translate(native)?))
    }

    fn thunk(&self, import: &Arc<HostImport>) -> Result<Addr, JitError> {
        let HostImport { id, name, signature, function } = &**import;
        cached(&self.thunks, &(*id, Addr::from_ptr(Arc::as_ptr(function))), || {
            check_signature(name, signature)?;
            let relay = match self.remote().call_host() {
                Some(function) => Relay::Service(function),
                None => Relay::Direct { free: self.require(name, "free")? },
            };
            let callback = self.callback(Arc::clone(import));
            let ((dispatch, context), tag) = (self.remote().dispatch()?, callback.tag());
            let addresses = CallbackAddresses { dispatch, context, tag, relay };
            let thunk = self.load_glue(name, glue::thunk(&*self.isa, signature, &addresses))?;
            lock(&self.callbacks).push(callback);
            Ok(thunk)
        })
    }

    fn callback(&self, import: Arc<HostImport>) -> Callback {
        let fatal = (!self.remote().has_heap()).then(|| Arc::clone(&self.host_failure));
        self.remote().callback(move |remote, args: Slots| {
            import.run(remote, &args).unwrap_or_else(|failure| {
                fatal.iter().for_each(|first| _ = first.set(failure.clone()));
                Slots::failure(failure)
            })
        })
    }

    fn load_glue(&self, name: &str, function: Function) -> Result<Addr, JitError> {
        let refusal = |reason: &dyn std::fmt::Display| {
            JitError::Invalid(format!("cannot call {} across processes: {reason}", shown(name)))
        };
        let builder = ObjectBuilder { isa: &*self.isa, name: name.into() };
        let mut context = Context::for_function(function);
        let object = builder.compile(&mut context, &mut ControlPlane::default(), false);
        let object = object.map_err(|error| refusal(&error))?;
        if !object.fixups.is_empty() {
            return Err(refusal(&"that needs a library call"));
        }
        Ok(self.memory.load(&[(&object, 0)], |_, _| Ok(object.bytes[..].into()))?[0])
    }

    fn require(&self, user: &str, symbol: &str) -> Result<Addr, JitError> {
        let unresolved = || JitError::Unresolved { user: user.into(), symbol: symbol.into() };
        self.lookup(symbol)?.ok_or_else(unresolved)
    }
}

/// Threads that miss at once each `make` one, and all use the first.
fn cached<K: Clone + Eq + Hash>(
    cache: &Mutex<HashMap<K, Addr>>,
    key: &K,
    make: impl FnOnce() -> Result<Addr, JitError>,
) -> Result<Addr, JitError> {
    if let Some(&addr) = lock(cache).get(key) {
        return Ok(addr);
    }
    let addr = make()?;
    Ok(*lock(cache).entry(key.clone()).or_insert(addr))
}

fn check_signature(name: &str, signature: &Signature) -> Result<(), JitError> {
    let refusal = || format!("{} takes or returns a value of more than 128 bits", shown(name));
    values::fits_in_slots(signature).then_some(()).ok_or_else(|| JitError::Invalid(refusal()))
}
