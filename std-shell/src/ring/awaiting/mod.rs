//! Calls that tasks await, on any executor.
//!
//! No executor can wait for a futex in shared memory, so one thread, the [`driver`], owns the
//! [`Client`]. Tasks queue their messages for it and never wait for the server. It sends them, reads
//! the replies, and wakes the tasks with no lock held.
//!
//! The loom models compile this module, so it takes its locks and its thread from `super::threads`.

mod driver;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::{fmt, future, io, mem};

use super::threads::{self, Condvar, Mutex, lock};
use super::wire::fork::Origin;
use super::wire::interrupt::Interrupt;
use super::{Client, RingError};

/// A [`Client`] whose calls are awaited, by any number of tasks on any executor. Its clones share
/// one port and one thread, which end when the last is dropped.
///
/// A message is queued when its future is first polled, and messages are handled in that order.
/// Dropping a future is safe: its message is handled once or not at all, and any reply is dropped.
/// So for a timeout, use the executor's.
///
/// A handler must not block on a call to its own server, which would never end.
#[derive(Clone)]
pub struct AsyncClient(Arc<Owner>);

/// Ends the driver when it is dropped.
struct Owner {
    shared: Arc<Shared>,
    /// Checked before a lock is taken, since a forked child lacks the thread that may hold it.
    origin: Origin,
}

struct Shared {
    queue: Mutex<Queue>,
    has_work: Condvar,
    interrupt: Arc<Interrupt>,
}

#[derive(Default)]
struct Queue {
    /// By serial number, so that a future which is dropped can take its message back.
    unsent: BTreeMap<u64, Message>,
    next_serial: u64,
    driver: Activity,
    is_closed: bool,
}

/// What the driver is doing, which says how to tell it of a new message.
#[derive(Default)]
enum Activity {
    /// It will look at the queue by itself.
    #[default]
    Busy,
    AwaitingReplies,
    Idle,
}

struct Message {
    opcode: u32,
    bytes: Vec<u8>,
    wants_reply: bool,
    slot: Arc<Mutex<Slot>>,
}

/// Where a future finds its outcome.
enum Slot {
    Waiting(Waker),
    Done(Result<Vec<u8>, RingError>),
    /// The future has ended.
    Abandoned,
}

impl AsyncClient {
    /// Takes over `client`. Replies to requests that it has in flight are dropped.
    ///
    /// # Errors
    ///
    /// If no thread can be started, or `client` is the parent's in a forked child.
    pub fn new(mut client: Client) -> io::Result<Self> {
        let interrupt = client.make_interruptible().map_err(io::Error::other)?;
        let shared =
            Arc::new(Shared { queue: Mutex::default(), has_work: Condvar::new(), interrupt });
        let its_share = Arc::clone(&shared);
        threads::spawn(move || driver::run(client, &its_share))?;
        Ok(Self(Arc::new(Owner { shared, origin: Origin::here() })))
    }

    /// Sends a request, and gives its reply.
    ///
    /// # Errors
    ///
    /// If the message is too long, the server answers with an error, or the port has ended.
    pub async fn call(&self, opcode: u32, bytes: &[u8]) -> Result<Vec<u8>, RingError> {
        self.send(opcode, bytes, true).await
    }

    /// Sends a message that gets no reply. It completes when the message is in the ring.
    ///
    /// # Errors
    ///
    /// If the message is too long, or the port has ended. The message is then never handled.
    pub async fn post(&self, opcode: u32, bytes: &[u8]) -> Result<(), RingError> {
        self.send(opcode, bytes, false).await.map(drop)
    }

    async fn send(
        &self,
        opcode: u32,
        bytes: &[u8],
        wants_reply: bool,
    ) -> Result<Vec<u8>, RingError> {
        let (owner, mut queued) = (&*self.0, None::<Queued<'_>>);
        future::poll_fn(|context| {
            owner.origin.check()?;
            if let Some(queued) = &queued {
                return queued.poll(context);
            }
            let slot = Arc::new(Mutex::new(Slot::Waiting(context.waker().clone())));
            let message =
                Message { opcode, bytes: bytes.to_vec(), wants_reply, slot: Arc::clone(&slot) };
            queued = Some(Queued { owner, serial: owner.shared.push(message), slot });
            Poll::Pending
        })
        .await
    }
}

impl Shared {
    /// Returns the message's serial number.
    fn push(&self, message: Message) -> u64 {
        let mut queue = lock(&self.queue);
        let serial = queue.next_serial;
        queue.next_serial += 1;
        queue.unsent.insert(serial, message);
        match mem::take(&mut queue.driver) {
            Activity::Busy => {}
            // Under the lock, or it could come late and interrupt a send.
            Activity::AwaitingReplies => self.interrupt.raise(),
            Activity::Idle => self.has_work.notify_one(),
        }
        serial
    }
}

/// A future's claim on a message that it has queued.
struct Queued<'a> {
    owner: &'a Owner,
    serial: u64,
    slot: Arc<Mutex<Slot>>,
}

// A waker's `clone` and `drop` are the user's code, so they run with no lock held.
impl Queued<'_> {
    fn poll(&self, context: &Context<'_>) -> Poll<Result<Vec<u8>, RingError>> {
        match self.replace(Slot::Waiting(context.waker().clone())) {
            Slot::Done(outcome) => {
                self.replace(Slot::Abandoned);
                Poll::Ready(outcome)
            }
            Slot::Waiting(_) | Slot::Abandoned => Poll::Pending,
        }
    }

    fn replace(&self, slot: Slot) -> Slot {
        mem::replace(&mut lock(&self.slot), slot)
    }
}

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        if self.owner.origin.check().is_ok()
            && let Slot::Waiting(_) = self.replace(Slot::Abandoned)
        {
            let _unsent = lock(&self.owner.shared.queue).unsent.remove(&self.serial);
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if self.origin.check().is_ok() {
            let mut queue = lock(&self.shared.queue);
            queue.is_closed = true;
            self.shared.interrupt.raise();
            self.shared.has_work.notify_one();
        }
    }
}

impl fmt::Debug for AsyncClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncClient").finish_non_exhaustive()
    }
}
