//! Waking a thread that waits in `poll`.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;

use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::Descriptor;

/// The self-pipe trick, with a socket pair. A pipe or an eventfd needs `write`, which could reach a
/// file of the program's.
#[derive(Debug)]
pub(crate) struct Waker {
    sender: Descriptor,
    receiver: Descriptor,
}

impl Waker {
    pub(crate) fn new() -> io::Result<Self> {
        let (sender, receiver) = UnixStream::pair()?;
        Ok(Self { sender: Descriptor::new(sender)?, receiver: Descriptor::new(receiver)? })
    }

    /// Makes [`receiver`](Self::receiver) readable. Closing the sender does so too, so a waiting
    /// thread also wakes when the program closes every descriptor.
    pub(crate) fn wake(&self) {
        if let Ok(sender) = self.sender.get() {
            // A socket that is full is readable already.
            let _ = send(sender, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    /// What to poll.
    pub(crate) fn receiver(&self) -> io::Result<BorrowedFd<'_>> {
        self.sender.get()?;
        self.receiver.get()
    }

    /// Makes the receiver unreadable until the next [`wake`](Self::wake).
    pub(crate) fn clear(&self) -> io::Result<()> {
        let receiver = self.receiver()?;
        while matches!(recv(receiver, &mut [0; 64], RecvFlags::DONTWAIT), Ok((64, _))) {}
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waker_is_readable_from_a_wake_until_it_is_cleared() {
        let waker = Waker::new().unwrap();
        let peek = RecvFlags::DONTWAIT | RecvFlags::PEEK;
        let is_readable = || recv(waker.receiver().unwrap(), &mut [0], peek).is_ok();
        assert!(!is_readable());
        (0..1000).for_each(|_| waker.wake());
        assert!(is_readable());
        waker.clear().unwrap();
        assert!(!is_readable());
    }
}
