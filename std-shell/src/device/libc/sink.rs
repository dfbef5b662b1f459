//! The thread that writes standard output or error, so that a full pipe holds up only the waves
//! that print to it.
//!
//! A wave still waits until its text is written, so none is lost however the process ends.

use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;

use super::error::CallError;
use crate::device::server::threads::{spawn_named, with_program_signals};
use crate::fork_locks::{Inherited, PerProcess};
use crate::os::tsan;

/// With this many bytes queued, waves wait before they make their text, which can be far longer
/// than what they sent.
const MAX_BACKLOG: usize = 16 << 20;

type Writer = Inherited<Box<dyn Write + Send>>;
type Job = (Vec<u8>, Receipt);

/// How many bytes of a text were written, once that is known.
pub(super) type Receipt = Arc<OnceLock<Result<usize, CallError>>>;

pub(super) struct Sink {
    writer: Arc<Writer>,
    local: PerProcess<Local>,
}

#[derive(Default)]
struct Local {
    thread: Option<(Sender<Job>, JoinHandle<()>)>,
    backlog: Arc<AtomicUsize>,
}

impl Sink {
    pub(super) fn new(writer: impl Write + Send + 'static) -> Self {
        Self { writer: Arc::new(Inherited::new(Box::new(writer))), local: PerProcess::default() }
    }

    pub(super) fn has_room(&self) -> bool {
        self.local.lock().backlog.load(Relaxed) < MAX_BACKLOG
    }

    pub(super) fn is_writing(&self) -> bool {
        self.local.lock().backlog.load(Relaxed) > 0
    }

    /// Queues `text`. It is written at once instead if the caller `may_block`, or if no thread can be
    /// started.
    pub(super) fn write(&self, text: Vec<u8>, may_block: bool) -> Receipt {
        let mut local = self.local.lock();
        if !may_block && local.thread.is_none() {
            local.thread = self.start(local.backlog.clone()).ok();
        }
        let Some((jobs, _)) = local.thread.as_ref().filter(|_| !may_block) else {
            return Arc::new(write_to(&self.writer, &text).into());
        };
        let receipt = Receipt::default();
        local.backlog.fetch_add(text.len(), Relaxed);
        jobs.send((text, receipt.clone())).expect("the thread runs until the queue is closed");
        receipt
    }

    fn start(&self, backlog: Arc<AtomicUsize>) -> io::Result<(Sender<Job>, JoinHandle<()>)> {
        let ((jobs, inbox), writer) = (mpsc::channel(), Arc::downgrade(&self.writer));
        // ThreadSanitizer in a C program cannot see that the channel orders this thread.
        let run = move || tsan::unchecked_for_races(move || serve(&writer, &inbox, &backlog));
        Ok((jobs, spawn_named("jitport-output", run)?))
    }
}

impl Drop for Sink {
    /// A thread that is still writing may never return. It ends by itself if it does.
    fn drop(&mut self) {
        let mut local = self.local.lock();
        if let Some((jobs, thread)) = local.thread.take()
            && local.backlog.load(Relaxed) == 0
        {
            drop(jobs);
            let _ = thread.join();
        }
    }
}

fn serve(writer: &Weak<Writer>, jobs: &Receiver<Job>, backlog: &AtomicUsize) {
    for (text, receipt) in jobs {
        let Some(written) = writer.upgrade().map(|writer| write_to(&writer, &text)) else { return };
        backlog.fetch_sub(text.len(), Relaxed);
        let _ = receipt.set(written);
    }
}

fn write_to(writer: &Writer, text: &[u8]) -> Result<usize, CallError> {
    let mut writer = writer.lock().ok_or(CallError::InUseAtFork)?;
    catch_unwind(AssertUnwindSafe(|| write_most(&mut **writer, text)))
        .map_err(|_| CallError::WriterPanicked)
}

/// `write_all` and `flush`, but with the count that C returns.
pub(super) fn write_most(sink: &mut dyn Write, bytes: &[u8]) -> usize {
    let mut written = 0;
    while written < bytes.len() {
        match sink.write(&bytes[written..]) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                // Delivers the `SIGPIPE` that the write raised, as it would be for host code.
                with_program_signals(|| ());
                break;
            }
            Ok(0) | Err(_) => break,
            Ok(more) => written += more,
        }
    }
    if sink.flush().is_ok() { written } else { 0 }
}
