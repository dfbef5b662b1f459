//! A device and a signal for tests, which need no thread and no real time.

#![allow(unsafe_code, reason = "implements the device's traits")]
#![allow(clippy::disallowed_types, reason = "a test's own counts are no part of the protocol")]

use core::ffi::CStr;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicI64, AtomicUsize};
use core::time::Duration;
use std::boxed::Box;
use std::sync::{Arc, Mutex};

use super::wire::{Client, Geometry};
use crate::platform::{Addr, Device, Doorbell, Image, PlatformError, SharedMemory, Signal};
use crate::platform::{Span, Wiring};
use crate::ports::copy::{LINE, WORD};
use crate::sync::AtomicU32;

/// An image that is its own device. Clones are the same image.
#[derive(Clone)]
pub struct FakeImage {
    geometry: Geometry,
    /// The buffer, and room to align it.
    words: Arc<[AtomicU32]>,
    locks: Arc<[AtomicU32]>,
    signal: Option<Arc<dyn Signal>>,
    buffers: Arc<AtomicUsize>,
}

impl FakeImage {
    /// An image that gets ports of this `geometry`.
    pub fn new(geometry: Geometry, signal: Option<Arc<dyn Signal>>) -> Self {
        let zeros = |len| (0..len).map(|_| AtomicU32::new(0)).collect();
        let words = zeros((geometry.buffer_len() + LINE) / WORD);
        let locks = zeros(geometry.ports.div_ceil(32));
        Self { geometry, words, locks, signal, buffers: Arc::default() }
    }

    /// The buffer.
    pub fn words(&self) -> &[AtomicU32] {
        let padding = if cfg!(loom) { 0 } else { self.words.as_ptr().align_offset(LINE) };
        &self.words[padding..][..self.geometry.buffer_len() / WORD]
    }

    /// A client of the buffer, which rings the signal if there is one.
    pub fn client(&self) -> Client<'_> {
        let client = Client::new(self.words(), self.geometry, &self.locks).unwrap();
        match &self.signal {
            Some(signal) => client.ringing(&**signal),
            None => client,
        }
    }

    /// Whether a server has the buffer.
    pub fn has_buffer(&self) -> bool {
        self.buffers.load(Relaxed) > 0
    }
}

// SAFETY: the words are atomic, and are lent to one server at a time.
unsafe impl Device for FakeImage {
    fn width(&self) -> u32 {
        self.geometry.width as u32
    }

    fn resident_waves(&self) -> u32 {
        self.geometry.ports as u32
    }

    fn allocate_shared(&self, len: usize) -> Result<SharedMemory, PlatformError> {
        assert_eq!((self.buffers.fetch_add(1, Relaxed), len), (0, self.geometry.buffer_len()));
        Ok(SharedMemory::new(NonNull::from(self.words()).cast(), Addr::new(0x1000), len))
    }

    unsafe fn free_shared(&self, _memory: SharedMemory) {
        assert_eq!(self.buffers.fetch_sub(1, Relaxed), 1);
    }

    fn signal(&self) -> Option<&dyn Signal> {
        self.signal.as_deref()
    }
}

// SAFETY: nothing is written.
unsafe impl Image for FakeImage {
    fn device(&self) -> &dyn Device {
        self
    }

    fn find(&self, _name: &CStr) -> Result<Option<Span>, PlatformError> {
        Ok(Span::new(Addr::NULL, self.geometry.layout.client_len()))
    }

    unsafe fn write(&self, _at: Addr, _bytes: &[u8]) -> Result<(), PlatformError> {
        Ok(())
    }
}

/// A signal, or a plain doorbell, whose clock moves only by the timeouts of its waits.
#[derive(Debug, Default)]
pub struct FakeSignal {
    /// Boxed, so that it has a fixed address to identify the signal by.
    count: Box<AtomicI64>,
    now: Mutex<Duration>,
}

impl Doorbell for FakeSignal {
    fn ring(&self) {
        self.count.fetch_add(1, Relaxed);
    }

    fn wait(&self, timeout: Duration) {
        let mut now = self.now.lock().unwrap();
        *now = now.saturating_add(timeout);
    }

    fn now(&self) -> Duration {
        *self.now.lock().unwrap()
    }

    fn spin(&self, mut ready: impl FnMut() -> bool) -> bool {
        ready()
    }
}

impl Signal for FakeSignal {
    fn count(&self) -> i64 {
        self.count.load(Relaxed)
    }

    fn subtract(&self, amount: i64) {
        self.count.fetch_sub(amount, Relaxed);
    }

    fn wiring(&self) -> Wiring {
        Wiring::new(Addr::from_ptr(&*self.count)).interrupt(Addr::new(8), 9)
    }
}
