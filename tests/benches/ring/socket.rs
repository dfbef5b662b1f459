//! A Unix stream socket, with blocking reads and writes.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use jitport_tests::process::Process;

use crate::latency::Latencies;
use crate::peer::{self, Cores};
use crate::work::{self, BULK_LEN, checksum};

pub(crate) const ROLE: &str = "socket";

pub(crate) fn round_trips(cores: Cores) -> Latencies {
    let (_server, mut socket) = connect(cores, 8);
    Latencies::of(|number| call(&mut socket, &number.to_ne_bytes()))
}

pub(crate) fn bulk(cores: Cores) -> f64 {
    let (_server, mut socket) = connect(cores, BULK_LEN);
    work::time_bulk(|message| call(&mut socket, message) - 1)
}

pub(crate) fn cpu_per_call(cores: Cores) -> f64 {
    let (server, mut socket) = connect(cores, 8);
    peer::cpu_per_call(&server, |number| call(&mut socket, &number.to_ne_bytes()))
}

pub(crate) fn idle_load(cores: Cores) -> f64 {
    let (one, socket) = cores.connect_peer(ROLE);
    peer::load(&[&one, &cores.start_peer(ROLE, socket)])
}

/// Is told the length of all the messages, and answers each with one more than its checksum.
pub(crate) fn serve() {
    let mut socket = UnixStream::from(peer::input());
    let mut len = [0; size_of::<usize>()];
    socket.read_exact(&mut len).unwrap();
    let mut message = vec![0; usize::from_ne_bytes(len)];
    socket.write_all(&[0]).unwrap();
    while socket.read_exact(&mut message).is_ok() {
        socket.write_all(&(checksum(&message) + 1).to_ne_bytes()).unwrap();
    }
}

/// Waits until the server has started, as a ring's client does when it connects.
fn connect(cores: Cores, message_len: usize) -> (Process, UnixStream) {
    let (server, mut socket) = cores.connect_peer(ROLE);
    socket.write_all(&message_len.to_ne_bytes()).unwrap();
    socket.read_exact(&mut [0]).unwrap();
    (server, socket)
}

fn call(socket: &mut UnixStream, message: &[u8]) -> u64 {
    let mut reply = [0; 8];
    socket.write_all(message).unwrap();
    socket.read_exact(&mut reply).unwrap();
    u64::from_ne_bytes(reply)
}
