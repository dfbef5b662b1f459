//! Requests that are answered later, and how the server learns that one never will be.
//!
//! A [`Deferred`] may be dropped on any thread, in the child of a `fork`, or after its server, so
//! its drop takes no lock and allocates nothing. It pushes an entry, allocated in advance, on a
//! reference-counted lock-free stack (a Treiber stack) that it shares with its port. The server never
//! pops one entry, but takes the whole stack with a swap, so there is no ABA problem.

#![allow(unsafe_code, reason = "a `Deferred` has no type parameter to name its platform with")]

use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::task::Waker;
use core::{fmt, mem};

use super::ClientId;
use crate::collections::Boxed;
use crate::platform::{Platform, PlatformError};
use crate::sync::{AtomicBool, AtomicPtr, AtomicUsize};

/// A request that is still to be answered, through the server that it came from.
///
/// Dropping it, on any thread, fails the request with
/// [`Refusal::Unanswered`](crate::ports::ring::Refusal::Unanswered).
#[must_use = "dropping it fails the request"]
pub struct Deferred {
    pub(super) client: ClientId,
    pub(in crate::ports::ring) ticket: u32,
    /// `None` if there was no memory, which has ended the port.
    registration: Option<(NonNull<Stack>, NonNull<Entry>)>,
}

// SAFETY: it is one of the stack's owners and the entry's only one, and a `Platform` is `Sync`.
unsafe impl Send for Deferred {}
// SAFETY: nothing reaches the stack or the entry through a shared reference.
unsafe impl Sync for Deferred {}

impl Deferred {
    /// One that is not [registered](DeferredRequests::register) yet.
    pub(super) fn new(client: ClientId, ticket: u32) -> Self {
        Self { client, ticket, registration: None }
    }

    /// Who waits for the answer.
    pub fn client(&self) -> ClientId {
        self.client
    }

    /// Returns the entry to the port, which alone can free it, without failing the request.
    pub(super) fn mark_answered(mut self) {
        self.push(true);
    }

    fn push(&mut self, is_answered: bool) {
        let Some((stack, entry)) = self.registration.take() else { return };
        // SAFETY: this owns a share of the stack until the last line. It owns the entry until the
        // exchange succeeds, and does not touch it afterwards.
        unsafe {
            let Stack { top, waker, release, .. } = stack.as_ref();
            entry.as_ref().is_answered.store(is_answered, Relaxed);
            let _ = top.fetch_update(Release, Relaxed, |next| {
                entry.as_ref().next.store(next, Relaxed);
                Some(entry.as_ptr())
            });
            if !is_answered {
                waker.wake_by_ref();
            }
            release(stack);
        }
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        self.push(false);
    }
}

impl fmt::Debug for Deferred {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Deferred").field("client", &self.client).finish_non_exhaustive()
    }
}

/// The entries of the [`Deferred`]s that have been answered or dropped.
struct Stack {
    top: AtomicPtr<Entry>,
    owners: AtomicUsize,
    waker: Waker,
    /// [`release`], for the platform that allocated this.
    release: unsafe fn(NonNull<Stack>),
}

/// A [`Stack`] and the platform that will free it. A pointer to this is also one to the stack.
#[repr(C)]
struct Allocation<P>(Stack, P);

struct Entry {
    ticket: u32,
    is_answered: AtomicBool,
    next: AtomicPtr<Entry>,
}

/// A port's side of its [`Deferred`]s.
pub(super) struct DeferredRequests<P: Platform> {
    /// Allocated when the first request is deferred.
    shared: Option<NonNull<Allocation<P>>>,
    waker: Waker,
}

// SAFETY: it is one of the owners of a stack, which any thread may use.
unsafe impl<P: Platform> Send for DeferredRequests<P> {}
// SAFETY: as above.
unsafe impl<P: Platform> Sync for DeferredRequests<P> {}

impl<P: Platform> DeferredRequests<P> {
    pub(super) fn new(waker: Waker) -> Self {
        Self { shared: None, waker }
    }

