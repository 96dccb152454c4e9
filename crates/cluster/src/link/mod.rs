//! Calls between control and nodes, as streams of persistent HTTP/2 connections.

mod channel;
mod peer;
mod tls;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::{Request, Response, StatusCode};
use serde::de::DeserializeOwned;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use warren_model::Code;

pub use self::channel::Channel;
use self::channel::{CONNECTION_WINDOW, FRAME_BYTES, STREAM_WINDOW, STREAMS, broken, path};
use self::peer::CONNECT_TIME;
pub use self::peer::Peer;
use self::tls::Tls;

const CONNECTIONS: usize = 32_768;

#[derive(Clone)]
pub struct Link(Tls);

impl Link {
    pub fn new(join_token: &str) -> anyhow::Result<Self> {
        Tls::new(join_token).map(Self)
    }

    pub fn peer(&self, address: &str) -> Peer {
        Peer::new(self.0.clone(), address)
    }

    /// Never returns. Each call runs in its own task, which goes on if the caller hangs up.
    pub async fn serve<Message, Answering>(
        &self,
        listener: TcpListener,
        answer: impl Fn(Message, Channel) -> Answering + Clone + Send + 'static,
    ) where
        Message: DeserializeOwned + Send + 'static,
        Answering: Future<Output = io::Result<()>> + Send + 'static,
    {
        let connections = Arc::new(Semaphore::new(CONNECTIONS));
        while let Ok(permit) = connections.clone().acquire_owned().await {
            let (stream, peer) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(250)).await;
                    continue;
                }
            };
            let serving = serve_connection(self.0.clone(), stream, answer.clone());
            tokio::spawn(async move {
                let _permit = permit;
                if let Err(error) = serving.await
                    && error.kind() == io::ErrorKind::InvalidData
                {
                    tracing::warn!(%peer, %error, "a peer has another join token, or is too old");
                }
            });
        }
    }
}

async fn serve_connection<Message, Answering>(
    tls: Tls,
    stream: TcpStream,
    answer: impl Fn(Message, Channel) -> Answering + Clone + Send + 'static,
) -> io::Result<()>
where
    Message: DeserializeOwned + Send + 'static,
    Answering: Future<Output = io::Result<()>> + Send + 'static,
{
    let stream = timeout(CONNECT_TIME, tls.accept(stream)).await??;
    // The limits on resets are relaxed: calls routinely end in one, and the peer is authenticated.
    let handshake = h2::server::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME_BYTES)
        .max_concurrent_streams(STREAMS)
        .max_pending_accept_reset_streams(STREAMS as usize)
        .max_local_error_reset_streams(None)
        .handshake(stream);
    let handshake = timeout(CONNECT_TIME, handshake).await?;
    let mut connection =
        handshake.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
    while let Some((request, response)) = connection.accept().await.transpose().map_err(broken)? {
        tokio::spawn(serve_call(request, response, answer.clone()));
    }
    Ok(())
}

async fn serve_call<Message: DeserializeOwned, Answering: Future<Output = io::Result<()>>>(
    request: Request<RecvStream>,
    mut response: SendResponse<Bytes>,
    answer: impl Fn(Message, Channel) -> Answering,
) -> io::Result<()> {
    let mut head = Response::new(());
    if request.uri().path() != path() {
        *head.status_mut() = StatusCode::UPGRADE_REQUIRED;
        return response.send_response(head, true).map(drop).map_err(broken);
    }
    let mut channel = Channel::answering(
        response.send_response(head, false).map_err(broken)?,
        request.into_body(),
    );
    let answering = match channel.receive().await {
        Ok(message) => answer(message, channel),
        Err(error) => {
            let refusal =
                format!("a machine of the cluster is too old for this call ({error}); upgrade it");
            return channel.reply::<()>(Err(Code::Internal.because(refusal)));
        }
    };
    answering.await
}

#[cfg(test)]
mod tests {
    use serde::{Deserialize, Serialize};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use warren_model::Result;

    use super::*;

    #[derive(Serialize, Deserialize)]
    enum Call {
        Increment(u32),
        Echo,
    }

    fn link(letter: &str) -> Link {
        Link::new(&letter.repeat(32)).unwrap()
    }

    /// Takes one connection only.
    async fn server() -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let answer = async |call, channel: Channel| match call {
            Call::Increment(number) => channel.reply(Ok(number + 1)),
            Call::Echo => {
                let (mut reader, mut writer) = tokio::io::split(channel);
                tokio::io::copy(&mut reader, &mut writer).await?;
                writer.shutdown().await
            }
        };
        tokio::spawn(async move {
            let (stream, _) = listener.accept().await?;
            drop(listener);
            serve_connection(link("a").0, stream, answer).await
        });
        address
    }

    #[tokio::test]
    async fn only_the_holder_of_the_same_token_is_answered() {
        let refused =
            link("b").peer(&server().await).call::<Result<u32>>(&Call::Increment(1)).await;
        assert_eq!(refused.unwrap_err().kind(), io::ErrorKind::InvalidData);
        assert!(Link::new("short").is_err());
    }

    #[tokio::test]
    async fn calls_share_one_connection_and_a_stalled_stream_holds_up_no_other() {
        let peer = link("a").peer(&server().await);
        let mut channel = peer.open().await.unwrap();
        channel.send(&Call::Echo).unwrap();
        let (mut reader, mut writer) = tokio::io::split(channel);
        let sent = Vec::from_iter((0..8u32 << 20).map(|index| index as u8));
        let writing = async {
            writer.write_all(&sent).await.unwrap();
            writer.shutdown().await.unwrap();
        };
        let reading = async {
            for number in 0..3000 {
                let mut abandoned = peer.open().await.unwrap();
                abandoned.send(&Call::Echo).unwrap();
                assert_eq!(
                    peer.call::<Result<u32>>(&Call::Increment(number)).await.unwrap(),
                    Ok(number + 1)
                );
            }
            let mut received = Vec::new();
            reader.read_to_end(&mut received).await.unwrap();
            received
        };
        assert!(tokio::join!(writing, reading).1 == sent);
    }

    #[tokio::test]
    async fn a_call_from_a_later_release_is_refused_by_name_and_the_connection_goes_on() {
        let peer = link("a").peer(&server().await);
        let refusal = peer.call::<Result<u32>>(&"Teleport").await.unwrap().unwrap_err();
        assert!(refusal.detail.contains("too old") && refusal.detail.contains("Teleport"));
        assert_eq!(peer.call::<Result<u32>>(&Call::Increment(1)).await.unwrap(), Ok(2));
    }
}
