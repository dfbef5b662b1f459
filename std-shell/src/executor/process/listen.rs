//! Waiting for one controller over TCP. Whoever connects can run any code, so few may.

use std::io::Write;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::{fs, io};

use crate::executor::stdio::complain;

/// Who may connect, besides this user on this host.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Admitted {
    pub(super) remote: bool,
    pub(super) other_users: bool,
}

pub(super) fn accept_one(address: &str, admitted: Admitted) -> io::Result<TcpStream> {
    let candidates: Vec<SocketAddr> = address.to_socket_addrs()?.collect();
    if !admitted.remote && !candidates.iter().all(|address| is_loopback(address.ip())) {
        return Err(io::Error::other(
            "it is not a loopback address, and whoever connects can run any code; \
             pass --allow-remote to accept that",
        ));
    }
    let listener = TcpListener::bind(&*candidates)?;
    if candidates.iter().any(|address| address.port() == 0) {
        writeln!(io::stdout(), "listening on {}", listener.local_addr()?)?;
    }
    loop {
        let (stream, peer) = match listener.accept() {
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
            accepted => accepted?,
        };
        match admit(peer, stream.local_addr()?, admitted) {
            Ok(()) => return Ok(stream),
            Err(why) => complain(format_args!("turned {peer} away: {why}")),
        }
    }
}

fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

fn admit(peer: SocketAddr, local: SocketAddr, admitted: Admitted) -> Result<(), String> {
    if admitted.other_users {
        return Ok(());
    }
    // An IPv6 socket may have connected to an IPv4 address, so both tables are searched.
    let tables = ["/proc/self/net/tcp", "/proc/self/net/tcp6"].map(fs::read_to_string);
    let owner = tables.iter().flatten().find_map(|table| owner_of(table, peer, local));
    match owner {
        Some(user) if user == rustix::process::geteuid().as_raw() => Ok(()),
        Some(user) => Err(format!("it belongs to user {user}, and --allow-other-users is not set")),
        None if admitted.remote && !is_loopback(peer.ip()) => Ok(()),
        None => Err("its user cannot be found, and --allow-other-users is not set".into()),
    }
}

/// The user who holds the socket from `local` to `remote`, by a table of the kernel's.
fn owner_of(table: &str, local: SocketAddr, remote: SocketAddr) -> Option<u32> {
    let is = |field: &str, address: SocketAddr| {
        parse_address(field) == Some((address.ip().to_canonical(), address.port()))
    };
    table.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        // A closed socket has no inode, and shows as root's whoever made it.
        [_, from, to, _, _, _, _, user, _, inode, ..] if inode != "0" => {
            (is(from, local) && is(to, remote)).then(|| user.parse().ok())?
        }
        _ => None,
    })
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
