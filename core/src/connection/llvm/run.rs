//! Running functions that have plain C signatures.

use core::ffi::{c_char, c_int};
use core::marker::PhantomData;
use core::ptr;

use super::{Function, Launch, names, void_function};
use crate::Bytes;
use crate::collections::List;
use crate::connection::sps::Seq;
use crate::connection::{Call, PublishError, Publisher, Reply, ReplyError, Service};
use crate::platform::{Addr, Platform};

/// The service through which a controller runs `main` and other simple functions.
#[derive(Debug)]
pub struct FunctionRunner<S>(Launch, PhantomData<S>);

/// C's `main`, with its environment.
pub type Main = unsafe extern "C" fn(c_int, *mut *mut c_char, *mut *mut c_char) -> c_int;

/// What a host does around a program's `main`.
pub trait Start: Send + Sync + 'static {
    /// Calls `main`, and returns its status.
    ///
    /// # Safety
    ///
    /// `main` may be called, and `argv` is as C requires.
    unsafe fn run(main: Main, argc: c_int, argv: *mut *mut c_char) -> c_int;
}

/// A host without a C library, and so with an empty environment.
impl Start for () {
    unsafe fn run(main: Main, argc: c_int, argv: *mut *mut c_char) -> c_int {
        // SAFETY: the caller's promise.
        unsafe { main(argc, argv, [ptr::null_mut()].as_mut_ptr()) }
    }
}

impl<S: Start> FunctionRunner<S> {
    /// The service of an executor that was started in this way.
    pub fn new(launch: Launch) -> Self {
        Self(launch, PhantomData)
    }
}

impl<P: Platform, S: Start> Service<P> for FunctionRunner<S> {
    fn publish(&self, to: &mut Publisher<'_, Self, P>) -> Result<(), PublishError<P>> {
        let functions: &[(_, Function<P>)] = const {
            &[
                (names::RUN_AS_MAIN, run_main::<P, S>),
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

fn run_main<P: Platform, S: Start>(call: Call<'_, P>) -> Reply<P> {
    let (main, args): (Addr, Seq<&[u8]>) = call.leading_args()?;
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

    // SAFETY: the controller answers for the function, and `argv` is as C requires.
    let status = unsafe { S::run(function::<Main, P>(&call, main)?, argc, argv.as_mut_ptr()) };
    call.reply(i64::from(status))
}

fn run_int_of_void<P: Platform>(call: Call<'_, P>) -> Reply<P> {
    // SAFETY: the controller answers for the function.
    call.reply(unsafe {
        function::<unsafe extern "C" fn() -> i32, P>(&call, call.leading_args()?)?()
    })
}

fn run_int_of_int<P: Platform>(call: Call<'_, P>) -> Reply<P> {
    let (addr, argument) = call.leading_args()?;
    // SAFETY: the controller answers for the function.
    call.reply(unsafe { function::<unsafe extern "C" fn(i32) -> i32, P>(&call, addr)?(argument) })
}

fn run_void_of_void<P: Platform>(call: Call<'_, P>) -> Reply<P> {
    void_function(&call, &|| {
        // SAFETY: the controller answers for the function.
        unsafe { function::<unsafe extern "C" fn(), P>(&call, call.leading_args()?)?() };
        Ok(())
    })
}
