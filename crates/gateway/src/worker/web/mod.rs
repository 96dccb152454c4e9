//! HTTP to an allowed name. hyper parses each request and writes it anew, and bodies stream.
//!
//! Each guest connection has one upstream connection, of the same HTTP version. Redirects are the
//! guest's to follow, so each one is checked like any other request.

mod body;
mod credentials;
mod guard;
pub(crate) mod request;
mod response;
mod signing;
mod upstream;

use std::convert::Infallible;
use std::mem::take;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, CONNECTION, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use self::body::Outgoing;
use self::credentials::Credentials;
use self::request::Scheme;
use self::response::{Forwarded, Strictness};
use self::signing::Signer;
use self::upstream::Upstream;
use crate::aws::Scope;
use crate::limits::{self, SEND_BUFFER_BYTES};
use crate::name::Target;
use crate::path::Path;
use crate::policy::{self, Handling};
use crate::unread::Unread;
use crate::verdict::Kind;
use crate::verdict::{Reason, Verdict};
use crate::worker::admitted::Connection;
use crate::worker::opening::Version;
use crate::worker::relay;
use crate::worker::scrub::{FrameScrubber, Needles};
use crate::worker::stream::Stream;
use crate::worker::tasks::Executor;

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
    upstream: Option<Stream>,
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
    listen(guest, version, closing, move |request| {
        let reply = refusal(explanation(&target, &verdict), &verdict, version);
        let body = Outgoing::new(Unread::watch(request).0.into_body());
        async move {
            body.let_end(version).await;
            reply
        }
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
    // An error is the guest's own, and it sees the connection end.
    let _ = match version {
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
}

fn text_reply(kind: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Either::Right(Full::new(body.into())));
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    reply
}

fn explanation(target: &Target, verdict: &Verdict) -> Reply {
    let text = format!("The sandbox's gateway stopped this request to {target}.\n{verdict}\n");
    text_reply("text/plain; charset=utf-8", text)
}

fn refusal(mut reply: Reply, verdict: &Verdict, version: Version) -> Reply {
    *reply.status_mut() = verdict.status();
    let headers = reply.headers_mut();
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
        let (mut request, unread) = Unread::watch(request);
        let scope = Scope::of(request.headers());
        let aws_error = scope.as_ref().ok().and_then(Option::as_ref).map(Scope::error_form);
        let guest_upgrade = hyper::upgrade::on(&mut request);
        let (head, mut body) = request.map(Outgoing::new).into_parts();
        match self.forward(head, &mut body, guest_upgrade, scope).await {
            Ok(reply) => unread.announce(reply),
            Err(verdict) => {
                self.connection.record(Kind::Request, &verdict);
                body.let_end(self.version).await;
                let reply = match aws_error {
                    Some(form) => {
                        let (kind, body) =
                            form.render(&format!("the sandbox's gateway: {verdict}"));
                        text_reply(kind, body)
                    }
                    None => explanation(&self.connection.target, &verdict),
                };
                refusal(reply, &verdict, self.version)
            }
        }
    }

    /// The site that the request may name. Only on a screened connection may it be another.
    fn site(&self, head: &Parts) -> Result<Target, Verdict> {
        let Connection { sandbox, target, .. } = &*self.connection;
        if self.connection.handling() == Handling::Screen
            && let Some(site) = request::site(head, target.port)?.filter(|site| site != target)
        {
            let rules = sandbox.rules();
            rules.decide_site(&Target { port: target.port, ..site.clone() })?;
            return rules.decide_site(&site).map(|()| site);
        }
        Ok(target.clone())
    }

    async fn forward(
        &self,
        mut head: Parts,
        body: &mut Outgoing,
        guest_upgrade: OnUpgrade,
        scope: Result<Option<Scope>, Verdict>,
    ) -> Result<Reply, Verdict> {
        let site = self.site(&head)?;
        let is_websocket = request::rebuild(&mut head, &site, self.scheme, self.version)?;
        let (method, path) = (head.method.clone(), Path::new(head.uri.path()));
        let request = policy::Request { method, path, is_websocket };
        if let Some(report) = guard::check(&self.connection, &request, &mut head, body).await? {
            take(body).discard().await;
            return Ok(text_reply("application/x-git-receive-pack-result", report));
        }
        let (needles, strictness) = self.authenticate(&request, scope, &mut head, body).await?;

        if !head.method.is_safe() {
            self.connection.report(head.method.as_str(), head.uri.path());
        }
        let mut response = self.upstream.send(Request::from_parts(head, take(body))).await?;
        let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        let upstream_upgrade = hyper::upgrade::on(&mut response);
        let (mut head, body) = response.into_parts();
        let scrubber = response::rebuild(&mut head, is_websocket, needles.as_ref(), strictness)?;
        if is_upgrade {
            *self.websocket.lock() =
                Some(WebSocket { guest: guest_upgrade, upstream: upstream_upgrade, needles });
        }
        let body = Forwarded::new(self.connection.clone(), body, scrubber);
        Ok(Response::from_parts(head, Either::Left(body)))
    }

    /// Adds the request's credentials, and says what to scrub from its response.
    async fn authenticate(
        &self,
        request: &policy::Request,
        scope: Result<Option<Scope>, Verdict>,
        head: &mut Parts,
        body: &mut Outgoing,
    ) -> Result<(Option<Arc<Needles>>, Strictness), Verdict> {
        let (connection, scheme) = (&*self.connection, self.scheme);
        let Connection { sandbox, target, .. } = connection;
        // The policy as it is now, not as it was when the connection opened.
        let rules = sandbox.rules().decide(target)?.injections;
        // All the host's rules, matching or not: any response may repeat an earlier request.
        let for_headers = rules.iter().map(Arc::as_ref).filter(|rule| rule.header().is_some());
        let credentials = Credentials::fetch(sandbox, for_headers.collect()).await?;
        let (mut secrets, mut strictness) = (credentials.texts(), Strictness::PassSuccess);
        if !secrets.is_empty() {
            request::keep_scrubbable(head)?;
            strictness = Strictness::Refuse;
        }
        if scheme == Scheme::Https {
            let verdicts = credentials.inject(request, head, target)?;
            verdicts.iter().for_each(|verdict| connection.record(Kind::Request, verdict));
        }
        if rules.iter().any(|rule| rule.aws().is_some())
            && let Some(scope) = &scope?
        {
            request::refuse_overrides(head)?;
            match scope.is_s3() {
                true => {
                    drop(head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity")))
                }
                false => request::keep_scrubbable(head)?,
            }
            let signer = Signer { connection, scheme, rules: &rules, scope };
            secrets.extend(signer.sign(request, head, body).await?);
        }
        Ok((Needles::new(secrets.iter().map(String::as_str)), strictness))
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
