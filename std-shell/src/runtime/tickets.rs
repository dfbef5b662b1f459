//! Each thread's tickets into the runtimes that it has entered.

#![allow(unsafe_code, reason = "counting a borrow would add a fifth to the time to enter")]

use std::cell::RefCell;
use std::mem::{self, ManuallyDrop};

use jitport_core::runtime::{Runtime, Thread};

use super::{Guard, RuntimeError};
use crate::Os;

thread_local! {
    /// The ticket that was used last. With no destructor of its own, it is one load away.
    static LATEST: RefCell<ManuallyDrop<Option<Thread<Os>>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
    static EARLIER: RefCell<Earlier> = const { RefCell::new(Earlier(Vec::new())) };
}

/// The other tickets. It takes the latest with it when the thread ends.
struct Earlier(Vec<Thread<Os>>);

impl Drop for Earlier {
    fn drop(&mut self) {
        replace_latest(None);
    }
}

#[inline(always)]
pub(super) fn enter(runtime: &Runtime<Os>) -> Result<Guard<'_>, RuntimeError> {
    let guard = LATEST.with(|latest| {
        // SAFETY: `enter_as` calls nothing that could change the ticket.
        runtime.enter_as(unsafe { latest.try_borrow_unguarded() }.ok()?.as_ref()?)
    });
    guard.map_or_else(|| enter_anew(runtime), Ok)
}

#[cold]
fn enter_anew(runtime: &Runtime<Os>) -> Result<Guard<'_>, RuntimeError> {
    let known = EARLIER.try_with(|earlier| {
        let Earlier(tickets) = &mut *earlier.borrow_mut();
        tickets.retain(|ticket| !ticket.is_stale());
        let (at, guard) =
            tickets.iter().enumerate().find_map(|(at, it)| Some((at, runtime.enter_as(it)?)))?;
        Some((tickets.swap_remove(at), guard))
    });
    let (ticket, guard) = match known {
        Ok(Some(known)) => known,
        _ => {
            let ticket = runtime.register_thread()?;
            let guard = runtime.enter_as(&ticket).expect("the ticket is this runtime's");
            (ticket, guard)
        }
    };
    // A thread that is ending keeps nothing any more, and its ticket goes with the guard.
    let _ = EARLIER.try_with(|earlier| earlier.borrow_mut().0.extend(replace_latest(Some(ticket))));
    Ok(guard)
}

fn replace_latest(ticket: Option<Thread<Os>>) -> Option<Thread<Os>> {
    LATEST.with_borrow_mut(|latest| mem::replace(&mut **latest, ticket))
}
