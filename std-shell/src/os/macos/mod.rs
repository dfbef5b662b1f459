//! macOS: a heap flips whole pages. This code is type-checked, and has never run.

mod error;
mod pages;
mod task;

pub(super) use error::{out_of_memory, refused};

pub(super) fn thread_id() -> u64 {
    let mut id = 0;
    // SAFETY: `id` is writable. Asking about the calling thread cannot fail.
    unsafe { libc::pthread_threadid_np(libc::pthread_self(), &raw mut id) };
    id
}
