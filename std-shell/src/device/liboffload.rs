//! Lending handlers to the server of LLVM's liboffload.
//!
//! Its callbacks have no argument of their own and cannot be taken back. So there is one for the
//! process, which asks whichever of our servers are started.

#![allow(unsafe_code, reason = "calls, and is called by, a C++ library")]

use std::ffi::c_void;
use std::mem;
use std::sync::{Arc, Mutex};

use jitport_core::ports::mailbox::{CallbackFn, UNHANDLED, answer_callback};

use super::handlers::Shared;
use super::threads::lock;

static LENDERS: Mutex<Vec<Arc<Shared>>> = Mutex::new(Vec::new());

/// A server's handlers, for as long as liboffload may run them.
pub(super) struct Loan(Arc<Shared>);

impl Loan {
    /// Lends the handlers, if this process has a liboffload that takes callbacks.
    pub(super) fn offer(shared: &Arc<Shared>) -> Option<Self> {
        // SAFETY: the name is a C string, and a function of that name has this type.
        let register = unsafe {
            let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"__tgt_register_rpc_callback".as_ptr());
            mem::transmute::<*mut c_void, Option<unsafe extern "C" fn(CallbackFn)>>(symbol)?
        };
        lock(&LENDERS).push(shared.clone());
        // SAFETY: the callback keeps liboffload's contract. A registration reaches only the plugins
        // that are initialised, so it is repeated at each start.
        unsafe { register(callback) };
        Some(Self(shared.clone()))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        lock(&LENDERS).retain(|lender| !Arc::ptr_eq(lender, &self.0));
    }
}

unsafe extern "C" fn callback(port: *mut c_void, _width: u32) -> u32 {
    let lenders = lock(&LENDERS).clone();
    let mut statuses = lenders.iter().map(|shared| {
        let (limits, log) = (shared.options.limits, &|event: super::Event<'_>| shared.log(event));
        // SAFETY: the port is liboffload's, and the lenders before have left it alone.
        unsafe { answer_callback(port, limits, log, |exchange| shared.handle_blocking(exchange)) }
    });
    statuses.find(|&status| status != UNHANDLED).unwrap_or(UNHANDLED)
}
