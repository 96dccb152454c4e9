//! `warren port`: a sandbox's port on this machine's loopback, or at a URL.

use std::net::Ipv4Addr;

use anyhow::{Context as _, Result};
use tokio::net::{TcpListener, TcpStream};
use warren_client::Client;
use warren_model::{ExposePort, HostHeader, Sandbox};

use super::Context;
use crate::output::{self, note};
use crate::tunnel::Tunnel;

#[derive(clap::Args)]
pub(crate) struct Port {
    /// An id or a name
    sandbox: String,
    /// The sandbox's port, after the one to listen on if that differs; a LOCAL of 0 picks one
    #[arg(value_name = "[LOCAL:]PORT", value_parser = ports)]
    ports: (u16, u16),
    /// Give the port a URL for HTTP and WebSockets, and print it with its token and link
    #[arg(long)]
    expose: bool,
    /// Let in anyone who has the URL
    #[arg(long, requires = "expose")]
    public: bool,
    /// The Host that the server is sent: `local` for localhost:PORT, `keep` for the URL's, or a name
    /// [default: local]
    #[arg(long, value_name = "HOST", requires = "expose")]
    host_header: Option<HostHeader>,
    /// Take the port's URL away, and void its token
    #[arg(long, conflicts_with = "expose")]
    unexpose: bool,
}

fn ports(text: &str) -> Result<(u16, u16)> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    local
        .parse()
        .ok()
        .zip(remote.parse().ok().filter(|port| *port > 0))
        .context("a port is a number from 1 to 65535")
}

impl Port {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let (client, (local, port)) = (context.connect().await?, self.ports);
        if self.expose {
            let expose =
                ExposePort { port, public: Some(self.public), host_header: self.host_header };
            let request = client.post(&["sandboxes", &self.sandbox, "ports"], &expose).await?;
            return context
                .format
                .show(&request.read::<warren_model::Port>().await?, output::fields);
        }
        if self.unexpose {
            return client.delete(&["sandboxes", &self.sandbox, "ports", &port.to_string()]).await;
        }
        let Sandbox { id, .. } = client.get(&["sandboxes", &self.sandbox]).await?;
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, local)).await.with_context(|| {
                format!("cannot listen on port {local}; choose another, as in 0:{port}")
            })?;
        output::print(&listener.local_addr()?.to_string())?;
        loop {
            let (mut socket, _) = listener.accept().await.context("cannot accept a connection")?;
            let (client, id) = (client.clone(), id.clone());
            tokio::spawn(async move {
                if let Err(error) = carry(&client, &id, port, &mut socket).await {
                    // Send a reset, so that a truncated stream does not look complete.
                    let _ =
                        rustix::net::sockopt::set_socket_linger(&socket, Some(Default::default()));
                    note(format_args!("a connection ended: {error:#}"));
                }
            });
        }
    }
}

async fn carry(client: &Client, sandbox: &str, port: u16, socket: &mut TcpStream) -> Result<()> {
    socket.set_nodelay(true)?;
    Tunnel::open(client, sandbox, port).await?.carry(socket).await
}
