//! Without `std`: servers and clients whose ports lie in memory that the caller provides.

use core::ffi::c_void;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

use jitport_core::platform::{Doorbell, Lock, SpinLock};
use jitport_core::ports::Wait;
use jitport_core::ports::ring::{self, Limits, Port, Word};

use super::client::jitport_ring_client;
use super::handler::jitport_ring_server_options;
use super::server::jitport_ring_server;
use super::stopped;
use crate::arguments::{array, output, required, unless_zero};
use crate::host::table::table;
use crate::host::{HOST, Host};
use crate::owned::into_handle;
use crate::status::*;

/// How long a server that stops waits for clients to read replies that do not fit their rings.
const GRACE: Wait = Wait::For(Duration::from_secs(1));

pub(super) type Region = &'static [Word];
type Ports = ring::Server<Host, Region, Host, jitport_ring_server_options>;

pub(super) type ClientEnd = ring::Client<Host, Region, Host>;

pub(super) struct ServerEnd {
    ports: SpinLock<Ports>,
    stop: Stop,
    limits: Limits,
    fills_its_memory: bool,
    max_clients: usize,
}

/// The host's doorbell, which a request to stop interrupts.
struct Stop(AtomicBool);

impl Doorbell for Stop {
    fn ring(&self) {
        HOST.ring();
    }

    fn wait(&self, timeout: Duration) {
        HOST.wait(timeout);
    }

    fn now(&self) -> Duration {
        HOST.now()
    }

    fn is_interrupted(&self) -> bool {
        self.0.load(SeqCst)
    }
}

impl ServerEnd {
    pub(super) fn new(options: jitport_ring_server_options) -> Result<Self> {
        required(table().now, "platform->now")?;
        let limits = unless_zero(Limits::new(), options.ring_len, Limits::ring_len);
        let limits = unless_zero(limits, options.max_message()?, Limits::max_message);
        limits.region_len().map_err(Failure::invalid)?;
        let max_clients = if options.max_clients == 0 { usize::MAX } else { options.max_clients };
        let (fills_its_memory, mut ports) = (options.ring_len == 0, Ports::new(&HOST));
        ports.register(options).expect("a new chain has room");
        let (ports, stop) = (SpinLock::new(ports), Stop(AtomicBool::new(false)));
        Ok(Self { ports, stop, limits, fills_its_memory, max_clients })
    }

    pub(super) fn attach(&self, region: Region) -> Result<()> {
        self.ports.with(|ports| {
            if self.stop.is_interrupted() {
                return Err(stopped());
            } else if ports.clients() >= self.max_clients {
                return Err(Failure::new(JITPORT_ERROR_OVER_LIMIT, "the server is full"));
            }
            let port = Port::create(region, self.limits_for(region));
            ports.attach(port.map_err(Failure::invalid)?, HOST)?;
            Ok(())
        })
    }

    pub(super) fn run(&self) {
        self.ports.with(|ports| {
            while !self.stop.is_interrupted() {
                // A wait ends only to stop.
                let _ = ports.serve(&self.stop, Wait::Forever);
            }
            wind_down(ports);
        });
    }

    pub(super) fn poll(&self) -> Option<Duration> {
        self.ports.with(|ports| {
            ports.poll();
            if self.stop.is_interrupted() {
                wind_down(ports);
                return None;
            }
            Some(ports.announce_sleep())
        })
    }

    /// This cannot fail: there are no descriptors to lose, and no way to notice a fork.
    pub(super) fn check(&self) -> Result {
        Ok(())
    }

    /// Handles what has been sent, and frees the ports.
    pub(super) fn finish(&self) {
        self.stop.0.store(true, SeqCst);
        self.ports.with(wind_down);
    }

    pub(super) fn stop(&self) {
        self.stop.0.store(true, SeqCst);
        self.stop.ring();
    }

    fn limits_for(&self, region: Region) -> Limits {
        let fits = |it: &Limits| it.region_len().is_ok_and(|len| len <= size_of_val(region));
        let mut largest_first = (7..=30).rev().map(|power| self.limits.ring_len(1 << power));
        match self.fills_its_memory {
            true => largest_first.find(fits).unwrap_or(self.limits.ring_len(128)),
            false => self.limits,
        }
    }
}

fn wind_down(ports: &mut Ports) {
    // Replies that are still unread after the grace are dropped.
    let _ = ports.wind_down(&HOST, GRACE);
    ports.stop();
}

/// # Safety
///
/// C1, for as long as the port lives.
unsafe fn region(memory: *mut c_void, len: usize) -> Result<Region> {
    if !memory.cast::<Word>().is_aligned() {
        return Err(Failure::invalid("memory is not aligned to 4"));
    }
    // SAFETY: the caller's promise.
    unsafe { array(memory.cast(), len / size_of::<Word>(), "memory") }
}

/// Lays out a port for one client in `memory`, which is best aligned to 64 and must outlive the
/// server. It takes two rings and 256 bytes. Call it while the server is not being run. A full
/// server gives `JITPORT_ERROR_OVER_LIMIT`, and one that has stopped `JITPORT_ERROR_CLOSED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_ring_server_attach_memory(
    server: Option<&jitport_ring_server>,
    memory: *mut c_void,
    len: usize,
) -> jitport_status {
    guard(|| {
        // SAFETY: C1.
        let (server, region) = (required(server, "server")?, unsafe { region(memory, len) }?);
        server.hold(|ports| ports.attach(region))
    })
}

/// Takes the port that a server has laid out in `memory`, which must outlive the client.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_ring_client_new_in_memory(
    memory: *mut c_void,
    len: usize,
    client: Option<&mut *mut jitport_ring_client>,
) -> jitport_status {
    guard(|| {
        let handle = output(client, "client")?;
        required(table().now, "platform->now")?;
        // SAFETY: C1.
        let port = Port::open(unsafe { region(memory, len) }?).map_err(Failure::invalid)?;
        *handle = into_handle(jitport_ring_client::new(ClientEnd::new(&HOST, port, HOST)))?;
        Ok(())
    })
}
