//! The guest's interfaces and sockets, through netlink.

use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsFd, OwnedFd};
use std::{fs, io, thread};

use rustix::fs::{Mode, OFlags};
use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, netdevice, netlink,
};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use warren_files::failure::{Context, Result};
use warren_protocol::{AGENT_PORT, GUEST_ADDRESS, GUEST_MAC, HOST_ADDRESS, NETMASK};

const INET: u8 = libc::AF_INET as u8;
const INET6: u8 = libc::AF_INET6 as u8;
const ACKNOWLEDGE: i32 = libc::NLM_F_ACK;
const CREATE: i32 = libc::NLM_F_ACK | libc::NLM_F_CREATE;
/// Where Docker, and `ip netns` or Podman, keep network namespaces.
const NAMED_NAMESPACES: [&str; 2] = ["/run/docker/netns", "/run/netns"];
const MAX_NAMESPACES: usize = 256;

pub(crate) fn configure() -> Result<()> {
    let netlink = Netlink::open(None).context("netlink")?;
    let bring_up = |name: &str, attributes: &[u8]| -> io::Result<[u8; 4]> {
        let index = netdevice::name_to_index(&netlink.0, name)?.to_ne_bytes();
        let up = libc::IFF_UP.to_ne_bytes();
        netlink.call(libc::RTM_NEWLINK, ACKNOWLEDGE, &[&[0; 4], &index, &up, &up, attributes])?;
        Ok(index)
    };
    bring_up("lo", &[]).context("lo")?;
    let index = bring_up("eth0", &attribute(libc::IFLA_ADDRESS, &GUEST_MAC)).context("eth0")?;

    let head = [INET, NETMASK.to_bits().count_ones() as u8, 0, libc::RT_SCOPE_UNIVERSE];
    let address = attribute(libc::IFA_LOCAL, &GUEST_ADDRESS.octets());
    netlink
        .call(libc::RTM_NEWADDR, CREATE, &[&head, &index, &address])
        .context("eth0's address")?;

    let table =
        [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_UNIVERSE, libc::RTN_UNICAST];
    let gateway = attribute(libc::RTA_GATEWAY, &HOST_ADDRESS.octets());
    let route: [&[u8]; 4] = [&[INET, 0, 0, 0], &table, &[0; 4], &gateway];
    netlink.call(libc::RTM_NEWROUTE, CREATE, &route).map(drop).context("the default route")
}

/// Aborts the workload's TCP connections to outside peers, which a checkpoint does not include.
/// Those among the guest's own processes and containers go on.
pub(crate) fn reset_outside_connections() -> io::Result<()> {
    let routes = Netlink::open(None)?;
    let way_out = netdevice::name_to_index(&routes.0, "eth0")?;
    let is_outside = |peer| routes.interface_to(peer).is_ok_and(|found| found == way_out);
    reset_connections(&is_outside)?;

    let entries = NAMED_NAMESPACES.into_iter().flat_map(fs::read_dir).flatten().flatten();
    for entry in entries.take(MAX_NAMESPACES) {
        let reset_inside = || {
            let flags = OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let namespace = rustix::fs::open(entry.path(), flags, Mode::empty())?;
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            reset_connections(&is_outside)
        };
        // A thread of its own leaves the agent's where they are. A file may be left from before a
        // boot, and so be no namespace.
        let _ = thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, reset_inside).map(|it| drop(it.join()))
        });
    }
    Ok(())
}

/// In this thread's network namespace.
fn reset_connections(is_outside: &impl Fn(IpAddr) -> bool) -> io::Result<()> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const SOCK_DESTROY: u16 = 21;
    // Every state but TIME_WAIT, CLOSE and LISTEN.
    const STATES: [u8; 4] = (!(1u32 << 6 | 1 << 7 | 1 << 10)).to_ne_bytes();

    let netlink = Netlink::open(Some(netlink::SOCK_DIAG))?;
    for family in [INET, INET6] {
        let head = [family, libc::IPPROTO_TCP as u8, 0, 0];
        let query: [&[u8]; 3] = [&head, &STATES, &[0; SocketId::BYTES]];
        for socket in netlink.call(SOCK_DIAG_BY_FAMILY, libc::NLM_F_DUMP, &query)? {
            let id = SocketId(field(&socket, 4)?);
            if id.distant_peer(family)?.is_some_and(is_outside) {
                // It may have closed by itself in the meantime.
                let _ = netlink.call(SOCK_DESTROY, ACKNOWLEDGE, &[&head, &STATES, &id.0]);
            }
        }
    }
    Ok(())
}

