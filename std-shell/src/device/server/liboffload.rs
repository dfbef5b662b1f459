//! Registering a server's handlers with the server of LLVM's liboffload, or with the copy of that
//! server in OpenMP's libomptarget.
//!
//! liboffload's callbacks take no context argument and cannot be unregistered. So the process
//! registers a single callback, which goes through a registry of our servers that are started.

#![allow(unsafe_code, reason = "calls, and is called by, a C++ library")]

use std::ffi::{CStr, c_void};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::{mem, ptr};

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
    /// Registers the handlers, if this process has a server of LLVM's that takes callbacks.
    pub(super) fn new(shared: &Arc<Shared>) -> Option<Self> {
        let (_alive, released) = mpsc::channel();
        let entry = Arc::new(Entry { shared: shared.clone(), _alive });
        REGISTRY.lock().push(Arc::downgrade(&entry));
        let this = Self { guard: EntryGuard(entry), released };
        // A process may have both, each with its own server. A registration reaches only the
        // devices that are initialised, so it is repeated at each start.
        let accepted = [register_with_libomptarget(), register_with_liboffload()];
        accepted.contains(&Some(())).then_some(this)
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

/// # Safety
///
/// `F` is the type of a pointer to any function of that name.
unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name is a C string, and the caller vouches for the type.
    unsafe { mem::transmute_copy(&libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr())) }
}

fn register_with_libomptarget() -> Option<()> {
    // SAFETY: that is its type, and the callback keeps its contract.
    unsafe {
        function::<unsafe extern "C" fn(CallbackFn)>(c"__tgt_register_rpc_callback")?(callback)
    };
    Some(())
}

/// Registers with the platform of each GPU. Fails if there is none, as before `olInit`.
fn register_with_liboffload() -> Option<()> {
    type Handle = *mut c_void;
    /// Null for success.
    type Status = *const c_void;
    type Visit = unsafe extern "C" fn(Handle, *mut Vec<Handle>) -> bool;
    type Iterate = unsafe extern "C" fn(Visit, *mut Vec<Handle>) -> Status;
    type GetInfo = unsafe extern "C" fn(Handle, u32, usize, *mut c_void) -> Status;
    type Register = unsafe extern "C" fn(Handle, CallbackFn) -> Status;
    const OL_DEVICE_INFO_TYPE: u32 = 0;
    const OL_DEVICE_INFO_PLATFORM: u32 = 1;
    const OL_DEVICE_TYPE_GPU: u32 = 2;

    unsafe extern "C" fn collect(device: Handle, devices: *mut Vec<Handle>) -> bool {
        // SAFETY: it is the vector below, which nothing else is using.
        unsafe { (*devices).push(device) };
        true
    }

    // SAFETY: those are the functions' types, the handles are liboffload's own, each property is
    // given with its size, and the callback keeps its contract.
    unsafe {
        let register: Register = function(c"olPlatformRegisterRPCCallback")?;
        let get_info: GetInfo = function(c"olGetDeviceInfo")?;
        let mut devices = Vec::new();
        function::<Iterate>(c"olIterateDevices")?(collect, &raw mut devices);
        // The host's platform may have no server, and liboffload does not check. It ignores a
        // callback that a platform has already.
        devices.retain(|&device| {
            let (mut kind, mut platform) = (0u32, ptr::null_mut::<c_void>());
            get_info(device, OL_DEVICE_INFO_TYPE, size_of_val(&kind), (&raw mut kind).cast());
            let (len, into) = (size_of_val(&platform), (&raw mut platform).cast());
            kind == OL_DEVICE_TYPE_GPU
                && get_info(device, OL_DEVICE_INFO_PLATFORM, len, into).is_null()
                && register(platform, callback).is_null()
        });
        (!devices.is_empty()).then_some(())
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
