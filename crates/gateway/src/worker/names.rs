//! One VM's cache of its sandbox's stand-in addresses, which the server assigns and keeps.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::sandbox::Sandbox;
use crate::address::STAND_INS;
use crate::messages::ToServer;
use crate::name::Name;

/// Far fewer than the server keeps, so that it sees a name in use before it would evict it.
const CACHED: usize = 256;

pub(crate) struct Names {
    pub sandbox: Arc<Sandbox>,
    cache: Mutex<HashMap<Ipv4Addr, Name>>,
}

impl Names {
    pub(super) fn new(sandbox: Arc<Sandbox>) -> Self {
        Self { sandbox, cache: Mutex::default() }
    }

    /// `None` if the server cannot save it.
    pub(super) async fn address_of(&self, name: &Name) -> Option<Ipv4Addr> {
        let cached = self.cache.lock().iter().find(|(_, it)| *it == name).map(|(&it, _)| it);
        if cached.is_some() {
            return cached;
        }
        let address: Option<_> = self.sandbox.call(ToServer::AddressOf(name.clone())).await.ok()?.0;
        address.inspect(|&address| self.remember(address, name))
    }

    pub(super) async fn name_of(&self, address: Ipv4Addr) -> Option<Name> {
        let cached = self.cache.lock().get(&address).cloned();
        if cached.is_some() || !STAND_INS.contains(&address) {
            return cached;
        }
        let name: Option<_> = self.sandbox.call(ToServer::NameOf(address)).await.ok()?.0;
        name.inspect(|name| self.remember(address, name))
    }

    fn remember(&self, address: Ipv4Addr, name: &Name) {
        let mut cache = self.cache.lock();
        if cache.len() == CACHED {
            cache.clear();
        }
        cache.insert(address, name.clone());
    }
}
