//! One guest connection, from the policy's verdict to the protocol that serves it.
//!
//! An address may serve many sites, and TLS and HTTP let the client say which it wants. So where a
//! target is allowed by name, neither may ever pass uninspected:
//!
//! - On ports 80 and 443, and any port with a header rule, the guest must open with TLS or HTTP.
//!   Nothing else is relayed, however long it waits.
//! - On other ports the gateway sniffs both sides. A guest that opens with TLS or HTTP is treated
//!   as above, whenever it does so, and so is one whose server greets it in HTTP.
//! - Anything else, from either side first, is relayed at once, on probation: the guest's first
//!   bytes, and all that it sends before the server has spoken, must hold nothing that a lenient
//!   web server could take for a request, and the server's first bytes must not be TLS or HTTP.
//!   After that the server has shown that it is not a web server, and bytes pass uninspected.
//!
//! The same rule holds again inside terminated TLS.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::admitted::Connection;
use crate::log::Kind;
use crate::name::Target;
use crate::opening::{self, Opening, Version};
use crate::policy::Handling;
use crate::sandbox::Sandbox;
use crate::stream::Stream;
use crate::tls::Hello;
use crate::verdict::{Reason, Verdict};
use crate::web::request::Scheme;
use crate::{limits, postgres, relay, web};

/// On a non-web port, how long to wait for the rest of what may be a request line, or for a first
/// byte that would let a refusal be explained.
const SNIFF_TIMEOUT: Duration = Duration::from_millis(300);
/// How long a refused connection stays open so that the guest can be sent the reason.
const EXPLANATION_TIME: Duration = Duration::from_secs(5);

pub(crate) async fn serve(
    sandbox: Arc<Sandbox>,
    target: Target,
    closing: CancellationToken,
    guest: Stream,
) {
    let connection = match sandbox.admit(&target, &closing) {
        Ok((registration, grant)) => {
            Arc::new(Connection { sandbox, target, grant, registration, closing })
        }
        Err(verdict) => return refuse(&sandbox, &target, &closing, guest, verdict).await,
    };
    let outcome = match connection.grant.handling {
        Handling::Postgres => postgres::serve(&connection, guest).await,
        _ => connection.carry(guest).await,
    };
    if let Err(verdict) = outcome {
        connection.record(Kind::Connection, &verdict);
    }
}

/// Logs a refusal, and tells the guest why if it speaks HTTP, with or without TLS.
pub(crate) async fn refuse(
    sandbox: &Sandbox,
    target: &Target,
    closing: &CancellationToken,
    mut guest: Stream,
    verdict: Verdict,
) {
    sandbox.record(Kind::Connection, target, &verdict);
    let explain = async {
        let time_limit = if target.has_web_port() { EXPLANATION_TIME } else { SNIFF_TIMEOUT };
        let mut opening = timeout(time_limit, peek_opening(&mut guest)).await.ok()??;
        if opening == Opening::Tls {
            let hello = Hello::peek(&mut guest).await.ok()?;
            let host = hello.host.as_ref().unwrap_or(&target.host);
            // Prefer HTTP/1, since that connection closes after one response.
            let protocols = vec![Version::Http1.alpn(), Version::Http2.alpn()];
            guest = sandbox.gateway.tls.accept(guest, host, protocols).await.ok()?;
            opening = peek_opening(&mut guest).await?;
        }
        let Opening::Http(version) = opening else { return None };
        web::explain(guest, version, closing, target, &verdict).await;
        Some(())
    };
    let _ = timeout(EXPLANATION_TIME, explain).await;
}

/// Detects the guest's protocol without consuming its bytes. `None` if the guest hangs up first.
async fn peek_opening(guest: &mut Stream) -> Option<Opening> {
    loop {
        match opening::of_client(guest.peeked()) {
            None if guest.peek_more().await.ok()? => {}
            opening => return opening,
        }
    }
}

impl Connection {
    async fn refuse(&self, guest: Stream, verdict: Verdict) -> Result<(), Verdict> {
        refuse(&self.sandbox, &self.target, &self.closing, guest, verdict).await;
        Ok(())
    }

