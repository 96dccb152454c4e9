//! Serves one VM: a task for DNS, a task that accepts connections, and one for each connection.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::names::Names;
use super::sandbox::Sandbox;
use super::stream::Stream;
use super::tasks::spawn_until;
use super::{connection, dns};
use crate::address::{DNS_PORT, STAND_INS};
use crate::limits;
use crate::name::{Host, Target};
use crate::verdict::{Kind, Reason, Verdict};

/// How long to wait when `accept` fails, as it does while the worker is out of descriptors.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// Dropping this resets all the VM's connections.
pub(super) struct Attachment {
    _closing: DropGuard,
}

impl Attachment {
    pub(super) fn start(sandbox: Arc<Sandbox>, files: Vec<OwnedFd>) -> io::Result<Self> {
        let lacking = |_| io::Error::other("there are too many open files to serve a VM");
        let [tcp, dns] = <[OwnedFd; 2]>::try_from(files).map_err(lacking)?;
        let (tcp, dns) = (TcpListener::from_std(tcp.into())?, UdpSocket::from_std(dns.into())?);
        let (names, closing) = (Arc::new(Names::new(sandbox)), CancellationToken::new());
        spawn_until(&closing, dns::serve_udp(names.clone(), dns));
        spawn_until(&closing, accept(names, tcp, closing.clone()));
        Ok(Self { _closing: closing.drop_guard() })
    }
}

async fn accept(names: Arc<Names>, listener: TcpListener, closing: CancellationToken) {
    loop {
        match listener.accept().await {
            // An error only means that the guest has gone already.
            Ok((socket, _)) => drop(dispatch(&names, socket, closing.child_token()).await),
            Err(error) => {
                eprintln!("cannot accept a guest's connection: {error}");
                tokio::time::sleep(ACCEPT_BACKOFF).await;
            }
        }
    }
}

async fn dispatch(
    names: &Arc<Names>,
    socket: TcpStream,
    closing: CancellationToken,
) -> io::Result<()> {
    let (names, sandbox) = (names.clone(), names.sandbox.clone());
    let dialled = rustix::net::sockopt::ip_original_dst(&socket)?;
    let guest = Stream::guest(socket, sandbox.clone(), closing.clone())?;
    let address = *dialled.ip();
    let host = names.name_of(address).await.map_or(Host::Address(address), Host::Name);
    let target = Target { host, port: dialled.port() };

    let Some(slot) = sandbox.slots.take() else {
        let detail = format!("the sandbox has {} connections open", limits::CONNECTIONS);
        sandbox.record(Kind::Connection, &target, &Verdict::new(Reason::ConnectionLimit, detail));
        return Ok(());
    };
    spawn_until(&closing.clone(), async move {
        // The tasks that a connection starts end with it.
        let _held = (slot.await, closing.clone().drop_guard());
        match target.host {
            // Answer DNS ourselves, whichever server the guest addressed, as for UDP.
            Host::Address(_) if target.port == DNS_PORT => {
                // An error only means that the guest has finished or gone.
                let _ = dns::serve_tcp(&names, guest).await;
            }
            Host::Address(address) if STAND_INS.contains(&address) => {
                let detail = "no name has this address; look the name up again";
                let verdict = Verdict::new(Reason::UnknownAddress, detail);
                connection::refuse(&sandbox, &target, &closing, guest, verdict).await;
            }
            _ => connection::serve(sandbox, target, closing, guest).await,
        }
    });
    Ok(())
}
