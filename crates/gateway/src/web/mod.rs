//! HTTP to an allowed name. hyper parses each request and writes it anew, and bodies stream.
//!
//! Each guest connection has one upstream connection, of the same HTTP version. Redirects are the
//! guest's to follow, so each one is checked like any other request.

mod credentials;
pub(crate) mod request;
mod response;
mod upstream;

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE};
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use self::credentials::Credentials;
use self::request::Scheme;
use self::response::Forwarded;
use self::upstream::Upstream;
use crate::admitted::Connection;
use crate::limits::{self, SEND_BUFFER_BYTES};
use crate::log::Kind;
use crate::name::Target;
use crate::opening::Version;
use crate::relay;
use crate::scrub::{FrameScrubber, Needles};
use crate::stream::Stream;
use crate::tasks::Executor;
use crate::unread::{Unread, Watched};
use crate::verdict::{Reason, Verdict};

type Reply = Response<Either<Forwarded, Full<Bytes>>>;

struct Session {
    connection: Arc<Connection>,
    scheme: Scheme,
    version: Version,
    upstream: Upstream,
    /// Set by the request that upgrades this connection to a WebSocket.
    websocket: Mutex<Option<WebSocket>>,
}

struct WebSocket {
    guest: OnUpgrade,
    upstream: OnUpgrade,
    needles: Option<Arc<Needles>>,
}

pub(crate) async fn serve(
    connection: Arc<Connection>,
    scheme: Scheme,
    version: Version,
    guest: Stream,
    upstream: Stream,
) -> Result<(), Verdict> {
    let closing = connection.closing.clone();
    let upstream = Upstream::new(connection.clone(), scheme, version, upstream).await?;
    let session =
        Arc::new(Session { connection, scheme, version, upstream, websocket: None.into() });
    let shared = session.clone();
    listen(guest, version, &closing, move |request| shared.clone().answer(request)).await;

    let websocket = session.websocket.lock().take();
    match websocket {
        Some(websocket) => websocket.relay(&session.connection).await,
        None => Ok(()),
    }
}

/// Answers every request with a refusal.
pub(crate) async fn explain(
    guest: Stream,
    version: Version,
    closing: &CancellationToken,
    target: &Target,
    verdict: &Verdict,
) {
    let (target, verdict) = (target.clone(), verdict.clone());
    listen(guest, version, closing, move |_| {
        std::future::ready(refusal(&target, &verdict, version))
    })
    .await;
}

async fn listen<F: Future<Output = Reply> + Send + 'static>(
    guest: Stream,
    version: Version,
    closing: &CancellationToken,
    answer: impl Fn(Request<Incoming>) -> F + Send + 'static,
) {
    let service = service_fn(move |request| {
        let reply = answer(request);
        async move { Ok::<_, Infallible>(reply.await) }
    });
    let guest = TokioIo::new(guest);
    let outcome = match version {
        Version::Http1 => {
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(limits::IDLE_TIME)
                .max_buf_size(limits::HEAD_BYTES)
                .max_header_size(limits::HEAD_BYTES)
                .preserve_header_case(true)
                .auto_date_header(false)
                .serve_connection(guest, service)
                .with_upgrades()
                .await
        }
        Version::Http2 => {
            http2::Builder::new(Executor(closing.clone()))
                .max_concurrent_streams(limits::STREAMS)
                .max_header_list_size(limits::HEAD_BYTES as u32)
                .max_send_buf_size(SEND_BUFFER_BYTES)
                .auto_date_header(false)
                .serve_connection(guest, service)
                .await
        }
    };
    if let Err(error) = outcome {
        tracing::debug!(%error, "a guest's HTTP connection ended badly");
    }
}

fn refusal(target: &Target, verdict: &Verdict, version: Version) -> Reply {
    let text = format!("The sandbox's gateway stopped this request to {target}.\n{verdict}\n");
    let mut reply = Response::new(Either::Right(Full::from(text)));
    *reply.status_mut() = verdict.status();
    let headers = reply.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    let facts = [
        ("warren-reason", Some(verdict.reason.to_string())),
        ("warren-allow", verdict.allow.clone()),
    ];
    for (name, text) in facts {
        if let Some(value) = text.and_then(|text| HeaderValue::try_from(text).ok()) {
            headers.insert(name, value);
        }
    }
    if version == Version::Http1 {
        // The request's body may be unread.
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    reply
}

impl Session {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Reply {
        let (request, unread) = Unread::watch(request);
        match self.forward(request).await {
            Ok(reply) => unread.announce(reply),
            Err(verdict) => {
                self.connection.record(Kind::Request, &verdict);
                refusal(&self.connection.target, &verdict, self.version)
            }
        }
    }

    async fn forward(&self, mut request: Request<Watched>) -> Result<Reply, Verdict> {
        let Connection { sandbox, target, .. } = &*self.connection;
        let guest_upgrade = hyper::upgrade::on(&mut request);
        let (mut head, body) = request.into_parts();
        let is_websocket = request::rebuild(&mut head, target, self.scheme, self.version)?;

        // The policy as it is now, not as it was when the connection opened.
        let rules = sandbox.rules().decide(target)?.injections;
        let credentials = Credentials::fetch(&*sandbox.secrets, &rules).await?;
        let needles = credentials.needles();
        if needles.is_some() {
            request::keep_scrubbable(&mut head)?;
        }
        if self.scheme == Scheme::Https {
            for verdict in credentials.inject(&mut head, target)? {
                self.connection.record(Kind::Request, &verdict);
            }
        }

        self.connection.report_request(&head);
        let mut response = self.upstream.send(Request::from_parts(head, body)).await?;
        let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        let upstream_upgrade = hyper::upgrade::on(&mut response);
        let (mut head, body) = response.into_parts();
        let scrubber = response::rebuild(&mut head, is_websocket, needles.as_ref())?;
        if is_upgrade {
            *self.websocket.lock() =
                Some(WebSocket { guest: guest_upgrade, upstream: upstream_upgrade, needles });
        }
        let body = Forwarded::new(self.connection.clone(), body, scrubber);
        Ok(Response::from_parts(head, Either::Left(body)))
    }
}

impl WebSocket {
    async fn relay(self, connection: &Connection) -> Result<(), Verdict> {
        let (guest, upstream) = tokio::try_join!(self.guest, self.upstream)
            .map_err(|error| Verdict::new(Reason::UpstreamFailed, error))?;
        let [guest, upstream] = [guest, upstream].map(|io| Stream::new(TokioIo::new(io)));
        let guest = connection.uninspected(guest);
        let Some(mut scrubber) = self.needles.map(FrameScrubber::new) else {
            relay::plain(guest, upstream).await;
            return Ok(());
        };
        let scrub = |bytes: &mut Vec<u8>| scrubber.push(bytes).map(|clean| *bytes = clean);
        relay::filtered(guest, upstream, |_| Ok(()), scrub).await
    }
}
