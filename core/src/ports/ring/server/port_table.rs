//! All the ports of a server, and which of them to serve next.
//!
//! Clients share no memory with each other, so there can be no shared bitmap of who has work. And
//! polling every port would let idle clients slow down a busy one. So while the server spins, each
//! check covers the few ports that were served last, and just one other, chosen in round robin.
//! It checks them all in `Server::poll`.
//!
//! With a doorbell that does not say who rang, it must also check them all before and after it
//! sleeps. With one that does, a port stays *asleep* from one sleep to the next, and its client will
//! ring, until it is served. So the server goes to sleep by looking at the ports that are *awake*,
//! and each of those has paid for that with a message.

use core::sync::atomic::Ordering::Relaxed;
use core::task::Waker;

use super::port::ServerPort;
use crate::collections::List;
use crate::platform::{Doorbell, Platform, PlatformError};
use crate::ports::ring::wait::Waitable;
use crate::ports::ring::{Port, Region};

const RECENT: usize = 4;

/// Names one client. No name is given again in a process until 2³² clients later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId {
    serial: u32,
    pub(super) slot: u32,
}

impl ClientId {
    /// The name as a number, which is never below 2³².
    pub fn to_bits(self) -> u64 {
        u64::from(self.serial) << 32 | u64::from(self.slot)
    }

    /// The inverse of [`to_bits`](Self::to_bits).
    pub fn from_bits(bits: u64) -> Self {
        Self { serial: (bits >> 32) as u32, slot: bits as u32 }
    }
}

pub(super) struct PortTable<P: Platform, R: Region, D: Doorbell> {
    ports: List<Option<ServerPort<P, R, D>>, P>,
    len: usize,
    /// The slots that were served last, oldest first.
    recent: heapless::Vec<usize, RECENT>,
    /// The slot that the round robin checked last.
    cursor: usize,
    last_checked: usize,
    /// The head of a list through [`ServerPort::next_awake`].
    first_awake: Option<u32>,
    /// Records that have been handled since no port was left without a turn.
    pub(super) records_since_scan: u32,
}

