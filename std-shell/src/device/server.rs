//! One server for many devices and handlers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};
use std::{fmt, mem};

use jitport_core::ports::mailbox::Mailbox;

use super::handlers::{Registered, Shared};
use super::liboffload::Loan;
use super::per_process::PerProcess;
use super::threads::lock;
use super::worker::Worker;
use super::{DeviceError, Handler, Image, ImageId, Options};
use crate::{Addr, Os};

/// Serves any number of images, on any number of devices, from one thread.
///
/// Dropping it [stops](Self::stop) it. In the child of a `fork` it is stopped, with no images.
pub struct Server {
    shared: Arc<Shared>,
    /// No handler of this server takes this lock.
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
    HandedOver(Loan),
}

struct Running {
    worker: Worker<Os, Arc<dyn Image>>,
    /// Each with the address of its client.
    images: Vec<(ImageId, Addr)>,
}

impl Server {
    /// A server that is not started.
    pub fn new(options: Options) -> Self {
        let (handlers, unhandled, state) = Default::default();
        Self { shared: Arc::new(Shared { options, handlers, unhandled }), state }
    }

    /// Adds a handler, which is asked after those before it. Another clone of the same `Arc` adds
    /// nothing. Handlers stay when the server is stopped.
    pub fn register(
        &self,
        handler: Arc<impl Handler + Send + Sync + 'static>,
    ) -> Result<(), DeviceError> {
        let state = self.state()?;
        let (handler, mut handlers) =
            (Registered::new(handler), lock(&self.shared.handlers).clone());
        if let (true, State::Running(running)) = (handlers.push_once(handler.clone())?, &*state) {
            running.worker.ask(move |core, _| handler.install(core))?;
        }
        *lock(&self.shared.handlers) = handlers;
        Ok(())
    }

    /// Starts the thread, or if the process has liboffload, gives the handlers to that.
    ///
    /// [`attach`](Self::attach) does this if need be. A started server stays as it is.
    pub fn start(&self) -> Result<(), DeviceError> {
        let mut state = self.state()?;
        if !self.hand_over(&mut state) {
            self.run(&mut state)?;
        }
        Ok(())
    }

    /// Gives `image` ports of its own, and serves them. Do so before any of its kernels runs.
    ///
    /// The server keeps the image until it is detached.
    pub fn attach(&self, image: impl Image + 'static) -> Result<Attached, DeviceError> {
        let mut state = self.state()?;
        if self.hand_over(&mut state) {
            return Ok(Attached::HandedOver);
        }
        let is_taken = |client| match &*state {
            State::Running(running) => running.images.iter().any(|&(_, other)| other == client),
            _ => false,
        };
        let image: Arc<dyn Image> = Arc::new(image);
        let Some(mailbox) = Mailbox::plant(&Os, image, self.shared.options.limits, is_taken)?
        else {
            return Ok(Attached::Skipped);
        };
        let (id, client, running) = (mailbox.id(), mailbox.client(), self.run(&mut state)?);
        running.worker.ask(move |core, _| core.attach(mailbox)).map_err(|(error, _)| error)?;
        running.images.push((id, client));
        Ok(Attached::Served(id))
    }

    /// Serves what `image` has sent, and then frees its ports. Its kernels must have ended.
    ///
    /// After [`DeviceError::Stalled`] the image is detached all the same.
    pub fn detach(&self, image: ImageId) -> Result<(), DeviceError> {
        let mut state = self.state()?;
        let State::Running(running) = &mut *state else { return Err(DeviceError::NotAttached) };
        let position = running.images.iter().position(|&(id, _)| id == image);
        running.images.remove(position.ok_or(DeviceError::NotAttached)?);
        let (mailboxes, outcome) = running.worker.detach(image);
        // Freeing may wait for other images' kernels, which must not hold up a flush.
        drop((state, mailboxes));
        outcome
    }

    /// Returns once every request that any wave had begun to send has been handled.
    ///
    /// Call it after a kernel has ended: a wave does not wait for its last one-way message.
    pub fn flush(&self) -> Result<(), DeviceError> {
        match &*self.state()? {
            State::Running(running) => {
                Ok(running.worker.ask(|core, bell| core.drain(None, bell))?)
            }
            _ => Ok(()),
        }
    }

    /// [Detaches](Self::detach) every image and ends the thread, or takes the handlers back from
    /// liboffload, once they have finished what they are doing. The server can be started again.
    pub fn stop(&self) -> Result<(), DeviceError> {
        let mut state = self.state()?;
        match mem::take(&mut *state) {
            State::Running(Running { worker, images, .. }) => worker.stop(ids(&images)).1,
            State::HandedOver(loan) => Ok(loan.end()?),
            State::Stopped => Ok(()),
        }
    }

    /// How many requests have had an opcode that no handler knew.
    pub fn unhandled(&self) -> u64 {
        self.shared.unhandled.load(Relaxed)
    }

    fn state(&self) -> Result<MutexGuard<'_, State>, DeviceError> {
        if self.shared.is_entered() {
            return Err(DeviceError::InsideHandler);
        }
        Ok(self.state.lock())
    }

    /// Whether liboffload has the handlers, now that it has been offered them.
    fn hand_over(&self, state: &mut State) -> bool {
        if matches!(state, State::Stopped)
            && self.shared.options.joins_liboffload
            && let Some(loan) = Loan::offer(&self.shared)
        {
            *state = State::HandedOver(loan);
        }
        matches!(state, State::HandedOver(_))
    }

    fn run<'s>(&self, state: &'s mut State) -> Result<&'s mut Running, DeviceError> {
        if let State::Running(running) = state {
            return Ok(running);
        }
        let shared = self.shared.clone();
        let worker = Worker::start(move || shared.build())?;
        *state = State::Running(Running { worker, images: Vec::new() });
        self.run(state)
    }
}

fn ids(images: &[(ImageId, Addr)]) -> Vec<ImageId> {
    images.iter().map(|&(id, _)| id).collect()
}

impl Drop for Server {
    fn drop(&mut self) {
        // A handler has dropped the last reference. The thread stops when that handler returns.
        if self.stop() == Err(DeviceError::InsideHandler)
            && let State::Running(running) = &*self.state.lock()
        {
            running.worker.post_stop(ids(&running.images));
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
