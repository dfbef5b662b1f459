//! Standard input, which the device shares with the host. No byte is taken that a wave has not
//! asked for, so the host reads on where the device stopped.

use std::io::{self, BufRead, Read};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::thread;

use super::read_ahead::{CHUNK, Until};
use crate::os::generation;

type Chunk = io::Result<Vec<u8>>;

/// Where standard input comes from.
pub(super) trait Source: Read + Send {
    /// Waits for input without taking any, if it can. Returns `false` at the end, which a terminal
    /// reports only once.
    fn wait(&mut self) -> io::Result<bool> {
        Ok(true)
    }
}

impl Source for Box<dyn Read + Send> {}

impl Source for io::Stdin {
    fn wait(&mut self) -> io::Result<bool> {
        Ok(!self.lock().fill_buf()?.is_empty())
    }
}

/// Input that may be long in coming. A thread does the waiting, so that the server never does. It
/// starts when first needed, reads only when asked, and ends after this is dropped.
pub(super) struct SlowInput {
    unstarted: Option<Reader>,
    /// The generation of the process that has the thread.
    started_in: u32,
    requests: Sender<Request>,
    chunks: Receiver<Chunk>,
    has_asked: bool,
    /// Dropping this cancels the request that is open.
    interest: Arc<()>,
}

struct Request {
    len: usize,
    until: Until,
    interest: Weak<()>,
}

struct Reader {
    source: Box<dyn Source>,
    requests: Receiver<Request>,
    chunks: Sender<Chunk>,
}

impl SlowInput {
    pub(super) fn new(source: Box<dyn Source>) -> Self {
        let ((requests, asked), (sender, chunks)) = (mpsc::channel(), mpsc::channel());
        let unstarted = Some(Reader { source, requests: asked, chunks: sender });
        Self {
            unstarted,
            started_in: 0,
            requests,
            chunks,
            has_asked: false,
            interest: Arc::new(()),
        }
    }

    /// Up to `len` more bytes, or none at the end.
    pub(super) fn poll_chunk(&mut self, len: usize, until: Until) -> Poll<Chunk> {
        if let Some(reader) = self.unstarted.take() {
            self.started_in = generation();
            thread::Builder::new().name("jitport-stdin".into()).spawn(|| reader.run())?;
        }
        if self.started_in != generation() {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        if !self.has_asked {
            let request = Request { len, until, interest: Arc::downgrade(&self.interest) };
            self.has_asked = self.requests.send(request).is_ok();
        }
        let chunk = match self.chunks.try_recv() {
            Ok(chunk) => chunk,
            Err(TryRecvError::Empty) => return Poll::Pending,
            Err(TryRecvError::Disconnected) => Err(io::ErrorKind::BrokenPipe.into()),
        };
        self.has_asked = false;
        match chunk {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => self.poll_chunk(len, until),
            chunk => Poll::Ready(chunk),
        }
    }

    /// Leaves the input that has not come yet to the host. A wave that still waits asks again.
    pub(super) fn cancel(&mut self) {
        self.interest = Arc::new(());
    }
}

impl Reader {
    fn run(mut self) {
        // An error that follows some bytes is the answer to the next request.
        let mut failure = None;
        while let Ok(request) = self.requests.recv() {
            let mut chunk = Vec::new();
            failure = failure.or_else(|| self.read(&request, &mut chunk).err());
            let error = failure.take_if(|_| chunk.is_empty());
            let answer = match error {
                Some(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
                _ => Ok(chunk),
            };
            if self.chunks.send(answer).is_err() {
                return;
            }
        }
    }

    /// Fails with `Interrupted` if the request is cancelled, and with `UnexpectedEof` at the end.
    fn read(&mut self, request: &Request, chunk: &mut Vec<u8>) -> io::Result<()> {
        let len = request.len.min(CHUNK);
        let is_line = request.until == Until::Newline;
        let mut piece = vec![0; if is_line { 1 } else { len }];
        loop {
            let has_more = self.source.wait()?;
            if request.interest.strong_count() == 0 {
                return Err(io::ErrorKind::Interrupted.into());
            }
            match if has_more { self.source.read(&mut piece)? } else { 0 } {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => chunk.extend_from_slice(&piece[..count]),
            }
            if !is_line || chunk.len() == len || chunk.ends_with(b"\n") {
                return Ok(());
            }
        }
    }
}
