//! The host's resolver, within one sandbox's share of threads.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;

use crate::limits;
use crate::name::Name;
use crate::threads::Threads;

/// How long the addresses of a name that the policy restricts are used before it is resolved again.
const FRESH_TIME: Duration = Duration::from_secs(30);

pub(super) struct Resolver {
    pub threads: Threads,
    restricted: Arc<Mutex<HashMap<Name, Seen>>>,
}

/// Earlier answers count too, since many names give a few of their addresses at a time.
struct Seen {
    at: Instant,
    addresses: VecDeque<IpAddr>,
}

pub(super) fn addresses_of(name: &Name) -> io::Result<Vec<IpAddr>> {
    Ok((name.as_str(), 0).to_socket_addrs()?.map(|it| it.ip()).collect())
}

impl Resolver {
    pub(super) fn new() -> Self {
        Self { threads: Threads::default(), restricted: Arc::default() }
    }

    /// Resolves those of the policy's restricted names whose addresses are stale, and forgets others.
    pub(super) async fn refresh(&self, names: &[Name]) {
        self.restricted.lock().retain(|name, _| names.binary_search(name).is_ok());
        let refresh = |name: &Name| {
            let (name, restricted) = (name.clone(), self.restricted.clone());
            self.threads.run(move || {
                if !is_fresh(&restricted, &name) {
                    let found = addresses_of(&name).unwrap_or_default();
                    let (at, mut restricted) = (Instant::now(), restricted.lock());
                    let mut addresses =
                        restricted.remove(&name).map(|seen| seen.addresses).unwrap_or_default();
                    addresses.retain(|address| !found.contains(address));
                    found.into_iter().for_each(|address| addresses.push_front(address));
                    addresses.truncate(limits::ADDRESSES);
                    restricted.insert(name, Seen { at, addresses });
                }
                Ok(())
            })
        };
        join_all(names.iter().filter(|name| !is_fresh(&self.restricted, name)).map(refresh)).await;
    }

    pub(super) fn restricted_names_at(&self, address: IpAddr) -> Vec<Name> {
        let restricted = self.restricted.lock();
        let found = restricted.iter().filter(|(_, seen)| seen.addresses.contains(&address));
        found.map(|(name, _)| name.clone()).collect()
    }
}

fn is_fresh(restricted: &Mutex<HashMap<Name, Seen>>, name: &Name) -> bool {
    restricted.lock().get(name).is_some_and(|seen| seen.at.elapsed() < FRESH_TIME)
}
