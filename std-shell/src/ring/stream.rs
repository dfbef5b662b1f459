//! A port as a duplex byte stream between two processes.

use std::fmt;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use jitport_core::ports::Wait;
use jitport_core::ports::ring::{Limits, Receiver, RingError, Sender};

use crate::os::lock;
use crate::ring::wire::doorbell::{FutexDoorbell, SocketDoorbell};
use crate::ring::wire::fork::{Origin, OwnDescriptor};
use crate::ring::wire::handshake::Endpoint;
use crate::ring::wire::memory::Memory;
use crate::ring::wire::peer::Peer;

/// How long a write waits for room at a time. After an interrupt, one timeout ends the write.
const LINGER: Wait = Wait::For(Duration::from_millis(500));

/// Like a connected socket, with no system call while both sides are awake. Dropping it closes it.
///
/// One thread may read while another writes. A second reader or writer waits for the first. It is
/// used as a [`Transport`](crate::Transport).
///
/// In the child of a `fork`, reads and writes fail, and nothing affects the parent's stream.
pub struct RingStream {
    /// `None` once a write has been given up half way.
    sender: CachePadded<Option<Sender<Memory, FutexDoorbell>>>,
    receiver: CachePadded<Receiver<Memory, SocketDoorbell>>,
    peer: Peer,
    /// Checked before a lock is taken, since a forked child lacks the thread that may hold it.
    origin: Origin,
    is_interrupted: AtomicBool,
}

/// Keeps the reading and the writing thread out of each other's cache lines.
#[repr(align(128))]
struct CachePadded<T>(Mutex<T>);

impl RingStream {
    /// Creates the shared memory and sends it over `socket`. This does not wait for the peer.
    ///
    /// # Errors
    ///
    /// If the peer has closed the socket, or there is no memory or descriptor.
    pub fn offer(socket: UnixStream) -> io::Result<Self> {
        Endpoint::offer(OwnDescriptor::new(socket)?, Limits::new()).map(Self::new)
    }

    /// Whether the kernel and this process's limits allow the memory of an offer.
    pub(crate) fn can_be_offered() -> bool {
        Limits::new().region_len().is_ok_and(|len| Memory::create(len).is_ok())
    }

    /// Waits for the peer's [`offer`](Self::offer), for no longer than the socket's read timeout.
    ///
    /// # Errors
    ///
    /// As for [`Client::over`](super::Client::over).
    pub fn accept(socket: UnixStream) -> io::Result<Self> {
        Endpoint::accept(socket).map(Self::new)
    }

    fn new(Endpoint { port, peer, own_futex, peer_futex }: Endpoint) -> Self {
        let (sender, receiver) = port.into_stream(
            FutexDoorbell::new(own_futex, peer.clone(), None),
            SocketDoorbell::new(peer.clone(), peer_futex),
        );
        let (sender, receiver) =
            (CachePadded(Mutex::new(Some(sender))), CachePadded(Mutex::new(receiver)));
        Self {
            sender,
            receiver,
            peer,
            origin: Origin::here(),
            is_interrupted: AtomicBool::new(false),
        }
    }

    /// Waits for bytes, and returns what is there.
    ///
    /// Returns 0 once the peer has closed or died and all that it wrote has been read, and after
    /// [`interrupt`](Self::interrupt). Garbage in the ring is [`ErrorKind::InvalidData`].
    pub(crate) fn read(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.origin.check().map_err(io::Error::other)?;
        if self.is_interrupted.load(Relaxed) {
            return Ok(0);
        }
        match lock(&self.receiver.0).read(buf, Wait::Forever) {
            Ok(len) => Ok(len),
            Err(RingError::Closed | RingError::PeerGone) => {
                self.peer.check().map(|()| 0).map_err(io::Error::other)
            }
            Err(error) => Err(io::Error::new(ErrorKind::InvalidData, error)),
        }
    }

    /// Writes `bytes` with no other writer's between them, and waits while the ring is full.
    ///
    /// Fails with [`ErrorKind::BrokenPipe`] if the peer has closed, has died over a clock tick ago,
    /// or makes no room for half a second after an [`interrupt`](Self::interrupt).
    pub(crate) fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        self.origin.check().map_err(io::Error::other)?;
        let mut half = lock(&self.sender.0);
        while !bytes.is_empty() {
            let is_last_try = self.is_interrupted.load(Relaxed);
            match half.as_mut().map_or(Err(RingError::Closed), |sender| sender.write(bytes, LINGER))
            {
                Ok(written) => bytes = &bytes[written..],
                Err(RingError::TimedOut) if is_last_try => *half = None,
                Err(RingError::TimedOut) => {}
                Err(error @ (RingError::Closed | RingError::PeerGone)) => {
                    self.peer.check().map_err(io::Error::other)?;
                    return Err(io::Error::new(ErrorKind::BrokenPipe, error));
                }
                Err(error) => return Err(io::Error::new(ErrorKind::InvalidData, error)),
            }
        }
        Ok(())
    }

    /// Fails if the program has closed the stream's socket.
    pub(crate) fn check(&self) -> io::Result<()> {
        self.peer.check().map_err(io::Error::other)
    }

    /// Makes a blocked read, and every later one, return 0. Writing goes on working for as long as
    /// the peer reads.
    pub(crate) fn interrupt(&self) {
        self.is_interrupted.store(true, Relaxed);
        self.peer.stop_listening();
    }
}

