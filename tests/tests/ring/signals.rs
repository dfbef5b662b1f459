//! A program that takes a signal every millisecond, or dies of `SIGPIPE`.

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use jitport::ring::{Client, Options, RingError, RingStream, Wait};
use jitport_tests::cases;
use jitport_tests::habits::start_periodic_signal;
use jitport_tests::harness::Outcome;

use crate::rig::{self, ECHO, new_server};

cases![
    timeouts_end_in_spite_of_a_periodic_signal,
    connecting_gives_up_on_a_silent_server_and_on_a_full_backlog,
    a_peer_that_has_gone_raises_no_sigpipe,
];

fn timeouts_end_in_spite_of_a_periodic_signal() -> Outcome {
    const TIMEOUT: Duration = Duration::from_millis(300);
    start_periodic_signal();
    let (near, _far) = UnixStream::pair().unwrap();
    near.set_read_timeout(Some(TIMEOUT)).unwrap();
    assert_eq!(Client::over(near.try_clone().unwrap()).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(RingStream::accept(near).unwrap_err().kind(), ErrorKind::TimedOut);

    let (mut server, _) = new_server(Options::new());
    let mut client = server.client().unwrap();
    assert_eq!(client.call(ECHO, b"", Wait::For(TIMEOUT)), Err(RingError::TimedOut));
    Ok(())
}

fn connecting_gives_up_on_a_silent_server_and_on_a_full_backlog() -> Outcome {
    start_periodic_signal();
    let (listener, name) = rig::listener();
    // This leaves room for one of the two.
    rustix::net::listen(&listener, 0).unwrap();
    let connect = || Client::connect(&rig::address(&name)).unwrap_err().kind();
    thread::scope(|scope| {
        let other = scope.spawn(connect);
        assert_eq!([connect(), other.join().unwrap()], [ErrorKind::TimedOut; 2]);
    });
    Ok(())
}

#[allow(unsafe_code, reason = "restores a signal's default")]
fn a_peer_that_has_gone_raises_no_sigpipe() -> Outcome {
    // SAFETY: the default action needs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let (orphan, (mut server, _)) = (|| UnixStream::pair().unwrap().0, new_server(Options::new()));
    assert_eq!(RingStream::offer(orphan()).unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert_eq!(server.attach(orphan()).unwrap_err().kind(), ErrorKind::BrokenPipe);

    // The client rings a sleeping server whose end of the socket is shut.
    let (near, far) = UnixStream::pair().unwrap();
    server.attach(far.try_clone().unwrap()).unwrap();
    let mut client = Client::over(near).unwrap();
    server.poll();
    far.shutdown(std::net::Shutdown::Read).unwrap();
    client.post(ECHO, b"", Wait::Never).unwrap();
    server.stop();
    assert_eq!(server.attach(orphan()).unwrap_err().kind(), ErrorKind::ConnectionAborted);
    Ok(())
}
