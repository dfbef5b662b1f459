//! One call, as a service sees it.

use core::fmt::Display;

use super::Router;
use crate::connection::CallError;
use crate::connection::sps::{self, AnyEncode, Decode, DecodeError, Encode};
use crate::platform::{Addr, Platform, PlatformError};
use crate::{Bytes, Text};

/// The other side of the connection, as a dispatcher offers it to the code that it runs.
pub trait Peer<P: Platform> {
    /// The platform of this side.
    fn platform(&self) -> &P;

    /// Calls the peer's `function`, and waits for the result. Its calls are served meanwhile.
    fn call(&self, function: Addr, args: &[u8]) -> Result<Bytes<P>, CallError<P>>;

    /// Passes on to [`Connection::expect_explicit_peer`](crate::connection::Connection::expect_explicit_peer).
    fn expect_explicit(&self);
}

/// The result bytes of a call, or why it has none.
pub type Reply<P> = Result<Bytes<P>, Failure<P>>;

/// An out-of-band error: a call failed in a way that its result type cannot express.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Failure<P: Platform> {
    /// The arguments are not of the function's types.
    #[error("cannot decode the arguments: {0}")]
    Arguments(#[from] DecodeError),
    /// The platform refused memory for the call.
    #[error(transparent)]
    Platform(#[from] PlatformError),
    /// Anything else.
    #[error("{0}")]
    Other(Text<P>),
    /// A function that returns nothing failed. Released LLVMs would take any answer for success,
    /// so with them the connection ends.
    #[error("{0}")]
    OfVoidFunction(Text<P>),
}

/// A call of a service's function.
///
/// One exists only while an executor serves a controller that its user has vouched for, so a
/// service may act on the addresses in it.
pub struct Call<'a, P: Platform> {
    pub(super) args: &'a [u8],
    pub(super) instance: Addr,
    pub(crate) router: &'a Router<'a, P>,
}

impl<'a, P: Platform> Call<'a, P> {
    /// The arguments.
    pub fn args<T: Decode<'a>>(&self) -> Result<T, Failure<P>> {
        Ok(sps::decode(self.args)?)
    }

    /// The arguments that follow the service's [instance](super::Publisher::instance) address.
    pub fn args_after_instance<T: Decode<'a>>(&self) -> Result<T, Failure<P>> {
        match self.args::<(Addr, T)>()? {
            (instance, args) if instance == self.instance => Ok(args),
            (other, _) => Err(self.wrong_instance(other)),
        }
    }

    fn wrong_instance(&self, addr: Addr) -> Failure<P> {
        self.failure(format_args!("{addr} is not the service's instance"))
    }

    /// The service's instance address.
    pub fn instance(&self) -> Addr {
        self.instance
    }

    /// The reply that holds `value`.
    pub fn reply(&self, value: impl Encode) -> Reply<P> {
        self.reply_with(&value)
    }

    fn reply_with(&self, value: &dyn AnyEncode) -> Reply<P> {
        let mut bytes = Bytes::new(self.platform());
        sps::append(&mut bytes, value)?;
        Ok(bytes)
    }

    /// An out-of-band error with this message.
    pub fn failure(&self, message: impl Display) -> Failure<P> {
        self.router.failure(message)
    }

    /// The controller, for calling back.
    pub fn controller(&self) -> &'a dyn Peer<P> {
        self.router.peer
    }

    /// The executor's platform.
    pub fn platform(&self) -> &'a P {
        self.router.table.platform()
    }
}
