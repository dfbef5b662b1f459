//! What both modules know: the declarations, and which definition each one has now.

use std::borrow::Cow;
use std::collections::HashSet;

use cranelift_codegen::entity::{EntityRef, SecondaryMap};
use cranelift_codegen::ir::LibCall;
use cranelift_codegen::isa::OwnedTargetIsa;
use cranelift_codegen::packed_option::PackedOption;
use cranelift_module::{
    DataId, FuncId, FuncOrDataId, Linkage, ModuleDeclarations, ModuleError, ModuleResult,
};

use crate::JitError;
use crate::error::shown;
use crate::graph::{Graph, NodeId};
use crate::object::{ObjectBuilder, Target};

/// Names the functions that Cranelift calls for what the CPU cannot do.
pub(crate) type LibCallNames = Box<dyn Fn(LibCall) -> String + Send + Sync>;

pub(crate) struct Definitions<T> {
    pub(crate) isa: OwnedTargetIsa,
    pub(crate) declarations: ModuleDeclarations,
    pub(crate) graph: Graph<T>,
    libcall_names: LibCallNames,
    /// The current definition of each, which new references bind to. It is a root of the graph.
    functions: SecondaryMap<FuncId, PackedOption<NodeId>>,
    data: SecondaryMap<DataId, PackedOption<NodeId>>,
    /// The `Preemptible` names whose definition was freed. Only one that was never defined counts as
    /// a weak import.
    freed_preemptible: HashSet<FuncOrDataId>,
}

/// Where a reference leads.
#[derive(Clone, Copy)]
pub(crate) enum Binding<S> {
    Itself,
    Node(NodeId),
    /// Out of the module.
    Symbol(S),
}

impl<S> Binding<S> {
    pub(crate) fn node(&self) -> Option<NodeId> {
        if let Self::Node(node) = self { Some(*node) } else { None }
    }

    pub(crate) fn symbol(&self) -> Option<S>
    where
        S: Copy,
    {
        if let Self::Symbol(symbol) = self { Some(*symbol) } else { None }
    }
}

/// A name that is looked for outside the module.
pub(crate) struct Import<'a> {
    pub(crate) name: &'a str,
    /// Whether it is null if no one defines it.
    pub(crate) is_weak: bool,
    pub(crate) target: Target,
}

impl<T> Definitions<T> {
    pub(crate) fn new(isa: OwnedTargetIsa, libcall_names: LibCallNames) -> Self {
        Self {
            isa,
            declarations: ModuleDeclarations::default(),
            graph: Graph::new(),
            libcall_names,
            functions: SecondaryMap::new(),
            data: SecondaryMap::new(),
            freed_preemptible: HashSet::new(),
        }
    }

    pub(crate) fn node(&self, item: FuncOrDataId) -> Option<NodeId> {
        match item {
            FuncOrDataId::Func(id) => self.functions[id].expand(),
            FuncOrDataId::Data(id) => self.data[id].expand(),
        }
    }

    /// Makes `node` the definition of `item`, and returns the one that it had.
    pub(crate) fn replace(&mut self, item: FuncOrDataId, node: Option<NodeId>) -> Option<NodeId> {
        let slot = match item {
            FuncOrDataId::Func(id) => &mut self.functions[id],
            FuncOrDataId::Data(id) => &mut self.data[id],
        };
        std::mem::replace(slot, node.into()).expand()
    }

    /// Takes the definition of `item` away from its name.
    pub(crate) fn take(&mut self, item: FuncOrDataId) -> Result<NodeId, JitError> {
        let node = self.node(item).ok_or_else(|| self.undefined(item))?;
        self.replace(item, None);
        if matches!(self.declaration(item), Some((_, Linkage::Preemptible))) {
            self.freed_preemptible.insert(item);
        }
        Ok(node)
    }

    pub(crate) fn undefined(&self, item: FuncOrDataId) -> JitError {
        JitError::Undefined(self.name(item).into())
    }

