//! Calls that come back from the executor's code.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use jitport_core::Text;
use jitport_core::connection::sps::{self, Decode, Encode};
use jitport_core::connection::{Failure, Reply};
use jitport_core::platform::Addr;

use super::{ControllerError, Remote};
use crate::dispatch::lock;
use crate::{Os, extension};

type Function = dyn Fn(&Remote, &[u8]) -> Reply<Os> + Send + Sync;

#[derive(Default)]
pub(super) struct Callbacks {
    functions: Mutex<HashMap<Addr, Arc<Function>>>,
    /// Tags are never reused, so that stale code cannot reach a newer function.
    registered: AtomicU64,
}

impl Callbacks {
    pub(super) fn run(&self, remote: &Remote, tag: Addr, args: &[u8]) -> Reply<Os> {
        let failure = |message: std::fmt::Arguments<'_>| Failure::Other(Text::new(&Os, message));
        let function = lock(&self.functions).get(&tag).cloned();
        let function =
            function.ok_or_else(|| failure(format_args!("no callback has the tag {tag}")))?;
        catch_unwind(AssertUnwindSafe(move || function(remote, args)))
            .unwrap_or_else(|_| Err(failure(format_args!("the callback {tag} panicked"))))
    }
}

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
        let function = lock(&self.remote.link().callbacks.functions).remove(&self.tag);
        // What it has captured is the user's, so it goes outside the lock.
        drop(function);
    }
}

impl Remote {
    /// Lets the executor's code call `function` with SPS arguments.
    ///
    /// It runs on a thread of jitport's, beside other callbacks, and may call the executor in turn.
    /// Arguments that do not decode, and a panic, reach the code as an out-of-band error.
    pub fn callback<A: for<'a> Decode<'a>, R: Encode>(
        &self,
        function: impl Fn(&Remote, A) -> R + Send + Sync + 'static,
    ) -> Callback {
        let callbacks = &self.link().callbacks;
        let earlier = callbacks.registered.fetch_add(1, Ordering::Relaxed);
        let tag = Addr::new(extension::REPORT.get() + 1 + earlier);
        let function = move |remote: &Remote, args: &[u8]| {
            Ok(sps::encode(&Os, &function(remote, sps::decode(args)?))?)
        };
        lock(&callbacks.functions).insert(tag, Arc::new(function));
        Callback { remote: self.clone(), tag }
    }

    /// The address of the executor's dispatch function, and its first argument.
    ///
    /// In C it is `Result dispatch(void *context, const void *tag, const char *args, size_t len)`,
    /// with the [result](jitport_core::platform::RawResult) of a wrapper function.
    pub fn dispatch(&self) -> Result<(Addr, Addr), ControllerError> {
        use jitport_core::connection::llvm::names::{DISPATCH_CONTEXT, DISPATCH_FUNCTION};
        Ok((self.required(DISPATCH_FUNCTION)?, self.required(DISPATCH_CONTEXT)?))
    }
}
