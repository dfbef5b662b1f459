//! Lending handlers to the server of LLVM's liboffload.
//!
//! Its callbacks have no argument of their own and cannot be taken back. So there is one for the
//! process, which asks whichever of our servers are started.

#![allow(unsafe_code, reason = "calls, and is called by, a C++ library")]

use std::ffi::c_void;
use std::mem;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};

use jitport_core::ports::mailbox::{CallbackFn, UNHANDLED, answer_callback};

use super::handlers::Shared;
use super::{Event, StallError};
use crate::fork_locks::PerProcess;

static LENDERS: PerProcess<Vec<Weak<Lent>>> = PerProcess::for_static(Vec::new());

/// A server's handlers. The loan holds them, and so does each callback that is running them.
struct Lent {
    shared: Arc<Shared>,
    /// Nothing is sent. It is dropped last, to say that no one holds them any more.
    _held: Sender<()>,
}

/// A server's handlers, for as long as liboffload may begin to run them.
pub(super) struct Loan {
    listing: Listing,
    returned: Receiver<()>,
}

/// A place among the [`LENDERS`].
struct Listing(Arc<Lent>);

impl Loan {
    /// Lends the handlers, if this process has a liboffload that takes callbacks.
    pub(super) fn offer(shared: &Arc<Shared>) -> Option<Self> {
        // SAFETY: the name is a C string, and a function of that name has this type.
        let register = unsafe {
            let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"__tgt_register_rpc_callback".as_ptr());
            mem::transmute::<*mut c_void, Option<unsafe extern "C" fn(CallbackFn)>>(symbol)?
        };
        let (_held, returned) = mpsc::channel();
        let lent = Arc::new(Lent { shared: shared.clone(), _held });
        LENDERS.lock().push(Arc::downgrade(&lent));
        // SAFETY: the callback keeps liboffload's contract. A registration reaches only the plugins
        // that are initialised, so it is repeated at each start.
        unsafe { register(callback) };
        Some(Self { listing: Listing(lent), returned })
    }

    /// Takes the handlers back, and waits for those that are running.
    pub(super) fn end(self) -> Result<(), StallError> {
        let patience = self.listing.0.shared.options.limits.longest_wait();
        drop(self.listing);
        let is_late = self.returned.recv_timeout(patience) == Err(RecvTimeoutError::Timeout);
        if is_late { Err(StallError::default()) } else { Ok(()) }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        LENDERS.lock().retain(|lender| lender.as_ptr() != Arc::as_ptr(&self.0));
    }
}

unsafe extern "C" fn callback(port: *mut c_void, _width: u32) -> u32 {
    let lenders = LENDERS.lock().clone();
    // One is held at a time, so that a handler can stop another server.
    for lent in lenders.iter().filter_map(Weak::upgrade) {
        let (shared, _entered) = (&lent.shared, lent.shared.enter());
        let (limits, log) = (shared.options.limits, &|event: Event<'_>| shared.log(event));
        let mut handlers = shared.handlers();
        for handler in handlers.iter_mut() {
            // SAFETY: the port is liboffload's, and the handlers before have left it alone.
            match unsafe { answer_callback(port, limits, log, |it| handler.handle_blocking(it)) } {
                UNHANDLED => {}
                status => return status,
            }
        }
    }
    UNHANDLED
}
