//! A connection that the policy has admitted.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio_util::io::InspectReader;
use tokio_util::sync::CancellationToken;
use warren_model::{Held, Outside};

use super::sandbox::{Registration, Sandbox};
use super::stream::Stream;
use crate::messages::{Dialled, ToServer};
use crate::name::Target;
use crate::policy::{Grant, Handling, Rules};
use crate::verdict::{Kind, Reason, Verdict};

/// Of a request's method and of its path, as they are reported.
const REPORTED_CHARS: usize = 256;

pub(crate) struct Connection {
    pub sandbox: Arc<Sandbox>,
    pub target: Target,
    /// The grant from when the connection was opened. A later policy does not update it.
    pub grant: Grant,
    pub registration: Registration,
    pub closing: CancellationToken,
    /// Whether its address also serves a host whose requests the policy restricts.
    pub is_shared: AtomicBool,
}

/// Logs what was held, if it is dropped before anyone has decided.
struct Abandoned<'a>(Option<(&'a Connection, Kind)>);

impl Drop for Abandoned<'_> {
    fn drop(&mut self) {
        if let Some((connection, kind)) = self.0 {
            connection.record(
                kind,
                &Verdict::new(Reason::ApprovalExpired, "it ended before anyone decided"),
            );
        }
    }
}

impl Connection {
    pub(crate) fn record(&self, kind: Kind, verdict: &Verdict) {
        self.sandbox.record(kind, &self.target, verdict);
    }

    pub(crate) fn handling(&self) -> Handling {
        match self.is_shared.load(Ordering::Relaxed) {
            true => Handling::Terminate,
            false => self.grant.handling,
        }
    }

    /// Whether nothing but TLS and HTTP may pass.
    pub(crate) fn is_web_only(&self) -> bool {
        (self.target.has_web_port() && self.grant.handling > Handling::Screen)
            || self.grant.is_guarded()
            || self.grant.injections.iter().any(|rule| rule.is_for(&self.target))
            || self.is_shared.load(Ordering::Relaxed)
    }

    /// Whether a person is asked about each request, and not about the connection.
    pub(crate) fn asks_each_request(&self) -> bool {
        self.grant.asks && self.grant.handling == Handling::Terminate && self.is_web_only()
    }

    /// Returns the upstream, and whether it is at an internal address.
    pub(crate) async fn dial(&self) -> Result<(Stream, bool), Verdict> {
        let (dialled, mut files): (Result<Dialled, Verdict>, _) =
            self.sandbox.call(ToServer::Dial(self.target.clone())).await?;
        let Dialled { addresses, is_internal, is_shared, greeting } = dialled?;
        addresses.into_iter().try_for_each(|address| self.registration.check_address(address))?;
        self.is_shared.fetch_or(is_shared, Ordering::Relaxed);
        let failed = |why: String| Verdict::new(Reason::UpstreamUnreachable, why);
        let socket = files.pop().ok_or_else(|| failed("too many files are open".into()))?;
        let stream = Stream::upstream(socket, &greeting).map_err(|it| failed(it.to_string()))?;
        Ok((stream, is_internal))
    }

    /// Returns at once unless `asks` holds. Otherwise it waits for a person to approve, or for a
    /// policy under which `asks` no longer holds. An error of `asks` refuses.
    pub(crate) async fn hold_while(
        &self,
        kind: Kind,
        held: impl FnOnce() -> Held,
        asks: impl Fn(&Rules) -> Result<bool, Verdict>,
    ) -> Result<(), Verdict> {
        let mut rules = self.sandbox.rules.subscribe();
        if !asks(&rules.borrow_and_update())? {
            return Ok(());
        }
        let unasked = async { drop(rules.wait_for(|rules| asks(rules) != Ok(true)).await) };
        let mut abandoned = Abandoned(Some((self, kind)));
        let answer = tokio::select! {
            answer = self.sandbox.call::<Verdict>(ToServer::Ask(held())) => Some(answer),
            () = unasked => None,
        };
        abandoned.0 = None;
        match answer.transpose()? {
            Some((verdict, _)) if verdict.reason == Reason::Approved => self.record(kind, &verdict),
            Some((verdict, _)) => return Err(verdict),
            None => {}
        }
        asks(&self.sandbox.rules()).map(drop)
    }

    pub(crate) fn held(&self) -> Held {
        Held { host: self.target.host.to_string(), port: self.target.port, ..Held::default() }
    }

    /// Reports what may write. Leave a query out of the path, as it may hold a token.
    pub(crate) fn report(&self, method: &str, path: &str) {
        let start = |text: &str| Some(text.chars().take(REPORTED_CHARS).collect());
        let (method, path) = (start(method), start(path));
        self.sandbox.reporter.outside(&Outside { method, path, ..self.outside() });
    }

    /// Reports the connection now, and again whenever the guest sends, which may be in a later step.
    pub(crate) fn uninspected(&self, guest: Stream) -> Stream {
        let (sandbox, outside) = (self.sandbox.clone(), self.outside());
        sandbox.reporter.outside(&outside);
        Stream::new(InspectReader::new(guest, move |bytes| {
            if !bytes.is_empty() {
                sandbox.reporter.outside(&outside);
            }
        }))
    }

    fn outside(&self) -> Outside {
        Outside {
            volume: None,
            host: self.target.host.to_string(),
            port: self.target.port,
            method: None,
            path: None,
        }
    }
}
