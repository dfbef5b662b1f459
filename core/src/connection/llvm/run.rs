//! Running functions that have plain C signatures.

use core::ffi::{c_char, c_int};
use core::ptr;

use super::{Function, Launch, names};
use crate::collections::List;
use crate::connection::sps::Seq;
use crate::connection::{Call, PublishError, Publisher, Reply, ReplyError, Service};
use crate::platform::{Addr, Platform};
use crate::{Bytes, Text};

/// The service through which a controller runs `main` and other simple functions.
#[derive(Clone, Copy, Debug, Default)]
pub struct FunctionRunner(pub Launch);

impl<P: Platform> Service<P> for FunctionRunner {
    fn publish(&self, to: &mut Publisher<'_, Self, P>) -> Result<(), PublishError<P>> {
        let functions: &[(_, Function<P>)] = const {
            &[
                (names::RUN_AS_MAIN, run_main),
                (names::RUN_AS_VOID_FUNCTION, run_int_of_void),
                (names::RUN_AS_INT_FUNCTION, run_int_of_int),
            ]
        };
        self.0.publish(to, functions)?;
        self.0.publish_one(to, names::CALL_VOID_VOID, run_void_of_void)
    }
}

/// The code at `addr`, as a function pointer of type `F`.
///
/// # Safety
///
/// `F` is an `unsafe` function pointer, and the controller has named `addr` as one of that type.
unsafe fn function<F: Copy, P: Platform>(
    call: &Call<'_, P>,
    addr: Addr,
) -> Result<F, ReplyError<P>> {
    call.router.check_callable(addr)?;
    // SAFETY: the address is not null, and the caller answers for what it calls there.
    Ok(unsafe { addr.as_function() })
}

fn run_main<P: Platform>(call: Call<'_, P>) -> Reply<P> {
    type Main = unsafe extern "C" fn(c_int, *mut *mut c_char, *mut *mut c_char) -> c_int;
    let (main, args): (Addr, Seq<&[u8]>) = call.args()?;
    let argc = c_int::try_from(args.len()).map_err(|_| call.error("too many arguments"))?;

    let mut text = Bytes::new(call.platform());
    for arg in args.clone() {
        text.extend_from_slice(arg)?;
        text.extend_from_slice(&[0])?;
    }
    let (mut argv, mut next) = (List::new(call.platform()), text.as_mut_ptr());
    for arg in args {
        argv.push(next.cast::<c_char>())?;
        next = next.wrapping_add(arg.len() + 1);
    }
    argv.push(ptr::null_mut())?;

    // A `main` that takes an environment gets an empty one, where LLVM leaves it garbage.
    let mut environment = [ptr::null_mut()];
    // SAFETY: the controller answers for the function, and `argv` is as C requires.
    let status = unsafe {
        function::<Main, P>(&call, main)?(argc, argv.as_mut_ptr(), environment.as_mut_ptr())
    };
    call.reply(i64::from(status))
}

fn run_int_of_void<P: Platform>(call: Call<'_, P>) -> Reply<P> {
    // SAFETY: the controller answers for the function.
    call.reply(unsafe { function::<unsafe extern "C" fn() -> i32, P>(&call, call.args()?)?() })
}

fn run_int_of_int<P: Platform>(call: Call<'_, P>) -> Reply<P> {
    let (addr, argument) = call.args()?;
    // SAFETY: the controller answers for the function.
    call.reply(unsafe { function::<unsafe extern "C" fn(i32) -> i32, P>(&call, addr)?(argument) })
}

fn run_void_of_void<P: Platform>(call: Call<'_, P>) -> Reply<P> {
    // SAFETY: the controller answers for the function.
    let function = unsafe { function::<unsafe extern "C" fn(), P>(&call, call.args()?) };
    let function = function
        .map_err(|failure| ReplyError::OfVoidFunction(Text::new(call.platform(), failure)))?;
    // SAFETY: the controller answers for the function.
    unsafe { function() };
    call.reply(())
}