    /// Makes `request` report here when it ends.
    pub(super) fn register(
        &mut self,
        platform: &P,
        request: &mut Deferred,
    ) -> Result<(), PlatformError> {
        let shared = match self.shared {
            Some(shared) => shared,
            None => {
                let (top, owners) = (AtomicPtr::new(ptr::null_mut()), AtomicUsize::new(1));
                let stack = Stack { top, owners, waker: self.waker.clone(), release: release::<P> };
                *self
                    .shared
                    .insert(Boxed::new(platform, Allocation(stack, platform.clone()))?.into_raw())
            }
        };
        let (is_answered, next) = (AtomicBool::new(false), AtomicPtr::new(ptr::null_mut()));
        let entry = Boxed::new(platform, Entry { ticket: request.ticket, is_answered, next })?;
        // SAFETY: this is an owner. Each other owner has an entry, so the count cannot wrap.
        unsafe { shared.as_ref() }.0.owners.fetch_add(1, Relaxed);
        request.registration = Some((shared.cast(), entry.into_raw()));
        Ok(())
    }

    /// Whether a request has ever been deferred.
    pub(super) fn is_in_use(&self) -> bool {
        self.shared.is_some()
    }

    /// Whether a [`Deferred`] has been answered or dropped since the last `take_dropped`.
    #[inline]
    pub(super) fn any_ended(&self) -> bool {
        // SAFETY: this is an owner.
        self.shared.is_some_and(|shared| !unsafe { shared.as_ref() }.0.top.load(Relaxed).is_null())
    }

    /// The tickets of the requests that have been dropped since the last call.
    pub(super) fn take_dropped(&self, platform: &P) -> Dropped<P> {
        // SAFETY: this is an owner.
        let take = |shared: NonNull<Allocation<P>>| unsafe { shared.as_ref() }.0.take();
        Dropped(self.shared.map_or(ptr::null_mut(), take), platform.clone())
    }
}

impl<P: Platform> Drop for DeferredRequests<P> {
    fn drop(&mut self) {
        if let Some(shared) = self.shared {
            // SAFETY: this is an owner, and uses the stack no more. The call goes through the
            // pointer so that no second copy of the function is inlined here.
            unsafe { (shared.as_ref().0.release)(shared.cast()) }
        }
    }
}

impl Stack {
    fn take(&self) -> *mut Entry {
        self.top.swap(ptr::null_mut(), Acquire)
    }
}

/// Entries that have been taken off a stack, and the platform that allocated them. Each is freed
/// as it is passed, so an iterator that is not run to its end leaks the rest.
pub(super) struct Dropped<P>(*mut Entry, P);

impl<P: Platform> Iterator for Dropped<P> {
    type Item = u32;

    fn next(&mut self) -> Option<u32> {
        loop {
            let entry = NonNull::new(mem::take(&mut self.0))?;
            // SAFETY: `register` boxed it, and its `Deferred` gave it up by pushing it.
            let entry = unsafe { Boxed::from_raw(entry, self.1.clone()) };
            self.0 = entry.next.load(Relaxed);
            if !entry.is_answered.load(Relaxed) {
                return Some(entry.ticket);
            }
        }
    }
}

/// Gives up a share of `stack`. The last owner frees it, with the entries that are left.
///
/// # Safety
///
/// The caller owns a share of a stack in an `Allocation<P>`, and uses it no more.
unsafe fn release<P: Platform>(stack: NonNull<Stack>) {
    let shared = stack.cast::<Allocation<P>>();
    // SAFETY: the caller's promise. Once the count is zero, no one else can reach the box.
    unsafe {
        if stack.as_ref().owners.fetch_sub(1, AcqRel) == 1 {
            let shared = Boxed::from_raw(shared, shared.as_ref().1.clone());
            Dropped(shared.0.take(), shared.1.clone()).for_each(drop);
        }
    }
}
