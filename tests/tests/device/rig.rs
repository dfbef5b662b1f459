//! A server for the calls of `kernel.c`, which keeps what it is told and what it logs.

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, mem};

use jitport::device::{
    DeviceError, Exchange, Handled, HostDevice, HostImage, HostOptions, ImageId, Layout, Libc,
    Mask, Options, Server,
};
use jitport_tests::c_device::{self, CDevice, CImage};
use jitport_tests::process::{PATIENCE, Process, wait_until};
use jitport_tests::tools::Missing;
use jitport_tests::workshop::Workshop;

pub(crate) const ROLE: &str = "JITPORT_TEST_ROLE";

/// One-way. Its first word is kept.
pub(crate) const NOTE: u32 = 1;
pub(crate) const INCREMENT: u32 = 0x6300_8000;
pub(crate) const STREAM: u32 = 0x6300_8002;

/// For tests in which a wave never answers.
pub(crate) const IMPATIENT: Duration = Duration::from_millis(20);

pub(crate) const LANE_0: Mask = Mask::first(1);

/// Options under which no drain gives up on a slow machine.
pub(crate) fn options() -> Options {
    Options::new().patience(PATIENCE)
}

/// A list that handlers add to.
pub(crate) struct Kept<T>(Arc<Mutex<Vec<T>>>);

impl<T> Kept<T> {
    pub(crate) fn pair() -> (Self, Self) {
        let list = Arc::<Mutex<_>>::default();
        (Self(list.clone()), Self(list))
    }

    pub(crate) fn push(&self, item: T) {
        self.0.lock().unwrap().push(item);
    }

    pub(crate) fn take(&self) -> Vec<T> {
        mem::take(&mut self.0.lock().unwrap())
    }

    pub(crate) fn len(&self) -> usize {
        self.0.lock().unwrap().len()
    }
}

pub(crate) struct Rig {
    pub(crate) server: Server,
    pub(crate) notes: Kept<u64>,
    /// Each event, without the name of its image.
    pub(crate) log: Kept<String>,
}

impl Rig {
    pub(crate) fn new(options: Options) -> Self {
        let ((notes, noted), (log, logged)) = (Kept::pair(), Kept::pair());
        let server = Server::new(options.log(move |mut event| {
            event.image = None;
            logged.push(event.to_string());
        }));
        let note = async move |exchange: &mut Exchange<'_>| match exchange.opcode() {
            NOTE => {
                exchange.recv(|_, packet| noted.push(packet[0])).await;
                Handled::Yes
            }
            _ => Handled::No,
        };
        server.register(Arc::new(note)).unwrap();
        server.register(Arc::new(Libc::new())).unwrap();
        Self { server, notes, log }
    }

    /// Attaches a new image of `layout`.
    pub(crate) fn load(&self, device: &Arc<CDevice>, layout: Layout) -> (CImage, ImageId) {
        let image = device.image(Some(layout.client_len()));
        (image.clone(), self.server.attach(image).unwrap().id().unwrap())
    }

    /// Attaches an image of a new device whose waves are threads.
    pub(crate) fn load_host(&self, options: HostOptions) -> (HostImage, ImageId) {
        let image = HostDevice::new(options).image();
        (image.clone(), self.server.attach(image).unwrap().id().unwrap())
    }

    /// Checks that the notes so far are `0..count`, each once.
    #[track_caller]
    pub(crate) fn assert_notes(&self, count: u64) {
        let mut notes = self.notes.take();
        notes.sort_unstable();
        assert_eq!(notes, Vec::from_iter(0..count));
    }
}

/// `kernel.c`, compiled for one layout.
pub(crate) struct Kernel {
    program: PathBuf,
    _workshop: Workshop,
}

impl Kernel {
    pub(crate) fn build(layout: Layout) -> Result<Self, Missing> {
        let workshop = Workshop::new();
        let program = c_device::compile(&workshop, "kernel", layout, &["-O0"])?;
        Ok(Self { program, _workshop: workshop })
    }

    #[track_caller]
    pub(crate) fn run(&self, image: &CImage, act: &str, number: u64) {
        Process::spawn(&mut image.launch(&self.program, act, number)).finish().assert_status(0);
    }

    #[track_caller]
    pub(crate) fn run_without_interrupts(&self, image: &CImage, act: &str, number: u64) {
        let mut launch = image.launch(&self.program, act, number);
        Process::spawn(launch.env("DROP_INTERRUPTS", "1")).finish().assert_status(0);
    }
}

/// What the server makes of `value`, asked by one lane.
pub(crate) fn ask(image: &HostImage, opcode: u32, value: u64) -> Result<u64, DeviceError> {
    let mut answer = 0;
    image.call(opcode, LANE_0, |wave| {
        wave.send(|_| [value; 8])?;
        wave.recv(|_, packet| answer = packet[0])
    })?;
    Ok(answer)
}

pub(crate) fn post(image: &HostImage, opcode: u32, value: u64) -> Result<(), DeviceError> {
    image.call(opcode, LANE_0, |wave| wave.send(|_| [value; 8]))
}

#[track_caller]
pub(crate) fn wait_for_sleep(device: &CDevice) {
    wait_until("the server sleeps on the signal", || device.sleepers.load(SeqCst) == 1);
}

/// This program, in `role`.
pub(crate) fn in_role(role: &str) -> Command {
    let mut command = jitport_tests::emulator::this_program();
    command.env(ROLE, role);
    command
}

/// The number of this process's threads that serve devices.
pub(crate) fn server_threads() -> usize {
    let threads = fs::read_dir("/proc/self/task").unwrap();
    let names = threads.filter_map(|thread| fs::read(thread.ok()?.path().join("comm")).ok());
    names.filter(|name| name == b"jitport-device\n").count()
}
