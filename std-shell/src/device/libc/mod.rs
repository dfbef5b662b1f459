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

use jitport_core::internal::mailbox::opcode;
use jitport_core::internal::mailbox::printf::Packing::{Aligned, Packed};
use jitport_core::platform::Device;

use super::{Exchange, Handled, Handler, ImageId};
use crate::fork_locks::Inherited;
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
///
/// It takes the opcodes `0x6300_0000` to `0x6300_001d`, LLVM's three test opcodes from
/// `0x6300_8000`, and OpenMP's host call, `0x6f00_0000`. To replace one, register your own handler
/// first. One lane's failure does not affect the others. A refusal is logged once for the wave, and
/// a failure that any C program expects, such as a missing file, is not logged.
///
/// # Output
///
/// Neighbouring lanes that share a stream share one `write`. The text has been written when the
/// device's call returns, after anything that the host had left in C's `stdout` buffer. While a
/// wave waits for a full pipe, `flush`, `detach` and `stop` count it as stalled. If both streams
/// are one pipe, their text may mix when it is full.
///
/// # Input
///
/// A byte that the device pushes back with `ungetc`, as `scanf` does, is the next that the host
/// reads too. Rust's standard input can take back only the byte that `getc` has just read. For that
/// it stays locked after a `getc`, until the device's next use of it, a `flush`, or 1 s. Any other
/// byte, and one that is pushed onto a `Read` of yours, is kept for the device's next read. To
/// share descriptor 0 itself, pass a `File` to [`stdin`](Self::stdin).
///
/// # `printf`
///
/// The text is glibc's in the C locale, with exact rounding at any precision. Arguments may be
/// aligned, as on NVIDIA's GPUs, or packed, as on AMD's.
///
/// | Part | Accepted |
/// |---|---|
/// | position | `%2$d` and `*2$`, up to 128 |
/// | flags | `-` `+` space `#` `0`, and `'`, which does nothing |
/// | width, precision | digits or `*` |
/// | length | `hh h l ll j z t q L w8 w16 w32 w64`; a `long double` is a `double` |
/// | conversion | `d i u o x X b B f F e E g G a A c s p n %` |
///
/// - `%n` takes its argument and writes nothing.
/// - `%lc` and `%ls` print UTF-8. A device sends a string only up to its first zero byte, so each
///   character of a `%ls` takes up to three requests.
/// - A format that numbers one argument must number all, with no gap, or the call fails. LLVM's own
///   server has neither positions nor `%ls`.
/// - Anything else, including `%m`, is printed as it is written.
/// - A lane with too few arguments, or too much text, prints nothing, gets -1 and sets `ferror`.
/// - `%#g` of 999999.5 is `1.00000e+06`, as C requires, where glibc 2.36 prints `1.e+06`.
///
/// # Files
///
/// Images may share a `FILE *`. The file is closed when the image that opened it is detached. Files
/// are opened without blocking, so a FIFO or a terminal that is not ready gives an error. The
/// standard streams cannot seek or be closed.
///
/// # Memory and exits
///
/// From LLVM 21 on a device asks the host only for slabs of 2 MiB, and LLVM 20 asks for every
/// block. A request of up to 1 MiB is rounded up to a power of two, is aligned to that, and shares
/// a slab with others. A larger one takes whole slabs.
///
/// `exit` uses the status of the wave's first lane. It first waits up to 5 s for text that is
/// queued. The exit handlers then get 5 s, because a GPU runtime's handler may wait for the very
/// kernel that is exiting.
///
/// # Limits
///
/// [`max_stream`](super::Options::max_stream) bounds each of a lane's writes, reads, paths,
/// formats, arguments, `%s` strings together, and printed text. All of those but the printed text
/// count against [`max_buffered`](super::Options::max_buffered). At most 1 MiB may wait after
/// `ungetc`. A read that reaches a limit comes back short and sets `ferror`. Any other call fails
/// in the lanes that reach one.
///
/// Once 16 MiB of text is waiting for standard output or error, further waves wait before they make
/// theirs.
///
/// # Under liboffload
///
/// This handler is asked before liboffload's own, so its rules hold for the whole process.
/// `malloc`, `free` and OpenMP's host call are left to liboffload, and all output is written on its
/// server's thread. It names no image, so files stay open until they are closed or this is dropped.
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
        self.streams.stdin = Inherited::new(Stream::input(|| input::AnyRead(source)));
        self
    }

    /// Shares standard input with C's `stdin` rather than Rust's. Each has a buffer of its own, so
    /// choose the one that the host reads.
    pub fn c_stdin(mut self) -> Self {
        self.streams.stdin = Inherited::new(Stream::input(|| stdin::CStdin));
        self
    }

    /// Sends the device's standard output to `sink`, which is flushed before each call returns.
    pub fn stdout(mut self, sink: impl Write + Send + 'static) -> Self {
        self.streams.stdout = Inherited::new(Stream::output(sink));
        self
    }

    /// Sends the device's standard error to `sink`, which is flushed before each call returns.
    pub fn stderr(mut self, sink: impl Write + Send + 'static) -> Self {
        self.streams.stderr = Inherited::new(Stream::output(sink));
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
