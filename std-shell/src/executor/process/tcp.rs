//! Connecting to one controller over TCP.
//!
//! A controller can run any code, so by default it must be on this host and belong to this user.
//! TCP has no peer credentials, so the owner of the peer's socket is looked up in `/proc/net/tcp`.

use std::io::Write;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::{fs, io};

use crate::diagnostics::print;

/// How the kernel prints the state of a listening socket.
const LISTENING: &str = "0A";

/// Who may be the controller, besides this user on this host.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct PeerPolicy {
    pub(super) remote: bool,
    pub(super) other_users: bool,
}

fn resolve(address: &str, policy: PeerPolicy) -> io::Result<Vec<SocketAddr>> {
    let candidates: Vec<SocketAddr> = address.to_socket_addrs()?.collect();
    if !policy.remote && !candidates.iter().all(|address| is_loopback(address.ip())) {
        return Err(io::Error::other(
            "it is not a loopback address, and whoever is at the other end can run any code; \
             pass --allow-remote to accept that",
        ));
    }
    Ok(candidates)
}

pub(super) fn connect(address: &str, policy: PeerPolicy) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(&*resolve(address, policy)?)?;
    let (peer, local) = (stream.peer_addr()?, stream.local_addr()?);
    let is_on_this_host = is_loopback(peer.ip()) || peer.ip() == local.ip();
    // The peer's socket has no owner until it is accepted, so its listener's owner is the fallback.
    // The listener is looked up first, because it may close as soon as it has accepted.
    let owner = || {
        let listener = is_on_this_host.then(|| listener_of(&tables(), peer)).flatten();
        owner_of(&tables(), peer, local).or(listener)
    };
    admit(peer, owner, policy).map(|()| stream).map_err(io::Error::other)
}

pub(super) fn accept_one(address: &str, policy: PeerPolicy) -> io::Result<TcpStream> {
    let candidates = resolve(address, policy)?;
    let listener = TcpListener::bind(&*candidates)?;
    if candidates.iter().any(|address| address.port() == 0) {
        writeln!(io::stdout(), "listening on {}", listener.local_addr()?)?;
    }
    loop {
        let (stream, peer) = match listener.accept() {
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
            accepted => accepted?,
        };
        let local = stream.local_addr()?;
        match admit(peer, || owner_of(&tables(), peer, local), policy) {
            Ok(()) => return Ok(stream),
            Err(why) => print(format_args!("turned {peer} away: {why}")),
        }
    }
}

fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

fn admit(
    peer: SocketAddr,
    owner: impl FnOnce() -> Option<u32>,
    policy: PeerPolicy,
) -> Result<(), String> {
    if policy.other_users {
        return Ok(());
    }
    match owner() {
        Some(user) if user == rustix::process::geteuid().as_raw() => Ok(()),
        Some(user) => Err(format!("it belongs to user {user}, and --allow-other-users is not set")),
        None if policy.remote && !is_loopback(peer.ip()) => Ok(()),
        None => Err("its user cannot be found, and --allow-other-users is not set".into()),
    }
}

/// An IPv6 socket may have an IPv4 peer, so both of the kernel's tables are searched.
fn tables() -> String {
    ["/proc/self/net/tcp", "/proc/self/net/tcp6"]
        .map(fs::read_to_string)
        .into_iter()
        .flatten()
        .collect()
}

struct Socket {
    local: (IpAddr, u16),
    remote: (IpAddr, u16),
    is_listening: bool,
    user: u32,
}

/// The sockets that some process has open. The others have inode 0, and the kernel may list them as
/// root's whoever made them.
fn held_sockets(table: &str) -> impl Iterator<Item = Socket> {
    table.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, remote, state, _, _, _, user, _, inode, ..] if inode != "0" => Some(Socket {
            local: parse_address(local)?,
            remote: parse_address(remote)?,
            is_listening: state == LISTENING,
            user: user.parse().ok()?,
        }),
        _ => None,
    })
}

fn canonical(address: SocketAddr) -> (IpAddr, u16) {
    (address.ip().to_canonical(), address.port())
}

