//! The server's thread, as an actor: it owns the core's server, and other threads send it jobs
//! through a queue. So handlers run under no lock.
//!
//! An idle thread waits either on the queue's condition variable or on a device's signal, and only
//! a ring of that signal ends the second kind of wait. The thread records which signal it is about
//! to sleep on under the queue's lock. So either it sees a new job before it sleeps, or the job's
//! sender sees the record and rings.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use jitport_core::platform::{Doorbell, Image, Platform, Signal};
use jitport_core::ports::mailbox::{DeviceError, ImageId, Mailbox, Server};

use super::threads::{self, AtomicBool, Condvar, JoinHandle, Mutex, Spinner, lock, mpsc, tsan};

/// The CPU's pause instruction takes longer than a poll of a few ports. Pausing after every poll
/// would delay most requests.
const POLLS_PER_PAUSE: usize = 8;

/// ThreadSanitizer in a C program cannot see Rust's locks and channels. It is told through this
/// address that a job follows its posting, and that the caller goes on after the job.
static HAND_OFF: u8 = 0;

type Job<P, I> = Box<dyn FnOnce(&mut Server<P, I>, &InboxDoorbell<P, I>) -> ControlFlow<()> + Send>;

/// The mailboxes that were detached, for the caller to release, and the outcome of draining them.
pub(super) type Detached<P, I> = (Vec<Mailbox<P, I>>, Result<(), DeviceError>);

struct Queue<P: Platform, I: Image> {
    jobs: VecDeque<Job<P, I>>,
    /// The image on whose signal the thread sleeps. Another thread that takes it must ring the
    /// signal.
    sleeping_on: Option<I>,
}

struct Inbox<P: Platform, I: Image> {
    queue: Mutex<Queue<P, I>>,
    not_empty: Condvar,
    /// Lets a busy thread check for jobs without locking. It is only a hint.
    has_jobs: AtomicBool,
}

impl<P: Platform, I: Image> Inbox<P, I> {
    fn wake(&self, queue: &mut Queue<P, I>) {
        self.has_jobs.store(true, Relaxed);
        self.not_empty.notify_one();
        if let Some(signal) = queue.sleeping_on.take().as_ref().and_then(signal_of) {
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
        let queue = Mutex::new(Queue { jobs: VecDeque::new(), sleeping_on: None });
        let inbox = Inbox { queue, not_empty: Condvar::new(), has_jobs: AtomicBool::new(false) };
        let inbox = Arc::new(inbox);
        let doorbell = InboxDoorbell { inbox: inbox.clone(), spinner: Spinner::default() };
        let (built, outcome) = mpsc::channel();
        let thread = threads::spawn(move || {
            let server = build();
            reply(built, server.as_ref().map(drop).map_err(Clone::clone));
            if let Ok(server) = server {
                serve(server, &doorbell);
            }
        })?;
        match receive(&outcome) {
            Ok(()) => Ok(Self { inbox, thread }),
            Err(error) => {
                let _ = thread.join();
                Err(error)
            }
        }
    }

    /// Runs `job` on the thread, between two polls, and waits for it.
    pub(super) fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Server<P, I>, &InboxDoorbell<P, I>) -> T + Send + 'static,
    ) -> T {
        receive(&self.post(ControlFlow::Continue(()), job))
    }

    /// Drains `image` and detaches it.
    pub(super) fn detach(&self, image: ImageId) -> Detached<P, I> {
        self.run(move |server, doorbell| drain_and_detach(server, doorbell, Some(image), &[image]))
    }

    /// Drains and detaches all of `images`, and ends the thread.
    pub(super) fn stop(self, images: Vec<ImageId>) -> Detached<P, I> {
        let detached = receive(&self.post_stop(images));
        let _ = self.thread.join();
        detached
    }

    /// Queues a [`stop`](Self::stop) and does not wait for it, so that a handler can call this.
    pub(super) fn post_stop(&self, images: Vec<ImageId>) -> mpsc::Receiver<Detached<P, I>> {
        self.post(ControlFlow::Break(()), move |server, doorbell| {
            drain_and_detach(server, doorbell, None, &images)
        })
    }

    fn post<T: Send + 'static>(
        &self,
        then: ControlFlow<()>,
        job: impl FnOnce(&mut Server<P, I>, &InboxDoorbell<P, I>) -> T + Send + 'static,
    ) -> mpsc::Receiver<T> {
        let (done, outcome) = mpsc::channel();
        let mut queue = lock(&self.inbox.queue);
        queue.jobs.push_back(Box::new(move |server, doorbell| {
            reply(done, job(server, doorbell));
            then
        }));
        self.inbox.wake(&mut queue);
        tsan::happens_before(&HAND_OFF);
        outcome
    }
}

