//! The server that users hold. It runs the core's server on a thread of its own (`worker`), or in a
//! process that has LLVM's liboffload, registers its handlers with that library's server instead.

mod blocking;
mod client_lock;
mod handlers;
mod liboffload;
mod log;
mod options;
pub(super) mod threads;
mod worker;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};
use std::{fmt, mem};

use jitport_core::ports::mailbox::Mailbox;

pub(super) use blocking::PollingDoorbell;
pub use blocking::{Blocking, blocking};
use client_lock::ClientLock;
pub(super) use handlers::IS_EXITING;
use handlers::{ReentryGuard, Shared, SharedHandler};
use liboffload::Registration;
pub use options::Options;
use worker::{Detached, Worker};

use super::{DeviceError, Handler, Image, ImageId};
use crate::Os;
use crate::fork_locks::{PerProcess, locked};

/// Serves any number of images, on any number of devices, from one thread.
///
/// Dropping it [stops](Self::stop) it. In the child of a `fork` it is stopped, with no images.
///
/// Its own handlers, log and images cannot call it: every method that can fail then does so with
/// [`DeviceError::InsideHandler`].
///
/// # Handlers
///
/// While a handler waits for its wave, the server turns to other ports. A handler may also await
/// something else, which is polled after every scan of the ports and at least every 10 ms. One that
/// computes or blocks delays every wave, and any `flush`, `detach` or `stop`, whatever the timeout.
///
/// The server's threads block every signal except faults. [`Libc`](crate::device::Libc)'s
/// `on_system`, `on_exit` and the exit handlers run with the mask of the thread that started the
/// server. A process that any other handler starts inherits the blocked mask.
///
/// # Sleeping
///
/// After a request the server spins, for up to 1,000 scans of its ports and then 50 µs more. If
/// every image has [layout 2](crate::device::Layout::V2) and all ring one signal that can
/// interrupt, it then sleeps on that signal. Otherwise it polls, at intervals of an eighth of the
/// time that it has been idle, from 50 µs to 10 ms.
///
/// If a wave rings and never sends, the server polls until the last image on that signal is
/// detached. If an interrupt is lost, it finds the request within 250 ms, and then polls for a
/// second.
///
/// # Forks
///
/// In a forked child the server can be started again. `Libc` has none of the parent's files there,
/// a `HostImage` is not attached, and the parent's HSA and CUDA handles give errors.
///
/// # liboffload
///
/// From LLVM 23 on, liboffload has `olPlatformRegisterRPCCallback`, and libomptarget has
/// `__tgt_register_rpc_callback`. If the process has libomptarget, or a liboffload that has found a
/// GPU, the handlers are given to LLVM's server. `attach` then returns [`Attached::HandedOver`],
/// and `flush` does nothing. That server runs one exchange at a time, so a wave that stalls holds
/// up the others until the timeout.
pub struct Server {
    shared: Arc<Shared>,
    /// Its holder may be waiting for a handler or a driver's call. So a thread that is
    /// [inside](Shared::enter) one of those gets an error instead of waiting for this lock.
    state: PerProcess<State>,
}

/// What became of an image that was [attached](Server::attach).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Attached {
    /// It has ports, which are served.
    Served(ImageId),
    /// It has no `__llvm_rpc_client`, so it makes no calls.
    Skipped,
    /// It was left to liboffload, which has been given the handlers.
    HandedOver,
}

impl Attached {
    /// The image's name, if it is served.
    pub fn id(self) -> Option<ImageId> {
        if let Self::Served(id) = self { Some(id) } else { None }
    }
}

#[derive(Default)]
enum State {
    #[default]
    Stopped,
    Running(Running),
    HandedOver(Registration),
}

struct Running {
    worker: Worker<Os, Arc<dyn Image>>,
    images: BTreeMap<ImageId, ClientLock>,
}

impl Running {
    fn ids(&self) -> Vec<ImageId> {
        self.images.keys().copied().collect()
    }
}

impl Server {
    /// A server that is not started.
    pub fn new(options: Options) -> Self {
        let (handlers, unhandled, state) = Default::default();
        Self { shared: Arc::new(Shared { options, handlers, unhandled }), state }
    }

    /// Adds a handler, which is asked after those before it. Another clone of the same `Arc` adds
    /// nothing. Handlers stay when the server is stopped.
    ///
    /// # Errors
    ///
    /// If there are 32 handlers already.
    pub fn register(
        &self,
        handler: Arc<impl Handler + Send + Sync + 'static>,
    ) -> Result<(), DeviceError> {
        let (_entered, state) = self.state()?;
        let (handler, mut handlers) = (SharedHandler::new(handler), self.shared.handlers());
        if let (true, State::Running(running)) = (handlers.push_once(handler.clone())?, &*state) {
            running.worker.run(move |core, _| handler.install(core))?;
        }
        locked(&self.shared.handlers, |list| *list = handlers);
        Ok(())
    }

    /// Starts the thread, or if the process has liboffload, gives the handlers to that.
    ///
    /// [`attach`](Self::attach) does this if need be. A started server stays as it is.
    ///
    /// # Errors
    ///
    /// If the thread cannot be started.
    pub fn start(&self) -> Result<(), DeviceError> {
        let (_entered, mut state) = self.state()?;
        if !self.hand_over(&mut state) {
            self.start_worker(&mut state)?;
        }
        Ok(())
    }

