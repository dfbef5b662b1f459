//! One executor, and the addresses of the module's functions, data and glue in it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use cranelift_codegen::Context;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::data_value::DataValue;
use cranelift_codegen::ir::{Function, Signature};
use cranelift_codegen::isa::TargetIsa;
use cranelift_module::{FuncId, FuncOrDataId};
use jitport::controller::{self, Callback, Controller, Launcher, Library, Region, Remote};
use jitport::heap::Section;
use jitport::{Addr, Span};

use super::ending::{explain, is_ending};
use super::glue::{self, CallbackAddresses};
use super::image::Image;
use super::values::{self, Slots};
use super::{Definition, HostFunction, Symbol, lock};
use crate::definitions::{Binding, Definitions};
use crate::error::shown;
use crate::graph::NodeId;
use crate::object::ObjectBuilder;
use crate::{JitError, link};

pub(super) struct Executor {
    /// It is dropped first, so that the regions need not be freed one by one.
    controller: Controller,
    process: Library,
    loaded: Mutex<HashMap<NodeId, Loaded>>,
    symbols: Mutex<HashMap<Box<str>, Addr>>,
    trampolines: Mutex<HashMap<Signature, Loaded>>,
    /// By declaration, and by the address of the closure, which the callback keeps alive.
    thunks: Mutex<HashMap<(FuncId, Addr), (Loaded, Callback)>>,
    shuffle_bytes: Mutex<Option<Loaded>>,
    /// Why a host function failed. Its thunk then traps, which ends the executor.
    host_failure: Arc<OnceLock<String>>,
}

struct Loaded {
    span: Span,
    /// Shared by all that was loaded together.
    _region: Arc<Region>,
}

impl Executor {
    pub(super) fn start(launcher: &Launcher, isa: &dyn TargetIsa) -> Result<Self, JitError> {
        let controller = launcher.spawn()?;
        let (ours, theirs) = (isa.triple().architecture.to_string(), controller.triple());
        if theirs.split('-').next() != Some(&ours) {
            let theirs = shown(theirs);
            return Err(JitError::Invalid(format!(
                "the code is for {ours}, and the executor is {theirs}"
            )));
        }
        Ok(Self {
            process: controller.process()?,
            controller,
            loaded: Mutex::default(),
            symbols: Mutex::default(),
            trampolines: Mutex::default(),
            thunks: Mutex::default(),
            shuffle_bytes: Mutex::default(),
            host_failure: Arc::default(),
        })
    }

    pub(super) fn remote(&self) -> &Remote {
        &self.controller
    }

    pub(super) fn open(&self, library: &Path) -> Result<(), controller::ControllerError> {
        self.controller.open(library).map(drop)
    }

    pub(super) fn lookup(&self, name: &str) -> Result<Option<Addr>, controller::ControllerError> {
        let mut symbols = lock(&self.symbols);
        if let Some(&addr) = symbols.get(name) {
            return Ok(Some(addr));
        }
        Ok(self.process.lookup(name)?.inspect(|&addr| _ = symbols.insert(name.into(), addr)))
    }

    pub(super) fn span(&self, node: NodeId) -> Span {
        lock(&self.loaded)[&node].span
    }

    /// Loads all of `batch` or none of it. What it refers to is loaded already, or is part of it.
    pub(super) fn load(
        &self,
        definitions: &Definitions<Definition>,
        batch: &[(NodeId, &[Binding<Symbol>])],
    ) -> Result<(), JitError> {
        if batch.is_empty() {
            return Ok(());
        }
        let objects =
            Vec::from_iter(batch.iter().map(|&(node, _)| &definitions.graph[node].object));
        let mut image = Image::reserve(self.remote(), &*definitions.isa, &objects)?;
        let spans: HashMap<_, _> = batch.iter().map(|it| it.0).zip(image.spans.clone()).collect();
        for (index, &(node, bindings)) in batch.iter().enumerate() {
            let (Definition { name, object, .. }, base) =
                (&definitions.graph[node], spans[&node].start());
            let address = |binding: &Binding<Symbol>| match binding {
                Binding::Itself => Ok(base),
                Binding::Node(node) => {
                    Ok(spans.get(node).copied().unwrap_or_else(|| self.span(*node)).start())
                }
                Binding::Symbol(Symbol::Null) => Ok(Addr::NULL),
                Binding::Symbol(Symbol::InExecutor(symbol)) => self.require(name, symbol),
                Binding::Symbol(Symbol::ShuffleBytes) => self.shuffle_bytes(&*definitions.isa),
                Binding::Symbol(Symbol::Host(id, function)) => {
                    self.thunk(definitions, *id, function)
                }
            };
            let targets: Vec<_> = bindings.iter().map(address).collect::<Result<_, _>>()?;
            let bytes = link::link(name, &object.bytes, base, &object.fixups, targets)?;
            image.write(index, &bytes);
        }
        let region = Arc::new(image.load(self.remote())?);
        let loaded = |(node, span)| (node, Loaded { span, _region: Arc::clone(&region) });
        lock(&self.loaded).extend(spans.into_iter().map(loaded));
        Ok(())
    }

    pub(super) fn unload(&self, node: NodeId) {
        lock(&self.loaded).remove(&node);
    }