/// The kernel's `inet_diag_sockid`: two ports, two addresses, an interface and a cookie.
struct SocketId([u8; Self::BYTES]);

impl SocketId {
    const BYTES: usize = 48;

    /// `None` for the agent's own connections, and for those of an address to itself.
    fn distant_peer(&self, family: u8) -> io::Result<Option<IpAddr>> {
        let address = |at| match family {
            INET => field::<4>(&self.0, at).map(IpAddr::from),
            _ => field::<16>(&self.0, at).map(|bytes| Ipv6Addr::from(bytes).to_canonical()),
        };
        let (port, local, peer) = (field(&self.0, 0)?, address(4)?, address(20)?);
        let is_the_agents = u16::from_be_bytes(port) == AGENT_PORT && peer == HOST_ADDRESS;
        Ok((!is_the_agents && !peer.is_loopback() && peer != local).then_some(peer))
    }
}

struct Netlink(OwnedFd);

impl Netlink {
    const HEADER_BYTES: usize = 16;

    fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
        Ok(Self(rustix::net::socket_with(family, SocketType::RAW, flags, protocol)?))
    }

    /// The index of the interface that packets for `peer` leave by.
    fn interface_to(&self, peer: IpAddr) -> io::Result<u32> {
        // The guest has no IPv6 route out.
        let IpAddr::V4(peer) = peer else { return Err(io::ErrorKind::NotFound.into()) };
        let destination = attribute(libc::RTA_DST, &peer.octets());
        let query: [&[u8]; 3] = [&[INET, 32, 0, 0], &[0; 8], &destination];
        let route = self.call(libc::RTM_GETROUTE, ACKNOWLEDGE, &query)?.concat();
        // The attributes follow a header as long as the query's.
        let mut at = 12;
        while u16::from_ne_bytes(field(&route, at + 2)?) != libc::RTA_OIF {
            at += usize::from(u16::from_ne_bytes(field(&route, at)?)).max(4).next_multiple_of(4);
        }
        field(&route, at + 4).map(u32::from_ne_bytes)
    }

    /// Sends one request, and returns the reply bodies up to `NLMSG_DONE` or the acknowledgement.
    fn call(&self, kind: u16, flags: i32, body: &[&[u8]]) -> io::Result<Vec<Vec<u8>>> {
        let body = body.concat();
        let length = ((Self::HEADER_BYTES + body.len()) as u32).to_ne_bytes();
        let flags = ((flags | libc::NLM_F_REQUEST) as u16).to_ne_bytes();
        let request = [&length[..], &kind.to_ne_bytes(), &flags, &[0; 8], &body].concat();
        rustix::net::send(&self.0, &request, SendFlags::empty())?;

        let mut answers = Vec::new();
        let mut buffer = [0; 8192];
        loop {
            let (received, _) = rustix::net::recv(&self.0, &mut buffer, RecvFlags::empty())?;
            let mut rest = &buffer[..received];
            while !rest.is_empty() {
                let length = u32::from_ne_bytes(field(rest, 0)?) as usize;
                let body =
                    rest.get(Self::HEADER_BYTES..length).ok_or(io::ErrorKind::InvalidData)?;
                let kind = i32::from(u16::from_ne_bytes(field(rest, 4)?));
                if kind == libc::NLMSG_ERROR || kind == libc::NLMSG_DONE {
                    return match i32::from_ne_bytes(field(body, 0)?) {
                        0 => Ok(answers),
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                answers.push(body.to_vec());
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len();
    let mut bytes = [&(length as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(length.next_multiple_of(4), 0);
    bytes
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> io::Result<[u8; N]> {
    let field = bytes.get(at..).and_then(<[u8]>::first_chunk);
    field.copied().ok_or(io::ErrorKind::InvalidData.into())
}
