//! The entry points that orc-rt's `SimpleNativeMemoryMap` had in late 2025, over the slab map.

#![allow(non_snake_case, reason = "the names are orc-rt's")]

use core::ffi::c_void;

use jitport_core::connection::sps::{self, Decode, Encode, Expected, Seq, Status};
use jitport_core::internal::{Escaped, WrapperResult};
use jitport_core::memory::slab::{ActionPair, Segment, SlabMap};
use jitport_core::platform::{Addr, Span};

use crate::arguments::required;
use crate::host::{HOST, Host};
use crate::owned::{Scratch, collect};
use crate::result::{jitport_result, jitport_result_new_error};
use crate::slab::{Wrappers, jitport_slab_map};
use crate::status::*;

/// How one of orc-rt's wrapper functions answers. This takes over `result`.
///
/// Those functions take over `args`, which are in LLVM's SPS and start with the address of a
/// `jitport_slab_map`. They answer once, before they return. Arguments that cannot be decoded get
/// an out-of-band error.
///
/// They match orc-rt as of late 2025. Do not give them to an orc-rt from 27 July 2026 or later: it
/// passes the arguments in another order, and they would jump to a wild address.
///
/// That orc-rt calls its `orc_rt_ci_sps_*` functions with `(session, args, answer, call)`, a form
/// that is still changing and that jitport does not offer. Unlike orc-rt's, these functions reserve
/// any length, refuse segments that overlap or lie outside their slab, and report an action that
/// returns an `Error`.
pub type jitport_orc_rt_return =
    Option<unsafe extern "C" fn(runtime: *mut c_void, call: *mut c_void, result: jitport_result)>;

/// The runtime, the call, and the function through which a wrapper function answers.
struct Caller(*mut c_void, *mut c_void, jitport_orc_rt_return);

impl Caller {
    /// # Safety
    ///
    /// C1 for `args`, and C3.
    unsafe fn serve(self, args: jitport_result, work: fn(&[u8]) -> Result<WrapperResult<Host>>) {
        let Self(runtime, call, answer) = self;
        let mut result = jitport_result::default();
        let status = guard(|| {
            // SAFETY: the caller's promise.
            let args = unsafe { args.into_owned() };
            required(answer, "answer")?;
            result = work(args.get().map_err(|text| Failure::invalid(Escaped(text)))?)?.into();
            Ok(())
        });
        // SAFETY: the caller's promise, and the last error holds a C string.
        unsafe {
            if let Some(answer) = answer {
                if status != JITPORT_OK {
                    let message = (&raw const (*jitport_last_error()).message).cast();
                    jitport_result_new_error(message, Some(&mut result));
                }
                answer(runtime, call, result);
            }
        }
    }
}

/// # Safety
///
/// C1, for the address that `args` start with.
unsafe fn decode<'a, T: Decode<'a>>(args: &'a [u8]) -> Result<(&'a SlabMap<Host, Wrappers>, T)> {
    let (map, rest): (Addr, T) = sps::decode(args)
        .map_err(|error| Failure::invalid(format_args!("cannot decode the arguments: {error}")))?;
    // SAFETY: the caller's promise.
    Ok((&required(unsafe { map.as_ptr::<jitport_slab_map>().as_ref() }, "the slab map")?.0, rest))
}

fn list<T: Copy>(items: impl ExactSizeIterator<Item = T>) -> Result<Scratch<T>> {
    collect(items.map(Ok))
}

fn reply(value: impl Encode) -> Result<WrapperResult<Host>> {
    Ok(WrapperResult::new(&HOST, &sps::encode(&HOST, &value)?)?)
}

/// From a map and a `uint64_t` length to an `Expected` address. For orc-rt of late 2025 only.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn orc_rt_SimpleNativeMemoryMap_reserve_sps_wrapper(
    runtime: *mut c_void,
    call: *mut c_void,
    answer: jitport_orc_rt_return,
    args: jitport_result,
) {
    // SAFETY: C1 and C3.
    unsafe {
        Caller(runtime, call, answer).serve(args, |args| {
            let (map, len) = decode::<u64>(args)?;
            reply(Expected(map.reserve(len.try_into().unwrap_or(usize::MAX)).map(Span::start)))
        });
    }
}

/// From a map, segments and action pairs to an `Expected` key. For orc-rt of late 2025 only.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn orc_rt_SimpleNativeMemoryMap_initialize_sps_wrapper(
    runtime: *mut c_void,
    call: *mut c_void,
    answer: jitport_orc_rt_return,
    args: jitport_result,
) {
    // SAFETY: C1 and C3.
    unsafe {
        Caller(runtime, call, answer).serve(args, |args| {
            let (map, (segments, actions)) = decode::<(Seq<Segment>, Seq<ActionPair>)>(args)?;
            reply(Expected(map.initialize(&list(segments)?, &list(actions)?)))
        });
    }
}

/// From a map and keys to an `Error`. For orc-rt of late 2025 only.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn orc_rt_SimpleNativeMemoryMap_deinitializeMultiple_sps_wrapper(
    runtime: *mut c_void,
    call: *mut c_void,
    answer: jitport_orc_rt_return,
    args: jitport_result,
) {
    // SAFETY: C1 and C3.
    unsafe {
        Caller(runtime, call, answer).serve(args, |args| {
            let (map, keys) = decode::<Seq<Addr>>(args)?;
            reply(Status(map.deinitialize(&list(keys)?)))
        });
    }
}

/// From a map and the bases of slabs to an `Error`. For orc-rt of late 2025 only.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn orc_rt_SimpleNativeMemoryMap_releaseMultiple_sps_wrapper(
    runtime: *mut c_void,
    call: *mut c_void,
    answer: jitport_orc_rt_return,
    args: jitport_result,
) {
    // SAFETY: C1 and C3.
    unsafe {
        Caller(runtime, call, answer).serve(args, |args| {
            let (map, bases) = decode::<Seq<Addr>>(args)?;
            reply(Status(map.release(&list(bases)?)))
        });
    }
}
