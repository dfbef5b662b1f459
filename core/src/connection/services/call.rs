//! One call as a service sees it, and the routing from a called address to a function.

use core::fmt::{self, Display};

use super::table::Table;
use crate::collections::Escaped;
use crate::connection::CallError;
use crate::connection::sps::{self, AnyEncode, Decode, DecodeError, Encode, Status};
use crate::memory::slab::{Action, ActionRunner};
use crate::platform::wrapper::WrapperResult;
use crate::platform::{Access, Addr, Platform, PlatformError, Span};
use crate::{Bytes, Text};

/// The other side of the connection, as a dispatcher offers it to the code that it runs.
pub trait Peer<P: Platform> {
    /// The platform of this side.
    fn platform(&self) -> &P;

    /// Calls the peer's `function`, and waits for the result. Its calls are served meanwhile.
    ///
    /// # Errors
    ///
    /// If the peer answers with an out-of-band error, or the call is not sent or never answered.
    fn call(&self, function: Addr, args: &[u8]) -> Result<Bytes<P>, CallError<P>>;

    /// Calls [`expect_explicit_peer`](crate::connection::Connection::expect_explicit_peer) on the
    /// connection, when the peer has shown that it understands out-of-band errors and Hangups.
    fn expect_explicit(&self) {}
}

/// The result bytes of a call, or why it has none.
pub type Reply<P> = Result<Bytes<P>, ReplyError<P>>;

/// An out-of-band error: a call failed in a way that its result type cannot express.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplyError<P: Platform> {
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
    args: &'a [u8],
    pub(crate) instance: Addr,
    pub(crate) router: &'a Router<'a, P>,
}

impl<'a, P: Platform> Call<'a, P> {
    /// The arguments.
    ///
    /// # Errors
    ///
    /// If they are not exactly a `T`.
    pub fn args<T: Decode<'a>>(&self) -> Result<T, ReplyError<P>> {
        Ok(sps::decode_exact(self.args)?)
    }

    /// The first of the arguments. LLVM's services ignore any that follow.
    ///
    /// # Errors
    ///
    /// If they do not start with a `T`.
    pub fn leading_args<T: Decode<'a>>(&self) -> Result<T, ReplyError<P>> {
        Ok(sps::decode(self.args)?)
    }

    /// The arguments that follow the service's [instance](super::Publisher::instance) address.
    pub(crate) fn leading_args_after_instance<T: Decode<'a>>(&self) -> Result<T, ReplyError<P>> {
        match self.leading_args::<(Addr, T)>()? {
            (instance, args) if instance == self.instance => Ok(args),
            (other, _) => Err(self.wrong_instance(other)),
        }
    }

    fn wrong_instance(&self, addr: Addr) -> ReplyError<P> {
        self.error(format_args!("{addr} is not the service's instance"))
    }

    /// The reply that holds `value`.
    ///
    /// # Errors
    ///
    /// If there is no memory for it.
    pub fn reply(&self, value: impl Encode) -> Reply<P> {
        self.reply_with(&value)
    }

    fn reply_with(&self, value: &dyn AnyEncode) -> Reply<P> {
        let mut bytes = Bytes::new(self.platform());
        sps::append(&mut bytes, value)?;
        Ok(bytes)
    }

    /// An out-of-band error with this message.
    pub fn error(&self, message: impl Display) -> ReplyError<P> {
        self.router.error(message)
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

impl<P: Platform> fmt::Debug for Call<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("args_len", &self.args.len()).finish_non_exhaustive()
    }
}

/// Runs functions by address. One exists only for a trusted controller, and is given only the
/// addresses that it has named.
pub(crate) struct Router<'a, P: Platform> {
    pub(super) table: &'a Table<P>,
    pub(super) peer: &'a dyn Peer<P>,
}

impl<P: Platform> Router<'_, P> {
    /// Runs a service's function, or else the wrapper function at that address.
    pub(super) fn call(&self, function: Addr, args: &[u8]) -> Reply<P> {
        if let Some(route) = self.table.route(function) {
            return (route.function)(Call { args, instance: route.instance, router: self });
        }
        self.check_callable(function)?;
        let platform = self.table.platform();
        // SAFETY: the controller is trusted to name a wrapper function.
        let result = unsafe { WrapperResult::from_call(platform, function, args) };
        Ok(Bytes::copy_of(platform, result.get().map_err(|text| self.error(Escaped(text)))?)?)
    }

    /// Fails if there is surely no code at `function`.
    pub(crate) fn check_callable(&self, function: Addr) -> Result<(), ReplyError<P>> {
        let entry = Span::new(function, 1).filter(|_| !function.as_ptr::<u8>().is_null());
        match entry.filter(|&entry| self.table.platform().permits(entry, Access::EXECUTE)) {
            Some(_) => Ok(()),
            None => Err(self.error(format_args!("there is no code at {function}"))),
        }
    }

    pub(super) fn error(&self, message: impl Display) -> ReplyError<P> {
        ReplyError::Other(Text::new(self.table.platform(), message))
    }
}

/// An action is a call whose result is an `Error`.
impl<P: Platform> ActionRunner for Router<'_, P> {
    type Error = ReplyError<P>;

    fn run(&self, Action { function, args }: Action<'_>) -> Result<(), ReplyError<P>> {
        match sps::decode_exact::<Status<Escaped>>(&self.call(function, args)?) {
            Ok(Status(status)) => status.map_err(|text| self.error(text)),
            Err(_) => Err(self.error("its result is not an Error")),
        }
    }
}
