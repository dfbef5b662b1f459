//! A server with one image, and all that it prints and logs.

use std::io::{self, Write};
use std::mem;
use std::ops::Deref;
use std::process::Command;
use std::sync::{Arc, Mutex};

use jitport::device::{Handler, HostDevice, HostOptions, ImageId, Libc, Options, Server};

use crate::kernel::Kernel;

pub(crate) const ROLE: &str = "JITPORT_TEST_ROLE";
/// The most bytes in a stream from one lane.
pub(crate) const LIMIT: usize = 40_000;

/// A list that clones share.
pub(crate) struct Notes<T>(Arc<Mutex<Vec<T>>>);

impl<T> Notes<T> {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    pub(crate) fn push(&self, note: T) {
        self.0.lock().unwrap().push(note);
    }

    pub(crate) fn take(&self) -> Vec<T> {
        mem::take(&mut self.0.lock().unwrap())
    }
}

impl<T> Clone for Notes<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Each write is one note.
impl Write for Notes<Vec<u8>> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.push(bytes.to_vec());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Notes<Vec<u8>> {
    pub(crate) fn text(&self) -> String {
        String::from_utf8(self.take().concat()).unwrap()
    }
}

pub(crate) struct Rig {
    pub(crate) server: Server,
    pub(crate) device: HostDevice,
    pub(crate) id: ImageId,
    kernel: Kernel,
    pub(crate) stdout: Notes<Vec<u8>>,
    pub(crate) stderr: Notes<Vec<u8>>,
    log: Notes<String>,
}

impl Rig {
    /// The C library's handler, as `configure` leaves it, for waves of 32 lanes.
    pub(crate) fn new(configure: impl FnOnce(Libc) -> Libc) -> Self {
        Self::of_width(32, configure)
    }

    pub(crate) fn of_width(width: u32, configure: impl FnOnce(Libc) -> Libc) -> Self {
        let (stdout, stderr) = (Notes::new(), Notes::new());
        let libc = Libc::new().stdin(io::empty()).stdout(stdout.clone()).stderr(stderr.clone());
        let libc = libc.on_exit(|_, exit| panic!("the device called {exit:?}"));
        Self { stdout, stderr, ..Self::serving(width, configure(libc)) }
    }

    pub(crate) fn serving(width: u32, handler: impl Handler + Send + Sync + 'static) -> Self {
        Self::with_options(Options::new(), width, handler)
    }

    pub(crate) fn with_options(
        options: Options,
        width: u32,
        handler: impl Handler + Send + Sync + 'static,
    ) -> Self {
        let log = Notes::new();
        let notes = log.clone();
        let options = options.log(move |event| notes.push(event.to_string()));
        let server = Server::new(options.max_stream(LIMIT as u32));
        server.register(Arc::new(handler)).unwrap();
        let device = HostDevice::new(HostOptions::new().width(width).resident_waves(8));
        let (id, kernel) = attach(&server, &device);
        Self { server, device, id, kernel, stdout: Notes::new(), stderr: Notes::new(), log }
    }

    pub(crate) fn another_image(&self) -> (ImageId, Kernel) {
        attach(&self.server, &self.device)
    }

    /// One line has been logged since the last look, and it holds `text`.
    #[track_caller]
    pub(crate) fn assert_logged(&self, text: &str) {
        self.server.flush().unwrap();
        let lines = self.log.take();
        assert!(matches!(&lines[..], [line] if line.contains(text)), "{lines:#?}");
    }

    #[track_caller]
    pub(crate) fn assert_quiet(&self) {
        self.server.flush().unwrap();
        assert_eq!(self.log.take(), [""; 0]);
    }
}

fn attach(server: &Server, device: &HostDevice) -> (ImageId, Kernel) {
    let image = device.image();
    (server.attach(image.clone()).unwrap().id().unwrap(), Kernel::new(image))
}

impl Deref for Rig {
    type Target = Kernel;

    fn deref(&self) -> &Kernel {
        &self.kernel
    }
}

/// This program again, in a role of `main`'s.
pub(crate) fn child(role: &str) -> Command {
    let mut command = jitport_tests::emulator::this_program();
    command.env(ROLE, role);
    command
}