/// The user who holds the socket from `local` to `remote`.
fn owner_of(table: &str, local: SocketAddr, remote: SocketAddr) -> Option<u32> {
    let ends = (canonical(local), canonical(remote));
    held_sockets(table).find(|socket| (socket.local, socket.remote) == ends).map(|it| it.user)
}

/// The user whose listener gets connections to `address`.
fn listener_of(table: &str, address: SocketAddr) -> Option<u32> {
    let (ip, port) = canonical(address);
    // The kernel prefers a listener on that exact address, then a wildcard of the same family, and
    // then an IPv6 wildcard, which also accepts IPv4.
    let rank = |bound: IpAddr| match (bound.is_unspecified(), bound.is_ipv4() == ip.is_ipv4()) {
        (false, _) => (bound == ip).then_some(0),
        (true, true) => Some(1),
        (true, false) => bound.is_ipv6().then_some(2),
    };
    let listeners = held_sockets(table).filter(|it| it.is_listening && it.local.1 == port);
    listeners.filter_map(|it| Some((rank(it.local.0)?, it.user))).min().map(|(_, user)| user)
}

/// The kernel prints an address as 32-bit words in the host's byte order, and then the port.
fn parse_address(field: &str) -> Option<(IpAddr, u16)> {
    let (words, port) = field.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let ip = <[u8; 4]>::try_from(&*bytes).map(IpAddr::from);
    let ip = ip.or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from)).ok()?;
    Some((ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded::seeded;

    fn as_the_kernel_prints(address: SocketAddr) -> String {
        let bytes = match address.ip() {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let words = bytes.chunks(4).flat_map(|word| word.iter().rev());
        format!(
            "{}:{:04X}",
            words.map(|byte| format!("{byte:02X}")).collect::<String>(),
            address.port()
        )
    }

    #[test]
    fn only_a_socket_that_is_still_held_has_an_owner() {
        let table = "\
            sl local_address rem_address st queues timer retransmits uid timeout inode
            0: 0100007F:0050 0100007F:1000 01 0:0 0:0 0 0 0 11
            1: 0100007F:1000 0100007F:0050 01 0:0 0:0 0 1000 0 12
            2: 0100007F:1001 0100007F:0050 05 0:0 0:0 0 0 0 0
            3: 0000000000000000FFFF00000100007F:1002 0000000000000000FFFF00000100007F:0050 01 0:0 0:0 0 7 0 13";
        let at = |port| SocketAddr::from(([127, 0, 0, 1], port));
        assert_eq!(owner_of(table, at(0x1000), at(80)), Some(1000));
        assert_eq!(owner_of(table, at(0x1001), at(80)), None);
        assert_eq!(owner_of(table, at(0x1002), at(80)), Some(7));
        assert_eq!(owner_of(table, at(0x1003), at(80)), None);
    }

    #[test]
    fn the_listener_that_the_kernel_would_choose_is_found() {
        let at = |text: &str| text.parse::<SocketAddr>().unwrap();
        let table = [
            ("[::]:80", 1),
            ("0.0.0.0:80", 2),
            ("127.0.0.1:80", 3),
            ("[::]:81", 4),
            ("0.0.0.0:82", 5),
        ]
        .map(|(bound, user)| {
            let bound = as_the_kernel_prints(at(bound));
            format!("0: {bound} 00000000:0000 0A 0:0 0:0 0 {user} 0 9\n")
        })
        .concat();
        let users = ["[::1]:80", "127.0.0.2:80", "127.0.0.1:80", "127.0.0.1:81", "[::1]:82"]
            .map(|address| listener_of(&table, at(address)));
        assert_eq!(users, [Some(1), Some(2), Some(3), Some(4), None]);
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_socket_is_found_among_noise_and_only_in_its_own_direction(
            (from, to, user) in any::<(SocketAddr, SocketAddr, u32)>(),
            noise in "(([0-9A-Fé]{0,33}:?[0-9A-F]{0,5} ){0,11}\n){0,4}",
        ) {
            let [local, remote] = [from, to].map(as_the_kernel_prints);
            let table = format!("{noise} 7: {local} {remote} 01 0:0 0:0 0 {user} 0 99 1\n");
            prop_assert_eq!(owner_of(&table, from, to), Some(user));
            prop_assert_eq!(owner_of(&table, to, from), None);
        }
    }
}
