//! Calls that come back from the executor's code.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use jitport_core::connection::sps::{self, Decode, Encode, decode_exact};
use jitport_core::internal::executor::names::{DISPATCH_CONTEXT, DISPATCH_FUNCTION};
use jitport_core::internal::extension;
use jitport_core::platform::Addr;

use super::session::Session;
use super::{ControllerError, Remote};
use crate::Os;
use crate::dispatch::Endpoint;
use crate::os::lock;
use crate::signals::Mask;

/// A function of this process that the executor's code can call, until this is dropped.
#[derive(Debug)]
#[must_use = "dropping it removes the function"]
pub struct Callback {
    remote: Remote,
    tag: Addr,
}

impl Callback {
    /// What the code passes to the [dispatch function](Remote::dispatch) to reach this function.
    pub fn tag(&self) -> Addr {
        self.tag
    }
}

impl Drop for Callback {
    fn drop(&mut self) {
        if self.remote.endpoint.check_process().is_ok() {
            let function = lock(&self.remote.session().callbacks).remove(&self.tag);
            // Dropping what it has captured runs the user's code, which must not run under the lock.
            drop(function);
        }
    }
}

impl Remote {
    /// Lets the executor's code call `function` with SPS arguments.
    ///
    /// It runs on a thread of jitport's, beside other callbacks, and may call the executor in turn.
    /// Meanwhile that thread has the signal mask that this one has now.
    /// Arguments that are not exactly an `A`, and a panic, reach the code as an out-of-band error.
    ///
    /// The thread keeps that mask until the next result comes. At most 1,024 callbacks run at once,
    /// and an executor that makes more is disconnected. All connections share the threads, and one
    /// that is idle for 5 s exits. If a callback forks, the child exits when the callback returns.
    pub fn callback<A: for<'a> Decode<'a>, R: Encode>(
        &self,
        function: impl Fn(&Remote, A) -> R + Send + Sync + 'static,
    ) -> Callback {
        let earlier = self.session().tag_count.fetch_add(1, Ordering::Relaxed);
        let tag = Addr::new(extension::REPORT.get() + 1 + earlier);
        // Workers block every signal, and a program that the function starts would inherit that.
        let mask = Mask::current();
        let function = move |endpoint: &Endpoint<Session>, args: &[u8]| {
            let (remote, args) = (Remote { endpoint: endpoint.shared() }, decode_exact(args)?);
            mask.keep_on_worker();
            Ok(sps::encode(&Os, &function(&remote, args))?)
        };
        // The child of a `fork` gets no calls, and may have inherited the lock held.
        if self.endpoint.check_process().is_ok() {
            lock(&self.session().callbacks).insert(tag, Arc::new(function));
        }
        Callback { remote: self.clone(), tag }
    }

    /// The address of the executor's dispatch function, and its first argument.
    ///
    /// In C it is `Result dispatch(void *context, const void *tag, const char *args, size_t len)`,
    /// with the [result](jitport_core::platform::RawResult) of a wrapper function.
    pub fn dispatch(&self) -> Result<(Addr, Addr), ControllerError> {
        Ok((self.require_symbol(DISPATCH_FUNCTION)?, self.require_symbol(DISPATCH_CONTEXT)?))
    }
}
