//! A chain of responsibility: handlers are asked in turn, until one knows the opcode.

/// The most handlers in a chain. One handler may know any number of opcodes.
const CAPACITY: usize = 32;

/// Whether a handler knew the opcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub enum Handled {
    /// It did, and no other handler is asked.
    Yes,
    /// It did not, and has left the request alone.
    No,
}

/// A server has 32 handlers, and no room for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a chain holds at most {CAPACITY} handlers")]
#[non_exhaustive]
pub struct ChainFullError;

/// Up to 32 handlers of any one type. The first that knows an opcode takes it.
#[derive(Clone, Debug)]
pub struct Chain<H>(heapless::Vec<H, CAPACITY>);

impl<H> Chain<H> {
    /// No handlers.
    pub const fn new() -> Self {
        Self(heapless::Vec::new())
    }

    /// Adds `handler` at the end.
    pub fn push(&mut self, handler: H) -> Result<(), ChainFullError> {
        self.0.push(handler).map_err(|_| ChainFullError)
    }

    /// Calls `ask` with each handler in turn, until one has handled the request.
    #[inline]
    pub fn offer(&mut self, mut ask: impl FnMut(&mut H) -> Handled) -> Handled {
        let taken = self.iter_mut().any(|handler| ask(handler) == Handled::Yes);
        if taken { Handled::Yes } else { Handled::No }
    }

    /// The handlers, in the order in which they are asked.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut H> {
        self.0.iter_mut()
    }
}

impl<H: PartialEq> Chain<H> {
    /// Adds `handler` at the end, unless an equal one is in the chain. Returns whether it did.
    pub fn push_once(&mut self, handler: H) -> Result<bool, ChainFullError> {
        if self.0.contains(&handler) { Ok(false) } else { self.push(handler).map(|()| true) }
    }
}

impl<H> Default for Chain<H> {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;

    #[test]
    fn handlers_are_asked_in_order_until_one_knows_the_opcode() {
        let mut chain = Chain::new();
        for known in [7, 8, 7, 9] {
            chain.push_once(known).unwrap();
        }
        let mut offer = |opcode| {
            let mut asked = Vec::new();
            let handled = chain.offer(|&mut known| {
                asked.push(known);
                if known == opcode { Handled::Yes } else { Handled::No }
            });
            (handled, asked)
        };
        assert_eq!(offer(8), (Handled::Yes, [7, 8].into()));
        assert_eq!(offer(1), (Handled::No, [7, 8, 9].into()));
    }

    #[test]
    fn a_full_chain_refuses_only_a_new_handler() {
        let mut chain = Chain::new();
        (0..CAPACITY).try_for_each(|handler| chain.push(handler)).unwrap();
        assert_eq!(chain.push_once(0), Ok(false));
        assert_eq!(chain.push_once(CAPACITY), Err(ChainFullError));
    }
}
