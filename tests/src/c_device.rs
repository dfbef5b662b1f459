//! A device whose kernels are processes of `programs/device/kernel.c`.
//!
//! Its memory is one file, which a kernel maps at another address than the host does:
//!
//! | Offset | Holds |
//! |---|---|
//! | 0 | the signal's count |
//! | 64 | its mailbox, which is also a futex |
//! | 4,096 on | clients and buffers, which are never reused |

#![expect(unsafe_code, reason = "stands in for a driver")]

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI64, AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

use jitport::device::{Device, Doorbell, Image, Layout, SharedMemory, Signal, Wiring};
use jitport::{Addr, PlatformError, Span};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::thread::futex;

use crate::process::stdout_of;
use crate::tools::{GCC, Missing};
use crate::workshop::{Workshop, source};

const LEN: usize = 256 << 20;
const DEVICE_BASE: u64 = 0x2000_0000_0000;
const PAGE: usize = 4096;
const MAILBOX: usize = 64;
const EVENT_ID: u32 = 77;

/// Compiles `programs/device/NAME.c` for `layout`, with `gcc -O2`.
pub fn compile(
    workshop: &Workshop,
    name: &str,
    layout: Layout,
    flags: &[&str],
) -> Result<PathBuf, Missing> {
    let number = if layout == Layout::V1 { 1 } else { 2 };
    let output = workshop.path().join(format!("{name}-{number}"));
    let mut gcc = GCC.command()?;
    gcc.args(["-O2", "-Wall", "-Werror", "-pthread", &format!("-DLAYOUT={number}")]).args(flags);
    stdout_of(gcc.arg(source(format!("device/{name}.c"))).arg("-o").arg(&output));
    Ok(output)
}

/// How a [`CDevice`] wakes the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SignalKind {
    /// It does not.
    Absent,
    /// It has a count, and no mailbox.
    CountOnly,
    /// It has both.
    Interrupt,
    /// The same, but a sleep has no timeout, so that a lost wake-up is a hang.
    InterruptOnly,
}

/// The device.
pub struct CDevice {
    file: OwnedFd,
    memory: NonNull<u8>,
    width: u32,
    resident_waves: u32,
    signal_kind: SignalKind,
    born: Instant,
    used: AtomicUsize,
    /// Shared memory that has not been freed.
    pub buffers: AtomicUsize,
    /// Threads that are asleep on the signal.
    pub sleepers: AtomicUsize,
    /// This many of the driver's calls succeed, and then one fails with the code 4,104.
    pub successes: AtomicUsize,
}

// SAFETY: the memory is only used atomically, or through the traits.
unsafe impl Send for CDevice {}
// SAFETY: as above.
unsafe impl Sync for CDevice {}

impl CDevice {
    /// A device without images.
    pub fn new(width: u32, resident_waves: u32, signal_kind: SignalKind) -> Arc<Self> {
        let file = memfd_create("device", MemfdFlags::CLOEXEC).expect("a memory file");
        ftruncate(&file, LEN as u64).expect("a sparse file");
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new.
        let memory = unsafe { mmap(ptr::null_mut(), LEN, access, MapFlags::SHARED, &file, 0) };
        let memory = NonNull::new(memory.expect("a mapping").cast()).expect("not address zero");
        let used = PAGE.into();
        let (born, successes) = (Instant::now(), usize::MAX.into());
        let (buffers, sleepers) = Default::default();
        let device = Self {
            file,
            memory,
            width,
            resident_waves,
            signal_kind,
            born,
            used,
            buffers,
            sleepers,
            successes,
        };
        Arc::new(device)
    }

    /// An image whose `__llvm_rpc_client` has `client_len` bytes, or with `None`, that has none.
    pub fn image(self: &Arc<Self>, client_len: Option<usize>) -> CImage {
        let client = client_len.and_then(|len| Span::new(self.carve(len).address(), len));
        CImage { device: self.clone(), client }
    }

    /// A command that runs `program` with the device's memory as its standard input.
    pub fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.stdin(self.file.try_clone().expect("a new descriptor"));
        command
    }

    /// Where a kernel sees the signal's count.
    pub fn count_address(&self) -> Addr {
        Addr::new(DEVICE_BASE)
    }

    /// Memory that is full of rubbish, as a driver's may be.
    fn carve(&self, len: usize) -> SharedMemory {
        let offset = self.used.fetch_add(len.next_multiple_of(PAGE), SeqCst);
        assert!(offset + len <= LEN, "the device's memory is used up");
        // SAFETY: those bytes are in the mapping, and no one has them yet.
        let host = unsafe {
            self.memory.add(offset).write_bytes(0xa5, len);
            self.memory.add(offset)
        };
        SharedMemory::new(host, Addr::new(DEVICE_BASE + offset as u64), len)
    }

    fn host_address<T>(&self, address: Addr) -> *mut T {
        self.memory.as_ptr().wrapping_add((address.get() - DEVICE_BASE) as usize).cast()
    }

    fn count_word(&self) -> &AtomicI64 {
        // SAFETY: the word is in the mapping, and is only used atomically.
        unsafe { self.memory.cast().as_ref() }
    }

    fn mailbox(&self) -> &AtomicU32 {
        // SAFETY: as above.
        unsafe { self.memory.add(MAILBOX).cast().as_ref() }
    }

    fn enter(&self, call: &'static str) -> Result<(), PlatformError> {
        match self.successes.fetch_sub(1, SeqCst) {
            0 => Err(PlatformError::new(call, 0x1008, "out of resources")),
            _ => Ok(()),
        }
    }
}