    /// An error is a refusal that is still to be logged, and that the guest sees as a reset.
    async fn carry(self: &Arc<Self>, mut guest: Stream) -> Result<(), Verdict> {
        let handling = self.grant.handling;
        let mut upstream = match self.dial().await {
            Ok(dialled) => dialled.stream,
            // Without TLS termination, a dead host should look dead: reset, with no error page.
            Err(verdict)
                if verdict.reason == Reason::UpstreamUnreachable
                    && handling != Handling::Terminate =>
            {
                return Err(verdict);
            }
            Err(verdict) => return self.refuse(guest, verdict).await,
        };
        self.record(
            Kind::Connection,
            &Verdict::new(Reason::Allowed, "connected").by(&self.grant.entry),
        );
        if handling == Handling::Relay {
            relay::plain(self.uninspected(guest), upstream).await;
            return Ok(());
        }
        match self.opening(&mut guest, &mut upstream).await? {
            Some(Opening::Tls) => self.carry_tls(guest, upstream).await,
            opening => self.carry_clear(opening, Scheme::Http, guest, upstream).await,
        }
    }

    async fn carry_tls(
        self: &Arc<Self>,
        mut guest: Stream,
        upstream: Stream,
    ) -> Result<(), Verdict> {
        let Hello { host, mut protocols } = Hello::peek(&mut guest).await?;
        let is_passthrough = self.grant.handling == Handling::Passthrough;
        // A missing SNI is harmless when we terminate TLS, since we send our own upstream.
        if host.as_ref().map_or(is_passthrough, |host| *host != self.target.host) {
            let named = host.map_or("no host".into(), |host| host.to_string());
            let verdict =
                Verdict::new(Reason::SniMismatch, format!("the TLS handshake names {named}"));
            drop(upstream);
            return self.refuse(guest, verdict).await;
        }
        if is_passthrough {
            relay::plain(self.uninspected(guest), upstream).await;
            return Ok(());
        }
        if self.is_web_only() {
            protocols.retain(|it| *it == Version::Http1.alpn() || *it == Version::Http2.alpn());
        }
        // The upstream chooses the protocol, so that neither side has to be translated.
        let (tls, host) = (&self.sandbox.gateway.tls, &self.target.host);
        let (mut upstream, protocol) = match tls.connect(upstream, host, protocols).await {
            Ok(connected) => connected,
            Err(verdict) => return self.refuse(guest, verdict).await,
        };
        let mut guest = tls.accept(guest, host, Vec::from_iter(protocol)).await?;
        let opening = self.opening(&mut guest, &mut upstream).await?;
        self.carry_clear(opening, Scheme::Https, guest, upstream).await
    }

    async fn carry_clear(
        self: &Arc<Self>,
        opening: Option<Opening>,
        scheme: Scheme,
        guest: Stream,
        upstream: Stream,
    ) -> Result<(), Verdict> {
        match opening {
            None => Ok(()),
            Some(Opening::Http(version)) => {
                web::serve(self.clone(), scheme, version, guest, upstream).await
            }
            Some(Opening::Other) if !self.is_web_only() => {
                relay::unless_web(self.uninspected(guest), upstream).await
            }
            Some(_) => Err(Verdict::new(
                Reason::UnsupportedProtocol,
                "only HTTP and HTTPS may use this port",
            )),
        }
    }

    fn is_web_only(&self) -> bool {
        self.target.has_web_port()
            || self.grant.injections.iter().any(|rule| rule.is_for(&self.target))
    }

    /// Waits until the connection's protocol is known, consuming nothing from either side.
    async fn opening(
        &self,
        guest: &mut Stream,
        upstream: &mut Stream,
    ) -> Result<Option<Opening>, Verdict> {
        if !self.is_web_only() {
            tokio::select! {
                biased;
                _ = guest.peek_more() => {
                    // 0x16 alone may begin a TLS record, so it gets the full timeout below.
                    if guest.peeked() != [0x16] {
                        let opening = timeout(SNIFF_TIMEOUT, peek_opening(guest)).await;
                        return Ok(opening.ok().flatten().or(Some(Opening::Other)));
                    }
                }
                _ = upstream.peek_more() => {
                    if !opening::is_web_server(upstream.peeked()) {
                        return Ok(Some(Opening::Other));
                    }
                }
            }
        }
        let opening = timeout(limits::HANDSHAKE_TIME, peek_opening(guest)).await;
        opening.map_err(|_| Verdict::new(Reason::GuestHandshake, "no request came in time"))
    }
}