    pub(super) fn call(
        &self,
        definitions: &Definitions<Definition>,
        node: NodeId,
        signature: &Signature,
        args: &[DataValue],
    ) -> Result<Vec<DataValue>, JitError> {
        let name = &*definitions.graph[node].name;
        // Another thread's crash may come at either step.
        let outcome = self.trampoline(&*definitions.isa, name, signature).and_then(|trampoline| {
            let args = Slots::pack(args, &signature.params).map_err(|mismatch| {
                JitError::Invalid(format!("{} is given {mismatch}", shown(name)))
            })?;
            let results: Slots =
                self.controller.call(trampoline, (self.span(node).start(), args))?;
            Ok(results.unpack(&signature.returns).map_err(controller::ControllerError::from)?)
        });
        match outcome {
            Err(JitError::Executor(ending)) if is_ending(&ending) => {
                let loaded = lock(&self.loaded);
                let locate = |addr| {
                    let (node, it) = loaded.iter().find(|(_, it)| it.span.contains(addr))?;
                    let definition = &definitions.graph[*node];
                    let is_code = definition.object.section == Section::Code;
                    is_code.then_some((definition, it.span.start()))
                };
                let host_failure = self.host_failure.get().cloned();
                Err(JitError::Crashed(Box::new(explain(name, ending, host_failure, locate))))
            }
            other => other,
        }
    }

    fn trampoline(
        &self,
        isa: &dyn TargetIsa,
        name: &str,
        signature: &Signature,
    ) -> Result<Addr, JitError> {
        let mut trampolines = lock(&self.trampolines);
        if !trampolines.contains_key(signature) {
            check_signature(name, signature)?;
            let function = glue::trampoline(isa, signature, self.require(name, "malloc")?);
            trampolines.insert(signature.clone(), self.load_glue(isa, name, function)?);
        }
        Ok(trampolines[signature].span.start())
    }

    fn thunk(
        &self,
        definitions: &Definitions<Definition>,
        id: FuncId,
        function: &Arc<HostFunction>,
    ) -> Result<Addr, JitError> {
        let (mut thunks, key) = (lock(&self.thunks), (id, Addr::from_ptr(Arc::as_ptr(function))));
        if let Some((thunk, _)) = thunks.get(&key) {
            return Ok(thunk.span.start());
        }
        let (isa, name) = (&*definitions.isa, &*definitions.name(FuncOrDataId::Func(id)));
        let signature = &definitions.declarations.get_function_decl(id).signature;
        check_signature(name, signature)?;
        let callback = self.callback(name.into(), signature.clone(), Arc::clone(function));
        let ((dispatch, context), tag) = (self.controller.dispatch()?, callback.tag());
        let addresses =
            CallbackAddresses { dispatch, context, tag, free: self.require(name, "free")? };
        let thunk = self.load_glue(isa, name, glue::thunk(isa, signature, &addresses))?;
        Ok(thunks.entry(key).or_insert((thunk, callback)).0.span.start())
    }

    fn callback(
        &self,
        name: String,
        signature: Signature,
        function: Arc<HostFunction>,
    ) -> Callback {
        let failure = Arc::clone(&self.host_failure);
        self.controller.callback(move |remote, args: Slots| {
            let run = std::panic::AssertUnwindSafe(|| {
                let args = args.unpack(&signature.params).map_err(|it| format!("failed: {it}"))?;
                let results = function(remote, &args).map_err(|it| format!("failed: {it}"))?;
                Slots::pack(&results, &signature.returns).map_err(|it| format!("returned {it}"))
            });
            let outcome = std::panic::catch_unwind(run).unwrap_or_else(|_| Err("panicked".into()));
            outcome.unwrap_or_else(|fault| {
                failure.get_or_init(|| format!("the host function {name} {fault}"));
                Slots::default()
            })
        })
    }

    fn shuffle_bytes(&self, isa: &dyn TargetIsa) -> Result<Addr, JitError> {
        let function = match &mut *lock(&self.shuffle_bytes) {
            Some(loaded) => loaded.span,
            none => none.insert(self.load_glue(isa, "pshufb", glue::shuffle_bytes(isa))?).span,
        };
        Ok(function.start())
    }

    fn load_glue(
        &self,
        isa: &dyn TargetIsa,
        name: &str,
        function: Function,
    ) -> Result<Loaded, JitError> {
        let refusal = |reason: &dyn std::fmt::Display| {
            JitError::Invalid(format!("cannot call {} across processes: {reason}", shown(name)))
        };
        let (builder, mut context) =
            (ObjectBuilder { isa, name: name.into() }, Context::for_function(function));
        let object = builder.compile(&mut context, &mut ControlPlane::default(), true);
        let object = object.map_err(|error| refusal(&error))?;
        if !object.fixups.is_empty() {
            return Err(refusal(&"that needs a library call"));
        }
        let mut image = Image::reserve(self.remote(), isa, &[&object])?;
        image.write(0, &object.bytes);
        Ok(Loaded { span: image.spans[0], _region: Arc::new(image.load(self.remote())?) })
    }

    fn require(&self, user: &str, symbol: &str) -> Result<Addr, JitError> {
        let unresolved = || JitError::Unresolved { user: user.into(), symbol: symbol.into() };
        self.lookup(symbol)?.ok_or_else(unresolved)
    }
}

fn check_signature(name: &str, signature: &Signature) -> Result<(), JitError> {
    let refusal = || format!("{} takes or returns a value of more than 128 bits", shown(name));
    values::fits_in_slots(signature).then_some(()).ok_or_else(|| JitError::Invalid(refusal()))
}