fn reply<T>(to: mpsc::Sender<T>, value: T) {
    tsan::happens_before(&HAND_OFF);
    // Whichever end is dropped last frees the channel.
    tsan::unchecked_for_races(move || {
        let _ = to.send(value);
        drop(to);
    });
}

fn receive<T>(from: &mpsc::Receiver<T>) -> T {
    let value = from.recv().expect("the thread replies to every job");
    tsan::happens_after(&HAND_OFF);
    value
}

fn drain_and_detach<P: Platform, I: Image>(
    server: &mut Server<P, I>,
    doorbell: &InboxDoorbell<P, I>,
    drained: Option<ImageId>,
    images: &[ImageId],
) -> Detached<P, I> {
    let outcome = server.drain(drained, doorbell).map_err(DeviceError::from);
    (images.iter().filter_map(|&image| server.detach(image).ok()).collect(), outcome)
}

fn serve<P: Platform, I: Image + Clone>(mut server: Server<P, I>, doorbell: &InboxDoorbell<P, I>) {
    let has_jobs = || doorbell.inbox.has_jobs.load(Relaxed);
    loop {
        if server.poll() {
            while !has_jobs() && doorbell.spin(|| (0..POLLS_PER_PAUSE).any(|_| server.poll())) {}
        } else {
            server.rest(doorbell, |image, timeout| doorbell.sleep_on(image, timeout));
        }
        while let Some(job) = doorbell.next_job() {
            if job(&mut server, doorbell).is_break() {
                return;
            }
        }
    }
}

/// What the thread waits on when it polls or has no images. A new job ends the wait.
pub(super) struct InboxDoorbell<P: Platform, I: Image> {
    inbox: Arc<Inbox<P, I>>,
    spinner: Spinner,
}

impl<P: Platform, I: Image + Clone> InboxDoorbell<P, I> {
    fn next_job(&self) -> Option<Job<P, I>> {
        let mut queue = lock(&self.inbox.queue);
        self.inbox.has_jobs.store(false, Relaxed);
        queue.jobs.pop_front().inspect(|_| tsan::happens_after(&HAND_OFF))
    }

    /// Sleeps on the signal of `image`, unless there is a job. Returns whether a job rang it.
    fn sleep_on(&self, image: &I, timeout: Duration) -> bool {
        {
            let mut queue = lock(&self.inbox.queue);
            if !queue.jobs.is_empty() {
                return false;
            }
            queue.sleeping_on = Some(image.clone());
        }
        if let Some(signal) = signal_of(image) {
            signal.wait(timeout);
        }
        lock(&self.inbox.queue).sleeping_on.take().is_none()
    }
}

fn signal_of(image: &impl Image) -> Option<&dyn Signal> {
    image.device().signal()
}

impl<P: Platform, I: Image> Doorbell for InboxDoorbell<P, I> {
    fn ring(&self) {
        self.inbox.wake(&mut lock(&self.inbox.queue));
    }

    fn wait(&self, timeout: Duration) {
        let queue = lock(&self.inbox.queue);
        if queue.jobs.is_empty() {
            threads::wait(&self.inbox.not_empty, queue, timeout);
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