    /// The name of `item` for messages. It may be anonymous, or another module's.
    pub(crate) fn name(&self, item: FuncOrDataId) -> Cow<'_, str> {
        match (self.declaration(item), item) {
            (Some((Some(name), _)), _) => name.into(),
            (_, FuncOrDataId::Func(id)) => id.to_string().into(),
            (_, FuncOrDataId::Data(id)) => id.to_string().into(),
        }
    }

    /// Checks that `item` may get a definition, and returns the builder for it.
    pub(crate) fn begin_definition(
        &self,
        item: FuncOrDataId,
        may_replace: bool,
    ) -> ModuleResult<ObjectBuilder<'_>> {
        let name = self.name(item);
        match self.declaration(item) {
            None => Err(ModuleError::Undeclared(name.into())),
            Some((_, Linkage::Import)) => Err(ModuleError::InvalidImportDefinition(name.into())),
            _ if !may_replace && self.node(item).is_some() => {
                Err(ModuleError::DuplicateDefinition(name.into()))
            }
            _ => Ok(ObjectBuilder { isa: &*self.isa, name }),
        }
    }

    /// Where a reference of `user` leads now. `resolve` is asked only about imports. Any other name
    /// is the module's own, and must not bind to a symbol of the host that happens to have it too.
    pub(crate) fn bind<S>(
        &self,
        user: &str,
        target: Target,
        resolve: impl FnOnce(Import<'_>) -> Result<Option<S>, JitError>,
    ) -> Result<Binding<S>, JitError> {
        let unresolved =
            |name: &str| JitError::Unresolved { user: user.into(), symbol: name.into() };
        let import = |import: Import<'_>| {
            let name = import.name;
            resolve(import)?.map(Binding::Symbol).ok_or_else(|| unresolved(name))
        };
        let item = match target {
            Target::Itself => return Ok(Binding::Itself),
            Target::LibCall(call) => {
                let name = &(self.libcall_names)(call);
                return import(Import { name, is_weak: false, target });
            }
            Target::CodeOf(id) => FuncOrDataId::Func(id),
            Target::Declared(item) => item,
        };
        match (self.node(item), self.declaration(item), target) {
            (Some(node), ..) => Ok(Binding::Node(node)),
            (None, Some((Some(name), Linkage::Import)), Target::Declared(_)) => {
                import(Import { name, is_weak: false, target })
            }
            (None, Some((Some(name), Linkage::Preemptible)), Target::Declared(_))
                if !self.freed_preemptible.contains(&item) =>
            {
                import(Import { name, is_weak: true, target })
            }
            _ => Err(unresolved(&self.name(item))),
        }
    }

    fn declaration(&self, item: FuncOrDataId) -> Option<(Option<&str>, Linkage)> {
        // Cranelift's look-ups panic at an id of another module. Its iterators know their length.
        let all = &self.declarations;
        match item {
            FuncOrDataId::Func(id) if id.index() < all.get_functions().size_hint().0 => {
                let function = all.get_function_decl(id);
                Some((function.name.as_deref(), function.linkage))
            }
            FuncOrDataId::Data(id) if id.index() < all.get_data_objects().size_hint().0 => {
                let data = all.get_data_decl(id);
                Some((data.name.as_deref(), data.linkage))
            }
            _ => None,
        }
    }
}

pub(crate) fn refuse_thread_local(name: &str, is_thread_local: bool) -> Result<(), JitError> {
    let refusal = || format!("{} is thread-local data, which is not supported", shown(name));
    if is_thread_local { Err(JitError::Invalid(refusal())) } else { Ok(()) }
}

