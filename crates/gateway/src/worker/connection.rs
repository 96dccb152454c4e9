//! One guest connection, from the policy's verdict to the protocol that serves it.
//!
//! An address may serve many sites, and TLS and HTTP let the client say which it wants. So where a
//! target is allowed by name, neither may ever pass uninspected:
//!
//! - On ports 80 and 443, and any port with rules for HTTP, the guest must open with TLS or HTTP.
//!   Nothing else is relayed, however long it waits.
//! - On other ports the gateway sniffs both sides. A guest that opens with TLS or HTTP is treated
//!   as above, whenever it does so, and so is one whose server greets it in HTTP.
//! - Anything else, from either side first, is relayed at once, on probation: the guest's first
//!   bytes, and all that it sends before the server has spoken, must hold nothing that a lenient
//!   web server could take for a request, and the server's first bytes must not be TLS or HTTP.
//!   After that the server has shown that it is not a web server, and bytes pass uninspected.
//!
//! The same rule holds again inside terminated TLS, and for a connection that is only screened.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::limits;
use crate::name::Target;
use crate::policy::{Handling, Rules};
use crate::verdict::Kind;
use crate::verdict::{Reason, Verdict};
use crate::worker::admitted::Connection;
use crate::worker::opening::{self, Opening, Version};
use crate::worker::sandbox::Sandbox;
use crate::worker::stream::Stream;
use crate::worker::tls::Hello;
use crate::worker::web::request::Scheme;
use crate::worker::{postgres, relay, ssh, web};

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
            let is_shared = false.into();
            Arc::new(Connection { sandbox, target, grant, registration, closing, is_shared })
        }
        Err(verdict) => return refuse(&sandbox, &target, &closing, guest, verdict).await,
    };
    if let Err(verdict) = connection.serve(guest).await {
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
            guest = sandbox.tls.accept(guest, host, protocols).await.ok()?;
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

/// Resolves if the guest gives up. One that has sent something may only have half-closed.
async fn hang_up(guest: &mut Stream) {
    while guest.peeked().len() < limits::HEAD_BYTES {
        match guest.peek_more().await {
            Ok(true) => {}
            Ok(false) if !guest.peeked().is_empty() && !is_handshake(guest.peeked()) => break,
            Ok(false) | Err(_) => return,
        }
    }
    std::future::pending().await
}

/// After these, a client that has closed its side can do nothing more.
fn is_handshake(sent: &[u8]) -> bool {
    sent.starts_with(b"SSH-") || opening::of_client(sent) == Some(Opening::Tls)
}

impl Connection {
    /// An error is a refusal that is still to be logged, and that the guest sees as a reset.
    async fn serve(self: &Arc<Self>, mut guest: Stream) -> Result<(), Verdict> {
        if self.asks_each_request() {
            return self.carry_undialled(guest).await;
        }
        let asks = |rules: &Rules| rules.decide(&self.target).map(|grant| grant.asks);
        let held = tokio::select! {
            biased;
            held = self.hold_while(Kind::Connection, || self.held(), asks) => held,
            () = hang_up(&mut guest) => return Ok(()),
        };
        match (held, self.grant.handling) {
            (Err(verdict), _) => self.refuse(guest, verdict).await,
            (Ok(()), Handling::Postgres) => postgres::serve(self, guest).await,
            (Ok(()), Handling::Ssh) => ssh::serve(self, guest).await,
            (Ok(()), _) => self.carry(guest).await,
        }
    }

    async fn refuse(&self, guest: Stream, verdict: Verdict) -> Result<(), Verdict> {
        refuse(&self.sandbox, &self.target, &self.closing, guest, verdict).await;
        Ok(())
    }

    async fn carry(self: &Arc<Self>, mut guest: Stream) -> Result<(), Verdict> {
        let mut upstream = match self.dial().await {
            Ok((upstream, _)) => upstream,
            // Without TLS termination, a dead host should look dead: reset, with no error page.
            Err(verdict)
                if verdict.reason == Reason::UpstreamUnreachable
                    && self.handling() != Handling::Terminate =>
            {
                return Err(verdict);
            }
            Err(verdict) => return self.refuse(guest, verdict).await,
        };
        self.record(
            Kind::Connection,
            &Verdict::new(Reason::Allowed, "connected").by(&self.grant.entry),
        );
        if self.handling() == Handling::Relay {
            relay::plain(self.uninspected(guest), upstream).await;
            return Ok(());
        }
        match self.opening(&mut guest, &mut upstream).await? {
            Some(Opening::Tls) => self.carry_tls(guest, upstream).await,
            opening => self.carry_clear(opening, Scheme::Http, guest, Some(upstream)).await,
        }
    }

    /// Serves HTTP with no upstream, which is dialled for the first request that is approved.
    async fn carry_undialled(self: &Arc<Self>, mut guest: Stream) -> Result<(), Verdict> {
        let (mut opening, mut scheme) = (wait_for_opening(&mut guest).await?, Scheme::Http);
        if opening == Some(Opening::Tls) {
            let hello = Hello::peek(&mut guest).await?;
            if let Err(verdict) = self.check_sni(&hello) {
                return self.refuse(guest, verdict).await;
            }
            // Every server speaks HTTP/1, so HTTP/2 is only for a client that offers nothing else.
            let protocols = vec![Version::Http1.alpn(), Version::Http2.alpn()];
            guest = self.sandbox.tls.accept(guest, &self.target.host, protocols).await?;
            (opening, scheme) = (wait_for_opening(&mut guest).await?, Scheme::Https);
        }
        self.carry_clear(opening, scheme, guest, None).await
    }

    fn check_sni(&self, hello: &Hello) -> Result<(), Verdict> {
        let named = match (&hello.host, self.handling()) {
            (Some(host), _) if *host == self.target.host => return Ok(()),
            (Some(host), Handling::Screen) => {
                let site = Target { host: host.clone(), port: self.target.port };
                return self.sandbox.rules().decide_site(&site);
            }
            (Some(host), _) => host.to_string(),
            (None, Handling::Passthrough) => "no host".into(),
            // A missing SNI is harmless when we terminate TLS, since we send our own upstream.
            (None, _) => return Ok(()),
        };
        Err(Verdict::new(Reason::SniMismatch, format!("the TLS handshake names {named}")))
    }

    async fn carry_tls(
        self: &Arc<Self>,
        mut guest: Stream,
        upstream: Stream,
    ) -> Result<(), Verdict> {
        let hello = Hello::peek(&mut guest).await?;
        if let Err(verdict) = self.check_sni(&hello) {
            drop(upstream);
            return self.refuse(guest, verdict).await;
        }
        if self.handling() < Handling::Terminate {
            relay::plain(self.uninspected(guest), upstream).await;
            return Ok(());
        }
        let mut protocols = hello.protocols;
        if self.is_web_only() {
            protocols.retain(|it| *it == Version::Http1.alpn() || *it == Version::Http2.alpn());
        }
        // The upstream chooses the protocol, so that neither side has to be translated.
        let (tls, host) = (&self.sandbox.tls, &self.target.host);
        let (mut upstream, protocol) = match tls.connect(upstream, host, protocols).await {
            Ok(connected) => connected,
            Err(verdict) => return self.refuse(guest, verdict).await,
        };
        let mut guest = tls.accept(guest, host, Vec::from_iter(protocol)).await?;
        let opening = self.opening(&mut guest, &mut upstream).await?;
        self.carry_clear(opening, Scheme::Https, guest, Some(upstream)).await
    }

    async fn carry_clear(
        self: &Arc<Self>,
        opening: Option<Opening>,
        scheme: Scheme,
        guest: Stream,
        upstream: Option<Stream>,
    ) -> Result<(), Verdict> {
        match (opening, upstream) {
            (None, _) => Ok(()),
            (Some(Opening::Http(version)), upstream) => {
                web::serve(self.clone(), scheme, version, guest, upstream).await
            }
            (Some(Opening::Other), Some(upstream)) if !self.is_web_only() => {
                relay::unless_web(self.uninspected(guest), upstream).await
            }
            _ => Err(Verdict::new(
                Reason::UnsupportedProtocol,
                "only HTTP and HTTPS may use this port",
            )),
        }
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
                () = guest.peek_some() => {
                    // 0x16 alone may begin a TLS record, so it gets the full timeout below.
                    if guest.peeked() != [0x16] {
                        let opening = timeout(SNIFF_TIMEOUT, peek_opening(guest)).await;
                        return Ok(opening.ok().flatten().or(Some(Opening::Other)));
                    }
                }
                () = upstream.peek_some() => {
                    if !opening::is_web_server(upstream.peeked()) {
                        return Ok(Some(Opening::Other));
                    }
                }
            }
        }
        wait_for_opening(guest).await
    }
}

async fn wait_for_opening(guest: &mut Stream) -> Result<Option<Opening>, Verdict> {
    let opening = timeout(limits::HANDSHAKE_TIME, peek_opening(guest)).await;
    opening.map_err(|_| Verdict::new(Reason::GuestHandshake, "no request came in time"))
}
