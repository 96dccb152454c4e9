//! The only place that connects to the outside. It resolves the name anew each time, checks the
//! real addresses against the policy, and connects only to an address that passed.
//!
//! Behind the operator's proxy, the proxy resolves the name. Our own resolver's answer, if it has
//! one, must then be acceptable in full, since the proxy may pick any address.

use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::time::Duration;

use hyper_util::client::proxy::matcher::Intercept;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::admitted::Connection;
use crate::name::Host;
use crate::stream::Stream;
use crate::verdict::{Reason, Verdict};
use crate::{address, limits, proxy};

/// The connect timeout for one address, while there are others to try.
const ATTEMPT_TIME: Duration = Duration::from_secs(4);
/// The lookup timeout behind a proxy, where the host often has no working resolver.
const PROXIED_LOOKUP_TIME: Duration = Duration::from_secs(3);
const MOST_ATTEMPTS: usize = 16;

pub(crate) struct Dialled {
    pub stream: Stream,
    /// Whether this is a direct connection to an address that `allow_internal` permits.
    pub is_internal: bool,
}

#[derive(Clone, Copy)]
struct Candidate {
    address: IpAddr,
    is_internal: bool,
}

fn unreachable(error: impl std::fmt::Display) -> Verdict {
    Verdict::new(Reason::UpstreamUnreachable, error)
}

impl Connection {
    pub(crate) async fn dial(&self) -> Result<Dialled, Verdict> {
        let proxy = self.sandbox.gateway.proxy.as_ref();
        let route =
            proxy.map_or(Ok(None), |proxy| proxy.route(&self.target)).map_err(unreachable)?;
        let dial = async {
            match route {
                Some(proxy) => self.dial_through(&proxy).await,
                None => self.dial_directly().await,
            }
        };
        timeout(limits::DIAL_TIME, dial).await.map_err(|_| unreachable("timed out"))?
    }

    async fn dial_directly(&self) -> Result<Dialled, Verdict> {
        let mut candidates = self.resolve().await.map_err(unreachable)?;
        candidates.truncate(MOST_ATTEMPTS);
        let (mut refusal, mut failure) = (None, None);
        for (index, &candidate) in candidates.iter().enumerate() {
            if let Err(verdict) = self.judge(candidate) {
                refusal = Some(verdict);
                continue;
            }
            let time = if index + 1 < candidates.len() { ATTEMPT_TIME } else { limits::DIAL_TIME };
            let connect = TcpStream::connect((candidate.address, self.target.port));
            match async { Stream::upstream(timeout(time, connect).await??) }.await {
                Ok(stream) => return Ok(Dialled { stream, is_internal: candidate.is_internal }),
                Err(error) => failure = Some(unreachable(error)),
            }
        }
        Err(failure.or(refusal).unwrap_or_else(|| unreachable("the name has no address")))
    }

    async fn dial_through(&self, proxy: &Intercept) -> Result<Dialled, Verdict> {
        let candidates = match self.target.host {
            Host::Address(_) => self.resolve().await.map_err(unreachable)?,
            Host::Name(_) => match timeout(PROXIED_LOOKUP_TIME, self.resolve()).await {
                Ok(Ok(candidates)) => candidates,
                Ok(Err(_)) | Err(_) => Vec::new(),
            },
        };
        candidates.into_iter().try_for_each(|candidate| self.judge(candidate))?;
        match proxy::tunnel(proxy, &self.target).await {
            Ok(stream) => Ok(Dialled { stream, is_internal: false }),
            Err(error) => Err(unreachable(format!("through the server's proxy: {error}"))),
        }
    }

    fn judge(&self, Candidate { address, is_internal }: Candidate) -> Result<(), Verdict> {
        let opened = &self.sandbox.gateway.allow_internal;
        if is_internal && !opened.iter().any(|range| address::within(range, address)) {
            // The guest sees this message, so it must not reveal the address.
            let detail = "its address is internal; only the server's --allow-internal can open it";
            return Err(Verdict::new(Reason::InternalAddress, detail));
        }
        self.registration.check_address(address)
    }

    async fn resolve(&self) -> io::Result<Vec<Candidate>> {
        let (host, gateway) = (self.target.host.clone(), self.sandbox.gateway.clone());
        let lookup = self.sandbox.on_thread(move || {
            let addresses = match host {
                Host::Address(address) => vec![address.into()],
                Host::Name(name) => {
                    (name.as_str(), 0).to_socket_addrs()?.map(|it| it.ip()).collect()
                }
            };
            let own = gateway.own_addresses()?;
            let classify =
                |address| Candidate { address, is_internal: address::is_internal(address, &own) };
            Ok(addresses.into_iter().map(classify).collect())
        });
        lookup.await
    }
}
