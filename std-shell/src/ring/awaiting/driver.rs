//! The thread that sends an [`AsyncClient`](super::AsyncClient)'s messages and reads its replies.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use super::{Activity, Message, Shared, Slot};
use crate::ring::threads::{Mutex, lock};
use crate::ring::{Client, RingError, Ticket, Wait};

/// How long a send first waits for room. Replies that come meanwhile are delivered when it gives up.
/// It then starts again with twice the time, so that a long message gets through in the end.
const FIRST_PATIENCE: Duration = Duration::from_millis(10);

struct Driver {
    client: Client,
    in_flight: HashMap<Ticket, Arc<Mutex<Slot>>>,
    patience: Duration,
}

pub(super) fn run(client: Client, shared: &Shared) {
    let mut driver = Driver { client, in_flight: HashMap::new(), patience: FIRST_PATIENCE };
    while let Some(mut batch) = take_batch(shared, !driver.in_flight.is_empty()) {
        let wait = if batch.is_empty() { Wait::Forever } else { Wait::Never };
        driver.send(&mut batch);
        if !batch.is_empty() {
            lock(&shared.queue).unsent.append(&mut batch);
        }
        driver.deliver_replies(wait);
    }
}

/// The queued messages, or `None` once the client is dropped. With no replies to wait for, this
/// waits for a message. Otherwise, if there is none, the next will interrupt that wait.
fn take_batch(shared: &Shared, expects_replies: bool) -> Option<BTreeMap<u64, Message>> {
    let mut queue = lock(&shared.queue);
    while queue.unsent.is_empty() && !expects_replies && !queue.is_closed {
        queue.driver = Activity::Idle;
        queue = shared.has_work.wait(queue).unwrap_or_else(PoisonError::into_inner);
    }
    shared.interrupt.clear();
    queue.driver = if queue.unsent.is_empty() { Activity::AwaitingReplies } else { Activity::Busy };
    (!queue.is_closed).then(|| mem::take(&mut queue.unsent))
}

impl Driver {
    /// Sends in order, and leaves in `batch` what there was no room for.
    fn send(&mut self, batch: &mut BTreeMap<u64, Message>) {
        while let Some(entry) = batch.first_entry() {
            let Message { opcode, bytes, wants_reply, slot } = entry.get();
            if matches!(*lock(slot), Slot::Abandoned) {
                entry.remove();
                continue;
            }
            let (wait, is_long) = (Wait::For(self.patience), bytes.len() > 1024);
            let sent = if *wants_reply {
                self.client.request(*opcode, bytes, wait).map(Some)
            } else {
                self.client.post(*opcode, bytes, wait).map(|()| None)
            };
            match sent {
                Ok(Some(ticket)) => _ = self.in_flight.insert(ticket, entry.remove().slot),
                Ok(None) => complete(&entry.remove().slot, Ok(Vec::new())),
                Err(RingError::TimedOut | RingError::OwnServer) => {
                    self.patience = self.patience.saturating_mul(2);
                    // A future that was dropped meanwhile could not take its message back.
                    return batch.retain(|_, it| !matches!(*lock(&it.slot), Slot::Abandoned));
                }
                Err(error) => complete(&entry.remove().slot, Err(error)),
            }
            self.patience = FIRST_PATIENCE;
            // A batch of long messages goes at the server's pace, and its replies must not wait.
            if is_long {
                self.deliver_replies(Wait::Never);
            }
        }
    }

    /// Waits for one reply, and takes the others that have come.
    fn deliver_replies(&mut self, mut wait: Wait) {
        loop {
            match self.client.receive(mem::replace(&mut wait, Wait::Never)) {
                Ok(reply) => {
                    if let Some(slot) = self.in_flight.remove(&reply.ticket) {
                        complete(&slot, reply.outcome.map(<[u8]>::to_vec).map_err(Into::into));
                    }
                }
                Err(RingError::WouldBlock | RingError::OwnServer | RingError::NothingInFlight) => {
                    return;
                }
                Err(error) => {
                    return self
                        .in_flight
                        .drain()
                        .for_each(|(_, slot)| complete(&slot, Err(error)));
                }
            }
        }
    }
}

fn complete(slot: &Mutex<Slot>, outcome: Result<Vec<u8>, RingError>) {
    let before = mem::replace(&mut *lock(slot), Slot::Done(outcome));
    if let Slot::Waiting(waker) = before {
        // One task's waker must not end the calls of all the others.
        let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
    }
}
