//! The host's half of LLVM's C library for GPUs.

mod buddy;
mod call;
mod console;
mod error;
mod files;
mod input;
mod malloc;
mod output;
mod paths;
mod printf;
mod process;
mod read_ahead;
mod self_test;
mod sink;
mod stdin;
mod stream;
mod table;

use std::fmt;
use std::io::{Read, Write};
use std::sync::Mutex;

use jitport_core::internal::mailbox::opcode;
use jitport_core::internal::mailbox::printf::Packing::{Aligned, Packed};
use jitport_core::platform::Device;

use super::{Exchange, Handled, Handler, ImageId};
use call::LibcCall;
use malloc::Allocations;
use output::Target::{Sent, Standard};
pub use paths::Paths;
pub use process::Exit;
use stream::Stream;
use table::{STDERR, STDIN, STDOUT, StreamTable};

/// A quarter of the descriptors that a process usually may have.
const MAX_OPEN_FILES: usize = 256;

type OnExit = dyn Fn(Option<ImageId>, Exit) + Send + Sync;
type OnSystem = dyn Fn(&[u8]) -> i32 + Send + Sync;
type OnHostCall = dyn Fn(u64, &[u8]) -> u64 + Send + Sync;

/// The handler for device code that is built with LLVM's C library: `printf` and the rest of
/// `<stdio.h>`, `malloc`, `exit` and `abort`.
///
/// As made by [`new`](Self::new) it uses this process's standard streams, ends this process when
/// the device exits, and refuses paths, shell commands and host calls. A call that is refused fails
/// on the device in C's usual way, and the server's log says why.
///
/// The functions that it is given run on the server's thread, so a slow one delays every wave. Its
/// reader and its writers have threads of their own.
///
/// ```
/// use std::sync::Arc;
///
/// use jitport::device::{Libc, Options, Paths, Server};
///
/// let libc = Libc::new()
///     .allow(Paths::beneath(std::env::temp_dir())?.read_only())
///     .on_exit(|_image, exit| eprintln!("the kernel ended with {exit:?}"));
/// let server = Server::new(Options::new());
/// server.register(Arc::new(libc))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct Libc {
    streams: StreamTable,
    paths: Option<Paths>,
    allocations: Allocations,
    on_exit: Box<OnExit>,
    on_system: Option<Box<OnSystem>>,
    on_host_call: Option<Box<OnHostCall>>,
}

impl Libc {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            streams: StreamTable::new(MAX_OPEN_FILES),
            paths: None,
            allocations: Allocations::default(),
            on_exit: Box::new(process::end_process),
            on_system: None,
            on_host_call: None,
        }
    }

    /// Takes the device's standard input from `source`. It is read on a thread of its own, so it
    /// may block, and only as far as a wave has asked. Lines are read a byte at a time, so wrap a
    /// file in a `BufReader` if no one else reads it.
    pub fn stdin(mut self, source: impl Read + Send + 'static) -> Self {
        self.streams.stdin = Mutex::new(Stream::input(|| input::AnyRead(source)));
        self
    }

    /// Shares standard input with C's `stdin` rather than Rust's. Each has a buffer of its own, so
    /// choose the one that the host reads.
    pub fn c_stdin(mut self) -> Self {
        self.streams.stdin = Mutex::new(Stream::input(|| stdin::CStdin));
        self
    }

    /// Sends the device's standard output to `sink`, which is flushed before each call returns.
    pub fn stdout(mut self, sink: impl Write + Send + 'static) -> Self {
        self.streams.stdout = Mutex::new(Stream::output(sink));
        self
    }

    /// Sends the device's standard error to `sink`, which is flushed before each call returns.
    pub fn stderr(mut self, sink: impl Write + Send + 'static) -> Self {
        self.streams.stderr = Mutex::new(Stream::output(sink));
        self
    }

    /// Lets `fopen`, `remove` and `rename` reach `paths`, in place of any allowed before.
    pub fn allow(self, paths: Paths) -> Self {
        Self { paths: Some(paths), ..self }
    }

    /// The most files that all images together may have open. The default is 256.
    pub fn max_open_files(mut self, count: usize) -> Self {
        self.streams.max_files = count;
        self
    }

    /// Calls `handler` instead of ending the process, once for each wave that calls `exit` or
    /// `abort`. That wave then stops, and others run on. liboffload's server names no image.
    pub fn on_exit(self, handler: impl Fn(Option<ImageId>, Exit) + Send + Sync + 'static) -> Self {
        Self { on_exit: Box::new(handler), ..self }
    }

    /// Answers `system` with what `handler` returns for the command, which has no NUL.
    pub fn on_system(self, handler: impl Fn(&[u8]) -> i32 + Send + Sync + 'static) -> Self {
        Self { on_system: Some(Box::new(handler)), ..self }
    }

    /// Answers `rpc_host_call` with what `handler` returns for the function and the bytes of its
    /// argument. The function is any number that the device chose: look it up, do not jump to it.
    pub fn on_host_call(self, handler: impl Fn(u64, &[u8]) -> u64 + Send + Sync + 'static) -> Self {
        Self { on_host_call: Some(Box::new(handler)), ..self }
    }
}

