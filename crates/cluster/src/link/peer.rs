//! The calling end: persistent connections to the machine at one address.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use h2::{Ping, PingPong};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::channel::{
    CONNECTION_WINDOW, Channel, FRAME_BYTES, STREAM_WINDOW, STREAMS, broken, path,
};
use super::tls::Tls;

pub(super) const CONNECT_TIME: Duration = Duration::from_secs(5);
const PING_INTERVAL: Duration = Duration::from_secs(5);

pub struct Peer {
    tls: Tls,
    address: String,
    connections: Mutex<Vec<Connection>>,
    /// So that calls which arrive together share a new connection.
    connecting: tokio::sync::Mutex<()>,
}

/// Once this is dropped, the connection lasts only for the streams that it has.
struct Connection {
    sender: SendRequest<Bytes>,
    /// Each stream holds a clone, so the reference count tracks the open streams.
    slots: Arc<()>,
    local_address: IpAddr,
    /// Ends when the peer closes the connection or falls silent.
    pinging: AbortOnDropHandle<()>,
}

impl Peer {
    pub(super) fn new(tls: Tls, address: &str) -> Self {
        Self {
            tls,
            address: address.into(),
            connections: Mutex::default(),
            connecting: Default::default(),
        }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// The address from which this machine reaches the peer.
    pub async fn local_address(&self) -> io::Result<IpAddr> {
        self.with_connection(|connection| connection.local_address).await
    }

    /// After an error, nothing has been sent.
    pub async fn open(&self) -> io::Result<Channel> {
        let (sender, slot) =
            self.with_connection(|it| (it.sender.clone(), it.slots.clone())).await?;
        let request = http::Request::post(format!("https://warren{}", path())).body(());
        let request = request.map_err(io::Error::other)?;
        let opening = async { sender.ready().await?.send_request(request, false) };
        let (response, outbound) =
            opening.await.inspect_err(|_| self.disconnect()).map_err(broken)?;
        Ok(Channel::calling(outbound, response, slot))
    }

    /// One message and its reply.
    pub async fn call<T: DeserializeOwned>(
        &self,
        message: &(impl Serialize + Sync),
    ) -> io::Result<T> {
        let mut channel = self.open().await?;
        channel.send_last(message)?;
        channel.receive().await
    }

    /// Later calls get a new connection, which may lead to another replica behind the same address.
    pub fn disconnect(&self) {
        self.connections.lock().clear();
    }

    async fn with_connection<T>(&self, take: impl Fn(&Connection) -> T) -> io::Result<T> {
        let find = || {
            let mut connections = self.connections.lock();
            connections.retain(|it| !it.pinging.is_finished());
            // A stream that has been dropped may still be closing, hence the half.
            connections
                .iter()
                .find(|it| Arc::strong_count(&it.slots) < STREAMS as usize / 2)
                .map(&take)
        };
        if let Some(found) = find() {
            return Ok(found);
        }
        let deadline = Instant::now() + CONNECT_TIME;
        let _connecting = timeout_at(deadline, self.connecting.lock()).await?;
        if let Some(found) = find() {
            return Ok(found);
        }
        let connection = timeout_at(deadline, self.connect()).await??;
        let found = take(&connection);
        self.connections.lock().push(connection);
        Ok(found)
    }

    async fn connect(&self) -> io::Result<Connection> {
        let stream = self.tls.connect(&self.address).await?;
        let local_address = stream.get_ref().0.local_addr()?.ip();
        let (sender, mut connection) = h2::client::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_BYTES)
            .max_local_error_reset_streams(None)
            .handshake(stream)
            .await
            .map_err(broken)?;
        let pings = connection.ping_pong();
        let driving = tokio::spawn(connection);
        let pinging = tokio::spawn(async move {
            tokio::select! {
                _ = driving => {}
                _ = ping_until_silent(pings) => {}
            }
        });
        Ok(Connection {
            sender,
            slots: Arc::default(),
            local_address,
            pinging: AbortOnDropHandle::new(pinging),
        })
    }
}

/// Detects a dead connection early: a call that is sent on one has an unknown outcome.
async fn ping_until_silent(pings: Option<PingPong>) -> Option<()> {
    let mut pings = pings?;
    loop {
        sleep(PING_INTERVAL).await;
        timeout(CONNECT_TIME, pings.ping(Ping::opaque())).await.ok()?.ok()?;
    }
}
