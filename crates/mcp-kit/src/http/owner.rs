//! Tells whether a connection from this machine comes from the account that runs the server.

pub use system::is_own;

#[cfg(not(target_os = "linux"))]
mod system {
    use std::io;
    use std::net::SocketAddr;

    pub fn is_own(_: SocketAddr, _: SocketAddr) -> io::Result<bool> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// Asks the kernel about one socket, as `ss` does. The messages are laid out in sock_diag(7).
#[cfg(target_os = "linux")]
mod system {
    use std::io;
    use std::net::{IpAddr, SocketAddr};

    use rustix::net::{
        self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink,
    };

    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const NLM_F_REQUEST: u16 = 1;
    const IPPROTO_TCP: u8 = 6;
    const REQUEST_BYTES: u32 = 72;
    /// Where the reply has its type, and the socket's remote port, owner and inode.
    const TYPE: usize = 4;
    const REMOTE_PORT: usize = 22;
    const UID: usize = 80;
    const INODE: usize = 84;

    /// Of the socket at `local` that is connected to `remote`, or that listens if `remote` has port 0.
    pub fn is_own(local: SocketAddr, remote: SocketAddr) -> io::Result<bool> {
        let kernel = net::socket_with(
            AddressFamily::NETLINK,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            Some(netlink::SOCK_DIAG),
        )?;
        net::send(&kernel, &request(local, remote), SendFlags::empty())?;
        let mut reply = [0; 1_024];
        net::recv(&kernel, &mut reply, RecvFlags::DONTWAIT)?;
        let has = |at: usize, bytes: &[u8]| reply[at..].starts_with(bytes);
        // Without a match the kernel offers a listener on that port. A socket that has been closed has no inode,
        // and shows as root's.
        Ok(has(TYPE, &SOCK_DIAG_BY_FAMILY.to_ne_bytes())
            && has(REMOTE_PORT, &remote.port().to_be_bytes())
            && !has(INODE, &[0; 4])
            && has(UID, &rustix::process::geteuid().as_raw().to_ne_bytes()))
    }

    fn request(local: SocketAddr, remote: SocketAddr) -> Vec<u8> {
        let family = if local.ip().to_canonical().is_ipv4() {
            AddressFamily::INET
        } else {
            AddressFamily::INET6
        };
        let address = |socket: SocketAddr| match socket.ip().to_canonical() {
            IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
            IpAddr::V6(ip) => ip.octets().into(),
        };
        let (sequence_and_sender, all_states, any_interface, no_cookie) =
            ([0; 8], [0xff; 4], [0; 4], [0xff; 8]);
        [
            &REQUEST_BYTES.to_ne_bytes()[..],
            &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
            &NLM_F_REQUEST.to_ne_bytes(),
            &sequence_and_sender,
            &[family.as_raw() as u8, IPPROTO_TCP, 0, 0],
            &all_states,
            &local.port().to_be_bytes(),
            &remote.port().to_be_bytes(),
            &address(local),
            &address(remote),
            &any_interface,
            &no_cookie,
        ]
        .concat()
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_connection_is_its_accounts_only_while_it_is_open() {
        for listener in ["127.0.0.1:0", "[::1]:0"].into_iter().flat_map(TcpListener::bind) {
            let server = listener.local_addr().unwrap();
            let client = TcpStream::connect(server).unwrap();
            let (_accepted, from) = listener.accept().unwrap();
            assert!(is_own(from, server).unwrap());
            drop(client);
            assert!(!is_own(from, server).unwrap());
        }
    }
}
