//! jitport, with its default options.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::{mem, process};

use jitport::ring::{Client, Handled, Options, Request, Server, Wait};
use jitport_tests::process::Process;

use crate::latency::Latencies;
use crate::peer::{self, Cores};
use crate::work::{self, STREAMED, checksum, streamed};

pub(crate) const ROLE: &str = "ring";
pub(crate) const IDLE_ROLE: &str = "ring-idle";

const INCREMENT: u32 = 1;
const ADD_TO_SUM: u32 = 2;
const TAKE_SUM: u32 = 3;
const CHECKSUM: u32 = 4;
const NEVER_ANSWER: u32 = 5;

pub(crate) fn round_trips(cores: Cores, idle_clients: usize) -> Latencies {
    let (_server, address) = start_server(cores);
    let mut clients: Vec<_> =
        (0..=idle_clients).map(|_| Client::connect(&address).unwrap()).collect();
    let client = clients.last_mut().unwrap();
    Latencies::of(|number| call(client, INCREMENT, &number.to_ne_bytes()))
}

pub(crate) fn stream(cores: Cores) -> f64 {
    let (_server, address) = start_server(cores);
    let mut client = Client::connect(&address).unwrap();
    work::time_stream(|| {
        for number in 0..STREAMED {
            client.post(ADD_TO_SUM, &streamed(number), Wait::Forever).unwrap();
        }
        call(&mut client, TAKE_SUM, &[])
    })
}

pub(crate) fn bulk(cores: Cores) -> f64 {
    let (_server, address) = start_server(cores);
    let mut client = Client::connect(&address).unwrap();
    work::time_bulk(|message| call(&mut client, CHECKSUM, message))
}

/// A server with nothing to do, and a client that waits for it.
pub(crate) fn idle_load(cores: Cores) -> f64 {
    let (server, address) = start_server(cores);
    let client = cores.start_peer(IDLE_ROLE, UnixStream::connect_addr(&address).unwrap());
    peer::load(&[&server, &client])
}

pub(crate) fn idle() {
    let mut client = Client::over(peer::input().into()).unwrap();
    call(&mut client, NEVER_ANSWER, &[]);
}

pub(crate) fn serve() {
    let mut sum = 0;
    let mut server = Server::new(Options::new()).unwrap();
    let handler = |request: &mut Request| {
        let bytes = request.bytes();
        match request.opcode() {
            INCREMENT => request.reply(&(number_in(bytes) + 1).to_ne_bytes()),
            ADD_TO_SUM => sum += checksum(<&[u8; 64]>::try_from(bytes).unwrap()),
            TAKE_SUM => request.reply(&mem::take(&mut sum).to_ne_bytes()),
            CHECKSUM => request.reply(&checksum(bytes).to_ne_bytes()),
            NEVER_ANSWER => std::mem::forget(request.defer()),
            _ => return Handled::No,
        }
        Handled::Yes
    };
    server.register(handler).unwrap();
    server.listen(peer::input().into()).unwrap();
    server.run();
}

fn start_server(cores: Cores) -> (Process, SocketAddr) {
    let address =
        SocketAddr::from_abstract_name(format!("jitport-bench-{}", process::id())).unwrap();
    (cores.start_peer(ROLE, UnixListener::bind_addr(&address).unwrap()), address)
}

#[inline]
fn call(client: &mut Client, opcode: u32, bytes: &[u8]) -> u64 {
    number_in(client.call(opcode, bytes, Wait::Forever).unwrap())
}

fn number_in(bytes: &[u8]) -> u64 {
    u64::from_ne_bytes(bytes.try_into().unwrap())
}