impl Handler for Libc {
    async fn handle(&self, exchange: &mut Exchange<'_>) -> Handled {
        use opcode::*;

        // An exchange without a device comes from liboffload's server, which handles these itself.
        let opcode = exchange.opcode();
        if matches!(opcode, MALLOC | FREE | OFFLOAD_HOST_CALL) && exchange.device().is_none() {
            return Handled::No;
        }
        let (stdout, stderr) = (Standard(STDOUT), Standard(STDERR));
        let call = LibcCall::builder(exchange);
        match opcode {
            WRITE_TO_STDOUT => self.write(call("fwrite"), stdout, b"").await,
            WRITE_TO_STDERR => self.write(call("fwrite"), stderr, b"").await,
            WRITE_TO_STREAM => self.write(call("fwrite"), Sent, b"").await,
            WRITE_LINE_TO_STDOUT => self.write(call("puts"), stdout, b"\n").await,
            PRINTF_TO_STDOUT => self.printf(call("printf"), stdout, Aligned).await,
            PRINTF_TO_STDERR => self.printf(call("fprintf"), stderr, Aligned).await,
            PRINTF_TO_STREAM => self.printf(call("fprintf"), Sent, Aligned).await,
            PACKED_PRINTF_TO_STDOUT => self.printf(call("printf"), stdout, Packed).await,
            PACKED_PRINTF_TO_STDERR => self.printf(call("fprintf"), stderr, Packed).await,
            PACKED_PRINTF_TO_STREAM => self.printf(call("fprintf"), Sent, Packed).await,

            FOPEN => self.open(call("fopen")).await,
            FCLOSE => self.close(call("fclose")).await,
            FREAD => self.read(call("fread")).await,
            FGETS => self.read_line(call("fgets")).await,
            UNGETC => self.unread(call("ungetc")).await,
            FFLUSH => self.flush(call("fflush")).await,
            FEOF => self.on_stream(call("feof"), files::IS_AT_END).await,
            FERROR => self.on_stream(call("ferror"), files::HAS_FAILED).await,
            CLEARERR => self.on_stream(call("clearerr"), files::CLEAR).await,
            FSEEK => self.on_stream(call("fseek"), files::SEEK).await,
            FTELL => self.on_stream(call("ftell"), files::POSITION).await,
            REMOVE => self.remove(call("remove")).await,
            RENAME => self.rename(call("rename")).await,

            MALLOC => self.allocations.malloc(call("malloc")).await,
            FREE => self.allocations.free(call("free")).await,
            EXIT => self.exit(call("exit"), Exit::Status).await,
            ABORT => self.exit(call("abort"), |_| Exit::Abort).await,
            SYSTEM => self.system(call("system")).await,
            HOST_CALL | OFFLOAD_HOST_CALL => self.host_call(call("host call")).await,

            NOOP => call("no-op").exchange.recv(|_, _| {}).await,
            TEST_INCREMENT => self_test::increment(call("increment test")).await,
            TEST_INTERFACE => self_test::interface(call("interface test")).await,
            TEST_STREAM => self_test::echo(call("stream test")).await,
            _ => return Handled::No,
        }
        Handled::Yes
    }

    fn drained(&self) {
        let _ = self.streams.with(STDIN, Stream::commit_read);
    }

    fn detached(&self, image: ImageId, device: &dyn Device) {
        self.streams.close_all_of(image);
        self.allocations.free_all_of(image, device);
    }
}

impl Default for Libc {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Libc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Libc").field("paths", &self.paths).finish_non_exhaustive()
    }
}
