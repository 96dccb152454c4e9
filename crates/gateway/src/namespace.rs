//! Sets up a VM's network namespace so that whatever the guest sends reaches us or is rejected.
//!
//! The namespace has no route out, so containment does not rest on these rules. They bring the
//! guest's traffic to our sockets, and make the rest fail at once.

use std::io::{self, Write};
use std::net::SocketAddrV4;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::{Command, Stdio};

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::oneshot;
use warren_protocol::{GUEST_ADDRESS, HOST_ADDRESS};

use crate::{dns, limits};

/// The gateway's sockets in one namespace, which belong to no sandbox yet.
pub struct Listeners {
    pub(crate) tcp: TcpListener,
    pub(crate) dns: UdpSocket,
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
    /// This is the slow half of attaching, since it runs `nft`. For a VM that is launched ahead
    /// of need, call it then, and [`Network::serve`](crate::Network::serve) when the VM is claimed.
    pub async fn open(namespace: BorrowedFd<'_>) -> Result<Self, AttachError> {
        let namespace = namespace.try_clone_to_owned().map_err(failed("hold the namespace"))?;
        let (sender, receiver) = oneshot::channel();
        // A thread that then ends, so that no pooled thread is ever left in a guest's namespace.
        std::thread::Builder::new()
            .name("gateway-attach".into())
            .spawn(move || sender.send(set_up(&namespace)))
            .map_err(failed("start a thread"))?;
        let (tcp, dns) = receiver.await.map_err(io::Error::other).map_err(failed("attach"))??;
        Ok(Self {
            tcp: TcpListener::from_std(tcp).map_err(failed("listen for connections"))?,
            dns: UdpSocket::from_std(dns).map_err(failed("listen for DNS"))?,
        })
    }
}

fn set_up(
    namespace: &OwnedFd,
) -> Result<(std::net::TcpListener, std::net::UdpSocket), AttachError> {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
        .map_err(failed("enter the network namespace"))?;
    let (tcp, port) = listen().map_err(failed("listen for connections on tap0"))?;
    let dns = bind(SocketType::DGRAM, dns::PORT).map_err(failed("listen for DNS on tap0"))?;
    install(&ruleset(port)).map_err(failed("install the gateway's rules with nft"))?;
    // Otherwise only one rejection a second is sent, and the other senders hang.
    if let Err(error) = std::fs::write("/proc/sys/net/ipv4/icmp_ratemask", "0") {
        tracing::debug!(%error, "cannot lift the rate limit on rejections");
    }
    Ok((tcp, dns.into()))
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

/// One transaction. Declaring the table first lets the deletion succeed in a fresh namespace.
///
/// The server's own connections to the guest may be older than connection tracking here, so they
/// are told apart without it: a segment for the host that opens nothing is let in.
fn ruleset(port: u16) -> String {
    let dns = dns::PORT;
    let opens = "tcp flags & (syn | ack) == syn";
    format!(
        r#"table inet warren
        delete table inet warren
        table inet warren {{
            chain screen {{
                type filter hook prerouting priority mangle; policy drop;
                iifname != "tap0" accept
                meta nfproto ipv6 reject
                ip saddr != {GUEST_ADDRESS} drop
                udp dport {dns} accept
                meta l4proto != tcp reject
                ip daddr {HOST_ADDRESS} tcp dport != {dns} {opens} reject with tcp reset
                ip daddr {HOST_ADDRESS} accept
                {opens} accept
                ct status dnat accept
                meta l4proto tcp reject with tcp reset
            }}
            chain divert {{
                type nat hook prerouting priority dstnat;
                iifname "tap0" {opens} redirect to :{port}
                iifname "tap0" udp dport {dns} redirect to :{dns}
            }}
        }}
        "#
    )
}

fn install(ruleset: &str) -> io::Result<()> {
    let mut nft = Command::new("nft")
        .args(["-f", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let written = nft.stdin.take().map_or(Ok(()), |mut stdin| stdin.write_all(ruleset.as_bytes()));
    let output = nft.wait_with_output()?;
    if !output.status.success() {
        let message = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(format!("{}: {}", output.status, message.trim())));
    }
    written
}
