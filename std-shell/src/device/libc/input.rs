//! The thread that reads standard input, so that the server's thread never blocks on it.
//!
//! The device shares this input with the host. So the thread reads only when a wave asks, and only
//! as many bytes as it asks for, and the host can read on from where the device stopped.

use std::io::{self, ErrorKind, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use super::read_ahead::{CHUNK, Until};
use crate::device::server::threads::spawn_named;
use crate::os::{generation, tsan};

/// The most bytes in the answer to one request.
const MAX_ANSWER: usize = 1 << 20;
/// How long after a `getc` the thread waits for an `ungetc` before it commits the read.
const UNGETC_WINDOW: Duration = Duration::from_secs(1);

type Answer = io::Result<Vec<u8>>;
/// Makes the source on the thread that reads it, since it may hold a lock that cannot be sent.
type OpenSource = Box<dyn FnOnce() -> Box<dyn Source> + Send>;

/// Where standard input comes from.
pub(super) trait Source: Read {
    /// Waits for input without consuming any, if the source can. Returns `false` at the end, which a
    /// terminal reports only once.
    fn wait(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    /// Makes `byte` the next that anyone reads, if the source can.
    fn unread(&mut self, _byte: u8) -> bool {
        false
    }

    /// Says that the last byte that was read will not be pushed back.
    fn commit(&mut self) {}
}

/// A source that can only be read.
pub(super) struct AnyRead<R>(pub(super) R);

impl<R: Read> Read for AnyRead<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl<R: Read> Source for AnyRead<R> {}

enum Request {
    /// It is cancelled once `is_wanted` has no strong reference.
    Read {
        len: usize,
        until: Until,
        is_wanted: Weak<()>,
    },
    Unread {
        byte: u8,
        was_taken: Sender<bool>,
    },
    Commit,
}

/// The server's handle on the thread, which starts when first needed and ends after this is dropped.
pub(super) struct InputThread {
    unstarted: Option<(OpenSource, Receiver<Request>, Sender<Answer>)>,
    /// The fork generation of the process that has the thread.
    started_in: Option<u32>,
    requests: Sender<Request>,
    answers: Receiver<Answer>,
    /// A read has been requested, and its answer has not been received.
    is_reading: bool,
    is_wanted: Arc<()>,
}

impl InputThread {
    pub(super) fn new(open: OpenSource) -> Self {
        let ((requests, inbox), (outbox, answers)) = (mpsc::channel(), mpsc::channel());
        let (unstarted, is_wanted) = (Some((open, inbox, outbox)), Arc::new(()));
        Self { unstarted, started_in: None, requests, answers, is_reading: false, is_wanted }
    }

    /// Up to `len` more bytes, or none at the end.
    pub(super) fn poll_chunk(&mut self, len: usize, until: Until) -> Poll<Answer> {
        self.start()?;
        if !self.is_reading {
            let request = Request::Read { len, until, is_wanted: Arc::downgrade(&self.is_wanted) };
            self.is_reading = self.requests.send(request).is_ok();
        }
        let answer = match self.answers.try_recv() {
            Ok(answer) => answer,
            Err(TryRecvError::Empty) => return Poll::Pending,
            Err(TryRecvError::Disconnected) => Err(ErrorKind::BrokenPipe.into()),
        };
        self.is_reading = false;
        match answer {
            Err(error) if error.kind() == ErrorKind::Interrupted => self.poll_chunk(len, until),
            answer => Poll::Ready(answer),
        }
    }

    /// Returns whether the source took `byte` back. The wait is short, since the thread is idle.
    pub(super) fn unread(&mut self, byte: u8) -> bool {
        let (was_taken, answer) = mpsc::channel();
        !self.is_reading
            && self.start().is_ok()
            && self.requests.send(Request::Unread { byte, was_taken }).is_ok()
            && answer.recv() == Ok(true)
    }

    /// See [`Source::commit`].
    pub(super) fn commit(&self) {
        if self.started_in == Some(generation()) && !self.is_reading {
            let _ = self.requests.send(Request::Commit);
        }
    }

    /// Leaves the input that has not come yet to the host. A wave that still waits asks again.
    pub(super) fn cancel(&mut self) {
        self.is_wanted = Arc::new(());
    }

    /// Fails in a forked child, if the thread was started in its parent.
    fn start(&mut self) -> io::Result<()> {
        if let Some((open, inbox, outbox)) = self.unstarted.take() {
            // ThreadSanitizer in a C program cannot see that the channels order this thread.
            let run = move || serve(&mut *open(), &inbox, &outbox);
            spawn_named("jitport-stdin", || tsan::unchecked_for_races(run))?;
            self.started_in = Some(generation());
        }
        if self.started_in == Some(generation()) {
            Ok(())
        } else {
            Err(ErrorKind::BrokenPipe.into())
        }
    }
}

fn serve(source: &mut dyn Source, requests: &Receiver<Request>, answers: &Sender<Answer>) {
    // An error that follows some bytes is kept, as the answer to the next read.
    let mut failure = None;
    let mut was_getc = false;
    loop {
        if !was_getc {
            source.commit();
        }
        let request = requests.recv_timeout(if was_getc { UNGETC_WINDOW } else { Duration::MAX });
        was_getc = matches!(request, Ok(Request::Read { len: 1, until: Until::Full, .. }));
        match request {
            Ok(Request::Read { len, until, is_wanted }) => {
                let mut bytes = Vec::new();
                failure =
                    failure.or_else(|| read(source, len, until, &is_wanted, &mut bytes).err());
                let _ = answers.send(match failure.take_if(|_| bytes.is_empty()) {
                    Some(error) if error.kind() != ErrorKind::UnexpectedEof => Err(error),
                    _ => Ok(bytes),
                });
            }
            Ok(Request::Unread { byte, was_taken }) => {
                let _ = was_taken.send(failure.is_none() && source.unread(byte));
            }
            Ok(Request::Commit) | Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return source.commit(),
        }
    }
}

/// Fails with `Interrupted` if the request is cancelled, and with `UnexpectedEof` at the end.
fn read(
    source: &mut dyn Source,
    len: usize,
    until: Until,
    is_wanted: &Weak<()>,
    bytes: &mut Vec<u8>,
) -> io::Result<()> {
    let (len, is_line) = (len.min(MAX_ANSWER), until == Until::Newline);
    // A line is read one byte at a time, so that nothing after its end is consumed.
    let mut buffer = vec![0; if is_line { 1 } else { len.min(CHUNK) }];
    while bytes.len() < len && !(is_line && bytes.ends_with(b"\n")) {
        let has_more = source.wait()?;
        if is_wanted.strong_count() == 0 {
            return Err(ErrorKind::Interrupted.into());
        }
        buffer.truncate(len - bytes.len());
        match if has_more { source.read(&mut buffer)? } else { 0 } {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => bytes.extend_from_slice(&buffer[..count]),
        }
    }
    Ok(())
}
