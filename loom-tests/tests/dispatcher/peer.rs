//! A peer in memory, which reacts to each write as a script says.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::Arc;

use loom::sync::{Condvar, Mutex, MutexGuard};

use crate::Transport;

pub(crate) const RESULT: u64 = 2;
pub(crate) const CALL: u64 = 3;

/// A frame without its size. No model needs a payload of more than one word.
pub(crate) type Frame = [u64; 4];

/// What has crossed so far.
#[derive(Default)]
pub(crate) struct Wire {
    unread: VecDeque<u8>,
    pub(crate) closed: bool,
    /// Everything that the endpoint has written.
    pub(crate) heard: Vec<Frame>,
}

impl Wire {
    pub(crate) fn send(&mut self, frame: Frame) {
        self.unread.extend([40].into_iter().chain(frame).flat_map(u64::to_le_bytes));
    }
}

#[derive(Clone)]
pub(crate) struct ScriptedPeer(Arc<(Mutex<Wire>, Condvar)>, fn(&mut Wire));

impl ScriptedPeer {
    pub(crate) fn new(script: fn(&mut Wire)) -> Self {
        Self(Arc::default(), script)
    }

    pub(crate) fn with<R>(&self, change: impl FnOnce(&mut Wire) -> R) -> R {
        let outcome = change(&mut self.0.0.lock().unwrap());
        self.0.1.notify_all();
        outcome
    }

    pub(crate) fn wait_until(&self, done: impl Fn(&Wire) -> bool) -> MutexGuard<'_, Wire> {
        let mut wire = self.0.0.lock().unwrap();
        while !done(&wire) {
            wire = self.0.1.wait(wire).unwrap();
        }
        wire
    }

    pub(crate) fn heard(&self) -> Vec<Frame> {
        self.0.0.lock().unwrap().heard.clone()
    }
}

impl Transport for ScriptedPeer {
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.wait_until(|wire| !wire.unread.is_empty() || wire.closed).unread.read(buffer)
    }

    fn write_all(&self, bytes: &[u8]) -> io::Result<()> {
        self.with(|wire| {
            for frame in bytes.chunks(40) {
                let word =
                    |index: usize| u64::from_le_bytes(frame[8 * index..][..8].try_into().unwrap());
                wire.heard.push([1, 2, 3, 4].map(word));
                (self.1)(wire);
            }
        });
        Ok(())
    }

    fn interrupt(&self) {
        self.with(|wire| wire.closed = true);
    }
}
