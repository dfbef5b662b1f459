//! The services of LLVM's executor that need an operating system.

#![allow(unsafe_code, reason = "hands a trusted controller's addresses to libc and the kernel")]

pub(super) mod after_reply;
pub(super) mod code_pages;
pub(super) mod debugger;
mod dylib;
mod libraries;
mod memory;
mod perf;
pub(super) mod postponed;
pub(super) mod shared_memory;
mod unwind;

use std::fmt::Display;

use jitport_core::connection::sps::{self, Status};
use jitport_core::connection::{PublishError, Services};
use jitport_core::internal::WrapperResult;
use jitport_core::internal::executor::{DylibManager, FunctionRunner, MemoryAccess};
use jitport_core::internal::executor::{Launch, names};
use jitport_core::memory::slab::DEFAULT_RANGE;
use jitport_core::platform::{Access, Addr, Pages, RawResult, Span, WrapperFn};

use super::program::{HostedMain, SessionId};
use crate::Os;

/// Makes a wrapper function out of a `fn(&[u8]) -> Result<(), String>`.
macro_rules! wrapper {
    ($body:path) => {{
        unsafe extern "C" fn wrapper(args: *const u8, len: usize) -> RawResult {
            // SAFETY: a wrapper function's caller passes `len` bytes.
            unsafe { call_with_status(args, len, $body) }
        }
        wrapper
    }};
}

const REGISTER_UNWIND_TABLE: WrapperFn = wrapper!(unwind::register);
const DEREGISTER_UNWIND_TABLE: WrapperFn = wrapper!(unwind::deregister);
const REGISTER_DEBUG_OBJECT: WrapperFn = wrapper!(debugger::register);

/// Wrapper functions that controllers find in the Setup, to call or to run as actions.
const PUBLISHED: [(&[&str], WrapperFn); 4] = [
    (names::REGISTER_UNWIND_TABLE, REGISTER_UNWIND_TABLE),
    (names::DEREGISTER_UNWIND_TABLE, DEREGISTER_UNWIND_TABLE),
    (names::REGISTER_DEBUG_OBJECT, REGISTER_DEBUG_OBJECT),
    (names::DEREGISTER_DEBUG_OBJECT, wrapper!(debugger::deregister)),
];

/// Wrapper functions that controllers look up as if the process exported them.
const EXPORTED: [(&str, WrapperFn); 7] = [
    (names::EXPORTED_DEBUG_REGISTRAR, REGISTER_DEBUG_OBJECT),
    ("llvm_orc_registerJITLoaderGDBAllocAction", REGISTER_DEBUG_OBJECT),
    ("llvm_orc_registerEHFrameSectionAllocAction", REGISTER_UNWIND_TABLE),
    ("llvm_orc_deregisterEHFrameSectionAllocAction", DEREGISTER_UNWIND_TABLE),
    ("llvm_orc_registerJITLoaderPerfStart", wrapper!(perf::start)),
    ("llvm_orc_registerJITLoaderPerfImpl", wrapper!(perf::record)),
    ("llvm_orc_registerJITLoaderPerfEnd", wrapper!(perf::end)),
];

pub(super) fn llvm_services(
    launch: Launch,
    session: SessionId,
) -> Result<Services<Os>, PublishError<Os>> {
    let mut services = Services::new(&Os);
    services.add_service(DylibManager::new(dylib::Libraries::default()))?;
    services.add_service(MemoryAccess(launch))?;
    services.add_service(FunctionRunner::<HostedMain>::new(launch))?;
    services.add_service(memory::Manager::new(session, DEFAULT_RANGE))?;
    services.add_service(shared_memory::Mapper::new(session))?;
    for (aliases, function) in PUBLISHED {
        aliases.iter().try_for_each(|name| services.add_symbol(name, address_of(function)))?;
    }
    Ok(services)
}

fn address_of(function: WrapperFn) -> Addr {
    Addr::from_ptr(function as *const ())
}

/// Calls `body` for a wrapper function that returns an `Error`.
///
/// # Safety
///
/// `args` has `len` bytes.
unsafe fn call_with_status(
    args: *const u8,
    len: usize,
    body: fn(&[u8]) -> Result<(), String>,
) -> RawResult {
    // SAFETY: the caller's promise. C may pass null for no bytes.
    let args = if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(args, len) } };
    sps::encode(&Os, &Status(body(args)))
        .and_then(|bytes| WrapperResult::new(&Os, &bytes))
        .map_or(RawResult::EMPTY, WrapperResult::into_raw)
}

/// Decodes the address range at the front of `args`, and checks that it is readable. `what` names
/// its contents in errors.
fn readable_range(args: &[u8], what: impl Display) -> Result<Span, String> {
    match sps::decode::<Span>(args) {
        Ok(span) if Os.permits(span, Access::READ) => Ok(span),
        Ok(span) => Err(format!("cannot read {what} at {span}")),
        Err(error) => Err(format!("cannot decode the range of {what}: {error}")),
    }
}
