//! A call in flight, which a thread waits for or a task awaits.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use jitport_core::Bytes;
use jitport_core::connection::sps::{Decode, decode_exact};
use jitport_core::connection::{CallError, Ticket};

use super::{ControllerError, Remote};
use crate::Os;
use crate::dispatch::Task;

pub(super) type Answer = Result<Bytes<Os>, ControllerError>;

/// A call in flight. [`wait`](Self::wait) for it, or await it on any async executor.
///
/// Dropping it leaves the call to run, and discards its result.
///
/// One of jitport's threads reads the results of all calls that are awaited, and another runs their
/// wakers.
#[must_use = "the call's errors come with its result"]
pub struct Pending<R> {
    remote: Remote,
    /// Absent once the result has been taken.
    ticket: Option<Ticket>,
    /// Present while the endpoint counts it as awaited.
    task: Option<Arc<Task>>,
    result: PhantomData<fn() -> R>,
}

impl<R> Pending<R> {
    pub(super) fn new(remote: Remote, ticket: Ticket) -> Self {
        Self { remote, ticket: Some(ticket), task: None, result: PhantomData }
    }

    /// Lets go of the task that has polled it, if one has.
    pub(super) fn forget_task(&mut self) {
        if let Some(task) = self.task.take()
            && self.remote.endpoint.check_process().is_ok()
        {
            task.set_waker(None);
            self.remote.endpoint.end_awaiting();
        }
    }

    /// Waits for the result's bytes, as `Endpoint::wait_unless` does.
    pub(super) fn wait_unless(&mut self, gives_up: &dyn Fn() -> bool) -> Poll<Answer> {
        let answer = self.remote.endpoint.wait_unless(self.ticket.as_mut().expect(TAKEN), gives_up);
        answer.map(|answer| self.finish(answer))
    }

    /// Polls for the result's bytes.
    pub(super) fn poll_bytes(&mut self, context: &mut Context<'_>) -> Poll<Answer> {
        self.remote.check_process()?;
        let endpoint = &self.remote.endpoint;
        let task = self.task.get_or_insert_with(|| {
            endpoint.begin_awaiting();
            Task::new(&endpoint.handler.wake_queue)
        });
        task.set_waker(Some(context.waker().clone()));
        let answer = endpoint.poll(self.ticket.as_mut().expect(TAKEN), &Waker::from(task.clone()));
        answer.map(|answer| self.finish(answer))
    }

    fn finish(&mut self, answer: Result<Bytes<Os>, CallError<Os>>) -> Answer {
        self.ticket = None;
        self.forget_task();
        answer.map_err(|error| self.remote.explain(error))
    }
}

impl<R: for<'a> Decode<'a>> Pending<R> {
    /// Waits for the result.
    pub fn wait(mut self) -> Result<R, ControllerError> {
        let answer = self.remote.endpoint.wait(self.ticket.take().expect(TAKEN));
        Ok(decode_exact(&self.finish(answer)?)?)
    }
}

const TAKEN: &str = "the call's result has been taken";

impl<R: for<'a> Decode<'a>> Future for Pending<R> {
    type Output = Result<R, ControllerError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().poll_bytes(context).map(|answer| Ok(decode_exact(&answer?)?))
    }
}

impl<R> Drop for Pending<R> {
    fn drop(&mut self) {
        self.forget_task();
        if let Some(ticket) = self.ticket.take()
            && self.remote.endpoint.check_process().is_ok()
        {
            self.remote.endpoint.update(|connection| connection.forget(ticket));
        }
    }
}

impl<R> fmt::Debug for Pending<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("remote", &self.remote).finish_non_exhaustive()
    }
}
