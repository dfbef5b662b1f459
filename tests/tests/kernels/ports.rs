//! Rings and the device server.

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::{env, mem, thread};

use jitport::device::{self, Exchange, HostDevice, HostOptions, Mask, Paths};
use jitport::ring::{self, Client, Handled, Request, Wait};
use jitport_tests::cases;
use jitport_tests::harness::Outcome;
use jitport_tests::process::wait_until;

use crate::host::{MIB, in_child};
use crate::linux::{ALL, Linux};

cases![for ALL =>
    a_ring_needs_a_memory_file,
    a_port_outlives_its_client_only_without_a_pidfd,
    the_device_server_works_but_cannot_confine_paths,
];

/// A server that echoes, if the kernel has what a ring needs. If not, that must be the error.
fn ring_server(linux: Linux) -> Option<ring::Server<'static>> {
    let mut server = ring::Server::new(ring::Options::new()).unwrap();
    if linux < Linux(3, 17) {
        let error = server.client().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert_eq!(error.to_string(), "rings need memfd_create, from Linux 3.17");
        return None;
    }
    let echo = |request: &mut Request| {
        request.reply(request.bytes());
        Handled::Yes
    };
    server.register(echo).unwrap();
    Some(server)
}

fn a_ring_needs_a_memory_file(linux: Linux) -> Outcome {
    linux.pretend()?;
    let Some(mut server) = ring_server(linux) else { return Ok(()) };
    let handle = server.handle();
    let serving = thread::spawn(move || server.run());
    // The server hears of these two through epoll alone.
    let (mut client, long) = (handle.client().unwrap(), vec![7; MIB]);
    assert_eq!(client.call(1, &long, Wait::Forever).unwrap(), long);
    handle.stop();
    serving.join().unwrap();
    Ok(())
}

fn a_port_outlives_its_client_only_without_a_pidfd(linux: Linux) -> Outcome {
    linux.pretend()?;
    let Some(mut server) = ring_server(linux) else { return Ok(()) };
    let (near, far) = UnixStream::pair().unwrap();
    server.attach(far).unwrap();
    // The client dies, and this process keeps a copy of its socket.
    assert!(in_child(|| mem::forget(Client::over(near.try_clone().unwrap()).unwrap())).success());

    let mut clients = || server.poll().map(|_| server.clients());
    if linux < Linux(5, 3) {
        assert!((0..100).all(|_| clients() == Some(1)));
        drop(near);
    }
    wait_until("the port ends", || clients() == Some(0));
    Ok(())
}

fn the_device_server_works_but_cannot_confine_paths(linux: Linux) -> Outcome {
    linux.pretend()?;
    let server = device::Server::new(device::Options::new());
    let measure = async |exchange: &mut Exchange<'_>| {
        let texts = exchange.recv_bytes().await;
        exchange.send(|lane| [texts[lane].as_ref().map_or(0, Vec::len) as u64; 8]).await;
        Handled::Yes
    };
    server.register(Arc::new(measure)).unwrap();
    let (image, mut lens) = (HostDevice::new(HostOptions::new()).image(), Vec::new());
    server.attach(image.clone()).unwrap();
    let outcome = image.call(1, Mask::from_bits(0b101), |wave| {
        wave.send_stream(|lane| &b"hello"[lane..])?;
        wave.recv(|_, packet| lens.push(packet[0]))
    });
    outcome.unwrap();
    server.stop().unwrap();
    assert_eq!(lens, [5, 3]);

    let error = Paths::beneath(env::temp_dir()).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported && error.to_string().contains("openat2"),
        "{error}"
    );
    Ok(())
}
