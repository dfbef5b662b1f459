//! Peers that misuse the memory file or the socket.

use std::fs::File;
use std::io::{ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;

use jitport::ring::{Client, Options, RingError, Wait};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::wait_until;
use jitport_tests::tests;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use crate::rig::{ECHO, Event, NOTE, Running, assert_served};

/// The length of a port with rings of 128 bytes, and its header.
const TINY_LEN: u64 = 512;
const TINY_HEADER: [u32; 4] = [u32::from_le_bytes(*b"jpRG"), 2, 128, 100];
const ALL_SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        each_client_has_a_file_of_its_own_that_it_cannot_resize,
        a_client_that_writes_garbage_is_disconnected,
        a_client_that_floods_the_doorbell_holds_up_no_other,
        a_client_that_does_not_ring_is_served_all_the_same,
        a_server_that_writes_garbage_fails_the_call,
        a_bad_offer_is_refused_by_name,
    ]
}

/// Attaches by hand, and returns the socket and the memory file.
fn take_offer(server: &Running) -> (UnixStream, File) {
    let (near, far) = UnixStream::pair().unwrap();
    server.handle.attach(far);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut greeting, mut attached) = ([0], RecvAncillaryBuffer::new(&mut space));
    let bytes = &mut [IoSliceMut::new(&mut greeting)];
    recvmsg(&near, bytes, &mut attached, RecvFlags::CMSG_CLOEXEC).unwrap();
    assert_eq!(&greeting, b"R");
    let Some(RecvAncillaryMessage::ScmRights(mut files)) = attached.drain().next() else {
        panic!("the offer has no file");
    };
    (near, files.next().unwrap().into())
}

fn memory_file(header: [u32; 4], len: u64, seals: SealFlags) -> File {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut file = File::from(memfd_create("forged", flags).unwrap());
    file.write_all(header.map(u32::to_ne_bytes).as_flattened()).unwrap();
    file.set_len(len).unwrap();
    fcntl_add_seals(&file, seals).unwrap();
    file
}

/// Makes an offer by hand, and returns both ends of its socket.
fn offer(greeting: &[u8], file: Option<&File>) -> (UnixStream, UnixStream) {
    let (near, far) = UnixStream::pair().unwrap();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    let files: Vec<_> = file.iter().map(|file| file.as_fd()).collect();
    attached.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(&near, &[IoSlice::new(greeting)], &mut attached, SendFlags::empty()).unwrap();
    (near, far)
}

fn scribble(file: &File, byte: u8) {
    file.write_all_at(&vec![byte; file.metadata().unwrap().len() as usize], 0).unwrap();
}

fn each_client_has_a_file_of_its_own_that_it_cannot_resize() -> Outcome {
    let server = Running::start(Options::new());
    let ((_socket, file), (_other_socket, other)) = (take_offer(&server), take_offer(&server));
    assert_ne!(file.metadata().unwrap().ino(), other.metadata().unwrap().ino());
    for len in [0, 4096, 1 << 30] {
        assert_eq!(file.set_len(len).unwrap_err().kind(), ErrorKind::PermissionDenied);
    }
    assert_eq!(fcntl_add_seals(&file, SealFlags::FUTURE_WRITE), Err(rustix::io::Errno::PERM));
    Ok(())
}

fn a_client_that_writes_garbage_is_disconnected() -> Outcome {
    let server = Running::start(Options::new());
    let mut bystander = server.handle.client().unwrap();
    for byte in [0xff, 0xa5, 0x01] {
        let (mut socket, file) = take_offer(&server);
        scribble(&file, byte);
        assert!(matches!(server.until_detached().1, RingError::Violation(_)));
        assert_eq!(socket.read(&mut [0]).unwrap(), 0);
        assert_served(&mut bystander);
    }
    Ok(())
}

fn a_client_that_floods_the_doorbell_holds_up_no_other() -> Outcome {
    let server = Running::start(Options::new());
    let mut bystander = server.handle.client().unwrap();
    let (socket, _file) = take_offer(&server);
    std::thread::scope(|scope| {
        scope.spawn(|| while (&socket).write_all(&[0; 4096]).is_ok() {});
        (0..200).for_each(|_| assert_served(&mut bystander));
        socket.shutdown(std::net::Shutdown::Both).unwrap();
    });
    assert_eq!(server.until_detached().1, RingError::PeerGone);
    Ok(())
}

fn a_client_that_does_not_ring_is_served_all_the_same() -> Outcome {
    const READER_ASLEEP: u64 = 128 + 4;
    const CALL_LINE: u64 = 64;
    let server = Running::start(Options::new());
    let (_socket, file) = take_offer(&server);
    wait_until("the server asks to be rung", || {
        let mut flag = [0; 4];
        file.read_exact_at(&mut flag, READER_ASLEEP).unwrap();
        flag != [0; 4]
    });
    let record = [0xffff_fff0, 8 << 8 | 2, NOTE].map(u32::to_ne_bytes);
    file.write_all_at(record[1..].as_flattened(), CALL_LINE + 4).unwrap();
    file.write_all_at(&record[0], CALL_LINE).unwrap();
    assert!(matches!(
        [server.next_event(), server.next_event()],
        [Event::Attached, Event::Noted(_)]
    ));
    Ok(())
}

fn a_server_that_writes_garbage_fails_the_call() -> Outcome {
    for byte in [0xa5, 0x01] {
        let file = memory_file(TINY_HEADER, TINY_LEN, ALL_SEALS);
        let (_near, far) = offer(b"R", Some(&file));
        let mut client = Client::over(far).unwrap();
        scribble(&file, byte);
        let error = client.call(ECHO, b"", Wait::Forever).unwrap_err();
        assert!(matches!(error, RingError::Violation(_)), "{error}");
    }
    Ok(())
}

fn a_bad_offer_is_refused_by_name() -> Outcome {
    let [magic, _, ring_len, max_message] = TINY_HEADER;
    let cases = [
        (b"R", Some(memory_file(TINY_HEADER, TINY_LEN, SealFlags::GROW)), "is not sealed"),
        (b"R", Some(File::open("/dev/null").unwrap()), "is not sealed"),
        (b"R", Some(memory_file(TINY_HEADER, 0, ALL_SEALS)), "an impossible size"),
        (b"R", Some(memory_file(TINY_HEADER, 256, ALL_SEALS)), "the port needs 512"),
        (b"R", Some(memory_file([0; 4], TINY_LEN, ALL_SEALS)), "not a jitport ring"),
        (
            b"R",
            Some(memory_file([magic, 1, ring_len, max_message], 512, ALL_SEALS)),
            "is 1, not 2: build both",
        ),
        (b"R", None, "did not arrive"),
        (b"?", None, "does not speak"),
    ];
    for (greeting, file, complaint) in cases {
        let (_near, far) = offer(greeting, file.as_ref());
        let error = Client::over(far).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData);
        assert!(error.to_string().contains(complaint), "{error}");
    }
    Ok(())
}
