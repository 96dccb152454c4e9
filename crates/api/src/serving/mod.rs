//! From a listener to requests: HTTP/1.1 and HTTP/2, with or without TLS.
//!
//! The deadlines here bound only the wait for a request. Once its head has arrived, a request and
//! its reply may take as long as they like.

mod socket;
mod tls;

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use futures_util::TryFutureExt;
use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use warren_gateway::Unread;

use self::socket::Socket;
pub use self::tls::Tls;

/// The limit for each listener. Further clients wait in the kernel's queue.
const CONNECTIONS: usize = 8192;
/// The limit for each HTTP/2 connection.
const STREAMS: u32 = 256;
/// A request's line and headers. Two paths of 4 KiB fit, each byte escaped.
const HEAD_BYTES: u32 = 128 << 10;
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// The wait for a request's head. Load balancers expect idle connections to last over a minute.
const IDLE_TIME: Duration = Duration::from_secs(75);
/// The delay after a failed accept. Without a free descriptor, the next would fail at once too.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(250);
/// How long requests in flight get to finish, once the server stops.
const GRACE: Duration = Duration::from_secs(2);

/// The client's address, in the extensions of each request.
#[derive(Clone, Copy)]
pub(crate) struct Peer(pub SocketAddr);

pub(crate) async fn serve(
    listener: TcpListener,
    router: Router,
    tls: Option<Tls>,
    stop: CancellationToken,
) {
    let server = Server { router, tls, stop: stop.clone() };
    let (connections, cut_off) = (TaskTracker::new(), CancellationToken::new());
    let _cut_off = cut_off.drop_guard_ref();
    let places = Arc::new(Semaphore::new(CONNECTIONS));

    let accepting = async {
        while let Ok(place) = places.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, peer)) => {
                    let connection =
                        server.clone().greet(Socket::new(stream, place, stop.clone()), Peer(peer));
                    connections.spawn(cut_off.clone().run_until_cancelled_owned(connection));
                }
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
    };
    stop.run_until_cancelled(accepting).await;
    drop(listener);
    connections.close();
    let _ = timeout(GRACE, connections.wait()).await;
}

#[derive(Clone)]
struct Server {
    router: Router,
    tls: Option<Tls>,
    stop: CancellationToken,
}

impl Server {
    async fn greet(self, socket: Socket, peer: Peer) {
        let Some(tls) = &self.tls else { return self.converse(socket, peer).await };
        let handshake = timeout(HANDSHAKE_TIME, tls.acceptor().accept(socket)).await;
        match handshake.unwrap_or_else(|late| Err(late.into())) {
            Ok(stream) => self.converse(stream, peer).await,
            Err(error) => tracing::debug!(peer = %peer.0, %error, "a TLS handshake failed"),
        }
    }

    async fn converse(
        self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        peer: Peer,
    ) {
        let (routes, requested) = (TowerToHyperService::new(self.router), Notify::new());
        let service = service_fn(|mut request: hyper::Request<Incoming>| {
            requested.notify_one();
            request.extensions_mut().insert(peer);
            let (request, unread) = Unread::watch(request);
            routes.call(request).map_ok(|response| unread.announce(response))
        });
        let mut http = auto::Builder::new(TokioExecutor::new());
        http.http1()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIME)
            .max_buf_size(HEAD_BYTES as usize);
        http.http2().max_concurrent_streams(STREAMS).max_header_list_size(HEAD_BYTES);
        let mut connection =
            pin!(http.serve_connection_with_upgrades(TokioIo::new(stream), service));

        // Hyper's own deadline covers neither HTTP/2 nor a client that sends nothing at all.
        let quiet = async { while timeout(IDLE_TIME, requested.notified()).await.is_ok() {} };
        let outcome = tokio::select! {
            outcome = connection.as_mut() => outcome,
            _ = self.stop.run_until_cancelled(quiet) => {
                // Takes no new request, and lets those under way end.
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        if let Err(error) = outcome {
            tracing::debug!(peer = %peer.0, %error, "a connection broke");
        }
    }
}