    /// Gives `image` ports of its own, and serves them. Do so before any of its kernels runs.
    ///
    /// The server keeps the image until it is detached.
    ///
    /// If the image can be [read](Image::read), an image that another library's server has is
    /// refused too, and detaching clears its `__llvm_rpc_client`. So a symbol that an earlier
    /// server left filled in must be zeroed first. Two libraries that attach at the same moment can
    /// miss each other.
    ///
    /// The driver's calls run on the caller's thread, because they may wait for a kernel that waits
    /// for the server.
    ///
    /// # Errors
    ///
    /// If any server of this process has the image, its client or its waves are of an unknown size,
    /// or the host or the driver refuses. Nothing stays allocated.
    pub fn attach(&self, image: impl Image + 'static) -> Result<Attached, DeviceError> {
        let (_entered, mut state) = self.state()?;
        if self.hand_over(&mut state) {
            return Ok(Attached::HandedOver);
        }
        let (image, mut client_lock): (Arc<dyn Image>, _) = (Arc::new(image), None);
        let mailbox = Mailbox::plant(&Os, image.clone(), self.shared.options.limits, |client| {
            client_lock = ClientLock::take(&image, client);
            client_lock.is_none()
        });
        let Some((mailbox, client_lock)) = mailbox?.zip(client_lock) else {
            return Ok(Attached::Skipped);
        };
        let (id, running) = (mailbox.id(), self.start_worker(&mut state)?);
        #[allow(clippy::result_large_err, reason = "the mailbox comes back to be freed here")]
        running.worker.run(move |core, _| core.attach(mailbox)).map_err(|(error, _)| error)?;
        running.images.insert(id, client_lock);
        Ok(Attached::Served(id))
    }

    /// Serves what `image` has sent, and then frees its ports. Its kernels must have ended.
    ///
    /// # Errors
    ///
    /// If this server does not have the image. Also if a wave [stalls](DeviceError::Stalled) or the
    /// driver refuses to clear the image's client, and then it is detached all the same.
    pub fn detach(&self, image: ImageId) -> Result<(), DeviceError> {
        let (_entered, mut state) = self.state()?;
        let State::Running(running) = &mut *state else { return Err(DeviceError::NotAttached) };
        let _client_lock = running.images.remove(&image).ok_or(DeviceError::NotAttached)?;
        let detached = running.worker.detach(image);
        // Freeing may wait for other images' kernels, which must not hold up a flush.
        drop(state);
        release(detached)
    }

    /// Returns once every request that any wave had begun to send has been handled.
    ///
    /// Call it after a kernel has ended: a wave does not wait for its last one-way message.
    ///
    /// # Errors
    ///
    /// If a wave [stalls](DeviceError::Stalled) in the middle of an exchange.
    pub fn flush(&self) -> Result<(), DeviceError> {
        let (_entered, state) = self.state()?;
        match &*state {
            State::Running(running) => {
                Ok(running.worker.run(|core, doorbell| core.drain(None, doorbell))?)
            }
            _ => Ok(()),
        }
    }

    /// [Detaches](Self::detach) every image and ends the thread, or takes the handlers back from
    /// liboffload, once they have finished what they are doing. The server can be started again.
    ///
    /// # Errors
    ///
    /// As for [`detach`](Self::detach). The server is stopped all the same.
    pub fn stop(&self) -> Result<(), DeviceError> {
        let (_entered, mut state) = self.state()?;
        match mem::take(&mut *state) {
            State::Running(running) => {
                let images = running.ids();
                release(running.worker.stop(images))
            }
            State::HandedOver(registration) => Ok(registration.end()?),
            State::Stopped => Ok(()),
        }
    }

    /// How many requests have had an opcode that no handler knew.
    pub fn unhandled(&self) -> u64 {
        self.shared.unhandled.load(Relaxed)
    }

    fn state(&self) -> Result<(ReentryGuard, MutexGuard<'_, State>), DeviceError> {
        if self.shared.is_entered() {
            return Err(DeviceError::InsideHandler);
        }
        Ok((self.shared.enter(), self.state.lock()))
    }

    /// Registers a stopped server's handlers with liboffload, if the process has it. Returns
    /// whether liboffload has them now.
    fn hand_over(&self, state: &mut State) -> bool {
        if matches!(state, State::Stopped)
            && self.shared.options.joins_liboffload
            && let Some(registration) = Registration::new(&self.shared)
        {
            *state = State::HandedOver(registration);
        }
        matches!(state, State::HandedOver(_))
    }

    fn start_worker<'s>(&self, state: &'s mut State) -> Result<&'s mut Running, DeviceError> {
        if let State::Running(running) = state {
            return Ok(running);
        }
        let shared = self.shared.clone();
        let worker = Worker::start(move || shared.build())?;
        *state = State::Running(Running { worker, images: BTreeMap::new() });
        self.start_worker(state)
    }
}

/// Releases every mailbox, and returns the first error.
fn release((mailboxes, drained): Detached<Os, Arc<dyn Image>>) -> Result<(), DeviceError> {
    let released = mailboxes.into_iter().map(|mailbox| Ok(mailbox.release()?));
    released.fold(drained, Result::and)
}

impl Drop for Server {
    fn drop(&mut self) {
        // A handler has dropped the last reference. The thread stops when that handler returns.
        if self.stop() == Err(DeviceError::InsideHandler)
            && let State::Running(running) = &*self.state.lock()
        {
            running.worker.post_stop(running.ids());
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("options", &self.shared.options)
            .field("unhandled", &self.unhandled())
            .finish_non_exhaustive()
    }
}