impl<P: Platform, R: Region, D: Doorbell> PortTable<P, R, D> {
    pub(super) fn new(platform: &P) -> Self {
        let (ports, recent) = (List::new(platform), heapless::Vec::new());
        Self {
            ports,
            len: 0,
            recent,
            cursor: 0,
            last_checked: 0,
            first_awake: None,
            records_since_scan: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn slots(&self) -> core::ops::Range<usize> {
        0..self.ports.len()
    }

    pub(super) fn add(
        &mut self,
        port: Port<R>,
        doorbell: D,
        waker: Waker,
    ) -> Result<ClientId, PlatformError> {
        // All servers share the count, so an answer that is given to the wrong server cannot match
        // the id of one of that server's clients.
        #[allow(clippy::disallowed_types, reason = "it orders nothing, and loom has no statics")]
        static SERIAL: core::sync::atomic::AtomicU32 = core::sync::atomic::AtomicU32::new(1);

        let serial = SERIAL.fetch_add(1, Relaxed).max(1);
        let slot = self.ports.iter().position(Option::is_none).unwrap_or(self.ports.len());
        let client = ClientId { serial, slot: slot as u32 };
        // If there is no room, dropping the port closes it, which tells the client.
        let port = Some(ServerPort::new(self.ports.platform(), client, port, doorbell, waker));
        match self.ports.get_mut(slot) {
            Some(vacancy) => *vacancy = port,
            None => self.ports.push(port)?,
        }
        self.len += 1;
        self.wake(slot);
        Ok(client)
    }

    pub(super) fn remove(&mut self, slot: usize) -> Option<ServerPort<P, R, D>> {
        let port = self.ports.get_mut(slot)?.take()?;
        self.len -= 1;
        if D::says_who_rang() && port.is_awake {
            *self.link_to(slot) = port.next_awake;
        }
        let needed = self.ports.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        self.ports.truncate(needed);
        Some(port)
    }

    #[inline]
    pub(super) fn get(&mut self, slot: usize) -> Option<&mut ServerPort<P, R, D>> {
        self.ports.get_mut(slot)?.as_mut()
    }

    pub(super) fn by_client(&mut self, client: ClientId) -> Option<&mut ServerPort<P, R, D>> {
        self.get(client.slot as usize).filter(|port| port.client == client)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut ServerPort<P, R, D>> {
        self.ports.iter_mut().flatten()
    }

    /// Puts the port in `slot` on the list of those that are awake, and stops its client ringing.
    #[inline]
    pub(super) fn wake(&mut self, slot: usize) -> Option<&mut ServerPort<P, R, D>> {
        let port = self.ports.get_mut(slot)?.as_mut()?;
        if D::says_who_rang() && !port.is_awake {
            port.is_awake = true;
            port.next_awake = self.first_awake.replace(slot as u32);
            port.set_asleep(false);
        }
        Some(port)
    }

    /// Steps `cursor` along the ports that are awake. The port that it gives may be removed.
    pub(super) fn next_awake(&mut self, cursor: &mut Option<u32>) -> Option<usize> {
        let slot = (*cursor)? as usize;
        *cursor = self.get(slot)?.next_awake;
        Some(slot)
    }

    pub(super) fn first_awake(&self) -> Option<u32> {
        self.first_awake
    }

    /// The link that leads to `slot`, which is awake.
    fn link_to(&mut self, slot: usize) -> &mut Option<u32> {
        let (mut cursor, mut before) = (self.first_awake, None);
        while cursor.is_some_and(|next| next as usize != slot) {
            before = self.next_awake(&mut cursor);
        }
        match before.and_then(|before| self.ports[before].as_mut()) {
            Some(port) => &mut port.next_awake,
            None => &mut self.first_awake,
        }
    }

    fn for_each_awake(&mut self, mut act: impl FnMut(&mut ServerPort<P, R, D>)) {
        let mut cursor = self.first_awake;
        while let Some(port) = cursor.and_then(|slot| self.get(slot as usize)) {
            cursor = port.next_awake;
            act(port);
        }
    }

    /// The slot that was checked last. After a wait has succeeded, that is the one that is ready.
    #[inline]
    pub(super) fn last_checked(&self) -> usize {
        self.last_checked
    }

    /// Makes `slot` the last of the recent ones, so that the others are checked before it.
    #[inline]
    pub(super) fn note_served(&mut self, slot: usize) {
        if self.recent.last() != Some(&slot) {
            self.recent.retain(|&other| other != slot);
            if self.recent.is_full() {
                self.recent.remove(0);
            }
            self.recent.extend([slot]);
        }
    }

    /// Whether `slot` has a port that is ready.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn check_slot(&mut self, slot: usize) -> bool {
        self.last_checked = slot;
        self.get(slot).is_some_and(ServerPort::is_ready)
    }

    /// Asks `check` about the recent ports and one other, until it says that one is ready.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn check_some(
        &mut self,
        mut check: impl FnMut(&mut ServerPort<P, R, D>) -> bool,
    ) -> bool {
        for index in 0..self.recent.len() + 1 {
            let slot = self.recent.get(index).copied().unwrap_or_else(|| self.rotate());
            self.last_checked = slot;
            if let Some(port) = self.get(slot)
                && check(port)
            {
                return true;
            }
        }
        false
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn rotate(&mut self) -> usize {
        self.cursor = if self.cursor + 1 < self.ports.len() { self.cursor + 1 } else { 0 };
        self.cursor
    }
}

impl<P: Platform, R: Region, D: Doorbell> Waitable for PortTable<P, R, D> {
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn quick_check(&mut self) -> bool {
        self.check_some(ServerPort::quick_check)
    }

    fn is_ready(&mut self) -> bool {
        if D::says_who_rang() {
            let mut cursor = self.first_awake;
            while let Some(slot) = self.next_awake(&mut cursor) {
                if self.check_slot(slot) {
                    return true;
                }
            }
            return false;
        }
        self.slots().any(|_| {
            let next = self.rotate();
            self.check_slot(next)
        })
    }

    fn set_asleep(&mut self, asleep: bool) {
        if D::says_who_rang() {
            self.for_each_awake(|port| port.set_asleep(asleep));
        } else {
            self.iter_mut().for_each(|port| port.set_asleep(asleep));
        }
    }

    fn note_asleep(&mut self) {
        if D::says_who_rang() {
            self.for_each_awake(|port| port.is_awake = false);
            (self.first_awake, self.records_since_scan) = (None, 0);
        }
    }
}
