//! The thread that serves, and how other threads reach it.
//!
//! The thread owns the core's server, so handlers run under no lock. Others leave it jobs. It may be
//! asleep on a device's signal, which only a ring ends. It says so under the lock that guards the
//! jobs, so whoever leaves one either is seen or rings.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use jitport_core::platform::{Doorbell, Image, Platform, Signal};
use jitport_core::ports::mailbox::{DeviceError, ImageId, Mailbox, Server};

use super::threads::{self, AtomicBool, Condvar, JoinHandle, Mutex, Spinner, lock, mpsc};

/// A pause takes longer than a look at a few ports, and would delay most requests.
const POLLS_PER_PAUSE: usize = 8;

type Job<P, I> = Box<dyn FnOnce(&mut Server<P, I>, &Bell<P, I>) -> ControlFlow<()> + Send>;

/// The mailboxes that a server has let go, for the caller to drop, and how their drain went.
pub(super) type Released<P, I> = (Vec<Mailbox<P, I>>, Result<(), DeviceError>);

struct Mail<P: Platform, I: Image> {
    jobs: VecDeque<Job<P, I>>,
    /// The image on whose signal the thread sleeps. Whoever takes it must ring.
    sleeping_on: Option<I>,
}

struct Inbox<P: Platform, I: Image> {
    mail: Mutex<Mail<P, I>>,
    filled: Condvar,
    /// A hint, for a thread that is too busy to lock.
    has_jobs: AtomicBool,
}

impl<P: Platform, I: Image> Inbox<P, I> {
    fn wake(&self, mail: &mut Mail<P, I>) {
        self.has_jobs.store(true, Relaxed);
        self.filled.notify_one();
        if let Some(signal) = mail.sleeping_on.take().as_ref().and_then(signal_of) {
            signal.ring();
        }
    }
}

/// A server's thread.
pub(super) struct Worker<P: Platform, I: Image> {
    inbox: Arc<Inbox<P, I>>,
    thread: JoinHandle<()>,
}

impl<P: Platform, I: Image + Clone + 'static> Worker<P, I> {
    /// Starts a thread that runs the server that `build` makes there.
    pub(super) fn start(
        build: impl FnOnce() -> Result<Server<P, I>, DeviceError> + Send + 'static,
    ) -> Result<Self, DeviceError> {
        let mail = Mutex::new(Mail { jobs: VecDeque::new(), sleeping_on: None });
        let inbox = Inbox { mail, filled: Condvar::new(), has_jobs: AtomicBool::new(false) };
        let inbox = Arc::new(inbox);
        let bell = Bell { inbox: inbox.clone(), spinner: Spinner::default() };
        let (built, outcome) = mpsc::channel();
        let thread = threads::spawn(move || {
            let server = build();
            let _ = built.send(server.as_ref().map(drop).map_err(Clone::clone));
            if let Ok(server) = server {
                serve(server, &bell);
            }
        })?;
        match outcome.recv().expect("the thread reports") {
            Ok(()) => Ok(Self { inbox, thread }),
            Err(error) => {
                let _ = thread.join();
                Err(error)
            }
        }
    }

    /// Runs `job` on the thread, between two rounds, and waits for it.
    pub(super) fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Server<P, I>, &Bell<P, I>) -> T + Send + 'static,
    ) -> T {
        self.post(ControlFlow::Continue(()), job).recv().expect("the thread runs every job")
    }

    /// Drains `image` and lets it go.
    pub(super) fn detach(&self, image: ImageId) -> Released<P, I> {
        self.ask(move |server, bell| release(server, bell, Some(image), &[image]))
    }

    /// Drains all of `images`, lets them go, and ends the thread.
    pub(super) fn stop(self, images: Vec<ImageId>) -> Released<P, I> {
        let released = self.post_stop(images).recv().expect("the thread runs every job");
        let _ = self.thread.join();
        released
    }

    /// The same, but without waiting, for the thread itself.
    pub(super) fn post_stop(&self, images: Vec<ImageId>) -> mpsc::Receiver<Released<P, I>> {
        self.post(ControlFlow::Break(()), move |server, bell| release(server, bell, None, &images))
    }

    fn post<T: Send + 'static>(
        &self,
        then: ControlFlow<()>,
        job: impl FnOnce(&mut Server<P, I>, &Bell<P, I>) -> T + Send + 'static,
    ) -> mpsc::Receiver<T> {
        let (done, outcome) = mpsc::channel();
        let mut mail = lock(&self.inbox.mail);
        mail.jobs.push_back(Box::new(move |server, bell| {
            let _ = done.send(job(server, bell));
            then
        }));
        self.inbox.wake(&mut mail);
        outcome
    }
}

fn release<P: Platform, I: Image>(
    server: &mut Server<P, I>,
    bell: &Bell<P, I>,
    drained: Option<ImageId>,
    images: &[ImageId],
) -> Released<P, I> {
    let outcome = server.drain(drained, bell).map_err(DeviceError::from);
    (images.iter().filter_map(|&image| server.detach(image).ok()).collect(), outcome)
}

fn serve<P: Platform, I: Image + Clone>(mut server: Server<P, I>, bell: &Bell<P, I>) {
    let has_jobs = || bell.inbox.has_jobs.load(Relaxed);
    loop {
        if server.poll() {
            while !has_jobs() && bell.spin(|| (0..POLLS_PER_PAUSE).any(|_| server.poll())) {}
        } else {
            server.rest(bell, |image, timeout| bell.sleep_on(image, timeout));
        }
        while let Some(job) = bell.next_job() {
            if job(&mut server, bell).is_break() {
                return;
            }
        }
    }
}

/// What the thread naps on. A job ends the nap.
pub(super) struct Bell<P: Platform, I: Image> {
    inbox: Arc<Inbox<P, I>>,
    spinner: Spinner,
}

impl<P: Platform, I: Image + Clone> Bell<P, I> {
    fn next_job(&self) -> Option<Job<P, I>> {
        let mut mail = lock(&self.inbox.mail);
        self.inbox.has_jobs.store(false, Relaxed);
        mail.jobs.pop_front()
    }

    /// Sleeps on the signal of `image`, unless there is a job. Returns whether a job rang it.
    fn sleep_on(&self, image: &I, timeout: Duration) -> bool {
        {
            let mut mail = lock(&self.inbox.mail);
            if !mail.jobs.is_empty() {
                return false;
            }
            mail.sleeping_on = Some(image.clone());
        }
        if let Some(signal) = signal_of(image) {
            signal.wait(timeout);
        }
        lock(&self.inbox.mail).sleeping_on.take().is_none()
    }
}

fn signal_of(image: &impl Image) -> Option<&dyn Signal> {
    image.device().signal()
}

impl<P: Platform, I: Image> Doorbell for Bell<P, I> {
    fn ring(&self) {
        self.inbox.wake(&mut lock(&self.inbox.mail));
    }

    fn wait(&self, timeout: Duration) {
        let mail = lock(&self.inbox.mail);
        if mail.jobs.is_empty() {
            threads::wait(&self.inbox.filled, mail, timeout);
        }
    }

    fn now(&self) -> Duration {
        threads::now()
    }

    #[inline(always)]
    fn spin(&self, ready: impl FnMut() -> bool) -> bool {
        self.spinner.spin(ready)
    }
}
