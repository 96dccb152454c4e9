//! Serves one VM: a task for DNS, a task that accepts connections, and one for each connection.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::log::Kind;
use crate::name::{Host, Target};
use crate::namespace::Listeners;
use crate::sandbox::Sandbox;
use crate::stream::Stream;
use crate::tasks::spawn_until;
use crate::verdict::{Reason, Verdict};
use crate::{connection, dns, limits, stand_in};

/// How long to wait when `accept` fails, as it does while the server is out of descriptors.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// Dropping this takes the VM offline, and resets all its connections.
#[must_use = "the VM is offline once this is dropped"]
pub struct Attachment {
    _closing: DropGuard,
}

impl Attachment {
    pub(crate) fn start(sandbox: Arc<Sandbox>, Listeners { tcp, dns }: Listeners) -> Self {
        let closing = CancellationToken::new();
        spawn_until(&closing, dns::serve_udp(sandbox.clone(), dns));
        spawn_until(&closing, accept(sandbox, tcp, closing.clone()));
        Self { _closing: closing.drop_guard() }
    }
}

async fn accept(sandbox: Arc<Sandbox>, listener: TcpListener, closing: CancellationToken) {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => {
                if let Err(error) = dispatch(&sandbox, socket, closing.child_token()) {
                    tracing::debug!(%error, "a guest's connection ended as it was accepted");
                }
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a guest's connection");
                tokio::time::sleep(ACCEPT_BACKOFF).await;
            }
        }
    }
}

fn dispatch(
    sandbox: &Arc<Sandbox>,
    socket: TcpStream,
    closing: CancellationToken,
) -> io::Result<()> {
    let dialled = rustix::net::sockopt::ip_original_dst(&socket)?;
    let guest = Stream::guest(socket, sandbox.clone(), closing.clone())?;
    let address = *dialled.ip();
    let host = sandbox.stand_ins.name(address).map_or(Host::Address(address), Host::Name);
    let target = Target { host, port: dialled.port() };

    let Some(slot) = sandbox.slots.take() else {
        let detail = format!("the sandbox has {} connections open", limits::CONNECTIONS);
        sandbox.record(Kind::Connection, &target, &Verdict::new(Reason::ConnectionLimit, detail));
        return Ok(());
    };
    let sandbox = sandbox.clone();
    spawn_until(&closing.clone(), async move {
        // The tasks that a connection starts end with it.
        let _held = (slot.await, closing.clone().drop_guard());
        match target.host {
            // Answer DNS ourselves, whichever server the guest addressed, as for UDP.
            Host::Address(_) if target.port == dns::PORT => {
                // An error only means that the guest has finished or gone.
                let _ = dns::serve_tcp(&sandbox, guest).await;
            }
            Host::Address(address) if stand_in::RANGE.contains(&address) => {
                let detail = "no name has this address; look the name up again";
                let verdict = Verdict::new(Reason::UnknownAddress, detail);
                connection::refuse(&sandbox, &target, &closing, guest, verdict).await;
            }
            _ => connection::serve(sandbox, target, closing, guest).await,
        }
    });
    Ok(())
}
