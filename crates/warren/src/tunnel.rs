//! One connection to a sandbox's port, over a WebSocket. An empty message is a half-close.

use anyhow::{Result, bail};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use reqwest::{Method, Upgraded};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_util::io::ReaderStream;
use warren_client::Client;

const READ_BYTES: usize = 64 << 10;

pub(crate) struct Tunnel(WebSocketStream<Upgraded>);

impl Tunnel {
    pub(crate) async fn open(client: &Client, sandbox: &str, port: u16) -> Result<Self> {
        let path = ["sandboxes", sandbox, "ports", &port.to_string(), "tunnel"];
        Ok(Self(client.request(Method::GET, &path).await?.websocket().await?))
    }

    /// Relays until both sides have finished.
    pub(crate) async fn carry(self, local: impl AsyncRead + AsyncWrite) -> Result<()> {
        let (mut to_guest, mut from_guest) = self.0.split();
        let (from_local, mut to_local) = tokio::io::split(local);
        let inward = async {
            let mut chunks = ReaderStream::with_capacity(from_local, READ_BYTES);
            while let Some(chunk) = chunks.next().await {
                to_guest.send(Message::Binary(chunk?)).await?;
            }
            Ok(to_guest.send(Message::Binary(Bytes::new())).await?)
        };
        let outward = async {
            while let Some(Ok(message)) = from_guest.next().await {
                match message {
                    Message::Binary(data) if data.is_empty() => {
                        return Ok(to_local.shutdown().await?);
                    }
                    Message::Binary(data) => to_local.write_all(&data).await?,
                    _ => {}
                }
            }
            bail!("the sandbox was paused or rolled back, or its server broke off")
        };
        tokio::try_join!(inward, outward)?;
        // Both directions have finished, so a failed close does not matter.
        let _ = to_guest.close().await;
        Ok(())
    }
}
