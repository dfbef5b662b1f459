//! The events that a server logs.

use core::fmt;

use super::{Exchange, ImageId};

/// Where a server's [`Event`]s go.
pub type Log<'a> = dyn Fn(Event<'_>) + Sync + 'a;

/// Something that went wrong in one exchange. It displays as one line.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Event<'a> {
    /// The image that called, unless liboffload serves it.
    pub image: Option<ImageId>,
    /// What it asked for.
    pub opcode: u32,
    /// What happened.
    pub kind: EventKind<'a>,
}

/// What an [`Event`] is about.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum EventKind<'a> {
    /// No handler knew the opcode. If the wave waits for a reply, it reads its own request back.
    Unhandled,
    /// The image was detached in the middle of the exchange.
    Abandoned,
    /// A handler [complained](super::Exchange::complain).
    Complaint(fmt::Arguments<'a>),
}

impl fmt::Display for Event<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(image) = self.image {
            write!(f, "{image}, ")?;
        }
        write!(f, "opcode {:#x}: ", self.opcode)?;
        match self.kind {
            EventKind::Unhandled => f.write_str("no handler knows it"),
            EventKind::Abandoned => f.write_str("detached in the middle of the exchange"),
            EventKind::Complaint(message) => f.write_fmt(message),
        }
    }
}

/// A function that does what [`Exchange::complain`] does, for use while `exchange` is borrowed.
#[inline]
pub fn complainer<'a>(exchange: &Exchange<'a>) -> impl Fn(fmt::Arguments<'_>) + use<'a> {
    let (context, opcode) = (exchange.context, exchange.opcode);
    move |message| context.report(opcode, EventKind::Complaint(message))
}
