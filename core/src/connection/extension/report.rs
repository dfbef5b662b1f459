//! The crash report that a dying executor sends.

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use super::Cause;
use crate::collections::Escaped;
use crate::connection::sps::{Decode, DecodeError, Encode};
use crate::platform::Addr;

/// An executor's own account of what ended it, and where its code was.
///
/// It displays as one line, and with `{:#}` as that line and a backtrace.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// What happened.
    pub cause: Cause,
    /// The stack of the thread that it happened on, innermost first. It may be empty.
    pub backtrace: Vec<StackFrame>,
}

/// One call on a stack.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StackFrame {
    /// The instruction: the one that was running, or a return address.
    pub address: Addr,
    /// The start of the JIT'd segment that holds it, if one does.
    pub allocation: Option<Addr>,
    /// The name and start of its function, if they are known.
    pub function: Option<(String, Addr)>,
    /// Its file and line, if the controller registered a debug object that has them.
    pub source: Option<(String, u32)>,
    /// The path and base address of the program or library that holds it, if one does.
    pub library: Option<(String, Addr)>,
}

impl StackFrame {
    /// A frame of which no name is known.
    pub fn at(address: Addr, allocation: Option<Addr>) -> Self {
        Self { address, allocation, ..Self::default() }
    }
}

impl Report {
    /// A report of `cause` on a thread with this stack.
    ///
    /// It leaves out jitport's start-up code, and whatever lies outside the outermost frame of JIT'd
    /// code.
    pub fn new(cause: Cause, mut backtrace: Vec<StackFrame>) -> Self {
        backtrace.retain(|frame| {
            let name = frame.function.as_ref().filter(|_| frame.allocation.is_some());
            !name.is_some_and(|(name, _)| name.starts_with("jitport_"))
        });
        if let Some(outermost) = backtrace.iter().rposition(|frame| frame.allocation.is_some()) {
            backtrace.truncate(outermost + 1);
        }
        Self { cause, backtrace }
    }

    /// The innermost frame of JIT'd code, or else the innermost frame.
    pub fn culprit(&self) -> Option<&StackFrame> {
        self.backtrace.iter().find(|frame| frame.allocation.is_some()).or(self.backtrace.first())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.cause)?;
        if let Some(frame) = self.culprit() {
            write!(f, " in {frame}")?;
        }
        if f.alternate() && !self.backtrace.is_empty() {
            f.write_str("\nbacktrace:")?;
            for (depth, frame) in self.backtrace.iter().enumerate() {
                frame.in_backtrace(depth).fmt(f)?;
            }
        }
        Ok(())
    }
}

impl StackFrame {
    /// A line break, and this frame's line in a backtrace.
    #[doc(hidden)]
    pub fn in_backtrace(&self, depth: usize) -> impl fmt::Display {
        fmt::from_fn(move |f| write!(f, "\n  #{depth:<2} {:#014x} {self}", self.address.get()))
    }
}

impl fmt::Display for StackFrame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn text(text: &str) -> Escaped<'_> {
            Escaped(text.as_bytes())
        }
        let offset = |start: &Addr| self.address.get().wrapping_sub(start.get());
        match (&self.function, &self.allocation, &self.library) {
            (Some((name, start)), _, _) => write!(f, "{}+{:#x}", text(name), offset(start))?,
            (_, Some(start), _) => write!(f, "allocation {start}+{:#x}", offset(start))?,
            (_, _, Some((path, base))) => return write!(f, "{}+{:#x}", text(path), offset(base)),
            _ => write!(f, "unknown code at {}", self.address)?,
        }
        match (&self.source, &self.library) {
            (Some((file, line)), _) => write!(f, " at {}:{line}", text(file)),
            (_, Some((path, _))) => write!(f, " ({})", text(path)),
            _ => Ok(()),
        }
    }
}

impl Encode for StackFrame {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        (self.address, self.allocation, &self.function, &self.source, &self.library).encode(put);
    }
}

impl Decode<'_> for StackFrame {
    fn decode(input: &mut &[u8]) -> Result<Self, DecodeError> {
        let (address, allocation, function, source, library) = Decode::decode(input)?;
        Ok(Self { address, allocation, function, source, library })
    }
}

impl Encode for Report {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        (self.cause, &self.backtrace).encode(put);
    }
}

impl Decode<'_> for Report {
    fn decode(input: &mut &[u8]) -> Result<Self, DecodeError> {
        Decode::decode(input).map(|(cause, backtrace)| Self { cause, backtrace })
    }
}
