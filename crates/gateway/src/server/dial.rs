//! The only place that connects to the outside. It resolves the name anew each time, checks the
//! real addresses against the policy, and connects only to an address that passed. It applies the
//! policy itself, so that a worker which a guest has taken over cannot dial what none allows.
//!
//! Behind the operator's proxy, the proxy resolves the name. Our own resolver's answer, if it has
//! one, must then be acceptable in full, since the proxy may pick any address.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use hyper_util::client::proxy::matcher::Intercept;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::gateway::Gateway;
use super::proxy;
use super::resolver::{Resolver, addresses_of};
use crate::messages::Dialled;
use crate::name::{Host, Target};
use crate::policy::Rules;
use crate::verdict::{Reason, Verdict};
use crate::{address, limits};

/// The connect timeout for one address, while there are others to try.
const ATTEMPT_TIME: Duration = Duration::from_secs(4);
/// The lookup timeout behind a proxy, where the host often has no working resolver.
const PROXIED_LOOKUP_TIME: Duration = Duration::from_secs(3);
const MOST_ATTEMPTS: usize = 16;

pub(super) struct Dialler {
    gateway: Gateway,
    resolver: Resolver,
}

struct Dial<'a> {
    dialler: &'a Dialler,
    rules: &'a Rules,
    target: &'a Target,
    /// Whether the connection would otherwise go uninspected, and so could reach any site there.
    is_screened: bool,
}

#[derive(Clone, Copy)]
struct Candidate {
    address: IpAddr,
    is_internal: bool,
}

fn unreachable(error: impl std::fmt::Display) -> Verdict {
    Verdict::new(Reason::UpstreamUnreachable, error)
}

impl Dialler {
    pub(super) fn new(gateway: Gateway) -> Self {
        Self { gateway, resolver: Resolver::new() }
    }

    pub(super) async fn dial(
        &self,
        rules: &Rules,
        target: &Target,
    ) -> Result<(Dialled, OwnedFd), Verdict> {
        let is_screened = rules.decide(target)?.is_screened();
        let dial = Dial { dialler: self, rules, target, is_screened };
        let proxy = self.gateway.config.proxy.as_ref();
        let route = proxy.map_or(Ok(None), |proxy| proxy.route(target)).map_err(unreachable)?;
        let dialling = async {
            match route {
                Some(proxy) => dial.through(&proxy).await,
                None => dial.directly().await,
            }
        };
        let (dialled, socket) =
            timeout(limits::DIAL_TIME, dialling).await.map_err(|_| unreachable("timed out"))??;
        Ok((dialled, socket.into_std().map_err(unreachable)?.into()))
    }
}

impl Dial<'_> {
    async fn directly(&self) -> Result<(Dialled, TcpStream), Verdict> {
        let mut candidates = self.resolve().await.map_err(unreachable)?;
        candidates.truncate(MOST_ATTEMPTS);
        self.resolve_restricted().await;
        let (mut refusal, mut failure) = (None, None);
        for (index, &candidate) in candidates.iter().enumerate() {
            let dialled = match self.judge(&[candidate]) {
                Ok(dialled) => Dialled { is_internal: candidate.is_internal, ..dialled },
                Err(verdict) => {
                    refusal = Some(verdict);
                    continue;
                }
            };
            let time = if index + 1 < candidates.len() { ATTEMPT_TIME } else { limits::DIAL_TIME };
            let connect = TcpStream::connect((candidate.address, self.target.port));
            match async { timeout(time, connect).await? }.await {
                Ok(socket) => return Ok((dialled, socket)),
                Err(error) => failure = Some(unreachable(error)),
            }
        }
        Err(failure.or(refusal).unwrap_or_else(|| unreachable("the name has no address")))
    }

    async fn through(&self, proxy: &Intercept) -> Result<(Dialled, TcpStream), Verdict> {
        let candidates = match self.target.host {
            Host::Address(_) => self.resolve().await.map_err(unreachable)?,
            Host::Name(_) => match timeout(PROXIED_LOOKUP_TIME, self.resolve()).await {
                Ok(Ok(candidates)) => candidates,
                Ok(Err(_)) | Err(_) => Vec::new(),
            },
        };
        if !candidates.is_empty() {
            let _ = timeout(PROXIED_LOOKUP_TIME, self.resolve_restricted()).await;
        }
        let dialled = self.judge(&candidates)?;
        match proxy::tunnel(proxy, self.target).await {
            Ok((socket, greeting)) => Ok((Dialled { greeting, ..dialled }, socket)),
            Err(error) => Err(unreachable(format!("through the server's proxy: {error}"))),
        }
    }

    fn judge(&self, candidates: &[Candidate]) -> Result<Dialled, Verdict> {
        let (Self { dialler, rules, target, .. }, mut dialled) = (self, Dialled::default());
        for &Candidate { address, is_internal } in candidates {
            if is_internal && !dialler.gateway.is_opened(address) {
                // The guest sees this message, so it must not reveal the address.
                let detail =
                    "its address is internal; only the server's --allow-internal can open it";
                return Err(Verdict::new(Reason::InternalAddress, detail));
            }
            rules.decide_address(address, target.port)?;
            rules.decide_resolved(target, address)?;
            if self.is_screened {
                let names = dialler.resolver.restricted_names_at(address);
                dialled.is_shared |= rules.decide_neighbours(target, names)?;
            }
            dialled.addresses.push(address);
        }
        Ok(dialled)
    }

    async fn resolve_restricted(&self) {
        if self.is_screened && self.rules.minds_neighbours(self.target) {
            self.dialler.resolver.refresh(&self.rules.restricted_names()).await;
        }
    }

    async fn resolve(&self) -> io::Result<Vec<Candidate>> {
        let (host, gateway) = (self.target.host.clone(), self.dialler.gateway.clone());
        let lookup = self.dialler.resolver.threads.run(move || {
            let addresses = match host {
                Host::Address(address) => vec![address.into()],
                Host::Name(name) => addresses_of(&name)?,
            };
            let own = gateway.own_addresses()?;
            let classify =
                |address| Candidate { address, is_internal: address::is_internal(address, &own) };
            Ok(addresses.into_iter().map(classify).collect())
        });
        lookup.await
    }
}
