//! Standard input.

use std::io::{self, Read};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::task::Poll;
use std::thread;

use super::read_ahead::read_chunk;

type Chunk = io::Result<Vec<u8>>;

/// Input that may be long in coming. A thread does the waiting, so that the server never does. It
/// starts when first needed, reads only when asked, and ends after this is dropped.
pub(super) struct SlowInput {
    unstarted: Option<Reader>,
    ask: Sender<()>,
    chunks: Receiver<Chunk>,
    has_asked: bool,
}

struct Reader {
    source: Box<dyn Read + Send>,
    asked: Receiver<()>,
    chunks: Sender<Chunk>,
}

impl SlowInput {
    pub(super) fn new(source: Box<dyn Read + Send>) -> Self {
        let ((ask, asked), (sender, chunks)) = (mpsc::channel(), mpsc::channel());
        let unstarted = Some(Reader { source, asked, chunks: sender });
        Self { unstarted, ask, chunks, has_asked: false }
    }

    /// The next bytes, or none at the end.
    pub(super) fn poll_chunk(&mut self) -> Poll<Chunk> {
        if let Some(reader) = self.unstarted.take() {
            thread::Builder::new().name("jitport-stdin".into()).spawn(|| reader.run())?;
        }
        if !self.has_asked {
            self.has_asked = self.ask.send(()).is_ok();
        }
        let chunk = match self.chunks.try_recv() {
            Ok(chunk) => chunk,
            Err(TryRecvError::Empty) => return Poll::Pending,
            Err(TryRecvError::Disconnected) => Err(io::ErrorKind::BrokenPipe.into()),
        };
        self.has_asked = false;
        Poll::Ready(chunk)
    }
}

impl Reader {
    fn run(mut self) {
        while self.asked.recv().is_ok() && self.chunks.send(read_chunk(&mut self.source)).is_ok() {}
    }
}