impl Drop for CDevice {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping now.
        unsafe { munmap(self.memory.as_ptr().cast(), LEN) }.expect("the mapping is there");
    }
}

// SAFETY: each buffer is a part of the mapping that is given out once.
unsafe impl Device for CDevice {
    fn width(&self) -> u32 {
        self.width
    }

    fn address_space(&self) -> Addr {
        Addr::from_ptr(self)
    }

    fn resident_waves(&self) -> u32 {
        self.resident_waves
    }

    fn allocate_shared(&self, len: usize) -> Result<SharedMemory, PlatformError> {
        self.enter("allocate_shared")?;
        self.buffers.fetch_add(1, SeqCst);
        Ok(self.carve(len))
    }

    unsafe fn free_shared(&self, _memory: SharedMemory) {
        self.buffers.fetch_sub(1, SeqCst);
    }

    fn signal(&self) -> Option<&dyn Signal> {
        if self.signal_kind == SignalKind::Absent { None } else { Some(self) }
    }
}

impl Doorbell for CDevice {
    fn ring(&self) {
        self.count_word().fetch_add(1, SeqCst);
        self.mailbox().store(EVENT_ID, SeqCst);
        futex::wake(self.mailbox(), futex::Flags::empty(), 1).expect("a futex");
    }

    fn wait(&self, timeout: Duration) {
        let posted = self.mailbox().swap(0, SeqCst);
        assert!(matches!(posted, 0 | EVENT_ID), "the mailbox held {posted}");
        if self.count() == 0 {
            let timeout =
                timeout.try_into().ok().filter(|_| self.signal_kind != SignalKind::InterruptOnly);
            self.sleepers.fetch_add(1, SeqCst);
            let _ = futex::wait(self.mailbox(), futex::Flags::empty(), 0, timeout.as_ref());
            self.sleepers.fetch_sub(1, SeqCst);
        }
    }

    fn now(&self) -> Duration {
        self.born.elapsed()
    }
}

impl Signal for CDevice {
    fn count(&self) -> i64 {
        self.count_word().load(SeqCst)
    }

    fn subtract(&self, amount: i64) {
        let before = self.count_word().fetch_sub(amount, SeqCst);
        assert!(before >= amount, "the count was taken below zero");
    }

    fn wiring(&self) -> Wiring {
        let mailbox = if self.signal_kind == SignalKind::CountOnly {
            0
        } else {
            DEVICE_BASE + MAILBOX as u64
        };
        Wiring::new(self.count_address()).interrupt(Addr::new(mailbox), EVENT_ID)
    }
}

/// An image on a [`CDevice`].
#[derive(Clone)]
pub struct CImage {
    device: Arc<CDevice>,
    client: Option<Span>,
}

impl CImage {
    /// Where a kernel sees the client.
    pub fn client(&self) -> Addr {
        self.client.expect("the image has a client").start()
    }

    /// The number of ports that the server has given the client.
    pub fn ports(&self) -> u32 {
        // SAFETY: the client is in the mapping, and no kernel writes its first field.
        unsafe { *self.device.host_address(self.client()) }
    }

    /// A command that has the compiled `kernel` do `act` as this image.
    pub fn launch(&self, kernel: &Path, act: &str, number: u64) -> Command {
        let mut command = self.device.command(kernel);
        command.args([self.client().to_string(), self.device.width.to_string()]);
        command.args([act, &number.to_string()]);
        command
    }
}

// SAFETY: the client is a part of the mapping.
unsafe impl Image for CImage {
    fn device(&self) -> &dyn Device {
        &*self.device
    }

    fn find(&self, name: &CStr) -> Result<Option<Span>, PlatformError> {
        self.device.enter("find")?;
        Ok(self.client.filter(|_| name == c"__llvm_rpc_client"))
    }

    unsafe fn write(&self, at: Addr, bytes: &[u8]) -> Result<(), PlatformError> {
        self.device.enter("write")?;
        assert_eq!(Span::new(at, bytes.len()), self.client);
        // SAFETY: that is the client.
        unsafe { self.device.host_address::<u8>(at).copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }
}