impl Drop for RingStream {
    fn drop(&mut self) {
        // In a child, this keeps the closing that follows from reaching the parent's port.
        let _ = self.origin.check();
    }
}

impl fmt::Debug for RingStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RingStream").field("socket", self.peer.socket()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, mpsc};
    use std::{mem, thread};

    use super::*;

    fn pair() -> (RingStream, RingStream) {
        let (one, other) = UnixStream::pair().unwrap();
        (RingStream::offer(one).unwrap(), RingStream::accept(other).unwrap())
    }

    fn read_to_end(stream: &RingStream) -> Vec<u8> {
        let (mut all, mut buf) = (Vec::new(), [0; 1001]);
        while let len @ 1.. = stream.read(&mut buf).unwrap() {
            all.extend_from_slice(&buf[..len]);
        }
        all
    }

    /// What the peer sees of a killed process: the socket closes, and the ring does not.
    fn die(stream: RingStream) {
        rustix::net::shutdown(stream.peer.socket().get().unwrap(), rustix::net::Shutdown::Both)
            .unwrap();
        mem::forget(stream);
    }

    #[test]
    fn many_rings_full_of_bytes_are_echoed_while_they_are_written() {
        let (near, far) = pair();
        let sent: Vec<u8> = (0..3_000_000u32).map(|index| (index % 251) as u8).collect();
        thread::scope(|scope| {
            scope.spawn(|| sent.chunks(70_001).for_each(|part| near.write_all(part).unwrap()));
            scope.spawn(|| {
                let (far, mut buf, mut left) = (far, [0; 777], sent.len());
                while left > 0 {
                    let len = far.read(&mut buf).unwrap();
                    far.write_all(&buf[..len]).unwrap();
                    left -= len;
                }
            });
            assert!(read_to_end(&near) == sent);
        });
    }

    #[test]
    fn a_peer_that_closes_or_dies_is_read_to_the_end_and_breaks_the_pipe() {
        for leave in [drop, die] {
            let (near, far) = pair();
            far.write_all(b"last ").unwrap();
            far.write_all(b"words").unwrap();
            thread::scope(|scope| {
                let blocked = scope.spawn(|| near.write_all(&[0; 1 << 20]));
                far.read(&mut [0]).unwrap();
                leave(far);
                assert_eq!(read_to_end(&near), b"last words");
                assert_eq!(blocked.join().unwrap().unwrap_err().kind(), ErrorKind::BrokenPipe);
            });
        }
    }

    #[test]
    fn an_interrupt_ends_reading_but_not_writing() {
        let (near, far) = pair();
        thread::scope(|scope| {
            let reader = scope.spawn(|| read_to_end(&near));
            // Time to fall asleep. The outcome is the same if it has not.
            thread::sleep(Duration::from_millis(20));
            near.interrupt();
            assert_eq!(reader.join().unwrap(), b"");
        });
        far.write_all(b"unheard").unwrap();
        assert_eq!(near.read(&mut [0; 8]).unwrap(), 0);
        near.write_all(b"state").unwrap();
        drop(near);
        assert_eq!(read_to_end(&far), b"state");
    }

    #[test]
    fn an_interrupt_ends_a_write_that_nobody_reads() {
        let (near, far) = pair();
        let (near, (done, outcome)) = (Arc::new(near), mpsc::channel());
        let writer = Arc::clone(&near);
        thread::spawn(move || done.send(writer.write_all(&vec![0; 8 << 20])));
        far.read(&mut [0]).unwrap();
        near.interrupt();
        let outcome = outcome.recv_timeout(Duration::from_secs(60)).expect("the write ends");
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::BrokenPipe);
        // CachePadded a message has gone, so nothing may follow it, even if there is room again.
        far.read(&mut vec![0; 8 << 20]).unwrap();
        assert_eq!(near.write_all(b"more").unwrap_err().kind(), ErrorKind::BrokenPipe);
    }

    #[test]
    fn garbage_is_invalid_data() {
        let (one, other) = UnixStream::pair().unwrap();
        let limits = Limits::new();
        let (memory, file) = Memory::create(limits.region_len().unwrap()).unwrap();
        jitport_core::ports::ring::Port::create(memory.clone(), limits).unwrap();
        super::super::wire::handshake::send_offer(&one, &file).unwrap();
        let stream = RingStream::accept(other).unwrap();

        memory.iter().for_each(|word| word.store(0xa5a5_a5a5, Relaxed));
        assert_eq!(stream.read(&mut [0; 8]).unwrap_err().kind(), ErrorKind::InvalidData);
    }
}
