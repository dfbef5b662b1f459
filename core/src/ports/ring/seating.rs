//! All the ports of a server, and which of them to serve next.
//!
//! Each client's memory is its own, so no shared word can say who has work, and looking at every
//! port would make idle clients slow down a busy one. A glance therefore takes in the few ports
//! that were served last and just one other, in rotation.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;
use core::task::Waker;

use super::ClientId;
use super::layout::{Port, Region};
use super::seat::Seat;
use crate::collections::List;
use crate::platform::{Doorbell, Platform, PlatformError};
use crate::ports::wait::Awaited;

const RECENT: usize = 4;

pub(super) struct Seating<P: Platform, R: Region, D: Doorbell> {
    seats: List<Option<Seat<P, R, D>>, P>,
    taken: usize,
    /// The slots that were served last, in that order.
    recent: heapless::Vec<usize, RECENT>,
    /// Where the rotation is.
    cursor: usize,
    /// The slot that the last successful look found ready.
    found: usize,
}

impl<P: Platform, R: Region, D: Doorbell> Seating<P, R, D> {
    pub(super) fn new(platform: &P) -> Self {
        let (seats, recent) = (List::new(platform), heapless::Vec::new());
        Self { seats, taken: 0, recent, cursor: 0, found: 0 }
    }

    pub(super) fn taken(&self) -> usize {
        self.taken
    }

    pub(super) fn slots(&self) -> core::ops::Range<usize> {
        0..self.seats.len()
    }

    pub(super) fn add(
        &mut self,
        port: Port<R>,
        doorbell: D,
        waker: Waker,
    ) -> Result<ClientId, PlatformError> {
        // One count for all servers, so that an answer given to the wrong one reaches no stranger.
        static SERIAL: AtomicU32 = AtomicU32::new(1);

        let serial = SERIAL.fetch_add(1, Relaxed).max(1);
        let slot = self.seats.iter().position(Option::is_none).unwrap_or(self.seats.len());
        let client = ClientId { serial, slot: slot as u32 };
        // If there is no room, dropping the seat tells the client.
        let seat = Some(Seat::new(self.seats.platform(), client, port, doorbell, waker));
        match self.seats.get_mut(slot) {
            Some(vacancy) => *vacancy = seat,
            None => self.seats.push(seat)?,
        }
        self.taken += 1;
        Ok(client)
    }

    pub(super) fn remove(&mut self, slot: usize) -> Option<Seat<P, R, D>> {
        let seat = self.seats.get_mut(slot)?.take()?;
        self.taken -= 1;
        let needed = self.seats.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        self.seats.truncate(needed);
        Some(seat)
    }

    #[inline]
    pub(super) fn at(&mut self, slot: usize) -> Option<&mut Seat<P, R, D>> {
        self.seats.get_mut(slot)?.as_mut()
    }

    pub(super) fn of(&mut self, client: ClientId) -> Option<&mut Seat<P, R, D>> {
        self.at(client.slot as usize).filter(|seat| seat.client == client)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Seat<P, R, D>> {
        self.seats.iter_mut().flatten()
    }

    /// The slot that the last successful look found ready.
    #[inline]
    pub(super) fn found(&self) -> usize {
        self.found
    }

    /// Keeps `slot` in view, behind the other recent ones.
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

    #[inline(always)]
    pub(super) fn look_at(&mut self, slot: usize) -> bool {
        self.found = slot;
        self.at(slot).is_some_and(Seat::is_ready)
    }

    #[inline(always)]
    fn glance_at(&mut self, slot: usize) -> bool {
        self.found = slot;
        self.at(slot).is_some_and(Seat::glance)
    }

    #[inline(always)]
    fn rotate(&mut self) -> usize {
        self.cursor = if self.cursor + 1 < self.seats.len() { self.cursor + 1 } else { 0 };
        self.cursor
    }
}

impl<P: Platform, R: Region, D: Doorbell> Awaited for Seating<P, R, D> {
    #[inline(always)]
    fn glance(&mut self) -> bool {
        (0..self.recent.len()).any(|index| self.glance_at(self.recent[index])) || {
            let next = self.rotate();
            self.glance_at(next)
        }
    }

    fn is_ready(&mut self) -> bool {
        self.slots().any(|_| {
            let next = self.rotate();
            self.look_at(next)
        })
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.iter_mut().for_each(|seat| seat.set_asleep(asleep));
    }
}
