//! The names that an executor publishes, and the functions and values that they name.

use super::{Call, DISPATCH_CONTEXT, DISPATCH_FUNCTION, Reply};
use crate::collections::{Boxed, List, Node, Tree};
use crate::platform::{Addr, Platform, PlatformError};
use crate::{Bytes, Text};

/// Why a name could not be published.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PublishError<P: Platform> {
    /// The name is taken. LLVM cannot decode a Setup that repeats one.
    #[error("the bootstrap name {0} is already taken")]
    Duplicate(Text<P>),
    /// The platform refused memory for it.
    #[error(transparent)]
    Platform(#[from] PlatformError),
}

type Function<P> = Boxed<dyn Fn(Call<'_, P>) -> Reply<P> + Send + Sync, P>;

/// A function of a service. It is published as the address of its box, which holds no code: a call
/// to that address is routed here, and the controller's pointers are never followed.
pub(super) struct Route<P: Platform> {
    pub(super) function: Function<P>,
    pub(super) instance: Addr,
    symbol: usize,
}

pub(super) struct Table<P: Platform> {
    symbols: List<(Bytes<P>, Addr), P>,
    values: List<(Bytes<P>, Bytes<P>), P>,
    routes: Tree<Addr, Route<P>, P>,
}

impl<P: Platform> Table<P> {
    pub(super) fn new(platform: &P) -> Self {
        Self { symbols: List::new(platform), values: List::new(platform), routes: Tree::new() }
    }

    pub(super) fn platform(&self) -> &P {
        self.symbols.platform()
    }

    pub(super) fn add_symbol(&mut self, name: &str, addr: Addr) -> Result<(), PublishError<P>> {
        let reserved = [DISPATCH_CONTEXT, DISPATCH_FUNCTION].map(str::as_bytes);
        let name = self.new_name(name, self.symbols().map(|(name, _)| name).chain(reserved))?;
        Ok(self.symbols.push((name, addr))?)
    }

    pub(super) fn add_value(&mut self, name: &str, value: &[u8]) -> Result<(), PublishError<P>> {
        let name = self.new_name(name, self.values().map(|(name, _)| name))?;
        Ok(self.values.push((name, Bytes::copy_of(self.platform(), value)?))?)
    }

    pub(super) fn add_function(
        &mut self,
        name: &str,
        instance: Addr,
        function: impl Fn(Call<'_, P>) -> Reply<P> + Send + Sync + 'static,
    ) -> Result<(), PublishError<P>> {
        let function = Boxed::new(self.platform(), function)?;
        // SAFETY: the closure only coerces.
        self.add_route(name, instance, unsafe { function.unsize(|function| function as _) })
    }

    fn add_route(
        &mut self,
        name: &str,
        instance: Addr,
        function: Function<P>,
    ) -> Result<(), PublishError<P>> {
        let addr = Addr::from_ptr(&raw const *function);
        let route = Route { function, instance, symbol: self.symbols.len() };
        let route = Node::new(self.platform(), addr, route)?;
        self.add_symbol(name, addr)?;
        self.routes.insert(route);
        Ok(())
    }

    /// Runs `add`, and takes its symbols back unless it returns `Ok`.
    pub(super) fn all_or_nothing(
        &mut self,
        add: &dyn Fn(&mut Self) -> Result<(), PublishError<P>>,
    ) -> Result<(), PublishError<P>> {
        let count = self.symbols.len();
        add(self).inspect_err(|_| {
            for (index, (_, addr)) in self.symbols.iter().enumerate().skip(count) {
                if self.routes.get(*addr).is_some_and(|route| route.symbol == index) {
                    self.routes.remove(*addr);
                }
            }
            self.symbols.truncate(count);
        })
    }

    pub(super) fn route(&self, function: Addr) -> Option<&Route<P>> {
        self.routes.get(function)
    }

    pub(super) fn symbols(&self) -> impl Iterator<Item = (&[u8], Addr)> + Clone {
        self.symbols.iter().map(|(name, addr)| (&name[..], *addr))
    }

    pub(super) fn values(&self) -> impl Iterator<Item = (&[u8], &[u8])> + Clone {
        self.values.iter().map(|(name, value)| (&name[..], &value[..]))
    }

    fn new_name<'a>(
        &self,
        name: &str,
        mut taken: impl Iterator<Item = &'a [u8]>,
    ) -> Result<Bytes<P>, PublishError<P>> {
        if taken.any(|other| other == name.as_bytes()) {
            return Err(PublishError::Duplicate(Text::new(self.platform(), name)));
        }
        Ok(Bytes::copy_of(self.platform(), name.as_bytes())?)
    }
}
