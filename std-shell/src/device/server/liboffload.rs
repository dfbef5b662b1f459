//! Registering a server's handlers with the server of LLVM's liboffload.
//!
//! liboffload's callbacks take no context argument and cannot be unregistered. So the process
//! registers a single callback, which goes through a registry of our servers that are started.

#![allow(unsafe_code, reason = "calls, and is called by, a C++ library")]

use std::ffi::c_void;
use std::mem;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};

use jitport_core::internal::mailbox::{UNHANDLED, answer_callback, stall_timeout};

use super::handlers::Shared;
use crate::device::{CallbackFn, Event, StallError};
use crate::fork_locks::PerProcess;

static REGISTRY: PerProcess<Vec<Weak<Entry>>> = PerProcess::for_static(Vec::new());

/// A server's handlers. Its [`Registration`] holds a reference, and so does each callback that is
/// running them.
struct Entry {
    shared: Arc<Shared>,
    /// Nothing is ever sent. Dropping it disconnects the channel, which tells [`Registration::end`]
    /// that the last reference has gone.
    _alive: Sender<()>,
}

/// While this lives, liboffload may start to run a server's handlers.
pub(super) struct Registration {
    guard: EntryGuard,
    released: Receiver<()>,
}

/// Removes its entry from the [`REGISTRY`] when it is dropped.
struct EntryGuard(Arc<Entry>);

impl Registration {
    /// Registers the handlers, if this process has a liboffload that takes callbacks.
    pub(super) fn new(shared: &Arc<Shared>) -> Option<Self> {
        // SAFETY: the name is a C string, and a function of that name has this type.
        let register = unsafe {
            let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"__tgt_register_rpc_callback".as_ptr());
            mem::transmute::<*mut c_void, Option<unsafe extern "C" fn(CallbackFn)>>(symbol)?
        };
        let (_alive, released) = mpsc::channel();
        let entry = Arc::new(Entry { shared: shared.clone(), _alive });
        REGISTRY.lock().push(Arc::downgrade(&entry));
        // SAFETY: the callback keeps liboffload's contract. A registration reaches only the plugins
        // that are initialised, so it is repeated at each start.
        unsafe { register(callback) };
        Some(Self { guard: EntryGuard(entry), released })
    }

    /// Unregisters the handlers, and waits for those that are running.
    pub(super) fn end(self) -> Result<(), StallError> {
        let timeout = stall_timeout(self.guard.0.shared.options.limits);
        drop(self.guard);
        let is_late = self.released.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout);
        if is_late { Err(StallError::default()) } else { Ok(()) }
    }
}

impl Drop for EntryGuard {
    fn drop(&mut self) {
        REGISTRY.lock().retain(|entry| entry.as_ptr() != Arc::as_ptr(&self.0));
    }
}

unsafe extern "C" fn callback(port: *mut c_void, _width: u32) -> u32 {
    let entries = REGISTRY.lock().clone();
    // Only one entry is upgraded at a time, so that a handler can stop another server without
    // waiting for this callback.
    for entry in entries.iter().filter_map(Weak::upgrade) {
        let (shared, _entered) = (&entry.shared, entry.shared.enter());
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