/// Implements Cranelift's `Module` for a type with a field `definitions`, and the methods
/// `is_replaceable`, `check_signature`, `wants_unwind_tables`, `add` and `add_code`.
macro_rules! implement_module {
    ($module:ty) => {
        const _: () = {
            use cranelift_codegen::control::ControlPlane;
            use cranelift_codegen::ir::Signature;
            use cranelift_codegen::{Context, isa::TargetIsa};
            use cranelift_module::{
                DataDescription, DataId, FuncId, FuncOrDataId, Linkage, Module, ModuleDeclarations,
                ModuleReloc, ModuleResult,
            };
            use $crate::definitions::refuse_thread_local;

            impl $module {
                /// Defines a function that `context` has already compiled for this module's
                /// [`isa`](Module::isa), on any thread. Unlike `define_function_bytes`, this keeps
                /// its trap codes, source locations, stack maps and unwind table.
                ///
                /// # Errors
                ///
                /// As for [`define_function`](Module::define_function), or if it is not compiled.
                pub fn define_compiled_function(
                    &mut self,
                    id: FuncId,
                    context: &Context,
                ) -> ModuleResult<()> {
                    let item = FuncOrDataId::Func(id);
                    let builder =
                        self.definitions.begin_definition(item, self.is_replaceable(id))?;
                    self.check_signature(id, &context.func.signature)?;
                    let object = builder.compiled(context, self.wants_unwind_tables())?;
                    Ok(self.add(item, object)?)
                }
            }

            impl Module for $module {
                fn isa(&self) -> &dyn TargetIsa {
                    &*self.definitions.isa
                }

                fn declarations(&self) -> &ModuleDeclarations {
                    &self.definitions.declarations
                }

                fn declare_function(
                    &mut self,
                    name: &str,
                    linkage: Linkage,
                    signature: &Signature,
                ) -> ModuleResult<FuncId> {
                    Ok(self.definitions.declarations.declare_function(name, linkage, signature)?.0)
                }

                fn declare_anonymous_function(
                    &mut self,
                    signature: &Signature,
                ) -> ModuleResult<FuncId> {
                    self.definitions.declarations.declare_anonymous_function(signature)
                }

                fn declare_data(
                    &mut self,
                    name: &str,
                    linkage: Linkage,
                    writable: bool,
                    tls: bool,
                ) -> ModuleResult<DataId> {
                    refuse_thread_local(name, tls)?;
                    Ok(self.definitions.declarations.declare_data(name, linkage, writable, tls)?.0)
                }

                fn declare_anonymous_data(
                    &mut self,
                    writable: bool,
                    tls: bool,
                ) -> ModuleResult<DataId> {
                    refuse_thread_local("the anonymous object", tls)?;
                    self.definitions.declarations.declare_anonymous_data(writable, tls)
                }

                fn define_function_with_control_plane(
                    &mut self,
                    id: FuncId,
                    context: &mut Context,
                    control: &mut ControlPlane,
                ) -> ModuleResult<()> {
                    let item = FuncOrDataId::Func(id);
                    let builder =
                        self.definitions.begin_definition(item, self.is_replaceable(id))?;
                    self.check_signature(id, &context.func.signature)?;
                    let object = builder.compile(context, control, self.wants_unwind_tables())?;
                    Ok(self.add(item, object)?)
                }

                fn define_function_bytes(
                    &mut self,
                    id: FuncId,
                    alignment: u64,
                    bytes: &[u8],
                    relocs: &[ModuleReloc],
                ) -> ModuleResult<()> {
                    let item = FuncOrDataId::Func(id);
                    let builder =
                        self.definitions.begin_definition(item, self.is_replaceable(id))?;
                    let code = builder.function(id, alignment, bytes, relocs)?;
                    Ok(self.add_code(id, code)?)
                }

                fn define_data(&mut self, id: DataId, data: &DataDescription) -> ModuleResult<()> {
                    let item = FuncOrDataId::Data(id);
                    let builder = self.definitions.begin_definition(item, false)?;
                    let object =
                        builder.data(data, self.declarations().get_data_decl(id).writable)?;
                    Ok(self.add(item, object)?)
                }
            }
        };
    };
}
pub(crate) use implement_module;
