//! What a linker asks for: segments and actions.

use crate::platform::{Access, Addr, Span};

/// How long a segment is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lifetime {
    /// Until its region is deinitialized.
    Standard,
    /// Until the finalize actions have run.
    FinalizeOnly,
}

/// A part of a slab with one access and one lifetime. It starts on a page boundary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment<'a> {
    pub(crate) span: Span,
    pub(crate) access: Access,
    pub(crate) lifetime: Lifetime,
    pub(crate) content: Option<&'a [u8]>,
}

impl<'a> Segment<'a> {
    /// A standard segment that holds `content` and then zeros.
    pub fn new(span: Span, access: Access, content: &'a [u8]) -> Self {
        Self { content: Some(content), ..Self::in_place(span, access) }
    }

    /// A standard segment whose bytes are already there.
    pub fn in_place(span: Span, access: Access) -> Self {
        Self { span, access, lifetime: Lifetime::Standard, content: None }
    }

    /// Its addresses.
    pub fn span(&self) -> Span {
        self.span
    }

    /// How long it is needed.
    pub fn lifetime(&self) -> Lifetime {
        self.lifetime
    }

    /// Whether it was made by [`in_place`](Self::in_place).
    pub fn is_in_place(&self) -> bool {
        self.content.is_none()
    }

    /// The same segment with another lifetime.
    pub fn with_lifetime(self, lifetime: Lifetime) -> Self {
        Self { lifetime, ..self }
    }
}

/// A function and its argument bytes. An [`ActionRunner`] gives them their meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Action<'a> {
    /// The function.
    pub function: Addr,
    /// Its arguments.
    pub args: &'a [u8],
}

/// Something to do once a region is in place, and how to undo it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ActionPair<'a> {
    /// Runs once the segments have their contents and access.
    pub finalize: Option<Action<'a>>,
    /// Runs before the segments go, if `finalize` did not fail.
    pub dealloc: Option<Action<'a>>,
}

/// Runs a slab map's actions. No lock is held meanwhile, so an action may use the map.
pub trait ActionRunner {
    /// Why an action failed.
    type Error;

    /// Runs `action`.
    fn run(&self, action: Action<'_>) -> Result<(), Self::Error>;
}
