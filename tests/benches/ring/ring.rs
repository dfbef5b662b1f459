//! jitport, with its default options.

use std::mem;
use std::os::unix::net::UnixStream;

use jitport::ring::{Client, Handled, Options, Request, Room, Server, Wait};

use crate::in_place;
use crate::latency::Latencies;
use crate::peer::{self, Cores};
use crate::work::{self, STREAMED, checksum, streamed};

pub(crate) const ROLE: &str = "ring";
pub(crate) const IDLE_ROLE: &str = "ring-idle";

pub(crate) const INCREMENT: u32 = 1;
const ADD_TO_SUM: u32 = 2;
const TAKE_SUM: u32 = 3;
const CHECKSUM: u32 = 4;
const NEVER_ANSWER: u32 = 5;
const SUM_IN_PLACE: u32 = 6;

pub(crate) fn round_trips(cores: Cores, idle_clients: usize) -> Latencies {
    let (_server, address) = cores.start_listener(ROLE);
    let mut clients: Vec<_> =
        (0..=idle_clients).map(|_| Client::connect(&address).unwrap()).collect();
    let client = clients.last_mut().unwrap();
    Latencies::of(|number| call(client, INCREMENT, &number.to_ne_bytes()))
}

pub(crate) fn stream(cores: Cores) -> f64 {
    let (_server, address) = cores.start_listener(ROLE);
    let mut client = Client::connect(&address).unwrap();
    work::time_stream(|| {
        for number in 0..STREAMED {
            client.post(ADD_TO_SUM, &streamed(number), Wait::Forever).unwrap();
        }
        call(&mut client, TAKE_SUM, &[])
    })
}

pub(crate) fn bulk(cores: Cores) -> f64 {
    let (_server, address) = cores.start_listener(ROLE);
    let mut client = Client::connect(&address).unwrap();
    work::time_bulk(|message| call(&mut client, CHECKSUM, message))
}

#[allow(unsafe_code, reason = "works on slices, as the peer does")]
pub(crate) fn in_place(cores: Cores, len: usize) -> f64 {
    let (_server, address) = cores.start_listener(ROLE);
    let mut client = Client::connect(&address).unwrap();
    in_place::time(len, |number| {
        // SAFETY: the server is this program.
        let fill = |room: &mut Room| in_place::fill(unsafe { room.as_mut_bytes() }, number);
        let mut sum = [0; 8];
        client.call_in_place(SUM_IN_PLACE, len, fill, Wait::Forever).unwrap().read(0, &mut sum);
        u64::from_ne_bytes(sum)
    })
}

pub(crate) fn cpu_per_call(cores: Cores, idle_clients: usize) -> f64 {
    let (server, address) = cores.start_listener(ROLE);
    let mut clients: Vec<_> =
        (0..=idle_clients).map(|_| Client::connect(&address).unwrap()).collect();
    let client = clients.last_mut().unwrap();
    peer::cpu_per_call(&server, |number| call(client, INCREMENT, &number.to_ne_bytes()))
}

/// A server with nothing to do, and a client that waits for it.
pub(crate) fn idle_load(cores: Cores) -> f64 {
    let (server, address) = cores.start_listener(ROLE);
    let client = cores.start_peer(IDLE_ROLE, UnixStream::connect_addr(&address).unwrap());
    peer::load(&[&server, &client])
}

pub(crate) fn idle() {
    let mut client = Client::over(peer::input().into()).unwrap();
    call(&mut client, NEVER_ANSWER, &[]);
}

#[allow(unsafe_code, reason = "works on slices, as the peer does")]
pub(crate) fn serve() {
    let mut sum = 0;
    let mut server = Server::new(Options::new()).unwrap();
    let handler = |request: &mut Request| {
        match request.opcode() {
            INCREMENT => request.reply(&(number_in(request.bytes()) + 1).to_ne_bytes()),
            ADD_TO_SUM => sum += checksum(<&[u8; 64]>::try_from(request.bytes()).unwrap()),
            TAKE_SUM => request.reply(&mem::take(&mut sum).to_ne_bytes()),
            CHECKSUM => request.reply(&checksum(request.bytes()).to_ne_bytes()),
            SUM_IN_PLACE => {
                // SAFETY: the client is this program.
                let sum = in_place::sum(unsafe { request.in_place().as_bytes() });
                request.reply(&sum.to_ne_bytes());
            }
            NEVER_ANSWER => std::mem::forget(request.defer()),
            _ => return Handled::No,
        }
        Handled::Yes
    };
    server.register(handler).unwrap();
    server.listen(peer::input().into()).unwrap();
    server.run();
}

#[inline]
fn call(client: &mut Client, opcode: u32, bytes: &[u8]) -> u64 {
    number_in(client.call(opcode, bytes, Wait::Forever).unwrap())
}

fn number_in(bytes: &[u8]) -> u64 {
    u64::from_ne_bytes(bytes.try_into().unwrap())
}
