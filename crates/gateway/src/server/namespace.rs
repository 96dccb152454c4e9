//! Sets up a VM's network namespace so that whatever the guest sends reaches us or is rejected.
//!
//! The namespace has no route out, so containment does not rest on these rules. They bring the
//! guest's traffic to our sockets, and make the rest fail at once.

use std::io;
use std::net::SocketAddrV4;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::sync::oneshot;
use warren_protocol::{GUEST_ADDRESS, HOST_ADDRESS, VOLUMES_PORT};

use crate::address::DNS_PORT;
use crate::limits;
use crate::server::nftables::Chain::{Filter, Nat};
use crate::server::nftables::Condition::{Has, Lacks};
use crate::server::nftables::Match::{
    Destination, DestinationPort, Interface, Opening, Protocol, Redirected, Source,
};
use crate::server::nftables::{Action, Netfilter};

/// The gateway's sockets in one namespace, which belong to no sandbox yet.
pub struct Listeners {
    pub(super) tcp: OwnedFd,
    pub(super) dns: OwnedFd,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot {step}: {cause}")]
pub struct AttachError {
    step: &'static str,
    cause: io::Error,
}

fn failed<E: Into<io::Error>>(step: &'static str) -> impl FnOnce(E) -> AttachError {
    move |cause| AttachError { step, cause: cause.into() }
}

impl Listeners {
    /// Opens the sockets and replaces any earlier rules. `tap0` must have its address.
    ///
    /// This is the slow half of attaching. For a VM that is launched ahead of need, call it then,
    /// and [`Network::serve`](crate::Network::serve) when the VM is claimed.
    pub async fn open(namespace: BorrowedFd<'_>) -> Result<Self, AttachError> {
        let namespace = namespace.try_clone_to_owned().map_err(failed("hold the namespace"))?;
        let (sender, receiver) = oneshot::channel();
        // Use a throwaway thread, so that no pooled thread is ever left in a guest's namespace.
        std::thread::Builder::new()
            .name("gateway-attach".into())
            .spawn(move || match enter(&namespace) {
                // Reply before `netfilter` is dropped, since closing it can be slow.
                Ok(netfilter) => sender.send(set_up(&netfilter)),
                Err(error) => sender.send(Err(error)),
            })
            .map_err(failed("start a thread"))?;
        receiver.await.map_err(io::Error::other).map_err(failed("attach"))?
    }
}

fn enter(namespace: &OwnedFd) -> Result<Netfilter, AttachError> {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
        .map_err(failed("enter the network namespace"))?;
    Netfilter::open().map_err(failed("reach the kernel's nftables"))
}

fn set_up(netfilter: &Netfilter) -> Result<Listeners, AttachError> {
    let (tcp, port) = listen().map_err(failed("listen for connections on tap0"))?;
    let dns = bind(SocketType::DGRAM, DNS_PORT).map_err(failed("listen for DNS on tap0"))?;
    install_rules(netfilter, port).map_err(failed("install the gateway's nftables rules"))?;
    // Otherwise the kernel sends one ICMP rejection a second, and the other senders hang.
    if let Err(error) = std::fs::write("/proc/sys/net/ipv4/icmp_ratemask", "0") {
        tracing::debug!(%error, "cannot lift the rate limit on rejections");
    }
    Ok(Listeners { tcp: tcp.into(), dns })
}

fn listen() -> io::Result<(std::net::TcpListener, u16)> {
    let socket = bind(SocketType::STREAM, 0)?;
    rustix::net::listen(&socket, limits::CONNECTIONS as i32)?;
    let listener = std::net::TcpListener::from(socket);
    let port = listener.local_addr()?.port();
    Ok((listener, port))
}

fn bind(kind: SocketType, port: u16) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::INET, kind, flags, None)?;
    // The socket of an attachment that was just dropped may not be closed yet.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    rustix::net::bind(&socket, &SocketAddrV4::new(HOST_ADDRESS, port))?;
    Ok(socket)
}

/// The server's own connections to the guest may predate conntrack in this namespace, so they are
/// matched without it: any TCP segment for the host is accepted unless it is an opening SYN.
fn install_rules(netfilter: &Netfilter, port: u16) -> io::Result<()> {
    let (tcp, udp) = (Protocol(libc::IPPROTO_TCP), Protocol(libc::IPPROTO_UDP));
    let (tap, host, dns) =
        (Interface("tap0"), Destination(HOST_ADDRESS), DestinationPort(DNS_PORT));
    // Nothing listens there unless the guest has volumes.
    let to_volumes = [Has(host), Has(tcp), Has(DestinationPort(VOLUMES_PORT))];
    netfilter.replace_rules(&[
        (Filter, &[Lacks(tap)], Action::Accept),
        (Filter, &[Lacks(Source(GUEST_ADDRESS))], Action::Drop),
        (Filter, &[Has(udp), Has(dns)], Action::Accept),
        (Filter, &[Lacks(tcp)], Action::Reject),
        (Filter, &to_volumes, Action::Accept),
        (Filter, &[Has(host), Has(tcp), Lacks(dns), Has(Opening)], Action::Reset),
        (Filter, &[Has(host)], Action::Accept),
        (Filter, &[Has(tcp), Has(Opening)], Action::Accept),
        (Filter, &[Has(Redirected)], Action::Accept),
        (Filter, &[Has(tcp)], Action::Reset),
        (Nat, &to_volumes, Action::Accept),
        (Nat, &[Has(tap), Has(tcp), Has(Opening)], Action::Redirect(port)),
        (Nat, &[Has(tap), Has(udp), Has(dns)], Action::Redirect(DNS_PORT)),
    ])
}
