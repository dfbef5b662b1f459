//! Making functions known to unwinders, debuggers and profilers.

use crate::collections::Boxed;
use crate::platform::{Platform, PlatformError, Span};

/// What tools are told about a function.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Listing<'a> {
    /// Any text.
    pub name: &'a str,
    /// Its code, which is readable and stays so until the registration is dropped.
    pub code: Span,
    /// An `.eh_frame` section with absolute addresses, or nothing. On Windows it is an array of
    /// `RUNTIME_FUNCTION`, whose offsets count from the start of `code` and stay inside it.
    pub unwind_table: &'a [u8],
    /// The path of its source, or nothing.
    pub source_file: &'a str,
    /// The line of that file, or none, of the code from each offset on. Lines count from 1.
    pub lines: &'a [(u32, Option<u32>)],
}

impl<'a> Listing<'a> {
    /// The listing of `code`.
    pub const fn new(name: &'a str, code: Span, unwind_table: &'a [u8]) -> Self {
        Self { name, code, unwind_table, source_file: "", lines: &[] }
    }

    /// The same with source lines, by which a debugger steps and sets breakpoints.
    #[must_use]
    pub const fn with_lines(self, source_file: &'a str, lines: &'a [(u32, Option<u32>)]) -> Self {
        Self { source_file, lines, ..self }
    }
}

/// Is told of each function before it can run. The runtime holds no lock meanwhile.
pub trait Observer: Send + Sync + 'static {
    /// Undoes a registration when it is dropped, which is before the code is freed.
    type Registration: Send + 'static;

    /// Makes a function known. A failure stops it from being published.
    ///
    /// # Safety
    ///
    /// The listing is as its fields say, and its unwind table truly describes its code.
    unsafe fn register(&self, listing: &Listing<'_>) -> Result<Self::Registration, PlatformError>;

    /// Whether it has any use for unwind tables.
    fn wants_unwind_tables(&self) -> bool {
        true
    }
}

/// Tells no one.
impl Observer for () {
    type Registration = ();

    unsafe fn register(&self, _: &Listing<'_>) -> Result<(), PlatformError> {
        Ok(())
    }

    fn wants_unwind_tables(&self) -> bool {
        false
    }
}

/// Any observer's registration, which is only ever dropped.
pub(super) type Registration<P> = Boxed<dyn Send, P>;

/// [`Observer`] without its associated type, so that it can be a trait object.
pub(super) trait DynObserver<P: Platform>: Send + Sync {
    fn reads_unwind_tables(&self) -> bool;

    /// # Safety
    ///
    /// As for [`Observer::register`].
    unsafe fn register_boxed(
        &self,
        platform: &P,
        listing: &Listing<'_>,
    ) -> Result<Registration<P>, PlatformError>;
}

impl<P: Platform, O: Observer> DynObserver<P> for O {
    fn reads_unwind_tables(&self) -> bool {
        self.wants_unwind_tables()
    }

    unsafe fn register_boxed(
        &self,
        platform: &P,
        listing: &Listing<'_>,
    ) -> Result<Registration<P>, PlatformError> {
        // SAFETY: the caller's promise, and the closure only coerces.
        unsafe {
            Ok(Boxed::new(platform, self.register(listing)?)?.unsize::<dyn Send>(|done| done))
        }
    }
}
