//! Running code in another process, without LLVM.
//!
//! A [`Controller`] starts an executor, loads code into it and calls that code. A crash there is a
//! [`ControllerError`] here. Nothing that the executor sends can corrupt this process.
//!
//! ```no_run
//! use jitport::controller::{self, Launcher};
//!
//! fn main() -> Result<(), controller::ControllerError> {
//!     controller::serve_if_spawned();
//!
//!     let executor = Launcher::this_program().spawn()?;
//!     let increment = executor.load(&[0x8d, 0x47, 0x01, 0xc3])?; // lea eax, [rdi + 1]; ret
//!     assert_eq!(executor.run_int(increment.addr(), 41)?, 42);
//!     Ok(())
//! }
//! ```
//!
//! # Inside your process
//!
//! | If your program | Then |
//! |---|---|
//! | closes jitport's descriptors | The connection fails with an error that says so. Files that get the same numbers are left alone. |
//! | has closed 0, 1 or 2 | They stay closed. |
//! | handles or waits for signals | jitport's threads take none but their own faults, except to run a [callback](Remote::callback). They raise no `SIGPIPE`, and no signal prolongs a timeout. |
//! | ignores `SIGCHLD`, or reaps every child | Crash reports still arrive. Before Linux 6.15, the exit status may be missing. |
//! | forks | In the child, the parent's handles return errors and leave its executor alone, and a [`Launcher`] works. |
//!
//! A message may have 1 GiB, including its header of 32 bytes. The executor's Setup and its crash
//! report may have 1 MiB.

mod buffers;
mod callbacks;
mod child;
mod error;
pub(crate) mod isolation;
mod launcher;
mod library;
mod memory;
mod own_executor;
mod pending;
mod quarantine;
mod remote;
mod session;
mod spawning;

use std::ops::Deref;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use jitport_core::connection::{Connection, Limits};
use jitport_core::internal::extension;

pub use buffers::{InputBuffer, Mapping, SharedBuffer};
pub use callbacks::Callback;
pub use error::{ControllerError, Death};
pub use launcher::{Launcher, Options};
pub use library::Library;
pub use memory::{Region, Slab};
pub use own_executor::serve_if_spawned;
pub use pending::Pending;
pub use remote::Remote;

use crate::deadline::Deadline;
use crate::dispatch::{Endpoint, Transport};
use crate::signals::with_signals_blocked;
use child::Child;
use session::{HangupReason, Session, end_with_child, explain_ending};

/// Calls [`serve_if_spawned`] before `main`, for a program whose `main` is not yours, as under
/// `cargo test`. Write it once in the test's crate, as an item.
///
/// An executor then serves before the program's later constructors have run. It needs glibc, since
/// no other C library gives a constructor the program's arguments.
///
/// ```
/// use jitport::controller::{self, Launcher};
///
/// controller::serve_before_main!();
///
/// let executor = Launcher::this_program().spawn()?;
/// assert_ne!(executor.process_id(), Some(std::process::id()));
/// # Ok::<(), controller::ControllerError>(())
/// ```
#[doc(inline)]
pub use crate::__serve_before_main as serve_before_main;

#[doc(hidden)]
#[macro_export]
macro_rules! __serve_before_main {
    () => {
        const _: () = {
            extern "C" fn serve() {
                $crate::controller::serve_if_spawned();
            }
            // `std` learns the arguments in a constructor with a priority, which comes earlier.
            #[used]
            #[unsafe(link_section = ".init_array")]
            static SERVE: extern "C" fn() = serve;
        };
    };
}

/// The most calls from the executor at once. Each may take a thread of this process.
const CONCURRENT_CALLBACKS: usize = 1024;

/// The most bytes of a message in either direction, its header included.
const MAX_FRAME_SIZE: usize = 1 << 30;

/// How long dropping waits for the executor to exit by itself, and for callbacks to return.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

/// The owner of a connection to an executor, and of its process if it spawned one.
///
/// It dereferences to a [`Remote`], which has the operations. Dropping it hangs up, gives the
/// executor a second to exit, and then kills it. Handles that outlive it return errors.
#[derive(Debug)]
pub struct Controller {
    remote: Remote,
    supervisor: Option<JoinHandle<()>>,
}

impl Controller {
    /// Controls the executor at the other end of `transport`, such as a socket to one that listens.
    ///
    /// # Errors
    ///
    /// If no executor introduces itself in time, or it cannot enforce the limits in `options`.
    pub fn connect(transport: impl Transport, options: Options) -> Result<Self, ControllerError> {
        Self::start(Box::new(transport), None, options, Deadline::after(options.start_timeout))
    }

    fn start(
        transport: Box<dyn Transport>,
        child: Option<Arc<Child>>,
        options: Options,
        deadline: Deadline,
    ) -> Result<Self, ControllerError> {
        let limits = Limits::new().max_frame_size(MAX_FRAME_SIZE).max_calls(CONCURRENT_CALLBACKS);
        let endpoint =
            Endpoint::new(Connection::controller, limits, transport, Session::new(child))?;
        let mut this = Self { remote: Remote { endpoint }, supervisor: None };
        end_with_child(&this.remote.endpoint)?;

        // A transport has no timeouts, so another thread interrupts a handshake that takes too long.
        let (in_handshake, handshake_ended) = mpsc::channel::<()>();
        let remote = this.remote.clone();
        let enforce_deadline = move || {
            let is_late = handshake_ended
                .recv_timeout(deadline.remaining().unwrap_or(Duration::MAX))
                == Err(RecvTimeoutError::Timeout);
            is_late.then(|| remote.interrupt())
        };
        let timer = with_signals_blocked(|| thread::Builder::new().spawn(enforce_deadline))?;
        let outcome = this.handshake(options);
        drop(in_handshake);
        match timer.join() {
            Ok(None) => outcome.map(|()| this),
            _ => Err(ControllerError::Silent(options.start_timeout)),
        }
    }

    fn handshake(&mut self, options: Options) -> Result<(), ControllerError> {
        let endpoint = Arc::clone(&self.remote.endpoint);
        let setup = endpoint.read_setup().map_err(|ending| explain_ending(&endpoint, &ending))?;
        self.session().store_setup(&setup)?;
        let supervisor = thread::Builder::new().name("jitport-controller".into());
        let supervise = move || {
            endpoint.supervise();
            endpoint.drain(EXIT_TIMEOUT);
        };
        self.supervisor = Some(with_signals_blocked(|| supervisor.spawn(supervise))?);
        self.send_hello(options)
    }

    fn send_hello(&self, options: Options) -> Result<(), ControllerError> {
        let nanos = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        let hello: extension::Hello = (options.call_timeout.map(nanos), options.max_memory);
        let enforced = self.value(extension::KEY).is_some() && {
            self.remote.endpoint.update(Connection::expect_explicit_peer);
            self.call(self.require_symbol(extension::HELLO)?, hello)?
        };
        if enforced || hello == (None, None) {
            Ok(())
        } else {
            Err(ControllerError::Unsupported("limits"))
        }
    }
}

impl Deref for Controller {
    type Target = Remote;

    fn deref(&self) -> &Remote {
        &self.remote
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        if self.remote.endpoint.check_process().is_err() {
            // The executor and the thread are the parent's.
            return std::mem::forget(self.supervisor.take());
        }
        self.remote.end(HangupReason::Dropped, EXIT_TIMEOUT);
        if let Some(supervisor) = self.supervisor.take() {
            let _ = supervisor.join();
        }
    }
}
